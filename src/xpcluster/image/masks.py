"""Converting the `mask` argument to one weight per pixel."""

from functools import partial
from typing import Any

import numpy as np

from xpcluster.arrays.context import Array, ArrayContext, get_context
from xpcluster.arrays.lazy import is_lazy
from xpcluster.arrays.validation import as_numeric_array, check_finite_range
from xpcluster.exceptions import ParameterValueError
from xpcluster.image.files.image_file import ImageFile, get_raw_array, get_white_level
from xpcluster.image.nodata import compute_has_data_mask


def as_mask_array(mask: Any, shape: tuple[int, ...]) -> Array:
    """Return `mask` as an array of the image's `shape`. A lazy mask stays lazy."""
    mask = _convert_mask_file(mask) if isinstance(mask, ImageFile) else mask
    mask = mask if is_lazy(mask) else as_numeric_array(mask, "mask")
    if tuple(mask.shape) != shape:
        raise ParameterValueError("mask", f"must have shape {shape}, got {tuple(mask.shape)}")
    return mask


def compute_mask_weights(mask: Any, shape: tuple[int, ...], context: ArrayContext) -> Array:
    """Return (n_pixels,) Booleans if `mask` is binary, and otherwise floats from 0 to 1."""
    mask = as_numeric_array(as_mask_array(mask, shape), "mask")
    if mask.dtype == get_context(mask).xp.bool:
        return context.xp.reshape(context.transfer(mask), (-1,))
    mask = context.transfer(mask, context.xp.float32)
    min_value, max_value = check_finite_range(mask, "mask")
    if min_value < 0 or max_value > 1:
        raise ParameterValueError(
            "mask",
            "must be boolean or hold weights from 0 to 1, "
            f"got values from {min_value:g} to {max_value:g}",
        )
    mask = context.xp.reshape(mask, (-1,))
    return mask > 0 if bool(context.xp.all((mask == 0) | (mask == 1))) else mask


def _convert_mask_file(file: ImageFile) -> Array:
    """Return each pixel's weight: its brightest channel times its opacity."""
    intensities = file.pixels
    if file.nodata is not None:
        zero_nodata = partial(_zero_nodata, nodata=file.nodata)
        intensities = (
            intensities.map_blocks(zero_nodata, dtype=intensities.dtype, meta=intensities._meta)
            if is_lazy(intensities)
            else zero_nodata(intensities)
        )
    if intensities.ndim > 2 and get_raw_array(file) is not file.pixels:
        intensities = intensities.max(axis=-1)
    if file.alpha is None:
        return _normalize_intensities(intensities)
    opacity = file.alpha / np.float32(get_white_level(file.alpha.dtype))
    intensities = np.where(opacity > 0, intensities, intensities.dtype.type(0))
    visible_intensities = np.where(opacity > 0, intensities, intensities.max())
    # A single-color shape on a transparent background selects its pixels, even if it is black.
    is_silhouette = (opacity <= 0).any() and visible_intensities.min() == visible_intensities.max()
    return opacity if is_silhouette else _normalize_intensities(visible_intensities) * opacity


def _zero_nodata(intensities: Array, nodata: float) -> Array:
    """Replace `nodata` and NaN with 0."""
    has_data = compute_has_data_mask(intensities.reshape(-1, 1), nodata).reshape(intensities.shape)
    return np.where(has_data & (intensities == intensities), intensities, 0)


def _normalize_intensities(intensities: Array) -> Array:
    """Return Booleans for a binary integer mask (such as 0 and 255), or else floats from 0 to 1."""
    if (
        intensities.dtype.kind != "f"
        and ((intensities == 0) | (intensities == intensities.max())).all()
    ):
        return intensities > 0
    return intensities / np.float32(get_white_level(intensities.dtype))
