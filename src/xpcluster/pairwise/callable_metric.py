"""Distance matrices computed by a Python function of two blocks of rows."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from xpcluster.arrays.context import Array, ArrayContext
from xpcluster.arrays.validation import as_numeric_array
from xpcluster.exceptions import ParameterTypeError, ParameterValueError
from xpcluster.kernels.portable import PORTABLE
from xpcluster.pairwise.base import Distances

#: Bounds the size of a (rows, columns, features) temporary array in the metric function.
_MAX_ELEMENTS_PER_CALL = 2**22


class CallableDistances(Distances):
    """The distances of `function`, which maps (a, d) and (b, d) rows to (a, b) distances.

    `matrices` is [X, Y], or [X] for a self-distance matrix, whose diagonal is set to 0.
    """

    def __init__(
        self,
        input_context: ArrayContext,
        context: ArrayContext,
        matrices: Sequence[Array],
        function: Callable[..., Any],
    ) -> None:
        shape = matrices[0].shape[0], matrices[-1].shape[0]
        super().__init__(input_context, context, matrices[0].dtype, shape)
        self._matrices, self._function = matrices, function
        self._is_self_distance = len(matrices) == 1
        #: For each of `matrices`, the indices of its rows in the caller's X or Y.
        self._original_indices = [
            context.xp.arange(x.shape[0], device=context.device) for x in matrices
        ]
        self.coordinates = matrices[0]
        self.map_slices = PORTABLE.map_slices  # The function may not be thread-safe.

    def compute_tile(self, rows: slice, columns: slice) -> Array:
        context, xp = self.context, self.context.xp
        x, y = self._matrices[0][rows, :], self._matrices[-1][columns, :]
        out = xp.empty((x.shape[0], y.shape[0]), dtype=self.dtype, device=context.device)
        rows_per_call = max(math.isqrt(_MAX_ELEMENTS_PER_CALL // x.shape[1]), 1)
        for i in range(0, x.shape[0], rows_per_call):
            for j in range(0, y.shape[0], rows_per_call):
                row_slice = slice(i, min(i + rows_per_call, x.shape[0]))
                column_slice = slice(j, min(j + rows_per_call, y.shape[0]))
                block = self._compute_block(
                    x[row_slice, :], y[column_slice, :], rows.start + i, columns.start + j
                )
                out = context.set_item(out, (row_slice, column_slice), block)
        return out

    def take_submatrix(self, rows: Array | None, columns: Array | None) -> "CallableDistances":
        def take_rows(arrays: Sequence[Array]) -> list[Array]:
            selections = zip((arrays[0], arrays[-1]), (rows, columns), strict=True)
            return [
                x if indices is None else self.context.xp.take(x, indices, axis=0)
                for x, indices in selections
            ]

        submatrix = CallableDistances(
            self.input_context, self.context, take_rows(self._matrices), self._function
        )
        submatrix._original_indices = take_rows(self._original_indices)
        submatrix._is_self_distance = self._is_self_distance
        return submatrix

    def _compute_block(self, x: Array, y: Array, row_start: int, column_start: int) -> Array:
        context, xp, shape = self.context, self.context.xp, (x.shape[0], y.shape[0])
        input_description = f"two blocks of rows with shapes {tuple(x.shape)} and {tuple(y.shape)}"
        try:
            result = self._function(x, y)
        except (ValueError, TypeError) as error:
            error_type = ParameterTypeError if isinstance(error, TypeError) else ParameterValueError
            raise error_type(
                "metric", f"was called with {input_description}, and failed: {error}"
            ) from error
        block = context.transfer(as_numeric_array(result, "the metric's result"), self.dtype)
        if tuple(block.shape) != shape:
            raise ParameterValueError(
                "metric",
                f"must return {shape} distances for {input_description}, got {tuple(block.shape)}",
            )
        row_indices = self._original_indices[0][row_start : row_start + shape[0]]
        column_indices = self._original_indices[-1][column_start : column_start + shape[1]]
        if self._is_self_distance:
            block = xp.where(row_indices[:, None] == column_indices, 0.0, block)
        if bool(xp.any(xp.isnan(block))):
            row, column = (int(indices[0]) for indices in xp.nonzero(xp.isnan(block)))
            raise ParameterValueError(
                "metric",
                f"returned NaN for rows {int(row_indices[row])} and {int(column_indices[column])}",
            )
        return block
