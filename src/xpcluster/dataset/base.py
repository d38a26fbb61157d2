"""The operations that algorithms may use on any dataset, in memory or in Dask blocks."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np

from xpcluster.arrays.context import HOST, Array, ArrayContext, DType
from xpcluster.arrays.validation import count_effective_rows
from xpcluster.kernels.contracts import (
    Assignment,
    FuzzyStats,
    MixtureComponents,
    MixtureStats,
    Primitives,
    RowBlock,
    SamplingPlan,
)
from xpcluster.kernels.portable.sums import (
    compute_centers_from_sums,
    compute_means_from_sums,
    project_to_sphere,
)
from xpcluster.preprocessing.scaling import Scaling
from xpcluster.preprocessing.transforms import Whitening


@dataclass(frozen=True, eq=False, kw_only=True)
class Dataset(ABC):
    """Validated, weighted rows of shape (n, d), scaled so that squared distances cannot overflow.

    Centers, sums and single rows are NumPy arrays in the scaled units, wherever the rows are. A
    per-row value, such as a label, is an (n,) array on the rows' device or a `LazyColumn` on Dask;
    either can be passed back to the dataset that returned it.
    A method that is named after a field of `kernels.contracts.Primitives` is documented there.
    """

    scaling: Scaling
    primitives: Primitives
    #: (n,) ascending keys, if the rows are distinct 8-bit colors: see `formulas.color_keys`.
    color_keys: Array | None = None
    #: The image's pixel count, if the rows come from an image.
    n_pixels: int | None = None

    @property
    @abstractmethod
    def template_block(self) -> RowBlock:
        """A block with this dataset's context, dtype, feature count and metric."""

    @property
    @abstractmethod
    def n_rows(self) -> int: ...

    @property
    @abstractmethod
    def total_weight(self) -> float: ...

    @property
    def context(self) -> ArrayContext:
        return self.template_block.context

    @property
    def xp(self) -> Any:
        return self.template_block.context.xp

    @property
    def dtype(self) -> DType:
        return self.template_block.dtype

    @property
    def host_dtype(self) -> Any:
        """The NumPy scalar type of centers."""
        return self.template_block.host_dtype

    @property
    def needs_labels(self) -> bool:
        """Whether a fit returns labels. For an image, the fitted model labels the pixels later."""
        return not self.n_pixels

    @property
    def n_features(self) -> int:
        return int(self.template_block.data.shape[1])

    @property
    def is_weighted(self) -> bool:
        return self.template_block.weights is not None

    @property
    def row_index_limit(self) -> int:
        """An exclusive upper bound on the row indices. It exceeds `n_rows` if they have gaps."""
        return self.n_rows

    @property
    def row_noun(self) -> str:
        """The noun for one row in warnings and error messages."""
        return "color" if self.n_pixels else "row"

    @property
    def n_effective_rows(self) -> float:
        """The sample size for statistics such as the BIC: see `count_effective_rows`."""
        if not self.is_weighted:
            return self.n_rows
        weight_scale = self.scaling.weight_scale
        counts = self.collect_chunks(
            lambda chunk, _: count_effective_rows(chunk.to_widest_float().weights / weight_scale)
        )
        return float(sum(counts))

    @cached_property
    def variance(self) -> float:
        """The weighted variance, averaged over the features."""
        euclidean_dataset, anchor = self.to_euclidean(), self.get_max_weight_row()
        sums, _ = euclidean_dataset.sum_by_nearest(anchor)
        mean = euclidean_dataset.round_centers(compute_means_from_sums(sums, anchor))
        return euclidean_dataset.sum_by_nearest(mean)[1] / float(sums[0, -1]) / self.n_features

    @property
    def distance_tolerance(self) -> float:
        """The squared distance below which rows are duplicates.

        It is 0 except on the sphere, where parallel rows differ by the rounding of normalization.
        """
        eps = float(np.finfo(self.scaling.host_dtype).eps)
        return (8 * eps) ** 2 * self.template_block.on_sphere

    def round_centers(self, centers: Array) -> Array:
        """Round `centers` to the result dtype, so that labels describe the returned centers."""
        if self.template_block.on_sphere:
            centers = project_to_sphere(centers, self.get_max_weight_row())
        rounded = centers.astype(self.scaling.host_dtype, copy=False)
        return rounded.astype(self.host_dtype, copy=False)

    def transform_centers(self, centers: Array, name: str = "centers") -> Array:
        """Convert `centers` to the dataset's units. `name` is their name in error messages."""
        centers = self.scaling.geometry.transform(
            HOST, HOST.transfer(centers, np.float64), name, np.float64
        )
        return self.scaling.scale_values(HOST, centers, self.host_dtype)

    def round_trip_centers(self, centers: Array) -> Array:
        """Convert `centers` to the caller's units and back, to get the rounding of `predict`."""
        if not self.scaling.geometry.transforms_rows:
            return centers
        return self.transform_centers(self.scaling.export_centers(centers))

    def compute_centers(self, sums: Array, centers: Array) -> Array:
        """Return the updated centers, from (k, d + 1) sums of offsets from `centers`."""
        return compute_centers_from_sums(self.template_block, sums, centers, centers)

    def compute_means(self, labels: Array, anchors: Array) -> tuple[Array, Array]:
        """Return each label's mean (k, d) and mass (k,).

        The (k, d) `anchors` should be near the means, to avoid cancellation.
        """
        sums = self.sum_by_label(labels, anchors)
        return compute_means_from_sums(sums, anchors), sums[:, -1]

    def compute_objective(self, distances: Array) -> float:
        """Return the weighted sum of per-row `distances`, in the caller's units."""
        return self.scaling.unscale_objective(self.sum_weighted(distances))

    def compute_moments(self, *, full: bool) -> tuple[Array, Array]:
        """Return the mean (d,) and the covariance: (d, d) if `full`, else its diagonal (1, d)."""
        mean, identity = self.get_max_weight_row().astype(np.float64), np.eye(self.n_features)
        factors = (identity if full else identity.sum(axis=0, keepdims=True))[None]
        for _ in range(2):  # The second pass is centered on the mean, which avoids cancellation.
            stats = self.compute_mixture_stats(MixtureComponents(mean, factors, np.zeros(1)))
            mean = mean + stats.sums / stats.masses
        return mean[0], stats.moments[0] / stats.masses

    def compute_mean_and_std(self) -> tuple[Array, Array]:
        """Return the (d,) means and standard deviations of the features, in the caller's units."""
        mean, variances = self.compute_moments(full=False)
        return mean / self.scaling.scale, np.sqrt(variances[0]) / self.scaling.scale

    @abstractmethod
    def sum_by_nearest(self, centers: Array) -> tuple[Array, float]:
        """Return the (k, d + 1) `sum_by_label` with nearest-center labels, and the objective.

        `centers` are the anchors.
        """

    @abstractmethod
    def sample_rows(self, plan: SamplingPlan) -> tuple[Array, Array]: ...

    @abstractmethod
    def get_max_weight_row(self) -> Array:
        """Return a (1, d) row of maximum weight: an anchor that is never a zero-weight outlier."""

    @abstractmethod
    def take_rows(self, indices: Array | Sequence[int]) -> Array:
        """Return the rows at `indices`, in the dtype of centers."""

    @abstractmethod
    def find_farthest_rows(self, centers: Array, max_rows: int) -> list[Array]:
        """Return (1, d) rows of positive weight by farthest-first traversal from `centers`."""

    @abstractmethod
    def map_rows(self, task: Callable[[Any, int], Array]) -> Array:
        """Return the per-row values that ``task(chunk, start)`` computes for each chunk.

        `chunk` is an `ArrayDataset` of consecutive rows, and `start` is its first row's index.
        """

    @abstractmethod
    def collect_chunks(self, task: Callable[..., Any], *per_row_arrays: Array) -> list[Any]:
        """Return ``task(chunk, start, *values)`` for each chunk.

        `values` are the slices of `per_row_arrays` for the chunk.
        """

    @abstractmethod
    def sum_weighted(self, values: Array) -> float:
        """Return the weighted sum of per-row `values`."""

    @abstractmethod
    def export_labels(self, labels: Array) -> Array:
        """Convert per-row `labels` to the caller's array type and device."""

    @abstractmethod
    def to_widest_float(self) -> Self:
        """Return the same rows, with distances computed in the widest float dtype."""

    @abstractmethod
    def to_euclidean(self) -> Self:
        """Return the same values, with the squared Euclidean distance as their metric."""

    @abstractmethod
    def attach_norm_factors(self, norm_factors: Array | None) -> Self:
        """Return the same rows, measured with Gustafson-Kessel's (k, d, d) `norm_factors`."""

    @abstractmethod
    def whiten_rows(self, whitening: Whitening) -> Self: ...

    @abstractmethod
    def find_nearest(self, centers: Array) -> tuple[Array, Array]: ...

    @abstractmethod
    def sum_by_label(self, labels: Array, anchors: Array) -> Array: ...

    @abstractmethod
    def create_assignment(self, k: int) -> Assignment: ...

    @abstractmethod
    def compute_cluster_costs(self, centers: Array) -> Array: ...

    @abstractmethod
    def compute_fuzzy_stats(self, centers: Array, m: float) -> FuzzyStats: ...

    @abstractmethod
    def compute_mixture_stats(self, components: MixtureComponents) -> MixtureStats: ...

    @abstractmethod
    def predict_components(self, components: MixtureComponents) -> tuple[Array, Array]: ...
