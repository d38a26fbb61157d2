"""The argument and result types of the primitives. The portable forms are the reference.

Shapes use n rows, d features and k centers. A distance to a center is the sum of `RowBlock.term`
over the features, so it is usually squared. Labels are int32 unless stated, and ties go to
the lowest index. A mass is a sum of weights. The objective of a hard partition is the weighted sum
of the distances from the rows to their centers.

Only arrays whose size grows with n are on the block's device. Centers and other parameters are
NumPy arrays, which a primitive uploads; centers have the block's float dtype. Statistics that are
returned as a named tuple are on the host, in float64, and are fetched in one transfer. Sums that
are returned as a single array stay on the device.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np

from xpcluster.arrays.context import Array, ArrayContext, DType, get_context
from xpcluster.formulas.linkage import LinkageMethod
from xpcluster.formulas.metrics import Formula, MetricFormula, squared_difference
from xpcluster.kernels.merging import ActiveClusters, MergeLoop, NeighborSearch

#: The column slice of a `TileFunction` must start at a multiple of this. The row slice should too.
TILE_ALIGNMENT = 96

#: (task, slices) -> ``[task(s) for s in slices]``, possibly computed on several threads.
SliceMapper: TypeAlias = Callable[[Callable[[slice], Any], Sequence[slice]], list[Any]]


def map_slices_serially(task: Callable[[slice], Any], slices: Sequence[slice]) -> list[Any]:
    return [task(row_slice) for row_slice in slices]


class RowBlock(NamedTuple):
    """Weighted rows in memory, and the definition of their distance to a center."""

    #: (n, d), C order: floats, or 8- and 16-bit pixels in their storage dtype.
    data: Array
    #: (n,) of `dtype`, at most 1; or None for unit weights.
    weights: Array | None
    #: The float dtype in which distances are computed.
    dtype: DType
    context: ArrayContext
    #: The per-feature term of a distance.
    term: Formula = squared_difference
    #: Whether the rows have unit length, so that cluster means must be normalized too.
    on_sphere: bool = False
    #: (k, d, d): a matrix per center that multiplies ``row - center``. Portable forms only.
    norm_factors: Array | None = None

    @property
    def host_dtype(self) -> Any:
        """`dtype` as a NumPy scalar type."""
        return np.float32 if self.dtype == self.context.xp.float32 else np.float64

    @property
    def is_euclidean(self) -> bool:
        return self.term is squared_difference and self.norm_factors is None


class Operand(NamedTuple):
    """The points that form the rows, or the columns, of a distance matrix."""

    #: (n, d) floats, C order.
    data: Array
    #: (n,): the size of the set that each point represents. Only the Jaccard metric uses it.
    set_sizes: Array
    #: (n, d): `data` minus an origin that both operands share. None unless the problem uses GEMM.
    centered: Array = None
    #: (n,): the squared norms of `centered`, or None.
    squared_norms: Array = None


class DistanceProblem(NamedTuple):
    """The inputs of a distance matrix between `x` and `y`. See `formulas.metrics`."""

    x: Operand
    y: Operand
    metric: MetricFormula
    #: (d,) feature weights, of the data's dtype; or None.
    weights: Array | None
    #: The Minkowski exponent, or the divisor of the Hamming distance.
    p: float
    #: The reciprocal of the factor by which the data was scaled.
    inverse_scale: float
    #: The dtype of the result and of the matrix product. The data's dtype may be wider.
    dtype: DType
    context: ArrayContext
    #: Whether k-d tree pruning is valid for the metric: see `MetricSpec.supports_kdtree`.
    supports_kdtree: bool

    @property
    def is_sum_of_squares(self) -> bool:
        return self.metric.term is squared_difference and self.weights is None

    @property
    def uses_gemm(self) -> bool:
        return self.x.centered is not None


#: (row_slice, column_slice) -> that tile of a distance matrix, as a new array.
TileFunction: TypeAlias = Callable[[slice, slice], Array]


class LloydStats(NamedTuple):
    """The result of a Lloyd step."""

    #: (k, d), of the centers' dtype: each cluster's mean, or any finite value if it is empty.
    means: Array
    #: (k,): each cluster's total weight; exactly 0 if it is empty.
    masses: Array
    objective: float
    #: The number of rows of positive weight whose label changed.
    n_reassigned: float
    min_mass: float
    #: The sum of the squared distances from the centers to the means.
    shift: float
    #: The decrease in the objective if the centers move to the means: the sum of each cluster's
    #: mass times its term of `shift`.
    objective_decrease: float


class LloydBatch(NamedTuple):
    """The final state of several Lloyd runs on the same rows."""

    #: (n_runs, k, d).
    centers: Array
    #: (n_runs,).
    objectives: Array
    #: (n_runs, k).
    masses: Array
    #: (n_runs, k, 2), as from `Primitives.compute_cluster_costs`. They are 0 for a run whose
    #: objective is not below the target objective.
    costs: Array

    @classmethod
    def allocate(cls, initial_centers: Array) -> "LloydBatch":
        """Copy the (n_runs, k, d) `initial_centers`, and fill the other fields with 0."""
        n_runs, k, _ = initial_centers.shape
        return cls(
            initial_centers.copy(),
            np.zeros(n_runs),
            np.zeros((n_runs, k)),
            np.zeros((n_runs, k, 2)),
        )


class LabeledRows(NamedTuple):
    #: (n,), of any integer dtype, on the device.
    labels: Array
    #: (k, d + 1): `Primitives.sum_by_label` with the centers as anchors. None unless requested.
    sums: Array
    objective: float


class FuzzyStats(NamedTuple):
    """Sums over the rows, with ``w = weight * membership ** m`` for each row and center."""

    #: (k, d + 1): the sums of ``w * (row - center)``, and of ``w`` in the last column.
    sums: Array
    objective: float
    #: The sum of ``weight * membership ** 2``.
    squared_membership_sum: float
    #: (k, d, d), if the block has `norm_factors`: the sums of ``w * outer(offset, offset)``,
    #: where ``offset = row - center``.
    moments: Array | None = None


class MixtureComponents(NamedTuple):
    """A Gaussian mixture, as float64 host arrays. It is evaluated in the widest float dtype."""

    #: (k, d).
    centers: Array
    #: The factors that whiten ``row - center``: (k, d, d) upper triangles, or (k, 1, d) diagonals.
    factors: Array
    #: (k,): the log of each component's proportion times its density at its center.
    log_constants: Array

    @property
    def is_diagonal(self) -> bool:
        return bool(self.factors.shape[1] == 1)


class MixtureStats(NamedTuple):
    """Host arrays of sums over the rows, with ``w = weight * responsibility``."""

    #: (k,): the sums of ``w``.
    masses: Array
    #: (k, d): the sums of ``w * offset``, where ``offset = row - center``.
    sums: Array
    #: The sums of ``w * outer(offset, offset)``, in the shape of `MixtureComponents.factors`.
    moments: Array
    log_likelihood: float


class ColorCounts(NamedTuple):
    """The histogram of an image's distinct colors."""

    #: (n_colors,) int32, ascending. See `formulas.color_keys`.
    keys: Array
    #: (n_colors, n_channels) uint8.
    colors: Array
    #: (n_colors,), all positive: the number of pixels, or the sum of their opacities.
    counts: Array


