"""Converting any supported image to a flat array of pixels with weights.

A pixel is excluded if its weight is 0: it is transparent, masked, nodata or not finite.
"""

import math
from dataclasses import dataclass, replace
from numbers import Integral
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from xpcluster.arrays.context import Array, get_context
from xpcluster.arrays.dispatch import use_compute_context
from xpcluster.arrays.validation import as_numeric_array
from xpcluster.exceptions import ParameterTypeError, ParameterValueError, emit_warning
from xpcluster.image.files.image_file import (
    ImageFile,
    TiffTags,
    get_raw_array,
    get_white_level,
    wrap_raw_array,
)
from xpcluster.image.files.read import as_image_file
from xpcluster.image.masks import compute_mask_weights
from xpcluster.image.nodata import Nodata, check_nodata, compute_has_data_mask
from xpcluster.kernels import select_primitives

NO_PIXELS_MESSAGE = "image has no valid pixel: all are transparent, masked, nodata or NaN"
#: A last axis longer than this, with a short first axis, suggests a channels-first array.
_MAX_PLAUSIBLE_CHANNELS = 32


class ReadOptions(NamedTuple):
    """The arguments that determine how an image is interpreted."""

    nodata: Nodata = "auto"
    channel_axis: int | str | None = "auto"


@dataclass(frozen=True, eq=False)
class PixelData:
    """An image or a tile, flattened to one row per pixel."""

    #: (n, channels), in the caller's array library and dtype.
    pixels: Array
    #: The image's shape without its channel axis.
    shape: tuple[int, ...]
    #: The channel axis of the input, or None if it had none.
    channel_axis: int | None
    #: (n,) uint8 or float weights from 0 to `max_opacity`, or None if all pixels are opaque.
    opacity: Array | None = None
    #: The weight of an opaque pixel.
    max_opacity: int = 1
    georeferencing: TiffTags = ()
    #: The scalar nodata value in effect.
    nodata: float | None = None
    #: The files of the image and its mask, which no output may overwrite.
    input_paths: tuple[Path, ...] = ()
    is_fully_excluded: bool = False
    #: For a tile, the image coordinates of its first pixel.
    origin: tuple[int, ...] = ()
    #: For a tile, the longest side of the entire image, in pixels.
    longest_side: int = 0

    def expand_to_rgb(self) -> "PixelData":
        """Return this gray image with its channel repeated three times."""
        xp = get_context(self.pixels).xp
        axis = -1 if self.channel_axis is None else self.channel_axis
        return replace(self, pixels=xp.concat([self.pixels] * 3, axis=1), channel_axis=axis)


def check_read_options(nodata: Any, channel_axis: Any) -> ReadOptions:
    """Validate `nodata` and `channel_axis`, and return them as built-in types."""
    if isinstance(channel_axis, Integral):
        channel_axis = int(channel_axis)
    elif channel_axis not in ("auto", None):
        raise ParameterTypeError(
            "channel_axis", f"must be 'auto', None or an integer, got {channel_axis!r}"
        )
    return ReadOptions(check_nodata(nodata), channel_axis)


def as_pixel_data(image: Any, mask: Any, read_options: ReadOptions) -> PixelData:
    """Flatten `image`, and combine its alpha, its nodata and `mask` into one weight per pixel."""
    with use_compute_context(image):
        image, mask = as_image_file(image), as_image_file(mask)
        file = image if isinstance(image, ImageFile) else wrap_raw_array(image)
        pixel_data = _convert_image_file(file, read_options)
        context = get_context(pixel_data.pixels)
        if mask is not None:
            mask_weights = compute_mask_weights(mask, pixel_data.shape, context)
            pixel_data = _multiply_opacity(pixel_data, mask_weights)
        pixel_data = _exclude_nonfinite_pixels(pixel_data)
        opacity = pixel_data.opacity
        return replace(
            pixel_data,
            input_paths=get_input_paths(image, mask),
            is_fully_excluded=opacity is not None and not bool(context.xp.any(opacity > 0)),
        )


def get_input_paths(*images: Any) -> tuple[Path, ...]:
    """Return the paths of the files that `images` were read or memory-mapped from."""
    return tuple(Path(path) for image in images if (path := _get_input_path(image)))


def select_pixel_array(file: ImageFile, read_options: ReadOptions) -> tuple[Array, Any]:
    """Return the pixel array and its `channel_axis`.

    `read_options.channel_axis` applies only if the file does not specify its channel axis.
    """
    raw_array = get_raw_array(file)
    if raw_array is None or read_options.channel_axis == "auto":
        return file.pixels, "auto"
    return raw_array, read_options.channel_axis


