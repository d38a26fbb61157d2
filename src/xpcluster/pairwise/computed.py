"""Distance matrices that the kernels compute from a metric's formula."""

from functools import cached_property

from xpcluster.arrays.context import Array, ArrayContext
from xpcluster.formulas.metrics import JACCARD, MANHATTAN
from xpcluster.kernels.contracts import DistanceProblem, Operand, RowBlock, TileFunction
from xpcluster.kernels.portable.products import MAX_DIRECT_PAIRWISE_FEATURES, SUMMATION_BLOCK_SIZE
from xpcluster.pairwise.base import Distances
from xpcluster.pairwise.problem import MAX_ROWS_WITHOUT_GEMM, prepare_gemm

#: A matrix with at most `MAX_ROWS_WITHOUT_GEMM` rows and at least this many columns is computed
#: as its transpose.
_MIN_COLUMNS_TO_TRANSPOSE = 2048


class MetricDistances(Distances):
    """The distance matrix of a `DistanceProblem`."""

    def __init__(
        self, input_context: ArrayContext, problem: DistanceProblem, coordinates: Array = None
    ) -> None:
        shape = problem.x.data.shape[0], problem.y.data.shape[0]
        super().__init__(input_context, problem.context, problem.dtype, shape)
        self.problem, self.coordinates = problem, coordinates
        has_few_features = problem.x.data.shape[1] <= MAX_DIRECT_PAIRWISE_FEATURES
        self.is_recomputing_faster_than_mirroring = (
            has_few_features and not problem.metric.uses_power
        )

    @property
    def is_euclidean_based(self) -> bool:
        """Whether the distance is a function of the squared Euclidean distance alone."""
        return self.problem.is_sum_of_squares and self.problem.metric is not JACCARD

    @property
    def _is_transpose_faster(self) -> bool:
        # With so few rows, packing Y into panels costs more than computing the distances.
        return self.shape[0] <= MAX_ROWS_WITHOUT_GEMM and self.shape[1] >= _MIN_COLUMNS_TO_TRANSPOSE

    @cached_property
    def _tile_function(self) -> TileFunction:
        return self.primitives.create_tile_function(prepare_gemm(self.problem))

    def split_bands(self, length: int, elements_per_index: int) -> list[slice]:
        # Evaluate the cached property now, so that each band's thread does not evaluate it again.
        self._tile_function  # noqa: B018
        return super().split_bands(length, elements_per_index)

    def compute_tile(self, rows: slice, columns: slice) -> Array:
        return self._tile_function(rows, columns)

    def compute_matrix(self) -> Array:
        if not self._is_transpose_faster:
            return super().compute_matrix()
        transposed = MetricDistances(
            self.input_context, self.problem._replace(x=self.problem.y, y=self.problem.x)
        )
        return self.context.make_contiguous(transposed.compute_matrix().T)

    def find_nearest(self) -> tuple[Array, Array]:
        problem, metric, xp = self.problem, self.problem.metric, self.context.xp
        if tree_result := self.primitives.find_nearest_in_tree(problem):
            return tree_result
        # Compare distances in the data's dtype, because the result's dtype could overflow.
        widened_problem = problem._replace(dtype=problem.x.data.dtype)
        if self._is_transpose_faster and problem.inverse_scale == 1:
            matrix = MetricDistances(self.input_context, widened_problem).compute_matrix()
            return xp.argmin(matrix, axis=1), xp.min(matrix, axis=1)
        # `primitives.find_nearest` allocates no tile. It uses blocked summation only for squared
        # differences, so other metrics need ``n_features <= SUMMATION_BLOCK_SIZE`` for accuracy.
        fits_summation_block = problem.x.data.shape[1] <= SUMMATION_BLOCK_SIZE
        is_low_dimensional_manhattan = (
            metric is MANHATTAN and problem.weights is None and fits_summation_block
        )
        if not self.is_euclidean_based and not is_low_dimensional_manhattan:
            return Distances.find_nearest(MetricDistances(self.input_context, widened_problem))
        block = RowBlock(problem.x.data, None, problem.x.data.dtype, self.context, metric.term)
        # `overlap` gives all column slices one width. A narrower last slice could select a kernel
        # that rounds differently, so that duplicate rows of Y would get different distances.
        indices, term_sums = self._search_all_columns(
            lambda columns: self.primitives.find_nearest(block, problem.y.data[columns, :]),
            overlap=True,
        )
        return indices, metric.finalize(xp)(term_sums, 0, problem.p, problem.inverse_scale)

    def take_submatrix(self, rows: Array | None, columns: Array | None) -> "MetricDistances":
        def take_rows(operand: Operand, indices: Array | None) -> Operand:
            if indices is None:
                return operand
            take = self.context.xp.take
            return Operand(
                data=take(operand.data, indices, axis=0),
                set_sizes=take(operand.set_sizes, indices, axis=0),
            )

        x = take_rows(self.problem.x, rows)
        y = x if rows is columns else take_rows(self.problem.y, columns)
        return MetricDistances(self.input_context, self.problem._replace(x=x, y=y))

    def drop_inverse_scale(self) -> "MetricDistances":
        """Return these distances up to a constant factor, with ``inverse_scale=1``.

        They are in the units of the scaled data, where they cannot overflow.
        """
        problem = self.problem
        return MetricDistances(
            self.input_context, problem._replace(inverse_scale=1.0, dtype=problem.x.data.dtype)
        )
