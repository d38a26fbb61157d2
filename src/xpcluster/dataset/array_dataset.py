"""A dataset whose rows are one array, on the host or on a device."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from xpcluster.arrays.context import HOST, Array, ArrayContext
from xpcluster.dataset.base import Dataset
from xpcluster.kernels import select_primitives
from xpcluster.kernels.contracts import (
    Assignment,
    ColorCells,
    FuzzyStats,
    LabeledRows,
    LloydBatch,
    MixtureComponents,
    MixtureStats,
    RowBlock,
    SamplingPlan,
    Seeding,
)
from xpcluster.kernels.portable import PORTABLE
from xpcluster.kernels.portable.lloyd_batch import run_lloyd_batch
from xpcluster.kernels.portable.medians import MedianAssignment
from xpcluster.preprocessing.magnitude import choose_unit_scale
from xpcluster.preprocessing.scaling import Scaling
from xpcluster.preprocessing.transforms import Whitening

#: `predict_labels` processes this many values at a time, so that they stay in the CPU cache.
_VALUES_PER_CHUNK = 2**18


@dataclass(frozen=True, eq=False)
class ArrayDataset(Dataset):
    """A `Dataset` in memory. It adds the operations that return or keep a value per row."""

    block: RowBlock

    @property
    def template_block(self) -> RowBlock:
        return self.block

    @property
    def n_rows(self) -> int:
        return int(self.block.data.shape[0])

    @property
    def weights(self) -> Array:
        """(n,) scaled weights; ones if the dataset is unweighted."""
        if self.block.weights is not None:
            return self.block.weights
        return self.xp.ones(self.n_rows, dtype=self.dtype, device=self.context.device)

    @cached_property
    def total_weight(self) -> float:
        if self.block.weights is None:
            return self.n_rows
        return float(self.xp.sum(self.block.weights, dtype=self.context.widest_float))

    def get_max_weight_row(self) -> Array:
        return self._max_weight_row

    def take_rows(self, indices: Array | Sequence[int]) -> Array:
        indices = self.context.transfer(indices, self.context.index_dtype)
        return HOST.transfer(self.xp.take(self.block.data, indices, axis=0), self.host_dtype)

    def move_to(self, context: ArrayContext) -> "ArrayDataset":
        """Return the same rows in `context`."""
        if context == self.context:
            return self
        block = self.block
        weights = None if block.weights is None else HOST.transfer(block.weights)
        return _create_dataset(self, context, HOST.transfer(block.data), weights, self.scaling)

    def slice_rows(self, row_slice: slice) -> "ArrayDataset":
        """Return a view of consecutive rows."""
        weights = self.block.weights
        weights = None if weights is None else weights[row_slice]
        block = self.block._replace(data=self.block.data[row_slice, :], weights=weights)
        return ArrayDataset(block, primitives=self.primitives, scaling=self.scaling)

    def find_farthest_rows(self, centers: Array, max_rows: int) -> list[Array]:
        xp, rows = self.xp, list[Array]()
        distances = xp.where(self.weights > 0, self.find_nearest(centers)[1], 0.0)
        while len(rows) < max_rows and float(xp.max(distances)) > self.distance_tolerance:
            rows.append(self.take_rows(xp.argmax(distances, keepdims=True)))
            distances = xp.minimum(distances, self.find_nearest(rows[-1])[1])
        return rows

    def map_rows(self, task: Callable[["ArrayDataset", int], Array]) -> Array:
        return task(self, 0)

    def collect_chunks(self, task: Callable[..., Any], *per_row_arrays: Array) -> list[Any]:
        def run_task(row_slice: slice) -> Any:
            values = (array[row_slice] for array in per_row_arrays)
            return task(self.slice_rows(row_slice), row_slice.start, *values)

        return self.primitives.map_slices(run_task, list(self.context.split_rows(self.n_rows, 1)))

    def sum_weighted(self, values: Array) -> float:
        weights = self.block.weights
        weighted = values if weights is None else values * weights
        return float(self.xp.sum(weighted, dtype=self.context.widest_float))

    def export_labels(self, labels: Array) -> Array:
        return self.scaling.input_context.transfer(labels, self.scaling.input_context.index_dtype)

    def to_widest_float(self) -> Self:
        dtype, weights = self.context.widest_float, self.block.weights
        weights = None if weights is None else self.context.transfer(weights, dtype)
        return replace(self, block=self.block._replace(weights=weights, dtype=dtype))

    def to_euclidean(self) -> Self:
        block = RowBlock(self.block.data, self.block.weights, self.dtype, self.context)
        return replace(self, block=block, primitives=select_primitives(self.context))

    def attach_norm_factors(self, norm_factors: Array | None) -> Self:
        if norm_factors is None:
            return self
        block = self.block._replace(norm_factors=self.context.transfer(norm_factors, self.dtype))
        return replace(self, block=block, primitives=PORTABLE)

    def whiten_rows(self, whitening: Whitening) -> Self:
        data = whitening.transform(self.context, self.block.data, self.dtype)
        return replace(self, block=self.block._replace(data=data))

    def compute_distances(self, centers: Array) -> Array:
        return self.primitives.compute_distances(self.block, centers)

    def find_nearest(self, centers: Array) -> tuple[Array, Array]:
        return self.primitives.find_nearest(self.block, centers)

    def predict_labels(self, centers: Array) -> Array:
        """Return the exported labels of `find_nearest`. The rows may be in any memory order."""

        def label_chunk(row_slice: slice) -> Array:
            data = self.context.make_contiguous(self.block.data[row_slice, :])
            return self.primitives.find_nearest(self.block._replace(data=data), centers)[0]

        rows_per_chunk = max(_VALUES_PER_CHUNK // self.n_features, 1)
        if self.context is not HOST or self.n_rows <= 2 * rows_per_chunk:
            return self.export_labels(label_chunk(slice(None)))
        labels = self.xp.empty(self.n_rows, self.context.index_dtype)
        self.primitives.map_slices(
            lambda row_slice: self.xp.copyto(labels[row_slice], label_chunk(row_slice)),
            [
                slice(start, start + rows_per_chunk)
                for start in range(0, self.n_rows, rows_per_chunk)
            ],
        )
        return self.export_labels(labels)

    def compute_squared_errors(self, labels: Array, centers: Array) -> Array:
        """Return each row's squared distance to its assigned center, in the dtype of `centers`."""
        is_float32 = centers.dtype == np.float32
        centers = self.context.transfer(
            centers, self.xp.float32 if is_float32 else self.context.widest_float
        )

        def compute_chunk(row_slice: slice) -> Array:
            offsets = self.xp.take(centers, labels[row_slice], axis=0)
            offsets -= self.context.transfer(self.block.data[row_slice, :], centers.dtype)
            return self.context.compute_squared_norms(offsets)

        row_slices = list(self.context.split_rows(self.n_rows, 2 * self.n_features))
        return self.xp.concat(self.primitives.map_slices(compute_chunk, row_slices))

    def label_rows(self, centers: Array, *, needs_sums: bool) -> LabeledRows:
        return self.primitives.label_rows(self.block, centers, needs_sums)

    def sum_by_nearest(self, centers: Array) -> tuple[Array, float]:
        labeled = self.label_rows(centers, needs_sums=True)
        return labeled.sums, labeled.objective

    def sum_by_label(self, labels: Array, anchors: Array) -> Array:
        return HOST.transfer(self.primitives.sum_by_label(self.block, labels, anchors), np.float64)

    def sample_rows(self, plan: SamplingPlan, start: int = 0) -> tuple[Array, Array]:
        return self.primitives.sample_rows(self.block, plan, start)

    def merge_color_cells(self, max_cell_boundaries: int) -> ColorCells:
        return self.primitives.merge_color_cells(self.block, self.color_keys, max_cell_boundaries)

    def run_lloyd_batch(
        self, initial_centers: Array, rtol: float, target_objective: float = math.inf
    ) -> LloydBatch:
        """Run Lloyd's algorithm on all rows, once from each of the (n_runs, k, d) centers."""
        fused_result = self.primitives.run_lloyd_batch(
            self.block, initial_centers, rtol, target_objective
        )
        callbacks = self.create_assignment, self.compute_cluster_costs, self.round_centers
        return fused_result or run_lloyd_batch(*callbacks, initial_centers, rtol, target_objective)

    def create_assignment(self, k: int) -> Assignment:
        if self.scaling.geometry.spec.has_median_centers:
            sorted_indices = self._sorted_indices
            return MedianAssignment(self.primitives, self.block, sorted_indices, self.total_weight)
        return self.primitives.create_assignment(self.block, k)

    def compute_cluster_costs(self, centers: Array) -> Array:
        """Return (k, 2): each cluster's error, and the increase if its center is removed."""
        return HOST.transfer(self.primitives.compute_cluster_costs(self.block, centers), np.float64)

    def create_seeding(self, masses: Array) -> Seeding:
        return self.primitives.create_seeding(self.block, masses)

    def compute_fuzzy_stats(self, centers: Array, m: float) -> FuzzyStats:
        return self.primitives.compute_fuzzy_stats(self.block, centers, m)

    def compute_memberships(self, centers: Array, m: float) -> Array:
        return self.primitives.compute_memberships(self.block, centers, m)

    def compute_mixture_stats(self, components: MixtureComponents) -> MixtureStats:
        return self.primitives.compute_mixture_stats(self._mixture_block, components)

    def predict_components(self, components: MixtureComponents) -> tuple[Array, Array]:
        return self.primitives.predict_components(self._mixture_block, components)

    def compute_responsibilities(self, components: MixtureComponents) -> Array:
        return self.primitives.compute_responsibilities(self._mixture_block, components)

    @cached_property
    def _max_weight_row(self) -> Array:
        weights = self.block.weights
        if weights is None:
            return HOST.transfer(self.block.data[:1, :]).astype(self.host_dtype)
        return self.take_rows(self.xp.argmax(weights, keepdims=True))

    @cached_property
    def _sorted_indices(self) -> Array:
        """(d, n): the row indices in ascending order of each feature."""
        columns = self.context.make_contiguous(self.block.data.T)
        return self.xp.argsort(columns, axis=1, stable=True)

    @cached_property
    def _mixture_block(self) -> RowBlock:
        # In float32, rounding would exceed the regularized variance of a degenerate component.
        return self.to_widest_float().block


