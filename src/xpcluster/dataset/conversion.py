"""The two steps from an array to an `ArrayDataset`: validate the values, then scale them.

They are separate because Dask blocks are validated one by one, but must share one scale.
"""

from typing import Any, NamedTuple

from xpcluster.arrays.context import HOST, Array, ArrayContext, DType, get_context
from xpcluster.arrays.dispatch import select_compute_context
from xpcluster.arrays.validation import as_weights, get_result_dtype
from xpcluster.dataset.array_dataset import ArrayDataset
from xpcluster.kernels import select_primitives
from xpcluster.kernels.contracts import RowBlock
from xpcluster.preprocessing.geometry import Geometry
from xpcluster.preprocessing.magnitude import (
    check_max_abs,
    choose_safe_scale,
    choose_unit_scale,
    get_clip_limit,
)
from xpcluster.preprocessing.scaling import Scaling

#: A weight below this fraction of the maximum could underflow in float32.
_MIN_FLOAT32_WEIGHT = 2.0**-50


class ValueRange(NamedTuple):
    #: The maximum absolute value over all rows.
    max_abs: float
    #: The maximum absolute value over the rows of positive weight or, in a query, over the centers.
    max_abs_for_scaling: float
    #: The range of the positive weights.
    min_weight: float = 1.0
    max_weight: float = 1.0


def validate_rows(
    X: Array,
    weights: Any,
    geometry: Geometry,
    result_dtype: DType,
    name: str = "X",
    *,
    allow_all_zero_weights: bool = False,
    allow_fortran_order: bool = False,
) -> tuple[Array, Array | None, ValueRange]:
    """Return the (n, d) rows after the metric's transform, the (n,) weights, and their ranges.

    With `allow_fortran_order`, column-major NumPy rows are not copied.
    """
    context = select_compute_context(get_context(X))
    keeps_fortran_order = (
        allow_fortran_order
        and context is HOST
        and get_context(X) is HOST
        and X.dtype == result_dtype
        and X.flags.f_contiguous
    )
    data = X if keeps_fortran_order else convert_for_kernels(X, context)
    max_abs = check_max_abs(data, name)
    if geometry.transforms_rows:
        data = geometry.transform(context, data, name, result_dtype)
        max_abs = check_max_abs(data, name)
    if weights is None:
        return data, None, ValueRange(max_abs, max_abs)
    weights, min_weight, max_weight = as_weights(
        weights, data.shape[0], context, allow_float32=True, allow_all_zero=allow_all_zero_weights
    )
    max_abs_for_scaling = max_abs
    if not min_weight:
        max_abs_for_scaling, min_weight = _compute_positive_weight_range(context, data, weights)
    return data, weights, ValueRange(max_abs, max_abs_for_scaling, min_weight, max_weight)


def build_dataset(
    value_range: ValueRange,
    data: Array,
    weights: Array | None,
    input_context: ArrayContext,
    result_dtype: DType,
    geometry: Geometry,
) -> ArrayDataset:
    """Scale validated rows and weights. Rows of weight 0 do not influence the scale."""
    context, weight_scale = select_compute_context(input_context), 1.0
    if weights is not None:
        weight_scale = choose_unit_scale(context, context.widest_float, value_range.max_weight)
    # Widen instead of scaling if possible: float64 holds the square of any float32, whereas scaling
    # for an outlier could make the other rows' squares underflow.
    fits_result_dtype = (
        choose_safe_scale(context, result_dtype, value_range.max_abs) == 1
        and choose_safe_scale(context, result_dtype, value_range.max_abs_for_scaling) == 1
        and value_range.min_weight * weight_scale > _MIN_FLOAT32_WEIGHT
    )
    dtype = result_dtype if fits_result_dtype else context.widest_float
    scale = choose_safe_scale(context, dtype, value_range.max_abs_for_scaling)
    scaling = Scaling(input_context, context, result_dtype, scale, weight_scale, geometry)
    if scale != 1 or value_range.max_abs > get_clip_limit(context, dtype):
        data = scaling.scale_values(context, data, dtype)
    if weights is not None:
        weights = context.transfer(weights * weight_scale, dtype)
    block = RowBlock(data, weights, dtype, context, geometry.term, geometry.on_sphere)
    dataset = ArrayDataset(block, primitives=select_primitives(context), scaling=scaling)
    return dataset.attach_norm_factors(geometry.norm_factors)


def convert_for_kernels(X: Array, context: ArrayContext) -> Array:
    """Return `X` in `context` and in C order: 8- and 16-bit pixels unchanged, else as floats."""
    input_context, primitives = get_context(X), select_primitives(context)
    xp, supports_uint16 = input_context.xp, input_context.library in ("numpy", "cupy")
    if X.dtype in (xp.uint8, xp.int16) or (X.dtype == xp.uint16 and supports_uint16):
        X = context.transfer(X)
        return primitives.convert_to_c_order(context, X, X.dtype)
    dtype = get_result_dtype(X, context)
    if input_context is not HOST:
        X = input_context.transfer(X, get_result_dtype(X, input_context))
    return primitives.convert_to_c_order(context, context.transfer(X), dtype)


def _compute_positive_weight_range(
    context: ArrayContext, data: Array, weights: Array
) -> list[float]:
    """Return the maximum absolute value and the minimum weight of the rows of positive weight.

    Integer `data` never needs scaling, so its maximum is reported as 1.
    """
    xp, has_positive_weight = context.xp, weights > 0
    min_weight = xp.min(xp.where(has_positive_weight, weights, xp.max(weights)))
    if xp.isdtype(data.dtype, "integral"):
        return [1.0, float(min_weight)]

    def compute_max_abs(chunk: slice) -> Array:
        return xp.max(xp.where(has_positive_weight[chunk][:, None], xp.abs(data[chunk, :]), 0.0))

    chunks = list(context.split_rows(*data.shape))
    maxima = select_primitives(context).map_slices(compute_max_abs, chunks)
    return context.fetch_floats(xp.max(xp.stack(maxima)), min_weight)