def move_channels_last(image: Array, channel_axis: Any) -> tuple[Array, int | None]:
    """Return `image` as (*shape, channels), and `channel_axis` with "auto" resolved."""
    xp, shape = get_context(image).xp, tuple(image.shape)
    if channel_axis == "auto":
        channel_axis = None if len(shape) == 2 else -1
        if len(shape) == 3 and 1 < shape[0] <= 4 and shape[2] > _MAX_PLAUSIBLE_CHANNELS:
            emit_warning(f"image has shape {shape}: if its channels come first, set channel_axis=0")
    if len(shape) - (channel_axis is not None) not in (2, 3) or 0 in shape:
        raise ParameterValueError(
            "image", f"must have pixels along 2 or 3 axes besides its channels, got shape {shape}"
        )
    if channel_axis is None:
        return image[..., None], None
    if not -len(shape) <= channel_axis < len(shape):
        raise ParameterValueError("channel_axis", f"is {channel_axis}, but image has shape {shape}")
    return xp.moveaxis(image, int(channel_axis), -1), channel_axis


def _get_input_path(image: Any) -> Any:
    if isinstance(image, ImageFile):
        return image.path or _get_input_path(image.pixels)
    array = image.data if _is_masked_array(image) else image
    return array.filename if isinstance(array, np.memmap) else None


def _is_masked_array(array: Any) -> bool:
    # Testing `_mask` first avoids importing numpy.ma for a plain array.
    return hasattr(array, "_mask") and np.ma.isMaskedArray(array)


def _convert_image_file(file: ImageFile, read_options: ReadOptions) -> PixelData:
    """Flatten the pixels, and weight them by alpha, a masked array's mask and nodata."""
    (image, channel_axis), array_mask = select_pixel_array(file, read_options), None
    if _is_masked_array(image):
        image, array_mask = image.data, np.ma.getmaskarray(image)
    pixel_data = _flatten_image(as_numeric_array(image, "image"), channel_axis)
    pixel_data = replace(pixel_data, georeferencing=file.georeferencing)
    if (alpha := file.alpha) is not None:
        max_alpha = get_white_level(alpha.dtype)
        if alpha.dtype.kind not in "ub":
            alpha = np.nan_to_num(alpha).clip(0, max_alpha)
        pixel_data = _multiply_opacity(pixel_data, alpha.reshape(-1), max_alpha)
    if array_mask is not None:
        is_masked = _flatten_image(array_mask, channel_axis).pixels.any(axis=1)
        pixel_data = _multiply_opacity(pixel_data, ~is_masked)
    nodata = file.nodata if isinstance(read_options.nodata, str) else read_options.nodata
    pixel_data = replace(pixel_data, nodata=None if isinstance(nodata, tuple) else nodata)
    if nodata is None:
        return pixel_data
    return _multiply_opacity(pixel_data, compute_has_data_mask(pixel_data.pixels, nodata))


def _flatten_image(image: Array, channel_axis: Any) -> PixelData:
    image, channel_axis = move_channels_last(image, channel_axis)
    *shape, n_channels = image.shape
    pixels = get_context(image).xp.reshape(image, (-1, n_channels))
    return PixelData(pixels, tuple(shape), channel_axis)


def _multiply_opacity(pixel_data: PixelData, factors: Array, max_factor: int = 1) -> PixelData:
    """Return `pixel_data` with its opacity multiplied by ``factors / max_factor``.

    The opacity stays uint8 if possible, because a color histogram requires uint8 weights.
    """
    xp = get_context(factors).xp
    if factors.dtype == xp.bool:
        factors = xp.astype(factors, xp.uint8)
    if bool(xp.all(factors == max_factor)):
        return pixel_data
    if factors.dtype != xp.uint8:
        factors, max_factor = xp.astype(factors, xp.float32) / max_factor, 1
    if pixel_data.opacity is not None:
        dtype = xp.uint8 if factors.dtype == pixel_data.opacity.dtype == xp.uint8 else xp.float32
        factors = xp.astype(factors, dtype) * xp.astype(pixel_data.opacity, dtype)
    return replace(pixel_data, opacity=factors, max_opacity=pixel_data.max_opacity * max_factor)


def _exclude_nonfinite_pixels(pixel_data: PixelData) -> PixelData:
    """In a float image, exclude NaN and infinite pixels, and set all excluded pixels to 0."""
    context, pixels = get_context(pixel_data.pixels), pixel_data.pixels
    xp = context.xp
    if not xp.isdtype(pixels.dtype, "real floating"):
        return pixel_data
    if select_primitives(context).compute_max_abs(context, pixels) == math.inf:
        pixel_data = _multiply_opacity(pixel_data, xp.all(xp.isfinite(pixels), axis=1))
    if pixel_data.opacity is None:
        return pixel_data
    return replace(pixel_data, pixels=xp.where(pixel_data.opacity[:, None] > 0, pixels, 0.0))
