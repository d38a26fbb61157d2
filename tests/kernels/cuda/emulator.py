"""An emulated GPU: array-api-strict's "device2", with the real CUDA kernels run on the CPU.

Only `compiler.launch_grid`, the last step of a launch, is replaced. The library's code still
selects the kernel, sizes the grid and allocates the buffers.
"""

import ctypes
import shutil
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from importlib.util import find_spec
from threading import RLock
from typing import NamedTuple

import numpy as np
import pytest

from tests.kernels.cuda import toolchain
from xpcluster.arrays import context, cuda, streams, transfers

#: Indexed by the `Fault` enum of emulator.h.
FAULT_MESSAGES = [
    None,
    "out of bounds",
    "threads diverged at a barrier",
    "shared memory overflowed",
]


class KernelFault(AssertionError):
    """An emulated kernel did something that is undefined on a GPU."""


class Launch(NamedTuple):
    source: toolchain.KernelSource
    n_blocks: int
    shared_bytes: int


class _CArray(ctypes.Structure):
    _fields_ = (("data", ctypes.c_void_p), ("length", ctypes.c_ssize_t))


@dataclass
class Emulator:
    #: Whether threads and thread blocks run in descending order.
    is_reversed: bool = False
    #: Whether every thread block but the last is skipped, to emulate very large grids.
    runs_last_block_only: bool = False
    #: Applied to each `toolchain.KernelSource` before compilation, for fault injection.
    transform_source: object = lambda source: source
    launches: list[Launch] = field(default_factory=list)

    def launch_grid(self, kernel, n_blocks, args, shared_bytes):
        from xpcluster.kernels.cuda.compiler import THREADS_PER_BLOCK

        host_args = [arg if isinstance(arg, np.generic) else arg._array for arg in args]
        argument_types = tuple(
            (host_arg.dtype, isinstance(host_arg, np.ndarray)) for host_arg in host_args
        )
        source = toolchain.transpile_kernel(kernel, argument_types)
        self.launches.append(Launch(source, n_blocks, shared_bytes))
        assert 0 < n_blocks < 2**31
        assert all(host_arg.flags.c_contiguous for host_arg in host_args)
        c_args = [
            _CArray(host_arg.ctypes.data, host_arg.size)
            if isinstance(host_arg, np.ndarray)
            else ctypes.create_string_buffer(host_arg.tobytes())
            for host_arg in host_args
        ]
        pointers = (ctypes.c_void_p * len(c_args))(*map(ctypes.addressof, c_args))
        library = toolchain.compile_for_cpu(self.transform_source(source))
        n_skipped_blocks = n_blocks - 1 if self.runs_last_block_only else 0
        if fault_code := library.run_grid(
            n_blocks, n_skipped_blocks, THREADS_PER_BLOCK, shared_bytes, self.is_reversed, pointers
        ):
            raise KernelFault(f"{source.name}: {FAULT_MESSAGES[fault_code]}")


@contextmanager
def emulate_gpu():
    """Make xpcluster treat "device2" as CuPy's GPU 0, and yield the `Emulator`."""
    toolchain.require_tool(find_spec("cupy"), 'CuPy: pip install ".[test-cuda]"')
    toolchain.require_tool(shutil.which("g++"), "g++")
    xp = pytest.importorskip("array_api_strict")

    from xpcluster.kernels.cuda import compiler

    gpu_device, original_create_context = xp.Device("device2"), context.create_context
    gpu_context = replace(original_create_context(xp, gpu_device), library="cupy", gpu_id=0)

    def create_context(namespace, device):
        return gpu_context if device == gpu_device else original_create_context(namespace, device)

    def upload_array(source, dtype, gpu_id):
        return xp.asarray(source, dtype=dtype, device=gpu_device)

    def make_contiguous(x):
        return xp.asarray(np.ascontiguousarray(x._array), device=gpu_device)

    def allocate_with_sentinel(shape, *, dtype, device):
        """Replace `empty`, so that a read of uninitialized memory changes the result."""
        return xp.full(shape, 99, dtype=dtype, device=device)

    with pytest.MonkeyPatch.context() as patch:
        # The lock serializes concurrent tasks, because the compiled kernels have global state.
        emulator, task_lock = Emulator(), RLock()
        patch.setattr(compiler, "launch_grid", emulator.launch_grid)
        patch.setattr(context, "create_context", create_context)
        patch.setattr(cuda, "get_gpu_context", lambda gpu_id=None: gpu_context)
        patch.setattr(cuda, "activate_device", lambda *contexts: nullcontext())
        patch.setattr(transfers, "upload_array", upload_array)
        patch.setattr(streams, "use_task_stream", lambda *args: task_lock)
        patch.setattr(xp, "ascontiguousarray", make_contiguous, raising=False)
        patch.setattr(xp, "empty", allocate_with_sentinel)
        yield emulator
