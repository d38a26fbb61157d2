"""Deterministic sums over all rows, in one launch.

No sum uses atomic addition. A thread block keeps several copies of each sum in shared memory, so
that no two threads add to one address at the same time, and then adds the copies in a fixed order.
The thread blocks' sums are added in float64 along a fixed tree: the last thread block to finish in
each group adds that group's sums. The result is therefore bitwise independent of the schedule.
"""

from functools import cache
from typing import Any, NamedTuple

import numpy as np
from cupyx import jit

from xpcluster.kernels.cuda.compiler import THREADS_PER_BLOCK, device_rawkernel, get_thread_index
from xpcluster.kernels.cuda.intrinsics import fence_memory

_FAN_IN = 32
_convert_to_int: Any = np.int32


def count_tree_nodes(n_blocks: int) -> int:
    """Return the number of internal tree nodes. `reduce_grid` needs one counter for each."""
    return (
        0 if n_blocks == 1 else (n_groups := -(-n_blocks // _FAN_IN)) + count_tree_nodes(n_groups)
    )


@device_rawkernel
def reduce_grid(partial_sums: Any, n_sums: Any, parameters: Any) -> None:
    """Sum the rows of (n_blocks, n_sums) `partial_sums` into row 0. Every thread must call this.

    `parameters` must end with ``count_tree_nodes(n_blocks)`` zeros, in which each node counts its
    finished children. These counters are used level by level, backward from the last element.
    """
    is_last_to_finish = jit.shared_memory(np.int32, 1)
    n_nodes, node = _convert_to_int(jit.gridDim.x), _convert_to_int(jit.blockIdx.x)
    child_stride, last_counter_index = np.int64(n_sums), parameters.size - 1
    while n_nodes > 1:
        node = node // _FAN_IN
        n_children = min(n_nodes - node * _FAN_IN, _FAN_IN)
        fence_memory()
        jit.syncthreads()
        if get_thread_index() == 0:
            n_finished = np.int32(jit.atomic_add(parameters, last_counter_index - node, 1))
            is_last_to_finish[0] = n_finished == n_children - 1
        jit.syncthreads()
        if not is_last_to_finish[0]:
            return
        fence_memory()
        first_child_offset = node * child_stride * _FAN_IN
        for sum_index in range(get_thread_index(), n_sums, THREADS_PER_BLOCK):
            total = np.float64(0)
            for child in range(n_children):
                total += partial_sums[first_child_offset + child * child_stride + sum_index]
            partial_sums[first_child_offset + sum_index] = total
        n_nodes = (n_nodes + _FAN_IN - 1) // _FAN_IN
        child_stride *= _FAN_IN
        last_counter_index -= n_nodes


class SumFunctions(NamedTuple):
    """Device functions on sums in shared memory. Copy j of sum i is ``sums[i * n_copies + j]``."""

    clear_sums: Any
    add_values: Any
    store_block_sums: Any


@cache
def build_sum_functions(float_type: Any, n_copies: int, n_values: int) -> SumFunctions:
    """Return the `SumFunctions` whose `add_values` adds to `n_values` consecutive sums."""

    @device_rawkernel
    def clear_sums(sums: Any, n_sums: Any) -> None:
        for index in range(get_thread_index(), n_sums * n_copies, THREADS_PER_BLOCK):
            sums[index] = 0
        jit.syncthreads()

    @device_rawkernel
    def add_values(sums: Any, first_sum_index: Any, values: Any) -> None:
        """Add `values` to consecutive sums.

        Threads that share a copy are serialized by barriers, so every thread must call this.
        """
        thread_sums = sums + (first_sum_index * n_copies + (get_thread_index() & (n_copies - 1)))
        for first_thread in range(0, THREADS_PER_BLOCK, n_copies):
            if (get_thread_index() & -n_copies) == first_thread:
                for i in jit.range(n_values, unroll=True):
                    thread_sums[i * n_copies] += values[i]
            if n_copies < THREADS_PER_BLOCK:
                jit.syncthreads()

    @device_rawkernel
    def store_block_sums(sums: Any, n_sums: Any, partial_sums: Any) -> None:
        """Add the copies of each sum into this thread block's row of `partial_sums`."""
        jit.syncthreads()
        for sum_index in range(get_thread_index(), n_sums, THREADS_PER_BLOCK):
            total = float_type(0)
            for copy_index in range(n_copies):
                # Each thread starts at a different copy, to avoid shared memory bank conflicts.
                total += sums[sum_index * n_copies + ((copy_index + sum_index) & (n_copies - 1))]
            partial_sums[np.int64(jit.blockIdx.x) * n_sums + sum_index] = total

    return SumFunctions(clear_sums, add_values, store_block_sums)
