"""Look up backends by name, and transfer arrays to them."""

from importlib import import_module
from typing import Any

import array_api_compat as compat

from xpcluster.arrays.context import (
    HOST,
    Array,
    ArrayContext,
    BackendError,
    create_context,
    get_context,
)
from xpcluster.arrays.cuda import get_gpu_context
from xpcluster.arrays.dispatch import use_context
from xpcluster.arrays.out_of_memory import release_memory_on_error
from xpcluster.arrays.validation import as_numeric_array
from xpcluster.exceptions import ParameterValueError


@release_memory_on_error
def asarray(x: Any, backend: str) -> Array:
    """Move data to a backend. Memory is shared, not copied, where that is possible.

    Parameters
    ----------
    x : array_like
    backend : str
        ``"numpy"``, ``"cupy"``, ``"cupy:1"``, ``"torch"``, ``"torch:cuda"`` or ``"jax"``.

    Examples
    --------
    >>> xc.asarray([[1, 2]], "numpy")
    array([[1, 2]])
    """
    context = parse_backend(backend)
    # Passing HOST keeps the caller's CUDA stream current, even if `x` is a PyTorch tensor.
    with use_context(context, HOST):
        x = as_numeric_array(x, "x")
        _check_integers_fit(x, context)
        return context.transfer(x)


def backends() -> list[str]:
    """Return the names of the backends that are available on this machine.

    Examples
    --------
    >>> xc.backends()[0]
    'numpy'
    """
    return [name for name in ("numpy", "cupy", "torch", "torch:cuda", "jax") if _is_available(name)]


def parse_backend(backend: str) -> ArrayContext:
    """Return the context that `backend` names, or raise `BackendError` if it is unavailable."""
    library, _, device = str(backend).partition(":")
    if backend == "numpy":
        return HOST
    if library == "cupy" and (not device or device.isdecimal()):
        return get_gpu_context(int(device) if device else None)
    if library == "torch":
        torch = _import_library("torch")
        try:
            return get_context(torch.empty(0, device=device or "cpu"))
        except (AssertionError, RuntimeError) as error:
            cause = str(error).partition(". ")[0]
            raise BackendError(f"PyTorch cannot use the device {device!r}: {cause}") from error
    if backend == "jax":
        empty_array = _import_library("jax.numpy").zeros(0)
        return create_context(compat.array_namespace(empty_array), empty_array.device)
    raise ParameterValueError(
        "backend",
        f"must be 'numpy', 'cupy', 'cupy:N', 'torch', 'torch:DEVICE' or 'jax', got {backend!r}",
    )


def _check_integers_fit(x: Array, context: ArrayContext) -> None:
    """Raise if an integer would overflow on a backend without 64-bit dtypes."""
    xp = get_context(x).xp
    is_downcast = context.widest_float == context.xp.float32 and x.dtype in (xp.int64, xp.uint64)
    if is_downcast and 0 not in x.shape and (int(xp.min(x)) < -(2**31) or int(xp.max(x)) >= 2**31):
        raise ParameterValueError(
            "x", f"has integers beyond 32 bits, but 64-bit dtypes are disabled in {context.library}"
        )


def _import_library(module_name: str) -> Any:
    try:
        return import_module(module_name)
    except ImportError as error:
        package = module_name.partition(".")[0]
        raise BackendError(f"{package} is not installed: run `pip install {package}`") from error


def _is_available(backend: str) -> bool:
    try:
        parse_backend(backend)
    except BackendError:
        return False
    return True
