"""The interface of a distance matrix that is computed one tile at a time.

A tile is a rectangular part of the matrix. A band is a slice of its rows or columns.
A self-distance matrix holds the distances from X to X.
"""

from collections.abc import Callable

from xpcluster.arrays.context import Array, ArrayContext, DType
from xpcluster.kernels import select_primitives
from xpcluster.kernels.contracts import TILE_ALIGNMENT

_COLUMNS_PER_SEARCH_TILE = 16 * TILE_ALIGNMENT


class Distances:
    """A lazy (n, m) distance matrix. The base class itself represents only an empty matrix."""

    #: Whether `compute_matrix` gives an exactly symmetric self-distance matrix, and is at least as
    #: fast as `compute_symmetric`.
    is_recomputing_faster_than_mirroring = False
    #: The caller's (n, d) rows, if the matrix is computed from rows.
    coordinates: Array = None

    def __init__(
        self,
        input_context: ArrayContext,
        context: ArrayContext,
        dtype: DType,
        shape: tuple[int, int],
    ) -> None:
        self.input_context, self.context = input_context, context
        self.dtype, self.shape = dtype, shape
        self.primitives = select_primitives(context)
        self.map_slices = self.primitives.map_slices

    def compute_tile(self, rows: slice, columns: slice) -> Array:
        """Return ``matrix[rows, columns]``. `columns` starts at a multiple of `TILE_ALIGNMENT`."""
        raise NotImplementedError

    def compute_matrix(self) -> Array:
        """Return the full (n, m) matrix."""
        return self.compute_tile(slice(0, self.shape[0]), slice(0, self.shape[1]))

    def compute_upper_band(self, band: slice) -> Array:
        """Return ``matrix[band, band.start:]`` of an (n, n) self-distance matrix.

        The values below the diagonal are undefined.
        """
        return self.compute_tile(band, slice(band.start, self.shape[0]))

    def take_submatrix(self, rows: Array | None, columns: Array | None) -> "Distances":
        """Return the lazy submatrix at the indices `rows` and `columns`. None selects all."""
        raise NotImplementedError

    def compute_symmetric(self) -> Array:
        """Return the full (n, n) self-distance matrix by mirroring its upper triangle."""
        context, xp, n = self.context, self.context.xp, self.shape[0]
        out = xp.empty((n, n), dtype=self.dtype, device=context.device)

        def fill_band(band: slice) -> None:
            nonlocal out
            columns, n_band_rows = slice(band.start, n), band.stop - band.start
            tile = self.compute_upper_band(band)
            upper_triangle = xp.triu(tile[:, :n_band_rows], k=1)
            tile = context.set_item(
                tile, (..., slice(0, n_band_rows)), upper_triangle + upper_triangle.T
            )
            out = context.set_item(out, (band, columns), tile)
            out = context.set_item(out, (columns, band), tile.T)

        self.map_slices(fill_band, self.split_bands(n, n))
        return out

    def split_bands(self, length: int, elements_per_index: int) -> list[slice]:
        """Split ``range(length)`` into bands that start at multiples of `TILE_ALIGNMENT`.

        `elements_per_index` is the size of the temporary arrays per row or column of a band.
        """
        chunks = self.context.split_rows(
            -(-length // TILE_ALIGNMENT), max(elements_per_index, 1) * TILE_ALIGNMENT
        )
        return [
            slice(chunk.start * TILE_ALIGNMENT, min(chunk.stop * TILE_ALIGNMENT, length))
            for chunk in chunks
        ]

    def find_nearest(self) -> tuple[Array, Array]:
        """Return the (n,) column indices and (n,) values of the rows' minima."""
        xp = self.context.xp

        def search_band(band: slice) -> tuple[Array, Array]:
            def search_tile(columns: slice) -> tuple[Array, Array]:
                tile = self.compute_tile(band, columns)
                return xp.argmin(tile, axis=1), xp.min(tile, axis=1)

            return self._search_all_columns(search_tile)

        band_results = self.map_slices(
            search_band,
            self.split_bands(self.shape[0], min(self.shape[1], _COLUMNS_PER_SEARCH_TILE)),
        )
        indices, minima = (xp.concat(arrays) for arrays in zip(*band_results, strict=True))
        return indices, minima

    def _search_all_columns(
        self, search_tile: Callable[[slice], tuple[Array, Array]], *, overlap: bool = False
    ) -> tuple[Array, Array]:
        """Return each row's (argmin, min), from the results of `search_tile` on slices of columns.

        With `overlap`, the last slice starts earlier so that all slices have the same width.
        """
        context, xp, n_columns = self.context, self.context.xp, self.shape[1]
        tile_width = _COLUMNS_PER_SEARCH_TILE
        indices, minima = search_tile(slice(0, min(tile_width, n_columns)))
        indices = context.transfer(indices, context.index_dtype)
        for offset in range(tile_width, n_columns, tile_width):
            start = min(offset, n_columns - tile_width) if overlap else offset
            tile_indices, tile_minima = search_tile(
                slice(start, min(start + tile_width, n_columns))
            )
            tile_indices = context.transfer(tile_indices, context.index_dtype) + start
            indices = xp.where(tile_minima < minima, tile_indices, indices)
            minima = xp.minimum(tile_minima, minima)
        return indices, minima
