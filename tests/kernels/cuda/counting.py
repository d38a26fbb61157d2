"""A log of the device operations that the library issues to the emulated GPU.

An operation is an upload, a kernel launch, an array operation that launches a kernel, or a
download. Views, `empty` and operations on empty arrays launch nothing.
"""

import inspect
import sys
import threading
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest

import xpcluster

_PACKAGE_PREFIX = f"{Path(xpcluster.__file__).parent}/"
#: An operation issued in these helper modules is attributed to the line that called the helper.
_FORWARDING_MODULES = "arrays/context.py", "kernels/cuda/compiler.py", "kernels/cuda/planning.py"

_DOWNLOAD_METHODS = {"__bool__", "__complex__", "__dlpack__", "__float__", "__index__", "__int__"}
#: CuPy reads a size or a mask from the device in these functions.
_SYNCHRONIZING_FUNCTIONS = {
    "clip",
    "nonzero",
    "repeat",
    "unique_counts",
    "unique_inverse",
    "unique_values",
}
#: In CuPy, these functions call the driver or cuBLAS, and compile no kernel.
_PRECOMPILED_FUNCTIONS = {"__matmul__", "matmul", "zeros", "zeros_like"}
_IGNORED_FUNCTIONS = {
    "empty",
    "empty_like",
    "__array__",
    "__array_namespace__",
    "__buffer__",
    "__iter__",
}
_IGNORED_FUNCTIONS |= {"__dlpack_device__", "__new__", "__reduce__", "__repr__", "__str__"}


class Operation(NamedTuple):
    name: str
    #: "file:line" for each frame in the package, innermost first.
    stack: tuple[str, ...]
    is_synchronization: bool = False
    uploaded_bytes: int = 0
    downloaded_bytes: int = 0
    #: Identifies the kernel that must be compiled, if any.
    kernel_key: object = None

    @property
    def n_bytes(self):
        return self.uploaded_bytes + self.downloaded_bytes

    @property
    def location(self):
        """The innermost "file:line" of `stack`, preferably outside `_FORWARDING_MODULES`."""
        callers = [frame for frame in self.stack if not frame.startswith(_FORWARDING_MODULES)]
        return (callers or self.stack or ["outside the package"])[0]


class Counts(NamedTuple):
    n_operations: int
    n_synchronizations: int
    uploaded_bytes: int
    downloaded_bytes: int
    #: The number of distinct kernels that must be compiled.
    n_kernels: int


def count_operations(operations):
    return Counts(
        len(operations),
        sum(operation.is_synchronization for operation in operations),
        sum(operation.uploaded_bytes for operation in operations),
        sum(operation.downloaded_bytes for operation in operations),
        len({operation.kernel_key for operation in operations} - {None}),
    )


def format_operations(operations):
    """Return a table of the counts for each source line, in order of first execution."""
    operations_by_location = {}
    for operation in operations:
        operations_by_location.setdefault(operation.location, []).append(operation)
    lines = ["  ops syncs  bytes up bytes down kernels"]
    for location, group in {**operations_by_location, "total": operations}.items():
        names = dict.fromkeys(operation.name.strip("_") for operation in group)
        description = location if group is operations else f"{location}  {' '.join(names)}"
        lines.append("{:5}{:6}{:10}{:11}{:8}  {}".format(*count_operations(group), description))
    return "\n".join(lines)


@contextmanager
def record_operations():
    """Yield a list that receives every `Operation`. Use this inside `emulate_gpu`."""
    import array_api_strict as xp

    from xpcluster.kernels.cuda import compiler

    recorder, array_type = _Recorder(xp), type(xp.asarray(0))
    with pytest.MonkeyPatch.context() as patch:
        for owner in xp, xp.fft, xp.linalg, array_type:
            for name, function in list(vars(owner).items()):
                is_public_or_dunder = name.startswith("__") or not name.startswith("_")
                if inspect.isfunction(function) and is_public_or_dunder:
                    patch.setattr(owner, name, recorder.wrap_function(name, function))
        patch.setattr(compiler, "launch_grid", recorder.wrap_launch(compiler.launch_grid))
        yield recorder.operations


class _Recorder:
    def __init__(self, xp):
        self.operations = []
        self._device = xp.Device("device2")
        self._thread_state = threading.local()

    def wrap_launch(self, launch_grid):
        def record_launch(kernel, n_blocks, args, *other_args):
            kernel_key = kernel, tuple(arg.dtype for arg in args)
            name = f"{kernel._func.__name__}()"
            self.operations.append(Operation(name, _get_package_stack(), kernel_key=kernel_key))
            return launch_grid(kernel, n_blocks, args, *other_args)

        return record_launch

    def wrap_function(self, name, function):
        def record_call(*args, **options):
            # array-api-strict's functions call each other. Record only the outermost call.
            if getattr(self._thread_state, "is_in_call", False):
                return function(*args, **options)
            self._thread_state.is_in_call = True
            try:
                result = function(*args, **options)
            finally:
                self._thread_state.is_in_call = False
            if name not in _IGNORED_FUNCTIONS and (
                fields := self._classify_call(name, args, result)
            ):
                self.operations.append(Operation(stack=_get_package_stack(), **fields))
            return result

        return record_call

    def _classify_call(self, name, args, result):
        """Return the fields of the call's `Operation`, or None if it does not use the device."""
        inputs = self._find_device_arrays(args)
        if name in _DOWNLOAD_METHODS and inputs:
            n_bytes = inputs[0].nbytes
            return {"name": "download", "is_synchronization": True, "downloaded_bytes": n_bytes}
        outputs = inputs[:1] if name == "__setitem__" else self._find_device_arrays(result)
        has_boolean_index = name.endswith("item__") and any(
            index.dtype == bool for index in self._find_device_arrays(args[1])
        )
        is_synchronization = bool(inputs) and (
            has_boolean_index or name in _SYNCHRONIZING_FUNCTIONS
        )
        if not (is_synchronization or any(output.size for output in outputs)):
            return None
        if name in ("asarray", "from_dlpack", "to_device") and not inputs:
            return {"name": "upload", "uploaded_bytes": outputs[0].nbytes}
        is_in_place = name == "__setitem__" or (name.startswith("__i") and name != "__invert__")
        if not is_in_place and any(np.may_share_memory(outputs[0], x) for x in inputs):
            return None
        # CuPy compiles a variant for each combination of dtypes and layouts.
        layouts = {(x.dtype, x.flags.c_contiguous or x.ndim) for x in (*inputs, *outputs)}
        kernel_key = None if name in _PRECOMPILED_FUNCTIONS else (name, frozenset(layouts))
        return {"name": name, "is_synchronization": is_synchronization, "kernel_key": kernel_key}

    def _find_device_arrays(self, value):
        """Return the NumPy storage of the device arrays in nested tuples and lists."""
        if isinstance(value, tuple | list):
            return [array for item in value for array in self._find_device_arrays(item)]
        return [value._array] if getattr(value, "_device", None) == self._device else []


def _get_package_stack():
    stack, frame = [], sys._getframe()
    while frame := frame.f_back:
        if (path := frame.f_code.co_filename).startswith(_PACKAGE_PREFIX):
            stack.append(f"{path.removeprefix(_PACKAGE_PREFIX)}:{frame.f_lineno}")
    return tuple(stack)
