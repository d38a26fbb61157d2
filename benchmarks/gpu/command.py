"""Time xpcluster on a GPU, on the CPU and in other libraries, and count its device operations."""

import argparse
import multiprocessing
import traceback
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from importlib.util import find_spec
from shutil import which

import xpcluster as xc
from benchmarks.gpu import measurements, report
from benchmarks.gpu.cases import CASES
from benchmarks.gpu.devices import EmulatedGpu, Gpu
from benchmarks.gpu.report import Failure
from benchmarks.measure import count_cores
from xpcluster.arrays.cuda import describe_gpus


class Worker:
    """A process that is replaced after an error, because a CUDA error can corrupt its context."""

    def __init__(self):
        self.has_failed, self._executor = False, None

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._stop_process()

    def call(self, function, *args):
        """Return ``function(*args)``, or a `Failure`."""
        self._executor = self._executor or ProcessPoolExecutor(
            1, multiprocessing.get_context("spawn"), measurements.ignore_warnings
        )
        try:
            return self._executor.submit(function, *args).result()
        except Exception as error:
            library = isinstance(error, ModuleNotFoundError) and error.name
            if library in ("cuml", "flashlib", "torch"):
                return Failure(f"skipped, {library} is not installed", is_error=False)
            traceback.print_exception(error.__cause__ or error, limit=-5)
            self.has_failed = True
            self._stop_process()
            return Failure(f"FAILED with {error!r:.200}")

    def _stop_process(self):
        if self._executor:
            self._executor.shutdown()
        self._executor = None


def main(argv):
    """Run the command, and return 1 if a measurement raised, or else 0, even on a missed target."""
    parser = argparse.ArgumentParser("python -m benchmarks gpu", description=__doc__)
    parser.add_argument(
        "patterns", nargs="*", metavar="TEXT", help="run only the cases whose title contains a TEXT"
    )
    parser.add_argument("--no-cpu", action="store_true", help="skip the CPU times")
    parser.add_argument("--no-peers", action="store_true", help="skip the other libraries")
    options = parser.parse_args(argv)
    titles = [*(case.title for case in CASES), report.FIRST_CALL_TITLE]
    for pattern in options.patterns:
        if not any(pattern in title for title in titles):
            parser.error(f"no title contains {pattern!r}. The titles are:\n" + "\n".join(titles))
    selected = [title for title in titles if any(p in title for p in options.patterns or [""])]
    device = select_device(parser)
    print(report.LEGEND, flush=True)
    has_failed = run_cases(
        device,
        [case for case in CASES if case.title in selected],
        times_cpu=device.is_real and not options.no_cpu,
        times_peers=device.is_real and not options.no_peers,
    )
    if report.FIRST_CALL_TITLE in selected:
        results = Failure("skipped, it needs a GPU", is_error=False)
        if device.is_real:
            with Worker() as worker:
                results = worker.call(measurements.time_first_calls)
            has_failed |= worker.has_failed
        print(f"\n{report.FIRST_CALL_TITLE}", *report.format_first_calls(results), sep="\n")
    return int(has_failed)


def select_device(parser):
    try:
        print(f"{describe_gpus()[0]}, {count_cores()} CPU cores")
        return Gpu()
    except xc.BackendError as error:
        if not (all(map(find_spec, ("cupy", "pytest", "array_api_strict"))) and which("g++")):
            parser.error(f'{error}. To emulate a GPU, install g++ and ".[test,test-cuda]"')
        device = EmulatedGpu()
        print(f"No GPU, so nothing is timed: {error}")
        print(f"Counts are the emulator's, on at most {device.max_rows:,} rows or pixels.")
        print("A larger input may take a different number of steps.")
        return device


def run_cases(device, cases, *, times_cpu, times_peers):
    """Print the results of each case. Return whether any measurement failed."""

    def count_and_warm_up(case):
        with Worker() as worker:
            counts = worker.call(measurements.count_case, device, case)
            if times_cpu:
                worker.call(measurements.warm_up_cpu, case)
        return counts

    # Compilation takes longer than the timed runs, so compile in parallel before timing starts.
    with ThreadPoolExecutor(count_cores()) as executor:
        all_counts = list(executor.map(count_and_warm_up, cases))
    with Worker() as worker:
        for case, counts in zip(cases, all_counts, strict=True):
            result = worker.call(measurements.time_on_device, device, case)
            timing, workload = (result, None) if isinstance(result, Failure) else result
            timings = {"GPU": timing} if timing else {}
            if times_cpu:
                timings["CPU"] = worker.call(measurements.time_on_cpu, device, case)
            for name in case.peers if times_peers else ():
                timings[name] = worker.call(measurements.time_peer, device, case, name)
            lines = report.format_timings(case, timings) if timings else []
            lines += report.format_counts(case, counts, workload)
            print(f"\n{case.title}", *lines, sep="\n", flush=True)
    return worker.has_failed or any(isinstance(c, Failure) and c.is_error for c in all_counts)
