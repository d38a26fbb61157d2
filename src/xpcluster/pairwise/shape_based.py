"""The shape-based distance: 1 minus the maximum cross-correlation of z-normalized time series."""

from functools import cached_property
from typing import Self

from xpcluster.arrays.context import Array, ArrayContext
from xpcluster.kernels import select_primitives
from xpcluster.preprocessing.chunking import map_row_chunks

#: A distance of at most this many machine epsilons is set to 0.
_TOLERANCE_IN_EPS = 64


def compute_shape_distances(context: ArrayContext, x: Array, y: Array) -> Array:
    """Return the (a, b) shape-based distances between the series `x` (a, d) and `y` (b, d)."""
    series, references = (
        SeriesSpectra(context, normalize_series(context, rows)) for rows in (x, y)
    )
    tiles = select_primitives(context).map_slices(
        lambda chunk: series.cross_correlate(chunk, references)[0], series.split_chunks(references)
    )
    return context.xp.concat(tiles)


def normalize_series(context: ArrayContext, rows: Array) -> Array:
    """Return (n, d) `rows` with mean 0 and norm 1, in the widest dtype. Constant rows give 0."""
    xp = context.xp

    def divide_safely(rows: Array, divisors: Array) -> Array:
        return rows / xp.where(divisors > 0, divisors, 1.0)

    def normalize_chunk(rows: Array) -> Array:
        # Halve the values, so that their differences cannot overflow.
        halved_rows = context.transfer(rows, context.widest_float) / 2
        rows = halved_rows - halved_rows[:, :1]
        rows = divide_safely(rows, xp.max(xp.abs(rows), axis=1, keepdims=True))
        rows -= xp.mean(rows, axis=1, keepdims=True)
        return divide_safely(rows, xp.sqrt(context.compute_squared_norms(rows))[:, None])

    return map_row_chunks(context, rows, normalize_chunk, context.widest_float)


class SeriesSpectra:
    """The (n_series, length) `values` from `normalize_series`, with their Fourier transforms."""

    def __init__(self, context: ArrayContext, values: Array) -> None:
        self.context, self.values, (self.n_series, self.length) = context, values, values.shape
        self._fft_length = _choose_fft_length(2 * self.length - 1)
        self._spectra = context.xp.fft.rfft(values, n=self._fft_length, axis=1)
        self._is_constant = context.compute_squared_norms(values) == 0

    def split_chunks(self, references: Self) -> list[slice]:
        """Return row slices that bound the size of the correlations with all of `references`."""
        return list(self.context.split_rows(self.n_series, references.n_series * self._fft_length))

    def cross_correlate(self, chunk: slice, references: Self) -> tuple[Array, Array]:
        """Compare the m series in `chunk` with the r `references`.

        Return the (m, r) distances and the (m, r, fft_length) correlations at each lag.
        """
        xp = self.context.xp
        products = self._spectra[chunk, None, :] * references._conjugate_spectra
        correlations = xp.fft.irfft(products, n=self._fft_length, axis=2)
        distances = 1 - xp.max(correlations, axis=2)
        is_same_shape = distances <= _TOLERANCE_IN_EPS * xp.finfo(distances.dtype).eps
        is_same_shape |= self._is_constant[chunk][:, None] & references._is_constant
        return xp.where(is_same_shape, 0.0, distances), correlations

    def find_nearest(self, references: Self) -> tuple[Array, Array, Array]:
        """Return the (n_series,) indices, distances and lags of the nearest `references`."""
        context, xp = self.context, self.context.xp

        def search_chunk(chunk: slice) -> tuple[Array, Array, Array]:
            distances, correlations = self.cross_correlate(chunk, references)
            nearest_indices = xp.argmin(distances, axis=1)
            row_offsets = (
                xp.arange(nearest_indices.shape[0], device=context.device) * references.n_series
            )
            nearest_correlations = xp.take(
                xp.reshape(correlations, (-1, self._fft_length)),
                row_offsets + nearest_indices,
                axis=0,
            )
            lags = xp.argmax(nearest_correlations, axis=1)
            lags = xp.where(lags < self.length, lags, lags - self._fft_length)
            return nearest_indices, xp.min(distances, axis=1), lags

        chunk_results = select_primitives(context).map_slices(
            search_chunk, self.split_chunks(references)
        )
        indices, distances, lags = (
            xp.concat(arrays) for arrays in zip(*chunk_results, strict=True)
        )
        return indices, distances, lags

    def align_series(self, rows: Array, lags: Array) -> Array:
        """Return ``values[rows]`` (m, length), shifted left by `lags`, zero-padded and centered."""
        xp = self.context.xp
        time_indices = xp.arange(self.length, device=self.context.device) + lags[:, None]
        is_in_range = (time_indices >= 0) & (time_indices < self.length)
        flat_indices = xp.reshape(
            xp.where(is_in_range, time_indices + rows[:, None] * self.length, 0), (-1,)
        )
        values = xp.reshape(
            xp.take(xp.reshape(self.values, (-1,)), flat_indices), time_indices.shape
        )
        shifted = xp.where(is_in_range, values, 0.0)
        return shifted - xp.mean(shifted, axis=1, keepdims=True)

    @cached_property
    def _conjugate_spectra(self) -> Array:
        return self.context.xp.conj(self._spectra)


def _choose_fft_length(min_length: int) -> int:
    """Return an even length of at least `min_length` that has only small prime factors."""
    return min(
        odd_factor << max((-(-min_length // odd_factor) - 1).bit_length(), 1)
        for odd_factor in (1, 3, 5, 9)
    )
