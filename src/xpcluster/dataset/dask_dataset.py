"""A dataset of Dask blocks. Each block is an `ArrayDataset`, and their results are summed."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np

from xpcluster.arrays.context import Array
from xpcluster.blockwise.collection import BlockCollection
from xpcluster.dataset.array_dataset import ArrayDataset, replace_rows
from xpcluster.dataset.base import Dataset
from xpcluster.kernels.contracts import (
    Assignment,
    FuzzyStats,
    LloydStats,
    MixtureComponents,
    MixtureStats,
    RowBlock,
    SamplingPlan,
)
from xpcluster.kernels.portable.lloyd import build_lloyd_stats
from xpcluster.preprocessing.transforms import Whitening

#: A mean that changes by at most this many machine epsilons counts as unchanged.
_TOLERANCE_IN_EPS = 4


class LazyColumn(NamedTuple):
    """A per-row value that each task recomputes for its own block."""

    #: (chunk, index of its first row) -> the chunk's values.
    compute: Callable[[ArrayDataset, int], Array]


@dataclass(frozen=True, eq=False, kw_only=True)
class DaskDataset(Dataset):
    """A `Dataset` whose centers and statistics are on the host.

    Each reduction runs one Dask compute; per-row values are recomputed, not stored. A task must
    not refer to this object, or Dask would serialize the whole graph into that task.
    """

    #: Each block loads as (ArrayDataset, index of its first row).
    blocks: BlockCollection
    #: An in-memory dataset of a row of maximum weight. It also provides `template_block`.
    one_row_dataset: ArrayDataset
    row_count: int
    weight_sum: float

    @property
    def template_block(self) -> RowBlock:
        return self.one_row_dataset.block

    @property
    def n_rows(self) -> int:
        return self.row_count

    @property
    def total_weight(self) -> float:
        return self.weight_sum

    @property
    def row_index_limit(self) -> int:
        # An image's empty tiles contribute no rows, but keep their range of indices.
        return self.n_pixels or self.n_rows

    def get_max_weight_row(self) -> Array:
        return self.one_row_dataset.take_rows([0])

    def take_rows(self, indices: Array | Sequence[int]) -> Array:
        row_indices = np.asarray(indices)

        def take_from_chunk(chunk: ArrayDataset, start: int) -> tuple[Array, Array]:
            (output_indices,) = np.nonzero(
                (row_indices >= start) & (row_indices < start + chunk.n_rows)
            )
            return output_indices, chunk.take_rows(row_indices[output_indices] - start)

        results = self.collect_chunks(take_from_chunk)
        output_indices, rows = map(np.concatenate, zip(*results, strict=True))
        return rows[output_indices.argsort()]

    def find_farthest_rows(self, centers: Array, max_rows: int) -> list[Array]:
        rows: list[Array] = []
        while len(rows) < max_rows:
            all_centers = np.concatenate([centers, *rows])
            rows_by_block = self.collect_chunks(
                lambda chunk, _, all_centers=all_centers: chunk.find_farthest_rows(all_centers, 1)
            )
            if not any(rows_by_block):
                break
            farthest_per_block = np.concatenate(
                [row for block_rows in rows_by_block for row in block_rows]
            )
            candidate_dataset = replace_rows(self, farthest_per_block)
            rows += candidate_dataset.find_farthest_rows(all_centers, 1) or [
                candidate_dataset.take_rows([0])
            ]
        return rows

    def map_rows(self, task: Callable[[ArrayDataset, int], Array]) -> Array:
        return LazyColumn(task)

    def collect_chunks(self, task: Callable[..., Any], *columns: Array) -> list[Any]:
        return list(self.sum_chunks(lambda *args: [task(*args)], *columns))

    def sum_chunks(self, task: Callable[..., Any], *columns: LazyColumn) -> Any:
        """Return the sum of ``task(chunk, start, *values)`` over the blocks."""
        return self.blocks.sum_blocks(
            lambda block: task(*block, *(column.compute(*block) for column in columns))
        )

    def sum_weighted(self, values: Array) -> float:
        return float(self.sum_chunks(lambda chunk, _, values: chunk.sum_weighted(values), values))

    def export_labels(self, labels: Array) -> Array:
        meta = np.zeros_like(self.blocks.arrays[0]._meta, np.intp, shape=(0,))
        return self.blocks.build_arrays(
            lambda block: [block[0].export_labels(labels.compute(*block))],
            [self.blocks.row_chunks],
            meta,
        )[0]

    def to_widest_float(self) -> Self:
        return self._transform_chunks(ArrayDataset.to_widest_float)

    def to_euclidean(self) -> Self:
        return self._transform_chunks(ArrayDataset.to_euclidean)

    def attach_norm_factors(self, norm_factors: Array | None) -> Self:
        if norm_factors is None:
            return self
        return self._transform_chunks(lambda chunk: chunk.attach_norm_factors(norm_factors))

    def whiten_rows(self, whitening: Whitening) -> Self:
        return self._transform_chunks(lambda chunk: chunk.whiten_rows(whitening))

    def find_nearest(self, centers: Array) -> tuple[Array, Array]:
        return _create_lazy_columns(lambda chunk: chunk.find_nearest(centers))

    def sum_by_label(self, labels: Array, anchors: Array) -> Array:
        return self.sum_chunks(
            lambda chunk, _, labels: chunk.sum_by_label(labels, anchors),
            labels,
        )

    def sum_by_nearest(self, centers: Array) -> tuple[Array, float]:
        sums, objective = self.sum_chunks(lambda chunk, _: chunk.sum_by_nearest(centers))
        return sums, objective

    def sample_rows(self, plan: SamplingPlan) -> tuple[Array, Array]:
        samples = self.collect_chunks(lambda chunk, start: chunk.sample_rows(plan, start))
        rows, weights = map(np.concatenate, zip(*samples, strict=True))
        return rows, weights

    def create_assignment(self, k: int) -> Assignment:
        return _DaskAssignment(self)

    def compute_cluster_costs(self, centers: Array) -> Array:
        return self.sum_chunks(lambda chunk, _: chunk.compute_cluster_costs(centers))

    def compute_fuzzy_stats(self, centers: Array, m: float) -> FuzzyStats:
        return FuzzyStats(*self.sum_chunks(lambda chunk, _: chunk.compute_fuzzy_stats(centers, m)))

    def compute_mixture_stats(self, components: MixtureComponents) -> MixtureStats:
        stats = self.sum_chunks(lambda chunk, _: chunk.compute_mixture_stats(components))
        return MixtureStats(*stats)

    def predict_components(self, components: MixtureComponents) -> tuple[Array, Array]:
        return _create_lazy_columns(lambda chunk: chunk.predict_components(components))

    def _transform_chunks(self, transform: Callable[[ArrayDataset], ArrayDataset]) -> Self:
        blocks = self.blocks.map_blocks(lambda block: (transform(block[0]), block[1]))
        one_row = transform(self.one_row_dataset)
        return replace(self, blocks=blocks, one_row_dataset=one_row, primitives=one_row.primitives)


def _create_lazy_columns(
    compute_pair: Callable[[ArrayDataset], tuple[Array, Array]],
) -> tuple[LazyColumn, LazyColumn]:
    return (
        LazyColumn(lambda chunk, _: compute_pair(chunk)[0]),
        LazyColumn(lambda chunk, _: compute_pair(chunk)[1]),
    )


class _DaskAssignment:
    """An `Assignment` with no state on the workers, so a lost worker does not affect the fit."""

    def __init__(self, dataset: DaskDataset) -> None:
        self._dataset, self._masses = dataset, np.empty(0)

    def update(self, centers: Array) -> LloydStats:
        dataset = self._dataset
        sums, objective = dataset.sum_by_nearest(centers)
        self._means = dataset.compute_centers(sums, centers)
        self.labels, _ = dataset.find_nearest(centers)
        # Previous labels are not stored, so a change of label is inferred from masses and means.
        rms_distance = (objective / dataset.total_weight) ** 0.5
        eps = np.finfo(dataset.scaling.dtype).eps
        tolerance = _TOLERANCE_IN_EPS * eps * (np.abs(centers) + rms_distance)
        are_labels_stable = (
            np.array_equal(sums[:, -1], self._masses)
            and (abs(self._means - centers) <= tolerance).all()
        )
        self._masses = sums[:, -1]
        return build_lloyd_stats(
            self._means, self._masses, centers, objective, not are_labels_stable
        )

    def compute_exact_means(self) -> Array:
        return self._means
