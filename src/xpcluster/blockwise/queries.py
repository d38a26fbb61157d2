"""Apply functions that treat rows independently to a Dask or memory-mapped array, by blocks."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from xpcluster.arrays.context import Array, get_context
from xpcluster.arrays.lazy import resolve_chunk_sizes
from xpcluster.blockwise.collection import (
    BlockIndex,
    get_chunk_edges,
    offset_row_errors,
    split_row_blocks,
)
from xpcluster.exceptions import ParameterValueError


def map_row_blocks(
    function: Callable[..., Sequence[Array]], X: Array, name: str, *broadcast_arrays: Array
) -> list[Array]:
    """Return the (n, ...) outputs of `function` on `X` (n, d), as Dask arrays if `X` is one.

    `broadcast_arrays` are single-block Dask arrays that every call also receives. An initial call
    on zero rows validates everything except the values, and gives the outputs' types. `name`
    identifies `X` in error messages.
    """
    collection = split_row_blocks(X, name=name, resolve_row_counts=False)
    rechunked_X, load_row_block = collection.arrays[0], collection.load_block
    placeholders = (
        np.ones_like(x._meta, shape=(n_rows, x.shape[1]))
        for x, n_rows in [(rechunked_X, 0), *((x, 1) for x in broadcast_arrays)]
    )
    metas = function(*placeholders)

    def compute_outputs(block_index: BlockIndex, block: Array, *broadcast_blocks: Array) -> Any:
        if (row_block := load_row_block(block_index, block)) is None:
            return None
        _, _, start_row = row_block
        return offset_row_errors(start_row, partial(function, block, *broadcast_blocks))

    collection = replace(
        collection, arrays=(rechunked_X, *broadcast_arrays), load_block=compute_outputs
    )
    return collection.build_arrays(tuple, rechunked_X.chunks[:1], *metas)


def sum_row_blocks(
    function: Callable[[Array, Array], float], X: Array, weights: Array, name: str
) -> float:
    """Return the sum of ``function(rows, weights)`` over blocks of `X` (n, d) and `weights` (n,).

    `weights` may be None. A block whose weights are all zero is skipped.
    """

    def evaluate_block(block: tuple[Array, Array, int]) -> float:
        rows, row_weights, start_row = block
        has_nonzero_weight = row_weights is None or bool(
            get_context(row_weights).xp.any(row_weights != 0)
        )
        return (
            offset_row_errors(start_row, partial(function, rows, row_weights))
            if has_nonzero_weight
            else 0.0
        )

    collection = split_row_blocks(X, weights, name, resolve_row_counts=weights is not None)
    return float(collection.sum_blocks(evaluate_block) or 0)


def find_nearest_blockwise(
    find_nearest: Callable[[Array, Array], tuple[Array, Array]], X: Array, Y: Array
) -> tuple[Array, Array]:
    """Return the (n,) indices and distances of the rows of `Y` (m, d) nearest to `X` (n, d).

    `X` and `Y` are Dask arrays. `find_nearest` is called on every pair of their blocks.
    """
    Y, best_result = resolve_chunk_sizes(Y).rechunk({1: -1}), None
    for block_index, start_row in enumerate(get_chunk_edges(Y.chunks)[0][:-1]):
        if Y.chunks[0][block_index]:
            indices, distances = map_row_blocks(find_nearest, X, "X", Y.blocks[block_index])
            indices = indices + start_row
            if best_result is not None:
                best_indices, best_distances = best_result
                indices = np.where(distances < best_distances, indices, best_indices)
                distances = np.minimum(distances, best_distances)
            best_result = indices, distances
    if best_result is None:
        raise ParameterValueError("Y", "has no rows to choose from")
    return best_result