def replace_rows(dataset: Dataset, data: Array, weights: Array | None = None) -> ArrayDataset:
    """Return a dataset of the host rows `data`, with the units and metric of `dataset`."""
    scaling = dataset.scaling
    if weights is not None:
        weight_scale = choose_unit_scale(HOST, np.float64, float(weights.max()))
        weights, scaling = (
            weights * weight_scale,
            replace(scaling, weight_scale=scaling.weight_scale * weight_scale),
        )
    return _create_dataset(dataset, HOST, data, weights, scaling)


def _create_dataset(
    template: Dataset, context: ArrayContext, data: Array, weights: Array | None, scaling: Scaling
) -> ArrayDataset:
    """Return host `data` and `weights` as a dataset in `context`, with the metric of `template`."""
    block = template.template_block
    dtype, result_dtype = (
        getattr(context.xp, scalar_type.__name__)
        for scalar_type in (block.host_dtype, scaling.host_dtype)
    )
    weights = None if weights is None else context.make_contiguous(weights, dtype)
    dataset = ArrayDataset(
        RowBlock(
            context.make_contiguous(data), weights, dtype, context, block.term, block.on_sphere
        ),
        primitives=select_primitives(context),
        scaling=replace(scaling, context=context, dtype=result_dtype),
    )
    return dataset.attach_norm_factors(block.norm_factors)
