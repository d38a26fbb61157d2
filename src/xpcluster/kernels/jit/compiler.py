"""Compile each kernel on first use, once per combination of array dtypes, and cache it on disk."""

import hashlib
import logging
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from types import FunctionType
from typing import Annotated, Any, NamedTuple, TypeAlias

import numba
import numpy as np
from numba.core import event
from numba.extending import register_jitable

from xpcluster import formulas
from xpcluster.exceptions import ParameterTypeError
from xpcluster.formulas.metrics import Formula
from xpcluster.kernels.jit import simd

#: An array that a kernel only reads. `Kernel` compiles such a parameter as read-only.
In: TypeAlias = Annotated[Any, "read"]
#: An array that a kernel writes, and may also read.
Out: TypeAlias = Annotated[Any, "written"]

# Kernels run without the Numba runtime (NRT), whose reference counting would triple their run
# time. Kernels therefore cannot allocate, and take `Scratch` arguments instead.
_JIT_OPTIONS = {"error_model": "numpy", "_nrt": False}

#: The placeholder value of a module global that `Kernel.bind_formulas` replaces.
UNBOUND: Any = object()

_logger = logging.getLogger("xpcluster.compile")


class Scratch(NamedTuple):
    """A kernel argument that is replaced by a new uninitialized array on each call."""

    size: int
    dtype: Any


def compile_inline(function: Callable[..., Any]) -> Callable[..., Any]:
    """Make `function` callable from kernels, which always inline it."""
    register_jitable(forceinline=True, **_JIT_OPTIONS)(function)
    return function


@cache
def compile_for_simd(formula: Formula) -> Callable[..., Any]:
    """Instantiate `formula` for the `simd` namespace, as a function that kernels can call."""
    return compile_inline(formula(simd))


class Kernel:
    """A serial function, compiled on first call, that releases the GIL.

    Array arguments must be C-contiguous, and their parameters annotated with `In` or `Out`.
    """

    def __init__(self, function: Any, bindings: tuple[tuple[str, Formula], ...] = ()) -> None:
        for name, _ in bindings:
            if function.__globals__.get(name) is not UNBOUND:
                raise ParameterTypeError(
                    name, f"is not an UNBOUND global of the kernel's module, {function.__module__}"
                )
        self._function, self._bindings = function, bindings
        self._dispatchers: dict[tuple[Any, ...], Any] = {}

    def bind_formulas(self, **formulas: Formula) -> "Kernel":
        """Return a kernel in which the named module globals are the SIMD forms of `formulas`.

        Raise `TypeError` if a keyword is not a global of the kernel's module set to `UNBOUND`.
        """
        return _get_bound_kernel(self._function, tuple(formulas.items()))

    def __call__(self, *inputs: Any) -> Any:
        args = [np.empty(*arg) if type(arg) is Scratch else arg for arg in inputs]
        dtypes = tuple([arg.dtype for arg in args if type(arg) is np.ndarray])
        dispatcher = self._dispatchers.get(dtypes)
        if dispatcher is None:
            dispatcher = self._dispatchers[dtypes] = self._compile_variant(args, dtypes)
        return dispatcher(*args)

    def _compile_variant(self, args: list[Any], dtypes: tuple[Any, ...]) -> Any:
        function = self._function
        parameter_names = function.__code__.co_varnames
        signature = tuple(
            numba.typeof(arg).copy(layout="C", readonly=function.__annotations__[name] is In)
            if type(arg) is np.ndarray
            else numba.typeof(arg)
            for name, arg in zip(parameter_names, args, strict=False)
        )
        bound_globals = {name: compile_for_simd(formula) for name, formula in self._bindings}
        variant = FunctionType(function.__code__, function.__globals__ | bound_globals)
        # A variant is one combination of dtypes and formulas. Give each variant its own cache index
        # file, because two processes that append to the same index can corrupt it.
        variant_key = "".join(dtype.char + str(dtype.itemsize) for dtype in dtypes)
        variant_key += "".join(formula.__name__ for _, formula in self._bindings)
        variant.__qualname__ = f"{function.__name__}_{variant_key}_{_compute_source_digest()}"
        dispatcher = numba.njit(variant, nogil=True, **_JIT_OPTIONS)
        with suppress(RuntimeError):  # No cache directory is writable: compile in every process.
            dispatcher.enable_caching()
        with event.install_listener("numba:compile", _CompileLogger(dispatcher)):
            dispatcher.compile(signature)
        dispatcher.disable_compile()
        return dispatcher


_get_bound_kernel = cache(Kernel)


class _CompileLogger(event.Listener):  # type: ignore[misc]
    """Log the compilation of one dispatcher. A load from the disk cache emits no event."""

    def __init__(self, dispatcher: Any) -> None:
        self._dispatcher = dispatcher

    def on_start(self, compile_event: Any) -> None:
        if compile_event.data["dispatcher"] is self._dispatcher:
            name = self._dispatcher.py_func.__name__.strip("_").replace("_", " ")
            _logger.info("compiling the '%s' kernel for this CPU (first use only)", name)

    def on_end(self, compile_event: Any) -> None:
        pass


@cache
def _compute_source_digest() -> str:
    """Hash the source of all kernels and formulas, for use in cache keys.

    Numba invalidates a cache entry when the kernel's own file changes, but not when the file of an
    inlined function changes.
    """
    directories = Path(__file__).parents[1], Path(formulas.__file__).parent
    paths = (path for directory in directories for path in sorted(directory.rglob("*.py")))
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()[:10]
