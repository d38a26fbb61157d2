"""Compaction of a table with one counter per color key into a sorted list of occurring colors."""

from typing import Any

import numpy as np
from cupyx import jit

from xpcluster.arrays.context import Array, get_context, to_numpy
from xpcluster.formulas.color_keys import gather_bits
from xpcluster.kernels.contracts import ColorCounts
from xpcluster.kernels.cuda.compiler import (
    THREADS_PER_BLOCK,
    compile_for_cuda,
    get_block_range,
    get_thread_index,
    launch_kernel,
    rawkernel,
)

_KEYS_PER_THREAD = 64
_KEYS_PER_BLOCK = _KEYS_PER_THREAD * THREADS_PER_BLOCK

_gather_bits = compile_for_cuda(gather_bits)


def compact_color_table(table: Array, n_channels: int) -> ColorCounts:
    """Return the nonzero entries of `table`. The host computes each thread block's output index."""
    context, n_keys = get_context(table), table.shape[0]
    xp, device = context.xp, context.device
    block_counts = xp.empty(n_keys // _KEYS_PER_BLOCK, dtype=xp.int32, device=device)
    launch_kernel(_count_nonzero, context, n_keys, _KEYS_PER_BLOCK, (table, block_counts))
    block_offsets = np.concatenate([[0], to_numpy(block_counts).cumsum()], dtype=np.int32)
    n_colors = int(block_offsets[-1])
    histogram = ColorCounts(
        xp.empty(n_colors, dtype=xp.int32, device=device),
        xp.empty((n_colors, n_channels), dtype=xp.uint8, device=device),
        xp.empty(n_colors, dtype=context.widest_float, device=device),
    )
    args = table, context.transfer(block_offsets), np.int32(n_channels), *histogram
    launch_kernel(_list_colors, context, n_keys, _KEYS_PER_BLOCK, args)
    return histogram


@rawkernel
def _count_nonzero(table: Any, block_counts: Any, n_keys: Any, keys_per_block: Any) -> None:
    block_count, n_nonzero = jit.shared_memory(np.int32, 1), np.int32(0)
    if get_thread_index() == 0:
        block_count[0] = 0
    jit.syncthreads()
    start, _stop = get_block_range(n_keys, keys_per_block)
    for step in jit.range(_KEYS_PER_THREAD, unroll=16):
        n_nonzero += np.int32(table[start + (step * THREADS_PER_BLOCK + get_thread_index())] > 0)
    if n_nonzero:
        jit.atomic_add(block_count, 0, n_nonzero)
    jit.syncthreads()
    if get_thread_index() == 0:
        block_counts[jit.blockIdx.x] = block_count[0]


@rawkernel
def _list_colors(
    table: Any,
    block_offsets: Any,
    n_channels: Any,
    keys: Any,
    colors: Any,
    counts: Any,
    n_keys: Any,
    keys_per_block: Any,
) -> None:
    """Write the nonzero entries of `table` in key order. Each thread scans consecutive keys."""
    thread_counts, out_index = (
        jit.shared_memory(np.int32, THREADS_PER_BLOCK),
        block_offsets[jit.blockIdx.x],
    )
    if out_index == block_offsets[jit.blockIdx.x + 1]:
        return
    start, _stop = get_block_range(n_keys, keys_per_block)
    first_key, n_nonzero = np.int32(start) + get_thread_index() * _KEYS_PER_THREAD, np.int32(0)
    for step in jit.range(_KEYS_PER_THREAD, unroll=16):
        n_nonzero += np.int32(table[first_key + step] > 0)
    thread_counts[get_thread_index()] = n_nonzero
    jit.syncthreads()
    if n_nonzero:
        for thread in range(get_thread_index()):
            out_index += thread_counts[thread]
        for key in range(first_key, first_key + _KEYS_PER_THREAD):
            if table[key] > 0:
                keys[out_index], counts[out_index] = key, np.float64(table[key])
                for channel in range(n_channels):
                    colors[out_index * n_channels + channel] = np.uint8(_gather_bits(key, channel))
                out_index += 1
