"""Selection of an output file's dtype, nodata value and alpha band, for every image source."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from xpcluster.arrays.context import Array
from xpcluster.files import FilePath
from xpcluster.image.files.image_file import TiffTags
from xpcluster.image.nodata import find_unused_value
from xpcluster.image.output.formats import create_format_error, get_suffix, is_array_format
from xpcluster.image.spaces import RANGE_TOLERANCE

#: The nodata value of a uint8 mask, whose other values are 0 and 255.
_MASK_NODATA = 128


class OutputMetadata(NamedTuple):
    """The properties of an input image that its outputs inherit."""

    georeferencing: TiffTags
    nodata: float | None
    #: Whether any pixel is excluded or partially transparent.
    has_alpha: bool


class OutputPlan(NamedTuple):
    """The encoding of one output file."""

    dtype: "np.dtype[Any]"
    georeferencing: TiffTags
    nodata: float | None = None
    #: Whether the last channel is alpha.
    has_alpha: bool = False


def plan_output(
    path: FilePath,
    palette: Array,
    metadata: OutputMetadata,
    can_encode_alpha_as_nodata: Callable[[Array], bool],
) -> tuple[Array, OutputPlan]:
    """Return the (k, channels) host `palette` in a dtype that `path` supports, and the plan.

    If the plan has a nodata value, the returned palette has an extra row filled with that value,
    for excluded pixels (label k).
    """
    if not is_array_format(path) or palette.dtype == bool:
        palette = _quantize_palette(palette, path)
    # GIS programs recognize an alpha band only in a few band layouts, but always recognize nodata.
    is_gis_raster = bool(metadata.georeferencing) or metadata.nodata is not None
    if is_array_format(path) and is_gis_raster and metadata.has_alpha:
        nodata = find_unused_value(palette, metadata.nodata)
        if nodata is not None and can_encode_alpha_as_nodata(palette):
            palette = np.concatenate([palette, np.full_like(palette[:1], nodata)])
            return palette, OutputPlan(palette.dtype, metadata.georeferencing, nodata)
    return palette, OutputPlan(palette.dtype, metadata.georeferencing, None, metadata.has_alpha)


def plan_label_output(path: FilePath, k: int, metadata: OutputMetadata) -> OutputPlan:
    """Return the plan for a label image. If the image needs a nodata value, that value is `k`."""
    has_nodata = bool(metadata.georeferencing) or metadata.has_alpha
    dtype = np.min_scalar_type(k if has_nodata else k - 1)
    if dtype.itemsize > 2 and get_suffix(path) == ".png":
        raise create_format_error(path, f"{k} labels")
    return OutputPlan(dtype, metadata.georeferencing, k if has_nodata else None)


def encode_map(
    path: FilePath, values: Array, valid_mask: Array | None, metadata: OutputMetadata
) -> tuple[Array, OutputPlan]:
    """Return a mask or membership map converted to its stored dtype, and its output plan.

    Booleans are scaled to uint8 in [0, 255], as are floats if `path` is a PNG file. Pixels where
    `valid_mask` is False are set to nodata. `values` and `valid_mask` are NumPy or Dask arrays
    with the image's shape.
    """
    if values.dtype == bool:
        values = (values * np.uint8(255)).astype(np.uint8)
    elif get_suffix(path) == ".png":
        values = (values * 255).round().astype(np.uint8)
    nodata = None
    if valid_mask is not None:
        nodata = _MASK_NODATA if values.dtype == np.uint8 else np.nan
        values = np.where(valid_mask, values, values.dtype.type(nodata))
    return values, OutputPlan(values.dtype, metadata.georeferencing, nodata)


def _quantize_palette(palette: Array, path: FilePath) -> Array:
    """Return `palette` as uint8 or uint16. Floats and Booleans are scaled from [0, 1] to uint8."""
    low, high = palette.min(), palette.max()
    if palette.dtype.kind in "bf" and low >= -RANGE_TOLERANCE and high <= 1 + RANGE_TOLERANCE:
        return np.round(palette * 255.0).astype(np.uint8)
    if palette.dtype.kind in "iu" and low >= 0 and int(high) < 2**16:
        return palette.astype(np.uint16 if palette.itemsize == 2 or int(high) > 255 else np.uint8)
    raise create_format_error(path, f"{palette.dtype} values from {low:g} to {high:g}")
