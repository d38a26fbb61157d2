"""The GPU benchmarks, with small inputs on the emulator and on the CPU."""

import os
from dataclasses import replace
from importlib.util import find_spec

import numpy as np
import pytest

from benchmarks import __main__ as benchmarks_main
from benchmarks.gpu import command, measurements, peers, report
from benchmarks.gpu.cases import CASES
from benchmarks.gpu.cost_model import Workload
from benchmarks.gpu.devices import Counts, EmulatedGpu, count_trace_events
from benchmarks.gpu.measurements import Timing


@pytest.fixture
def emulator():
    """Skip the test if the emulator is unavailable."""
    with EmulatedGpu().activate():
        pass


def find_case(title_substring):
    return next(case for case in CASES if title_substring in case.title)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.title)
def test_case_and_pytorch_peer_run_on_the_cpu(case):
    pytest.importorskip("torch")
    data = case.generate_input(np, 64**2)
    objective = case.prepare(data, case.k)(False)  # False disables progress reports.
    assert np.isfinite(objective)
    for name in (name for name in case.peers if name.startswith("PyTorch")):
        peer_objective = case.peers[name](data, case.k)()
        if " step," in case.title:
            assert peer_objective == pytest.approx(objective, rel=1e-4)
        elif peer_objective is not None:
            assert 0.95 * objective < peer_objective < 5 * objective


@pytest.mark.usefixtures("emulator")
def test_prediction_is_extrapolated_to_the_nominal_size():
    device, case = EmulatedGpu(max_rows=1000), find_case("one Lloyd step")
    counts = measurements.count_case(device, case)
    _, workload = measurements.time_on_device(device, case)
    assert counts[:2] == (3, 1)
    # Each of 100M rows has 12 bytes and a 1-byte label, at 2.5 TB/s.
    assert workload.predict_time(counts) == pytest.approx((114e-6, 520e-6, 0, 0), abs=1e-6)


@pytest.mark.usefixtures("emulator")
def test_workload_records_host_time_and_step_count():
    _, workload = measurements.time_on_device(EmulatedGpu(max_rows=500), find_case("10,000 x 8"))
    assert workload.host_seconds > 0
    assert workload.n_steps > 0


@pytest.mark.usefixtures("emulator")
def test_next_case_runs_after_a_failed_case(capsys):
    case = find_case("one Lloyd step")
    cases = [replace(case, title="invalid", prepare=None), case]
    assert command.run_cases(EmulatedGpu(1000), cases, times_cpu=False, times_peers=False)
    failed_report, successful_report = capsys.readouterr().out.strip().split("\n\n")
    assert "FAILED with TypeError" in failed_report
    assert "3 operations, 1 synchronizations (at most 3, 1: met)" in successful_report


def test_worker_survives_a_crash_and_skips_a_missing_library():
    with command.Worker() as worker:
        if not find_spec("cuml"):
            skipped = worker.call(peers.prepare_cuml_fit, None, 2)
            assert skipped == ("skipped, cuml is not installed", False)
        assert not worker.has_failed
        assert "BrokenProcessPool" in worker.call(os._exit, 1).message
        assert worker.call(abs, -1) == 1
        assert worker.has_failed


def test_unknown_title_is_rejected(capsys, monkeypatch):
    monkeypatch.setattr("sys.argv", ["benchmarks", "gpu", "no such row"])
    with pytest.raises(SystemExit):
        benchmarks_main.main()
    assert "no title contains 'no such row'" in capsys.readouterr().err


def test_trace_events_are_counted():
    events = [
        {"cat": "kernel", "name": "step", "dur": 100},
        {"cat": "kernel", "name": "step", "dur": 100},
        {"cat": "gpu_memset", "name": "Memset (Device)", "dur": 10},
        {"cat": "gpu_memcpy", "name": "Memcpy HtoD (Pinned)", "dur": 20, "args": {"bytes": 7}},
        {"cat": "gpu_memcpy", "name": "Memcpy DtoH (Pinned)", "dur": 20, "args": {"bytes": 9}},
        {"cat": "cuda_runtime", "name": "cudaMemcpyAsync", "dur": 999},
        {"name": "process_name"},
    ]
    assert count_trace_events(events) == (5, 1, 7, 9, 1, 250e-6)


@pytest.mark.parametrize(("gpu_seconds", "status"), [(0.011, "met"), (0.013, "MISSED")])
def test_report_compares_times_with_the_target(gpu_seconds, status):
    timings = {"GPU": Timing(gpu_seconds, 101), "CPU": Timing(0.01, 100)}
    timings["cuML"] = report.Failure("skipped", is_error=False)
    times_line, objectives_line = report.format_timings(find_case("10,000 x 8"), timings)
    assert times_line.endswith(f"(at most 12: {status}); CPU 10 ms; cuML: skipped")
    assert objectives_line.endswith("GPU 101 (+1.000%); CPU 100")


def test_report_compares_counts_with_the_target():
    counts_line, _ = report.format_counts(
        find_case("Model.apply"), Counts(8, 3, 0, 0, 1), Workload(int)
    )
    assert "(at most 8, 2: MISSED)" in counts_line
