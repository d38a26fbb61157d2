"""Measurement of run time and peak memory. Each implementation runs in a separate process."""

import ctypes
import multiprocessing
import os
import statistics
import time
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

#: Runs repeat until their total time or their count reaches one of these limits.
TIME_BUDGET_SECONDS, MAX_RUNS = 3, 20
#: A peer that takes longer than this on all cores is not measured again on one thread.
SLOW_PEER_SECONDS = 10


@dataclass(frozen=True)
class Job:
    """One input, and the implementations to compare on it."""

    title: str
    #: () -> input.
    load_input: Callable
    #: name -> `prepare`, with xpcluster first. `prepare(input)` returns `run`, and only
    #: `run(seed)`, which returns the output, is timed.
    implementations: dict[str, Callable]
    #: (input, output) -> error. The same function scores every implementation.
    compute_error: Callable
    #: The minimum number of xpcluster runs, for targets that count successful seeds.
    min_runs: int = 1


class Measurement(NamedTuple):
    """The median time, the peak increase in resident memory, and the error of each run."""

    seconds: float
    peak_megabytes: float | None
    errors: list[float]
    n_threads: int


def count_cores():
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()


def measure_median_seconds(function, *args, **options):
    """Time `function` in this process. The first run is a warm-up unless it is the only one."""
    durations = []
    while len(durations) < 9 and sum(durations) < 1.5:
        start = time.perf_counter()
        function(*args, **options)
        durations.append(time.perf_counter() - start)
    return statistics.median(durations[1:] or durations)


def measure_implementation(job, name):
    """Return the `Measurement` at the fastest thread count, or None if `name` cannot run."""
    n_cores = count_cores()
    if name.startswith("xpcluster"):
        return _measure_in_subprocess(job, name, n_cores)
    try:
        measurement = _measure_in_subprocess(job, name, n_cores)
    except Exception as error:  # A failing peer must not abort the other measurements.
        print(f"  {name}: {error!r}")
        return None
    if measurement and n_cores > 1 and measurement.seconds < SLOW_PEER_SECONDS:
        single_threaded = _measure_in_subprocess(job, name, 1)
        return single_threaded if single_threaded.seconds < measurement.seconds else measurement
    return measurement


def _measure_in_subprocess(job, name, n_threads):
    thread_limits = dict.fromkeys(
        ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), str(n_threads)
    )
    with (
        patch.dict(os.environ, thread_limits),
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor,
    ):
        return executor.submit(_measure_runs, job, name, n_threads).result()


def _measure_runs(job, name, n_threads):
    warnings.simplefilter("ignore")
    data = job.load_input()
    try:
        run = job.implementations[name](data)
    except ImportError:
        return None
    durations, errors, peaks = [], [], []

    def record_run(seed):
        initial_megabytes = _reset_peak_memory()
        start = time.perf_counter()
        output = run(seed)
        durations.append(time.perf_counter() - start)
        peaks.append(initial_megabytes and _read_status_megabytes("VmHWM") - initial_megabytes)
        errors.append(job.compute_error(data, output))

    record_run(0)
    # The first run loads kernels and libraries. It counts only for a peer too slow to repeat.
    if durations[0] < TIME_BUDGET_SECONDS or name.startswith("xpcluster"):
        del durations[0], errors[0], peaks[0]
        min_runs = job.min_runs if name.startswith("xpcluster") else 1
        while len(durations) < min_runs or (
            len(durations) < MAX_RUNS and sum(durations) < TIME_BUDGET_SECONDS
        ):
            record_run(len(durations))
    return Measurement(statistics.median(durations), peaks[0] and max(peaks), errors, n_threads)


def _reset_peak_memory():
    """Reset the peak resident size, and return the current one in MB, or None outside Linux."""
    with suppress(OSError, AttributeError, TypeError):
        ctypes.CDLL(None).malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")
        return _read_status_megabytes("VmRSS")
    return None


def _read_status_megabytes(field):
    status = Path("/proc/self/status").read_text()
    return int(status.partition(field + ":")[2].split()[0]) * 1024 / 1e6
