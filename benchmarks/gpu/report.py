"""Format one case's results as text. A `Failure` replaces a result that was not measured."""

from typing import NamedTuple

from benchmarks.gpu.cost_model import SECONDS_PER_OPERATION

#: (operations, synchronizations): see `Case.has_per_step_allowance`.
_ALLOWANCE_PER_STEP = 3, 1
MAX_FIRST_CALL_SECONDS, MAX_FIRST_CALL_KERNELS = 12, 20
FIRST_CALL_TITLE = "first `xpcluster segment --device cuda`"
LEGEND = (
    "measured: warm, best of up to 5 runs, synchronized, with the input on the device\n"
    f"predicted: {1e6 * SECONDS_PER_OPERATION:.0f} us per operation + fused kernels' bytes and "
    "FLOPs on an H100 + transfers + the measured search on the host"
)


class Failure(NamedTuple):
    message: str
    #: False if the measurement was skipped, because an optional library or a GPU is missing.
    is_error: bool = True


def format_timings(case, timings):
    """Return the lines for {"GPU", "CPU" or a peer's name: `Timing` or `Failure`}."""
    succeeded = {name: cell for name, cell in timings.items() if not isinstance(cell, Failure)}
    cells = {
        name: f"{name} {_format_milliseconds(cell.seconds)} ms"
        if name in succeeded
        else f"{name}: {cell.message}"
        for name, cell in timings.items()
    }
    gpu, cpu = succeeded.get("GPU"), succeeded.get("CPU")
    if gpu:
        cells["GPU"] += _format_time_target(case, gpu.seconds, cpu)
    objectives = [
        f"{name} {timing.objective:.7g}"
        + (f" ({timing.objective / cpu.objective - 1:+.3%})" if cpu and name != "CPU" else "")
        for name, timing in succeeded.items()
        if timing.objective is not None
    ]
    return [_format_line("measured", *cells.values()), _format_line("objective", *objectives)]


def format_counts(case, counts, workload):
    """Return the lines for the counts and the prediction. `workload` is None if its run failed."""
    if isinstance(counts, Failure):
        return [_format_line("counts", counts.message)]
    text = f"{counts.n_operations} operations, {counts.n_synchronizations} synchronizations"
    if workload and case.max_counts:
        n_steps = workload.n_steps if case.has_per_step_allowance else 0
        limits = [
            a + n_steps * b for a, b in zip(case.max_counts, _ALLOWANCE_PER_STEP, strict=True)
        ]
        is_met = counts.n_operations <= limits[0] and counts.n_synchronizations <= limits[1]
        text += _format_target(f"{limits[0]}, {limits[1]}", is_met)
    cells = [text, f"{workload.n_steps} steps"] if workload and workload.n_steps else [text]
    cells.append(
        f"{counts.uploaded_bytes / 1e3:,.0f} kB up, {counts.downloaded_bytes / 1e3:,.0f} down"
    )
    cells.append(f"{counts.n_kernels} kernels")
    if counts.busy_seconds is not None:
        cells.append(f"busy {_format_milliseconds(counts.busy_seconds)} ms")
    lines = [_format_line("counts", *cells)]
    if workload:
        prediction = workload.predict_time(counts)
        terms = (f"{1e3 * seconds:.2f} {name}" for name, seconds in prediction._asdict().items())
        text = f"{_format_milliseconds(sum(prediction))} ms = {' + '.join(terms)}"
        if counts.busy_seconds is None:  # The emulator times nothing, so check the prediction.
            text += _format_time_target(case, sum(prediction), None)
        lines.append(_format_line("predicted", text))
    return lines


def format_first_calls(results):
    if isinstance(results, Failure):
        return [_format_line("measured", results.message)]
    return [
        _format_line(
            "measured",
            f"{caches}: {seconds:.1f} s"
            + _format_target(MAX_FIRST_CALL_SECONDS, seconds <= MAX_FIRST_CALL_SECONDS),
            f"{n_kernels} kernels compiled"
            + _format_target(MAX_FIRST_CALL_KERNELS, n_kernels <= MAX_FIRST_CALL_KERNELS),
        )
        for caches, (seconds, n_kernels) in zip(
            ("empty CuPy and Numba caches", "empty CuPy cache"), results, strict=True
        )
    ]


def _format_time_target(case, seconds, cpu_timing):
    if case.max_milliseconds is None:
        return ""
    if case.is_relative_to_cpu and not cpu_timing:
        return f" (at most the CPU + {case.max_milliseconds})"
    limit = case.max_milliseconds / 1e3 + (cpu_timing.seconds if case.is_relative_to_cpu else 0)
    return _format_target(_format_milliseconds(limit), seconds <= limit)


def _format_target(limit, is_met):
    return f" (at most {limit}: {'met' if is_met else 'MISSED'})"


def _format_milliseconds(seconds):
    return f"{1e3 * seconds:.3g}" if seconds < 0.1 else f"{1e3 * seconds:,.0f}"


def _format_line(label, *cells):
    return f"  {label:<10}{'; '.join(cells)}"
