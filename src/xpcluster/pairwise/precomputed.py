"""A distance matrix that the caller has computed, in square or condensed form."""

import copy
import math
from typing import Any

from xpcluster.arrays.context import HOST, Array, get_context
from xpcluster.arrays.dispatch import select_compute_context
from xpcluster.arrays.validation import as_numeric_array, build_element_error, get_result_dtype
from xpcluster.exceptions import ParameterValueError
from xpcluster.formulas.condensed import get_condensed_index
from xpcluster.pairwise.base import Distances
from xpcluster.preprocessing.magnitude import check_max_abs

#: The tolerance for asymmetry, a nonzero diagonal and negative values, relative to the maximum
#: distance. It allows for the rounding error of matrices that other libraries compute.
ROUNDING_TOLERANCE = 2e-3


class PrecomputedDistances(Distances):
    """A validated (n, n) or (n (n - 1) / 2,) array. Distances come from its upper triangle."""

    def __init__(self, X: Any, *, use_widest_float: bool) -> None:
        X = as_numeric_array(X, "X")
        input_context, shape = get_context(X), tuple(X.shape)
        context = select_compute_context(input_context)
        n = shape[0] if len(shape) == 2 else (1 + math.isqrt(1 + 8 * math.prod(shape))) // 2
        if shape not in ((n, n), (n * (n - 1) // 2,)):
            raise ParameterValueError(
                "X",
                "must be a square matrix or a vector of n (n - 1) / 2 distances with "
                f"metric='precomputed', got shape {shape}",
            )
        super().__init__(
            input_context,
            context,
            context.widest_float if use_widest_float else get_result_dtype(X, context),
            (n, n),
        )
        self.values, self._n_original_rows = context.transfer(X, get_result_dtype(X, context)), n
        # A submatrix shares `values`, and indexes it with `_row_indices` and `_column_indices`.
        self._row_indices = self._column_indices = self._all_indices = context.xp.arange(
            n, device=context.device
        )
        max_abs = check_max_abs(self.values, "X")
        min_value = float(context.xp.min(self.values)) if n > 1 else 0.0
        if min_value < -ROUNDING_TOLERANCE * max_abs:
            description = f"has a negative distance, {min_value:g},"
            raise build_element_error("X", description, self.values == min_value)
        for band in self.split_bands(n, n) if len(shape) == 2 else ():
            self._check_symmetry_and_diagonal(band, ROUNDING_TOLERANCE * max_abs)

    @property
    def is_full_matrix(self) -> bool:
        """Whether this is the caller's matrix, not a submatrix of it."""
        return self._row_indices is self._all_indices is self._column_indices

    def _check_symmetry_and_diagonal(self, band: slice, tolerance: float) -> None:
        xp, n = self.context.xp, self.shape[0]
        upper, lower = self.values[band, band.start : n], self.values[band.start : n, band].T
        # `triu` zeroes the diagonal of `lower`, so the diagonal of `upper` is compared with 0.
        is_invalid = xp.abs(upper - xp.triu(lower, k=1)) > tolerance
        if bool(xp.any(xp.triu(is_invalid))):
            row, column = (
                int(indices[0]) + band.start for indices in xp.nonzero(xp.triu(is_invalid))
            )
            suffix = " is not 0" if row == column else f" differs from X[{column}, {row}]"
            raise ParameterValueError(
                "X", "is not a distance matrix: the value", row, column, suffix
            )

    def take_submatrix(self, rows: Array | None, columns: Array | None) -> "PrecomputedDistances":
        submatrix: PrecomputedDistances = copy.copy(self)
        take = self.context.xp.take
        submatrix._row_indices = (
            self._row_indices if rows is None else take(self._row_indices, rows)
        )
        submatrix._column_indices = (
            self._column_indices if columns is None else take(self._column_indices, columns)
        )
        submatrix.shape = submatrix._row_indices.shape[0], submatrix._column_indices.shape[0]
        return submatrix

    def compute_upper_band(self, band: slice) -> Array:
        n = self._n_original_rows
        if self.context is not HOST or not self.is_full_matrix:
            return super().compute_upper_band(band)
        # On the host, copying one slice per row is much faster than gathering by index.
        out = self.context.xp.zeros((band.stop - band.start, n - band.start), self.dtype)
        for i in range(band.start, band.stop):
            condensed_start = get_condensed_index(i, i + 1, n)
            source_index = (
                (i, slice(i + 1, n))
                if self.values.ndim == 2
                else slice(condensed_start, condensed_start + n - i - 1)
            )
            out[i - band.start, i + 1 - band.start :] = self.values[source_index]
        return out.clip(min=0, out=out)

    def compute_tile(self, rows: slice, columns: slice) -> Array:
        context = self.context
        xp = self.context.xp
        n = self._n_original_rows
        j = self._column_indices[columns]
        shape = rows.stop - rows.start, columns.stop - columns.start
        out = xp.zeros(shape, dtype=self.dtype, device=context.device)
        for chunk in context.split_rows(shape[0] if n > 1 else 0, shape[1]):
            i = self._row_indices[rows][chunk][:, None]
            min_index, max_index = xp.minimum(i, j), xp.maximum(i, j)
            if self.values.ndim == 2:
                block = self.values[min_index, max_index]
            else:
                condensed_indices = xp.where(
                    i == j, 0, get_condensed_index(min_index, max_index, n)
                )
                block = xp.reshape(
                    xp.take(self.values, xp.reshape(condensed_indices, (-1,))),
                    condensed_indices.shape,
                )
            block = xp.where((i == j) | (block < 0), 0.0, block)
            out = context.set_item(out, (chunk, ...), context.transfer(block, self.dtype))
        return out
