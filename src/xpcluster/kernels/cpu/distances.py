"""Row-to-center distances and nearest centers.

A batch is `WIDTH` transposed rows, one per SIMD lane: see `batches`.
"""

from functools import partial

import numpy as np

from xpcluster.arrays.context import Array
from xpcluster.kernels.contracts import RowBlock
from xpcluster.kernels.cpu.batches import (
    compute_center_distance,
    find_nearest_center,
    load_batch,
    make_batch_scratch,
    split_block,
    split_scratch,
    store_batch,
)
from xpcluster.kernels.cpu.gemm_filter import (
    bind_gemm_filter,
    build_gemm_filter,
    find_nearest_filtered,
    is_gemm_filter_faster,
)
from xpcluster.kernels.jit import simd, threads
from xpcluster.kernels.jit.compiler import UNBOUND, In, Kernel, Out
from xpcluster.kernels.jit.simd import WIDTH

#: The work to compute and store a distance, relative to one distance in a Lloyd step.
_WORK_PER_CENTER = 4

#: Set by `Kernel.bind_formulas` to the metric's per-feature term, such as ``(a - b) ** 2``.
term = UNBOUND


def compute_distances(block: RowBlock, centers: Array) -> Array:
    """Return the (n_rows, k) distances from the rows to the (k, n_features) `centers`."""
    out = np.empty((len(block.data), len(centers)), block.dtype)
    kernel = partial(
        _compute_distances.bind_formulas(term=block.term),
        block.data,
        centers,
        out,
        make_batch_scratch(block, len(centers)),
    )
    threads.run_ranges(kernel, split_block(block, _WORK_PER_CENTER * len(centers)))
    return out


def find_nearest(block: RowBlock, centers: Array) -> tuple[Array, Array]:
    """Return the index of each row's nearest center and the distance to it, both (n_rows,)."""
    labels, distances = np.empty(len(block.data), np.int32), np.empty(len(block.data), block.dtype)
    if is_gemm_filter_faster(block, len(centers)):
        kernel = bind_gemm_filter(
            find_nearest_filtered, build_gemm_filter(centers), block.data, labels, distances
        )
    else:
        metric_kernel = _find_nearest.bind_formulas(term=block.term)
        kernel = partial(
            metric_kernel, block.data, centers, labels, distances, make_batch_scratch(block)
        )
    threads.run_ranges(kernel, split_block(block, len(centers)))
    return labels, distances


@Kernel
def _compute_distances(
    data: In, centers: In, out: Out, scratch: Out, start: int, stop: int
) -> None:
    batch, buffer = split_scratch(data, scratch)
    for first_row in range(start, stop, WIDTH):
        load_batch(data, first_row, batch)
        for center in range(centers.shape[0]):
            simd.store_row(buffer, center, compute_center_distance(batch, centers, center, term))
        store_batch(buffer, first_row, out)


@Kernel
def _find_nearest(
    data: In, centers: In, labels: Out, distances: Out, scratch: Out, start: int, stop: int
) -> None:
    batch, _ = split_scratch(data, scratch)
    for first_row in range(start, stop, WIDTH):
        load_batch(data, first_row, batch)
        label, min_distance = find_nearest_center(batch, centers, term)
        simd.store(labels, first_row, label)
        simd.store(distances, first_row, min_distance)
