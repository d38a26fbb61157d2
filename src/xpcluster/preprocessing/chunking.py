"""Build arrays one chunk of rows at a time, so that temporary arrays stay small."""

import math
from collections.abc import Callable

from xpcluster.arrays.context import Array, ArrayContext, DType
from xpcluster.kernels import select_primitives


def map_row_chunks(
    context: ArrayContext, x: Array, transform: Callable[[Array], Array], dtype: DType
) -> Array:
    """Return ``transform(x)`` for `x` (n, d). `transform` must be row-wise and preserve shape."""
    return build_by_chunks(context, x.shape, dtype, lambda chunk: transform(x[chunk, :]))


def build_by_chunks(
    context: ArrayContext,
    shape: tuple[int, ...],
    dtype: DType,
    compute_rows: Callable[[slice], Array],
) -> Array:
    """Return an array of `shape` with ``out[chunk] = compute_rows(chunk)`` for each row chunk.

    `compute_rows` may be called from several threads.
    """
    out = context.xp.empty(shape, dtype=dtype, device=context.device)

    def fill_chunk(chunk: slice) -> None:
        nonlocal out
        out = context.set_item(out, (chunk, ...), context.transfer(compute_rows(chunk), dtype))

    select_primitives(context).map_slices(fill_chunk, split_row_chunks(context, shape))
    return out


def split_row_chunks(
    context: ArrayContext, shape: tuple[int, ...], min_rows: int = 1
) -> list[slice]:
    """Split the first axis of `shape` into slices of at least `min_rows` rows, except the last."""
    # `split_rows` allows 2**17 or more elements per chunk, so a capped row size ensures `min_rows`.
    return list(context.split_rows(shape[0], min(math.prod(shape[1:]) + 1, 2**17 // min_rows)))
