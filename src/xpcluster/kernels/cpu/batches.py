"""Row batches for SIMD kernels.

A batch is `WIDTH` rows transposed to shape (n_features, WIDTH), so that each SIMD lane holds one
row. A buffer has shape (n_vectors, WIDTH) and holds per-lane intermediate results. `term` is
the metric's per-feature formula, such as ``(a - b) ** 2``; a distance is the sum of the terms,
so a Euclidean distance is squared.
"""

from typing import Any

import numpy as np

from xpcluster.arrays.context import Array
from xpcluster.kernels.contracts import RowBlock
from xpcluster.kernels.jit import simd, threads
from xpcluster.kernels.jit.compiler import In, Out, Scratch, compile_inline
from xpcluster.kernels.jit.simd import WIDTH

_CACHE_LINE_BYTES = 64


def split_block(block: RowBlock, k: int, multiple: int = WIDTH) -> list[tuple[int, int]]:
    """Return the (start, stop) row ranges for a kernel that computes `k` distances per row.

    Each range starts at a multiple of `multiple`.
    """
    n_rows, n_features = block.data.shape
    return threads.split_rows(n_rows, (k + 4) * (n_features + 1), multiple)


def estimate_distance_cost(block: RowBlock) -> float:
    """Return the relative time per distance, in units of one float32 feature with AVX-512."""
    return float(block.data.shape[1] * np.dtype(block.dtype).itemsize * 16 / WIDTH)


def get_kernel_weights(block: RowBlock) -> Array:
    """Return the (n_rows,) weights, or an empty array if the block is unweighted.

    Passing None instead would compile each kernel twice.
    """
    return np.empty(0, block.dtype) if block.weights is None else block.weights


def make_batch_scratch(block: RowBlock, n_vectors: int = 0) -> Scratch:
    """Return the scratch argument for one batch and an (n_vectors, WIDTH) buffer."""
    return Scratch((block.data.shape[1] + n_vectors) * WIDTH + _CACHE_LINE_BYTES, block.dtype)


@compile_inline
def split_scratch(data: In, scratch: Out) -> Any:
    """Return the (n_features, WIDTH) batch and the (n_vectors, WIDTH) buffer inside `scratch`.

    The rows of both views are aligned to cache lines.
    """
    padding = (-np.int64(scratch.ctypes.data) % _CACHE_LINE_BYTES) // scratch.itemsize
    vectors = scratch[padding : padding + scratch.size - _CACHE_LINE_BYTES].reshape(-1, WIDTH)
    return vectors[: data.shape[1]], vectors[data.shape[1] :]


@compile_inline
def load_batch(data: In, first_row: int, batch: Out) -> None:
    """Copy ``data[first_row : first_row + WIDTH].T`` to `batch`, padding with the last row."""
    n_rows, n_features = data.shape
    is_full = first_row + WIDTH <= n_rows
    if is_full and n_features == 1:
        simd.deinterleave(data, first_row, batch, 1)
    elif is_full and n_features == 2:
        simd.deinterleave(data, first_row, batch, 2)
    elif is_full and n_features == 3:
        simd.deinterleave(data, first_row, batch, 3)
    elif is_full:
        for feature in range(0, n_features, 4):
            simd.transpose_four_columns(data, first_row, batch, min(feature, n_features - 4))
    else:
        for lane in range(WIDTH):
            row = np.uint64(min(first_row + lane, n_rows - 1))
            for feature in range(n_features):
                batch[feature, lane] = data[row, feature]


@compile_inline
def load_weights(weights: In, first_row: int, n_rows: int) -> Any:
    """Return the weights of a batch as a SIMD vector, with 0 in lanes past the last row."""
    if weights.size:
        return simd.load(weights, first_row, weights)
    return simd.where(simd.get_lane_indices(weights) < n_rows - first_row, simd.full(weights, 1), 0)


@compile_inline
def compute_center_distance(batch: In, centers: In, center_index: Any, term: Any) -> Any:
    """Return the SIMD vector of distances from the batch's rows to ``centers[center_index]``."""
    center_index = np.uint64(center_index)  # Unsigned indices skip Numba's negative-index check.
    distance = simd.full(batch, 0)
    for feature in range(batch.shape[0]):
        distance += term(simd.load_row(batch, feature), centers[center_index, feature])
    return distance


@compile_inline
def find_nearest_center(batch: In, centers: In, term: Any) -> Any:
    """Return two SIMD vectors: each row's nearest center (a float index) and the distance to it."""
    label, min_distance = simd.full(batch, 0), simd.full(batch, np.inf)
    for center_index in range(centers.shape[0]):
        distance = compute_center_distance(batch, centers, center_index, term)
        label = simd.where(distance < min_distance, center_index, label)
        min_distance = simd.minimum(distance, min_distance)
    return label, min_distance


@compile_inline
def find_two_nearest(batch: In, centers: In, term: Any) -> Any:
    """Return the results of `find_nearest_center`, and each row's second-smallest distance."""
    label = simd.full(batch, 0)
    min_distance = second_distance = simd.full(batch, np.inf)
    for center_index in range(centers.shape[0]):
        distance = compute_center_distance(batch, centers, center_index, term)
        label = simd.where(distance < min_distance, center_index, label)
        second_distance = simd.minimum(simd.maximum(distance, min_distance), second_distance)
        min_distance = simd.minimum(distance, min_distance)
    return label, min_distance, second_distance


@compile_inline
def store_batch(buffer: In, first_row: int, out: Out) -> None:
    """Copy ``buffer[:n_columns].T`` to the (n_rows, n_columns) `out`, starting at `first_row`."""
    for lane in range(min(WIDTH, out.shape[0] - first_row)):
        row = np.uint64(first_row + lane)
        for column in range(out.shape[1]):
            out[row, column] = buffer[column, lane]
