"""The values that mark a pixel as having no data."""

import math
from collections.abc import Callable
from numbers import Real
from typing import Any, TypeAlias

import numpy as np

from xpcluster.arrays.context import Array, ArrayContext, get_context
from xpcluster.exceptions import ParameterTypeError, ParameterValueError
from xpcluster.preprocessing.chunking import build_by_chunks

#: "auto" for the file's tag, None to disable, a value to match in any band, or one color.
Nodata: TypeAlias = str | float | tuple[float, ...] | None

#: The tolerance for a nodata value of +/- ``finfo.max``. GIS programs round that value to varying
#: precision, both in the file's tag and in the pixels.
_EXTREME_VALUE_RTOL = 2e-6


def check_nodata(nodata: Any) -> Nodata:
    """Validate the `nodata` argument, and return it as built-in types."""
    if nodata is None or (isinstance(nodata, str) and nodata == "auto"):
        return nodata
    is_color = isinstance(nodata, tuple | list) or (hasattr(nodata, "ndim") and nodata.ndim == 1)
    values = list(nodata) if is_color else [nodata]
    if not values or not all(isinstance(value, Real) for value in values):
        raise ParameterTypeError(
            "nodata", f"must be 'auto', None, a number or a tuple of numbers, got {nodata!r}"
        )
    numbers = tuple(value.item() if isinstance(value, np.generic) else value for value in values)
    if not all(map(math.isfinite, numbers)):  # Nonfinite pixels are always excluded.
        return None
    return numbers if is_color else numbers[0]


def compute_has_data_mask(pixels: Array, nodata: float | tuple[float, ...]) -> Array:
    """Return (n,) Booleans that are False where (n, channels) `pixels` match `nodata`.

    A tuple must match in all channels, and a scalar in any channel.
    A value that the dtype of `pixels` cannot represent matches nothing.
    """
    context, (n_pixels, n_channels) = get_context(pixels), pixels.shape
    xp, is_color = context.xp, isinstance(nodata, tuple)
    values = nodata if isinstance(nodata, tuple) else (nodata,) * n_channels
    if len(values) != n_channels:
        raise ParameterValueError(
            "nodata", f"has {len(values)} values, but the image has {n_channels} channels"
        )
    predicates = [_create_not_equal_predicate(context, pixels.dtype, value) for value in values]

    def compute_chunk(chunk: slice) -> Array:
        has_data = predicates[0](pixels[chunk, 0])
        for channel in range(1, n_channels):
            differs = predicates[channel](pixels[chunk, channel])
            has_data = has_data | differs if is_color else has_data & differs
        return has_data

    return build_by_chunks(context, (n_pixels,), xp.bool, compute_chunk)


def find_unused_value(palette: Array, preferred: float | None) -> float | None:
    """Return a nodata value that is not in the host `palette`, or None if all values are used."""
    if palette.dtype.kind == "f":
        return preferred if preferred is not None and preferred not in palette else math.nan
    limits = np.iinfo(palette.dtype)
    lowest_values = range(limits.min, min(limits.min + palette.size, limits.max))
    candidates = (
        int(value)
        for value in (preferred, limits.max, *lowest_values)
        if value is not None and limits.min <= value <= limits.max
    )
    return next((value for value in candidates if value not in palette), None)


def _create_not_equal_predicate(
    context: ArrayContext, dtype: Any, nodata: float
) -> Callable[[Array], Array]:
    xp = context.xp
    if xp.isdtype(dtype, "real floating"):
        max_value = float(xp.finfo(dtype).max)
        if math.isclose(abs(nodata), max_value, rel_tol=_EXTREME_VALUE_RTOL):
            return lambda x: math.copysign(1, nodata) * x < max_value * (1 - _EXTREME_VALUE_RTOL)
        if abs(nodata) < max_value:
            return lambda x: x != float(nodata)
    elif dtype == xp.bool:
        if nodata in (0, 1):
            return lambda x: x != bool(nodata)
    elif xp.iinfo(dtype).min <= nodata <= xp.iinfo(dtype).max and nodata == int(nodata):
        return lambda x: x != int(nodata)
    return lambda x: xp.ones_like(x, dtype=xp.bool)
