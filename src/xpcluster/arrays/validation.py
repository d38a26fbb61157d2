"""Validation of input arrays: dtype rules, and errors that locate the invalid element."""

import math
from numbers import Real
from typing import Any

import numpy as np

from xpcluster.arrays.context import HOST, Array, ArrayContext, DType, get_context, to_numpy
from xpcluster.arrays.lazy import reject_lazy
from xpcluster.exceptions import ParameterError, ParameterTypeError, ParameterValueError


def as_numeric_array(x: Any, name: str) -> Array:
    """Return `x` as a real or boolean array of any shape, keeping its library and device."""
    reject_lazy(x, name)
    if hasattr(x, "toarray") or getattr(x, "is_sparse", False):
        raise ParameterTypeError(name, "is sparse, which is not supported: pass a dense array")
    context = get_context(x)
    if context is HOST:
        x = _convert_to_ndarray(x, name)
    elif context.library == "torch":
        x = x.detach()
    if not context.xp.isdtype(x.dtype, ("bool", "integral", "real floating")):
        raise ParameterTypeError(name, f"must contain real numbers, not {x.dtype}")
    if context.library in ("torch", "jax") and "bfloat" in str(x.dtype):  # NumPy lacks bfloat16.
        return context.xp.astype(x, context.xp.float32)
    return x


def as_matrix(x: Any, name: str) -> Array:
    """Return `x` as a numeric (n, d) array with d > 0."""
    x = as_numeric_array(x, name)
    shape = tuple(x.shape)
    if len(shape) != 2:
        hint = "; reshape to (-1, 1) for one feature or (1, -1) for one row" * (len(shape) == 1)
        raise ParameterValueError(name, f"must be 2-D, one row per sample, got shape {shape}{hint}")
    if not shape[1]:
        raise ParameterValueError(name, f"has no columns: its shape is {shape}")
    return x


def check_columns(x: Array, name: str, centers: Array) -> None:
    """Raise unless `x` (n, d) has as many columns as the fitted `centers` (k, d)."""
    if x.shape[1] != centers.shape[1]:
        raise ParameterValueError(
            name, f"has {x.shape[1]} columns, but the fit has {centers.shape[1]}"
        )


def as_weights(
    weights: Any,
    n_rows: int,
    context: ArrayContext,
    *,
    allow_float32: bool = False,
    allow_all_zero: bool = False,
) -> tuple[Array, float, float]:
    """Return the validated (n_rows,) weights in `context`, with their minimum and maximum.

    Their dtype is the widest float. If `allow_float32`, booleans and integers of up to 16 bits
    become float32 instead.
    """
    weights = as_numeric_array(weights, "weights")
    if tuple(weights.shape) != (n_rows,):
        raise ParameterValueError(
            "weights", f"must have shape ({n_rows},), one per row, got {tuple(weights.shape)}"
        )
    allow_float32 &= get_context(weights).xp.isdtype(weights.dtype, ("bool", "integral"))
    weights = context.transfer(
        weights, get_result_dtype(weights, context) if allow_float32 else context.widest_float
    )
    min_weight, max_weight = check_finite_range(weights, "weights")
    if min_weight < 0:
        raise build_element_error("weights", "has a negative value", weights < 0)
    if max_weight == 0 and not allow_all_zero:
        raise ParameterValueError("weights", "are all zero: no rows remain to cluster")
    return weights, min_weight, max_weight


def count_effective_rows(weights: Array) -> float:
    """Return the sum of the (n,) `weights`, counting each positive weight below 1 as 1."""
    xp = get_context(weights).xp
    return float(xp.sum(xp.where((weights > 0) & (weights < 1), 1.0, weights)))


def get_result_dtype(x: Array, context: ArrayContext) -> DType:
    """Return the float dtype, in the library of `context`, of results computed from `x`."""
    input_context = get_context(x)
    xp = input_context.xp
    if x.dtype == xp.bool:
        return context.xp.float32
    is_integral = xp.isdtype(x.dtype, "integral")
    fits_float32 = xp.iinfo(x.dtype).bits <= 16 if is_integral else xp.finfo(x.dtype).bits <= 32
    return (
        context.xp.float32
        if fits_float32 or input_context.widest_float == xp.float32
        else context.widest_float
    )


def check_finite_range(x: Array, name: str) -> tuple[float, float]:
    """Return the minimum and maximum of a float array, or raise if a value is not finite."""
    if 0 in x.shape:
        return 0.0, 0.0
    context = get_context(x)
    xp = context.xp
    min_value, max_value = context.fetch_floats(xp.min(x), xp.max(x))
    if not (math.isfinite(min_value) and math.isfinite(max_value)):
        problem, is_invalid = "has NaN", xp.isnan(x)
        if not bool(xp.any(is_invalid)):
            problem, is_invalid = "has an infinite value", xp.isinf(x)
        raise build_element_error(name, problem, is_invalid)
    return min_value, max_value


def build_element_error(
    name: str, problem: str, is_invalid: Array, suffix: str = ""
) -> ParameterError:
    """Return a `ParameterValueError` located at the first true element of `is_invalid`.

    The message consists of the parameter's `name`, the `problem`, the location and the `suffix`.
    """
    xp = get_context(is_invalid).xp
    flat_index = xp.argmax(xp.astype(xp.reshape(is_invalid, (-1,)), xp.uint8))
    index = np.unravel_index(int(to_numpy(flat_index)), tuple(is_invalid.shape))
    return _set_location(ParameterValueError(name, problem, suffix=suffix), index)


def _set_location(error: ParameterError, index: tuple[Any, ...]) -> ParameterError:
    index = tuple(map(int, index))
    if len(index) in (1, 2):
        error.update_fields(row=index[0], column=index[1] if len(index) == 2 else None)
    else:
        error.update_fields(problem=f"{error.problem} at index {index}")
    return error


def _convert_to_ndarray(x: Any, name: str) -> Array:
    if isinstance(x, list | tuple) and x:
        reject_lazy(x[0], f"{name}[0]")
    if hasattr(x, "_mask") and np.ma.is_masked(x):  # The first test avoids importing numpy.ma.
        raise build_element_error(name, "has a masked value", np.ma.getmaskarray(x))
    try:
        array = np.asarray(x)
    except ValueError as error:
        raise ParameterValueError(name, "has rows of different lengths") from error
    if array.dtype.kind in "OUS":
        objects = np.asarray(x, dtype=object)
        for index, value in np.ndenumerate(objects):
            if not isinstance(value, Real | np.bool_):
                problem = "must be an array of numbers, but"
                if not index:
                    raise ParameterTypeError(name, f"{problem} is {value!r:.60}")
                raise _set_location(ParameterTypeError(name, f"{problem} has {value!r}"), index)
        return objects.astype(np.float64)
    return array.astype(array.dtype.newbyteorder("="), copy=False)
