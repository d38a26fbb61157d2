"""Iteration over a block in chunks of rows, to bound the size of temporary arrays."""

from collections.abc import Iterator
from typing import NamedTuple

from xpcluster.arrays.context import Array
from xpcluster.kernels.contracts import RowBlock


class RowChunk(NamedTuple):
    row_slice: slice
    #: (chunk_size, d), in the block's float dtype.
    rows: Array
    #: (chunk_size,); ones if the block has no weights.
    weights: Array


def iterate_chunks(block: RowBlock, k: int) -> Iterator[RowChunk]:
    """Yield chunks sized for temporaries of shapes (k, chunk_size) and (chunk_size, d).

    An empty block yields one empty chunk.
    """
    context, (n_rows, n_features) = block.context, block.data.shape
    for row_slice in context.split_rows(n_rows, k + n_features) if n_rows else [slice(None)]:
        rows = context.xp.astype(block.data[row_slice, :], block.dtype, copy=False)
        if block.weights is None:
            weights = context.xp.ones(rows.shape[0], dtype=block.dtype, device=context.device)
        else:
            weights = block.weights[row_slice]
        yield RowChunk(row_slice, rows, weights)