class ColorCells(NamedTuple):
    """Groups of colors whose keys share a bit prefix. Each group lies in one box of color space."""

    #: (n_cells,) ascending: the key of each cell's first color.
    keys: Array
    #: (n_cells, d): the weighted mean of each cell's rows.
    means: Array
    #: (n_cells,).
    masses: Array


#: Maps a slice of the flattened pixels to (n, k) memberships, which are 0 for excluded pixels.
MembershipFunction: TypeAlias = Callable[[slice], Array]


@dataclass(frozen=True)
class MembershipTable:
    """A `MembershipFunction` whose values are stored once per color, on the device."""

    #: (n_colors, k).
    memberships: Array
    #: (n,) int32: each pixel's row of `memberships`.
    indices: Array

    def __call__(self, pixel_slice: slice) -> Array:
        return get_context(self.indices).xp.take(
            self.memberships, self.indices[pixel_slice], axis=0
        )


class FeatureInputs(NamedTuple):
    """The colors and positions of pixels, which become the columns of their features."""

    #: (n, c), of any real dtype.
    colors: Array
    #: (2, c) on the host: the offsets and scales of `formulas.features`. None keeps the colors.
    standardization: Array | None
    #: (n, n_axes) floats, which are multiplied by `position_weight`; or None.
    positions: Array | None
    position_weight: float
    #: The float dtype of the features.
    dtype: DType

    @property
    def result_shape(self) -> tuple[int, int]:
        n_axes = 0 if self.positions is None else self.positions.shape[1]
        return self.colors.shape[0], self.colors.shape[1] + n_axes


