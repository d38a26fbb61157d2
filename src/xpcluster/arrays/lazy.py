"""Detection of the arrays that are processed blockwise. This module does not import Dask."""

import math
from importlib.util import find_spec
from typing import Any

import array_api_compat as compat
import numpy as np

from xpcluster.exceptions import ParameterTypeError

#: If Dask is installed, a larger memory-mapped array is processed in blocks instead of copied.
MAX_COPY_BYTES = 2**26


def is_lazy(x: Any) -> bool:
    """Return whether `x` is a Dask array."""
    return type(x) is not np.ndarray and bool(compat.is_dask_array(x))


def resolve_chunk_sizes(x: Any) -> Any:
    """Return `x` with a known shape. Unknown chunk sizes require computing the Dask graph."""
    return x.copy().compute_chunk_sizes() if is_lazy(x) and math.isnan(x.size) else x


def reject_lazy(x: Any, name: str) -> None:
    """Raise for a Dask array, data frame or xarray object, which NumPy would load entirely."""
    if is_lazy(x):
        raise ParameterTypeError(
            name, f"is a Dask array, but this operation needs it in memory: pass {name}.compute()"
        )
    if hasattr(type(x), "__dask_graph__") and x.__dask_graph__() is not None:
        accessor = "data" if hasattr(type(x), "dims") else "to_dask_array()"
        raise ParameterTypeError(
            name, f"is backed by Dask: pass {name}.{accessor} or {name}.compute()"
        )


def is_large_memmap(x: Any) -> bool:
    """Return whether `x` is a memory map above `MAX_COPY_BYTES`, and Dask is installed."""
    return isinstance(x, np.memmap) and x.nbytes > MAX_COPY_BYTES and has_dask()


def has_dask() -> bool:
    """Return whether Dask is installed."""
    return find_spec("dask") is not None


def needs_blockwise(X: Any, *, is_transformed: bool = False) -> bool:
    """Return whether the (n, d) matrix `X` must be processed in blocks.

    A large memory map needs no blocks if the kernels can read it without a copy. `is_transformed`
    means that the metric transforms the rows, for example by normalizing them, which is a copy.
    """
    if not is_large_memmap(X):
        return is_lazy(X)
    has_kernel_dtype = X.dtype in (np.uint8, np.uint16, np.int16, np.float32, np.float64)
    return X.ndim == 2 and (is_transformed or not (has_kernel_dtype and X.flags.c_contiguous))
