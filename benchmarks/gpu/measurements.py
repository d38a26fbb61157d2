"""The measurements of one case. Each public function runs in a worker process."""

import os
import subprocess
import sys
import tempfile
import warnings
from functools import lru_cache, partial
from pathlib import Path
from time import perf_counter
from typing import NamedTuple
from unittest.mock import patch

import numpy as np

import xpcluster as xc
from benchmarks.gpu.cost_model import Workload
from benchmarks.gpu.inputs import PHOTO_PATH
from xpcluster.algorithms import refine

_MAX_RUNS = 5
#: No further run starts once the runs of one implementation have taken this long.
_TIME_BUDGET_SECONDS = 1
#: Enough rows to select the same CPU kernels as any larger input.
_WARM_UP_ROWS = 2**22
_FIRST_CALL_TIMEOUT_SECONDS = 120


class Timing(NamedTuple):
    #: The duration of the fastest timed run.
    seconds: float
    #: The objective of the warm-up run.
    objective: float | None


def count_case(device, case):
    """Return the `Counts` of a warm run. This also fills the CuPy and Numba disk caches."""
    with device.activate(), _keep_search_length(device, case):
        run = _prepare_on_device(device, case)
        run(False)
        return device.count_operations(partial(run, False), partial(_scale_size, device, case))


def warm_up_cpu(case):
    """Fill the Numba disk cache."""
    case.prepare(case.generate_input(np, min(case.n_rows, _WARM_UP_ROWS)), case.k)(False)


def time_on_device(device, case):
    """Return the `Timing` (None on the emulator), and the `Workload` of an additional run."""
    with device.activate(), _keep_search_length(device, case):
        run = partial(prepared := _prepare_on_device(device, case), False)
        if device.is_real:
            timing = _time_best_run(run, device.synchronize, min_runs=_MAX_RUNS)
        else:
            timing, _ = None, run()
        workload = Workload(partial(_scale_size, device, case))
        with workload.record():
            prepared(workload.record_progress)
        return timing, workload


def time_on_cpu(device, case):
    run = case.prepare(_get_host_input(device, case.generate_input, case.n_rows), case.k)
    return _time_best_run(partial(run, False))


def time_peer(device, case, name):
    data = _get_input(device, case.generate_input, case.n_rows)
    return _time_best_run(case.peers[name](data, case.k), device.synchronize)


def time_first_calls():
    """Return (seconds, number of kernels compiled) for each of two runs of the `segment` command.

    Both runs start with an empty CuPy cache. Only the first starts with an empty Numba cache.
    """
    with tempfile.TemporaryDirectory() as directory:
        command = [sys.executable, "-m", "xpcluster", "segment", PHOTO_PATH, "-k", "8"]
        command += ["--device", "cuda"]
        results = []
        for run_directory in Path(directory, "first"), Path(directory, "second"):
            run_directory.mkdir()
            caches = {
                "NUMBA_CACHE_DIR": directory,
                "CUPY_CACHE_DIR": str(run_directory),
                "CUDA_CACHE_PATH": str(run_directory / "driver"),  # NVRTC also caches there.
            }
            start = perf_counter()
            process = subprocess.run(
                [*command, "-o", run_directory / "output.png"],
                env=os.environ | caches,
                capture_output=True,
                text=True,
                timeout=_FIRST_CALL_TIMEOUT_SECONDS,
            )
            if process.returncode:
                raise RuntimeError(f"exit status {process.returncode}: {process.stderr[-500:]}")
            results.append((perf_counter() - start, len(list(run_directory.glob("*.cubin")))))
        return results


def ignore_warnings():
    warnings.simplefilter("ignore")


def _time_best_run(run, synchronize=lambda: None, min_runs=1):
    """Run once to warm up, then at least `min_runs` times, and more within the time budget."""
    durations, objectives = [], []
    while len(durations) <= min_runs or (
        len(durations) <= _MAX_RUNS and sum(durations[1:]) < _TIME_BUDGET_SECONDS
    ):
        synchronize()
        start = perf_counter()
        objectives.append(run())
        synchronize()
        durations.append(perf_counter() - start)
    return Timing(min(durations[1:]), objectives[0])


def _prepare_on_device(device, case):
    if case.has_host_input:
        data = _get_host_input(device, case.generate_input, case.n_rows)
        return case.prepare(data, case.k, device="cuda")
    return case.prepare(_get_input(device, case.generate_input, case.n_rows), case.k)


@lru_cache(maxsize=1)
def _get_input(device, generate, n_rows):
    return device.generate_input(generate, min(n_rows, device.max_rows))


@lru_cache(maxsize=1)
def _get_host_input(device, generate, n_rows):
    return xc.to_numpy(_get_input(device, generate, n_rows))


def _keep_search_length(device, case):
    """Make the search on the emulator's smaller input as long as on `case.n_rows` rows."""
    threshold = refine._ROWS_FOR_ONE_FAILURE * min(device.max_rows / case.n_rows, 1)
    return patch.object(refine, "_ROWS_FOR_ONE_FAILURE", threshold)


def _scale_size(device, case, size):
    """Extrapolate a size that is a multiple of the actual row count to `case.n_rows` rows."""
    n_rows = min(case.n_rows, device.max_rows)
    return size if size % n_rows else size // n_rows * case.n_rows