class RowUniforms(NamedTuple):
    """Pairwise independent uniform variates, one per row, from O(sqrt(n)) draws on the host.

    A row's variate depends only on its index, and not on how the dataset is chunked.
    """

    #: (n_buckets,): one variate per bucket of consecutive rows.
    bucket_uniforms: Array
    #: (bucket_size,): one variate per row offset within a bucket. The size is a power of 2.
    offset_uniforms: Array


class SamplingPlan(NamedTuple):
    """The parameters of importance sampling, which includes each row independently.

    With c as a row's nearest center, the row's inclusion probability is
    ``weight * (cluster_rates[c] + distance(row, c) / distance_scale)``, capped at 1.
    """

    #: (k, d).
    centers: Array
    #: (k,).
    cluster_rates: Array
    distance_scale: float
    uniforms: RowUniforms
    #: The expected number of sampled rows.
    expected_size: int


class Assignment(Protocol):
    """The assignment of rows to their nearest centers, across the steps of one Lloyd run."""

    #: (n,), of any integer dtype, after the first `update`.
    labels: Array

    def update(self, centers: Array) -> LloydStats:
        """Reassign the rows to (k, d) `centers`.

        The means may carry rounding error accumulated in earlier steps.
        """

    def compute_exact_means(self) -> Array:
        """Return the (k, d) means of the current labels, without accumulated rounding error."""


class Seeding(Protocol):
    """The state of k-means++.

    A row's potential is its weight times its distance to the nearest seed. A bucket is a run of
    consecutive rows: a draw selects a bucket first, and then a row in it.
    """

    #: Each row's potential, zero-padded and reshaped to (n_buckets, bucket_size).
    row_potentials: Array

    def compute_potentials(self, candidates: Array) -> Array:
        """Return the (n_candidates, n_buckets) sums of potentials if each candidate were added."""

    def add_seed(self, candidate_index: int) -> None:
        """Add a seed, by its index among the candidates of the last `compute_potentials` call."""


class Neighborhoods(Protocol):
    """Radius queries for DBSCAN that never store neighbor lists. All arrays are on the host."""

    #: (n,): the original index of each reordered row. The methods' arrays use the new order.
    order: Array

    def find_core_rows(self, weights: Array, weight_threshold: float) -> Array:
        """Return the (n,) mask of rows whose neighbors' weights sum to at least `weight_threshold`.

        A row is its own neighbor.
        """

    def connect_core_rows(self, is_core: Array) -> Array:
        """Return (n,) parents, as in `host.union_find`, that join neighboring core rows."""

    def find_nearest_core(self, is_core: Array) -> Array:
        """Return the (n,) index of each row's nearest core row within the radius, or -1.

        A core row maps to itself. Of equidistant core rows, the one with the smallest coordinates
        is selected.
        """


