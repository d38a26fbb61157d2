"""The predicted time of a call on an H100, from its counts and the work that it launches."""

import math
from contextlib import ExitStack, contextmanager
from importlib import import_module
from time import perf_counter
from typing import NamedTuple
from unittest.mock import patch

import numpy as np

from xpcluster.arrays.context import get_numpy_dtype

#: The overhead of a device operation, including Python, from profiles of `segment` on an H100.
SECONDS_PER_OPERATION = 38e-6
#: Estimates from the H100's specification: device memory bandwidth, float32 throughput, and
#: transfer bandwidth for pageable host memory.
BYTES_PER_SECOND, FLOPS, TRANSFER_BYTES_PER_SECOND = 2.5e12, 30e12, 10e9
#: A subtraction and a multiply-add, for each row and each parameter of a center.
_FLOP_PER_PARAMETER = 3

#: The (module, function) of each fitting stage. A call that launches no kernel counts as host time.
_HOST_STAGES = [
    ("kmeans", "initialize_centers"),
    ("kmeans", "refine_centers"),
    ("summary", "draw_plusplus_indices"),
    ("summary", "_bin_color_cells"),
    ("fuzzy", "run_fuzzy_cmeans"),
    ("mixture", "run_em"),
]


class Prediction(NamedTuple):
    """The terms of the cost model, in seconds."""

    operations: float
    kernels: float
    transfers: float
    host: float


class Workload:
    """The work of one call. `kernel_seconds` covers fused kernels, not CuPy array operations."""

    def __init__(self, scale_size):
        """`scale_size` extrapolates a size from the emulator's smaller input to `Case.n_rows`."""
        self.kernel_seconds = self.host_seconds = 0.0
        self._scale_size, self._n_launches, self._n_parameters = scale_size, 0, 0
        self._launch_counts_at_steps = set()

    @property
    def n_steps(self):
        """The number of reported iterations that launched a kernel."""
        return len(self._launch_counts_at_steps)

    def record_progress(self, progress):
        if progress.objective is not None:
            self._launch_counts_at_steps.add(self._n_launches)

    @contextmanager
    def record(self):
        from xpcluster.kernels.cuda import compiler, planning

        wrappers = [
            (compiler, "launch_grid", self._wrap_launch),
            (planning.LaunchPlan, "run_kernel", self._wrap_plan),
            *(
                (import_module(f"xpcluster.algorithms.{module}"), name, self._wrap_stage)
                for module, name in _HOST_STAGES
            ),
        ]
        with ExitStack() as stack:
            for owner, name, wrap in wrappers:
                stack.enter_context(patch.object(owner, name, wrap(getattr(owner, name))))
            yield

    def predict_time(self, counts):
        return Prediction(
            SECONDS_PER_OPERATION * counts.n_operations,
            self.kernel_seconds,
            (counts.uploaded_bytes + counts.downloaded_bytes) / TRANSFER_BYTES_PER_SECOND,
            self.host_seconds,
        )

    def _wrap_launch(self, launch_grid):
        def record_launch(kernel, n_blocks, args, *other_args):
            n_bytes = sum(
                self._scale_size(arg.size) * get_numpy_dtype(arg.dtype).itemsize
                for arg in args
                if not isinstance(arg, np.generic)
            )
            n_flop = _FLOP_PER_PARAMETER * self._n_parameters * self._scale_size(int(args[-2]))
            self.kernel_seconds += max(n_bytes / BYTES_PER_SECOND, n_flop / FLOPS)
            self._n_launches, self._n_parameters = self._n_launches + 1, 0
            return launch_grid(kernel, n_blocks, args, *other_args)

        return record_launch

    def _wrap_plan(self, run_kernel):
        def record_parameters(plan, *args, **options):
            self._n_parameters = math.prod(plan.parameters.shape)
            return run_kernel(plan, *args, **options)

        return record_parameters

    def _wrap_stage(self, function):
        def time_stage(*args, **options):
            host_seconds, n_launches, start = self.host_seconds, self._n_launches, perf_counter()
            result = function(*args, **options)
            if self._n_launches == n_launches:  # Overwrite, to count nested stages only once.
                self.host_seconds = host_seconds + perf_counter() - start
            return result

        return time_stage
