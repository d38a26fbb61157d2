"""The device that runs a case: a real GPU, or the tests' emulator with a smaller input."""

import json
import tempfile
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np


class Counts(NamedTuple):
    n_operations: int
    n_synchronizations: int
    uploaded_bytes: int
    downloaded_bytes: int
    n_kernels: int
    #: The measured total duration of the operations on the device.
    busy_seconds: float | None = None


@dataclass(frozen=True)
class Gpu:
    is_real, max_rows = True, 2**62

    def activate(self):
        return nullcontext()

    def generate_input(self, generate, n_rows):
        import cupy

        cupy.get_default_memory_pool().free_all_blocks()
        return generate(cupy, n_rows)

    def synchronize(self):
        import cupy

        cupy.cuda.runtime.deviceSynchronize()

    def count_operations(self, function, scale_size):
        """Trace `function` with PyTorch's profiler, which also sees CuPy's kernels and copies.

        The profiler slows every later launch, so a process that calls this must time nothing.
        """
        import torch

        torch.cuda.synchronize()
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
            function()
            self.synchronize()
        with tempfile.TemporaryDirectory() as directory:
            path = Path(directory, "trace.json")
            profiler.export_chrome_trace(str(path))
            return count_trace_events(json.loads(path.read_text())["traceEvents"])


@dataclass(frozen=True)
class EmulatedGpu:
    #: The default is large enough that a fit uses a color table and a summary, as at full size.
    max_rows: int = 300**2
    is_real = False

    def activate(self):
        from tests.kernels.cuda.emulator import emulate_gpu

        return emulate_gpu()

    def generate_input(self, generate, n_rows):
        from tests.support.backends import BACKENDS

        return BACKENDS["emulated"](generate(np, n_rows))

    def synchronize(self):
        pass

    def count_operations(self, function, scale_size):
        """Count the operations of `function`. `scale_size` extrapolates the size of a transfer."""
        from tests.kernels.cuda.counting import count_operations, record_operations

        with record_operations() as operations:
            function()
        return Counts(*count_operations(operations))._replace(
            uploaded_bytes=sum(scale_size(operation.uploaded_bytes) for operation in operations),
            downloaded_bytes=sum(
                scale_size(operation.downloaded_bytes) for operation in operations
            ),
        )


def count_trace_events(events):
    """Return the `Counts` of the device events in a Chrome trace. Each download synchronizes."""
    kernels, copies, fills = (
        [event for event in events if event.get("cat") == category]
        for category in ("kernel", "gpu_memcpy", "gpu_memset")
    )
    if not kernels:
        raise RuntimeError("the profiler recorded no kernel")
    uploads, downloads = (
        [event["args"]["bytes"] for event in copies if direction in event["name"]]
        for direction in ("HtoD", "DtoH")
    )
    operations = kernels + copies + fills
    return Counts(
        len(operations),
        len(downloads),
        sum(uploads),
        sum(downloads),
        len({event["name"] for event in kernels}),
        sum(event["dur"] for event in operations) / 1e6,
    )
