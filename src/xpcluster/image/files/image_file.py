"""The result type of all image readers, and the limits on the size of a decoded image."""

import math
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np

from xpcluster.arrays.context import Array
from xpcluster.picklable import Picklable

#: The limits on a decoded image. They are checked against the dimensions in the file's header, so
#: that a small compressed file cannot exhaust memory.
MAX_PIXELS, MAX_BYTES = 2**30, 2**34

#: TIFF tags, each as (code, type, count, value).
TiffTags: TypeAlias = tuple[tuple[int, int, int, Any], ...]

#: EXIF orientation -> (whether to transpose, row step, column step). A step of -1 flips the axis
#: after the transposition.
_ORIENTATION_TRANSFORMS = {
    2: (False, 1, -1),
    3: (False, -1, -1),
    4: (False, -1, 1),
    5: (True, 1, 1),
    6: (True, 1, -1),
    7: (True, -1, -1),
    8: (True, -1, 1),
}


class TooLargeError(Exception):
    """An image exceeds `MAX_PIXELS` or `MAX_BYTES`. The message gives its size."""


class NotStreamableError(ValueError):
    """A file cannot be read tile by tile. The message gives the reason."""


@dataclass(frozen=True, eq=False, repr=False)
class ImageFile(Picklable):
    """The result of `read_image`.

    Attributes
    ----------
    pixels : numpy.ndarray of shape (H, W), (H, W, C) or, for a volume, (D, H, W, C)
        The pixel values in the file's dtype, with the EXIF orientation applied. After a lazy read,
        `pixels` and `alpha` are Dask arrays.
    alpha : numpy.ndarray, or None
        Each pixel's opacity, from 0 to the maximum of an integer dtype, or from 0 to 1 for floats.
    nodata : float or None
        The value that marks a missing measurement.
    georeferencing : tuple
        A GeoTIFF's tags, each as (code, type, count, value).
    path : pathlib.Path or None
    """

    __module__ = "xpcluster"

    pixels: Array
    alpha: Array | None = None
    nodata: float | None = None
    georeferencing: TiffTags = ()
    path: Any = None
    #: The array as stored, if the file does not specify its channel axis.
    _raw_array: Array | None = None

    def __repr__(self) -> str:
        return (
            f"ImageFile(shape={self.pixels.shape}, dtype={self.pixels.dtype}, "
            f"alpha={self.alpha is not None}, nodata={self.nodata})"
        )


def wrap_raw_array(
    array: Array, alpha: Array | None = None, nodata: float | None = None
) -> ImageFile:
    """Wrap `array` in an `ImageFile` that leaves the channel axis to the `channel_axis` option."""
    return ImageFile(array, alpha, nodata, _raw_array=array)


def get_raw_array(image_file: ImageFile) -> Array | None:
    """Return the array as stored, or None if the file specifies its channel axis."""
    return image_file._raw_array  # noqa: SLF001


def check_size(shape: tuple[int, ...], n_bytes: int) -> None:
    """Raise `TooLargeError` above `MAX_PIXELS` or `MAX_BYTES`. `shape` omits the channel axis."""
    if math.prod(shape) > MAX_PIXELS:
        raise TooLargeError(f"it has {' x '.join(map(str, shape[::-1]))} pixels")
    if n_bytes > MAX_BYTES:
        raise TooLargeError(f"its pixels take {n_bytes / 2**30:,.0f} GiB")


def get_white_level(dtype: Any) -> int:
    """Return the value of white, or of full opacity: the maximum of an integer dtype, else 1."""
    return int(np.iinfo(dtype).max) if np.issubdtype(dtype, np.integer) else 1


def apply_orientation(image: ImageFile, orientation: Any) -> ImageFile:
    """Return `image` transposed and flipped as the EXIF `orientation` specifies."""
    is_transposed, row_step, column_step = _ORIENTATION_TRANSFORMS.get(orientation, (False, 1, 1))
    depth_slices = (slice(None),) * (image.pixels.ndim == 4)

    def orient_array(array: Array) -> Array:
        array = array.swapaxes(len(depth_slices), len(depth_slices) + 1) if is_transposed else array
        return np.ascontiguousarray(array[*depth_slices, ::row_step, ::column_step])

    alpha = None if image.alpha is None else orient_array(image.alpha)
    return replace(image, pixels=orient_array(image.pixels), alpha=alpha)