@dataclass(frozen=True)
class Primitives:
    """One backend's implementation of every operation over rows that the algorithms need."""

    map_slices: SliceMapper
    #: (context, floats) -> the maximum absolute value; infinity if any value is not finite.
    compute_max_abs: Callable[[ArrayContext, Array], float]
    #: (context, (n, d) array in that context, dtype) -> the array in that dtype and in C order.
    convert_to_c_order: Callable[[ArrayContext, Array, DType], Array]
    create_tile_function: Callable[[DistanceProblem], TileFunction]
    #: (block, centers) -> (n, k) distances.
    compute_distances: Callable[[RowBlock, Array], Array]
    #: (block, centers) -> labels and distances, each (n,).
    find_nearest: Callable[[RowBlock, Array], tuple[Array, Array]]
    #: (block, centers, whether the sums are needed).
    label_rows: Callable[[RowBlock, Array, bool], LabeledRows]
    #: (block, (n_runs, k, d) initial centers, relative tolerance, target objective) -> the results
    #: of Lloyd runs that follow `formulas.lloyd`. An empty cluster keeps its center. None means
    #: that the caller should use `portable.lloyd_batch`, the reference implementation.
    run_lloyd_batch: Callable[[RowBlock, Array, float, float], LloydBatch | None]
    #: (block, plan, index of the block's first row) -> the (n_sampled, d) sampled rows, and their
    #: (n_sampled,) weights divided by their probabilities, on the host.
    sample_rows: Callable[[RowBlock, SamplingPlan, int], tuple[Array, Array]]
    #: (weighted block, (n,) ascending color keys, max_cell_boundaries) -> the cells of the
    #: longest key prefix that gives at most ``max_cell_boundaries + 1`` cells.
    merge_color_cells: Callable[[RowBlock, Array, int], ColorCells]
    #: (block, k).
    create_assignment: Callable[[RowBlock, int], Assignment]
    #: (block, labels, (k, d) anchors) -> (k, d + 1) sums of ``weight * (row - anchor)``, and of
    #: ``weight`` in the last column.
    sum_by_label: Callable[[RowBlock, Array, Array], Array]
    #: (block, centers) -> (k, 2): each cluster's weighted sum of distances to its center, and the
    #: increase in that sum if its rows are reassigned to their second nearest centers.
    compute_cluster_costs: Callable[[RowBlock, Array], Array]
    #: (block, (d, n) argsort of each feature, labels, (k,) masses) -> (2, k, d) lower and upper
    #: weighted medians: the smallest values at which the cumulative weight reaches (lower) and
    #: exceeds (upper) half of the cluster's mass.
    find_median_bounds: Callable[[RowBlock, Array, Array, Array], Array]
    #: (block, initial row potentials).
    create_seeding: Callable[[RowBlock, Array], Seeding]
    #: (block, centers, m).
    compute_fuzzy_stats: Callable[[RowBlock, Array, float], FuzzyStats]
    #: (block, centers, m) -> (n, k) memberships.
    compute_memberships: Callable[[RowBlock, Array, float], Array]
    compute_mixture_stats: Callable[[RowBlock, MixtureComponents], MixtureStats]
    #: (block, components) -> each row's most probable component and log density, each (n,).
    predict_components: Callable[[RowBlock, MixtureComponents], tuple[Array, Array]]
    #: (block, components) -> (n, k) responsibilities.
    compute_responsibilities: Callable[[RowBlock, MixtureComponents], Array]
    #: ((n, n_channels) uint8 pixels, (n,) uint8 opacity or None).
    count_colors: Callable[[Array, Array | None], ColorCounts]
    #: (pixels, keys, one value per key) -> (n,) values; unspecified for a color not in `keys`.
    look_up_by_color: Callable[[Array, Array, Array], Array]
    #: ((k, c) palette, (n,) labels of any integer dtype) -> the (n, c) colors of the labels.
    look_up_palette: Callable[[Array, Array], Array]
    assemble_features: Callable[[FeatureInputs], Array]

    # The next three primitives map 2-D or 3-D labels, of any integer dtype, to new labels of that
    # shape and dtype. Excluded pixels have the label k, and keep it. Image edges truncate a window.
    #: (labels, a permutation of the k clusters, odd width) -> the most frequent label in each
    #: window. Of equally frequent labels, the center pixel's label is preferred, and then the
    #: label that is first in the permutation.
    smooth_by_vote: Callable[[Array, list[int], int], Array]
    #: (labels, k, odd width, memberships) -> the cluster with the largest sum of memberships in
    #: each window.
    smooth_by_memberships: Callable[[Array, int, int, MembershipFunction], Array]
    #: (labels, k, min_size). `host.regions` is the reference implementation.
    merge_small_regions: Callable[[Array, int, int], Array]

    # The next four primitives return None if the caller should scan distance tiles instead.
    #: (problem) -> the index of each row's nearest column and the distance to it, each (n,).
    find_nearest_in_tree: Callable[[DistanceProblem], tuple[Array, Array] | None]
    #: ((n, d) points, a metric without feature weights or `uses_power`). The search does not
    #: apply `MetricFormula.finalize`, so Euclidean distances are squared.
    create_point_search: Callable[[Array, MetricFormula], NeighborSearch | None]
    #: (a square or condensed distance matrix, n).
    create_matrix_search: Callable[[Array, int], NeighborSearch | None]
    #: (a problem whose `x` is its `y`, the caller's coordinates, radius, a progress callback that
    #: receives each completed fraction of a pass).
    create_neighborhoods: Callable[
        [DistanceProblem, Array, float, Callable[[float], object]], Neighborhoods | None
    ]

    #: (context, (n, n) costs, (n,) sizes, method).
    create_matrix_clusters: Callable[[ArrayContext, Array, Array, LinkageMethod], ActiveClusters]
    #: (context, (n, d) centers, (n,) sizes, method).
    create_center_merge_loop: Callable[[ArrayContext, Array, Array, LinkageMethod], MergeLoop]
    #: Whether cost matrices are merged in place, and sequential merges run as compiled loops.
    merges_on_host: bool = False
    #: Up to this many centers, labeling each pixel directly is faster than counting colors first.
    max_direct_centers: int = 0
