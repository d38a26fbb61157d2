"""Run serial kernels over row ranges on one shared thread pool.

The ranges depend only on the problem size, and their results are summed in a fixed order, so
results are bit-identical for any number of threads.
"""

import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from functools import cache
from queue import SimpleQueue
from typing import Any, TypeVar

import numpy as np

from xpcluster.arrays.settings import get_thread_count

Result = TypeVar("Result")

# The unit of work is one vectorized operation on one element, about 1/30 ns.
_MIN_WORK_PER_RANGE = 2**22  # A smaller range takes less time than waking a thread.
_MAX_WORK_PER_RANGE = 2**30  # A larger range would delay the response to Ctrl-C.
_TARGET_RANGE_COUNT = 16
_MAX_THREADS = 256
#: `sum_ranges` holds this many bytes of per-range sums at once, or one array per thread if more.
_PARTIAL_SUM_BYTES = 2**25


class _ThreadState(threading.local):
    #: If set, all cores are already busy, so a nested `run_ranges` call runs serially.
    is_in_parallel_region = False


_thread_state = _ThreadState()


def split_rows(n_rows: int, work_per_row: int, alignment: int) -> list[tuple[int, int]]:
    """Split `n_rows` rows into (start, stop) ranges that start at multiples of `alignment`."""
    total_work = n_rows * work_per_row
    if total_work < 2 * _MIN_WORK_PER_RANGE:
        return [(0, n_rows)]
    n_ranges = max(
        min(total_work // _MIN_WORK_PER_RANGE // 2 * 2, _TARGET_RANGE_COUNT),
        total_work // _MAX_WORK_PER_RANGE,
    )
    rows_per_range = -(-n_rows // (n_ranges * alignment)) * alignment
    return [
        (start, min(start + rows_per_range, n_rows)) for start in range(0, n_rows, rows_per_range)
    ]


def run_ranges(
    task: Callable[[int, int], Result],
    ranges: Sequence[tuple[int, int]],
    max_threads: int = _MAX_THREADS,
) -> list[Result]:
    """Return ``[task(start, stop) for start, stop in ranges]``, computed in parallel.

    The calling thread also runs tasks, and counts toward `max_threads`.
    """
    is_serial = len(ranges) < 2 or _thread_state.is_in_parallel_region
    n_threads = 1 if is_serial else min(get_thread_count(), len(ranges), max_threads)
    if n_threads == 1:
        return [task(start, stop) for start, stop in ranges]
    results: list[Any] = [None] * len(ranges)
    pending_indices: SimpleQueue[int | None] = SimpleQueue()
    for index_or_sentinel in (*range(len(ranges)), *[None] * n_threads):  # One sentinel per thread.
        pending_indices.put(index_or_sentinel)
    is_canceled = False

    def run_pending_tasks() -> None:
        _thread_state.is_in_parallel_region = True
        try:
            while (index := pending_indices.get()) is not None and not is_canceled:
                results[index] = task(*ranges[index])
        finally:
            _thread_state.is_in_parallel_region = False

    futures = [_get_thread_pool().submit(run_pending_tasks) for _ in range(n_threads - 1)]
    try:
        run_pending_tasks()
    except BaseException:
        is_canceled = True
        raise
    finally:
        started_futures = [future for future in futures if not future.cancel()]
        wait(started_futures)
    for future in started_futures:
        future.result()
    return results


def map_slices(task: Callable[[slice], Result], row_slices: Sequence[slice]) -> list[Result]:
    """Return ``[task(row_slice) for row_slice in row_slices]``, computed in parallel."""
    return run_ranges(
        lambda start, stop: task(slice(start, stop)), [(s.start, s.stop) for s in row_slices]
    )


def sum_ranges(
    kernel: Callable[..., None], shape: tuple[int, ...], ranges: Sequence[tuple[int, int]]
) -> Any:
    """Run ``kernel(sums, start, stop)`` for each range, and return the total of the `sums`.

    Each call receives a new float64 array of zeros with the shape `shape`.
    """

    def sum_range(start: int, stop: int) -> Any:
        sums = np.zeros(shape)
        kernel(sums, start, stop)
        return sums

    if len(ranges) == 1:
        return sum_range(*ranges[0])
    total = np.zeros(shape)
    ranges_per_round = max(get_thread_count(), _PARTIAL_SUM_BYTES // total.nbytes)
    for round_start in range(0, len(ranges), ranges_per_round):
        for sums in run_ranges(sum_range, ranges[round_start : round_start + ranges_per_round]):
            total += sums
    return total


@cache
def _get_thread_pool() -> ThreadPoolExecutor:
    # The executor starts threads on demand.
    return ThreadPoolExecutor(_MAX_THREADS, thread_name_prefix="xpcluster")


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_get_thread_pool.cache_clear)
