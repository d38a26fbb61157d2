"""The limits of each output format, for validating output paths before any computation."""

from pathlib import Path

import numpy as np

from xpcluster.arrays.context import Array
from xpcluster.files import FilePath, check_output_path, get_file_identity
from xpcluster.image.pixel_data import PixelData

#: These formats store any shape and dtype, and can be written tile by tile.
_ARRAY_SUFFIXES = (".tif", ".tiff", ".npy")
_JPEG_SUFFIXES = (".jpg", ".jpeg")
IMAGE_SUFFIXES = (".png", *_JPEG_SUFFIXES, ".webp", *_ARRAY_SUFFIXES)
LABEL_SUFFIXES = (".png", *_ARRAY_SUFFIXES)
_MAX_SIDE_LENGTHS = {".webp": 16383, ".jpg": 65500, ".jpeg": 65500}


def get_suffix(path: FilePath) -> str:
    """Return the suffix of `path` in lowercase."""
    return Path(path).suffix.lower()


def is_array_format(path: FilePath) -> bool:
    """Return whether `path` is a TIFF or .npy file, which stores any array and is streamable."""
    return get_suffix(path) in _ARRAY_SUFFIXES


def get_map_paths(directory: FilePath, name: str, k: int, suffix: str) -> list[Path]:
    """Return the paths of `k` masks or membership maps."""
    return [Path(directory, f"{name}-{cluster}{suffix}") for cluster in range(k)]


def check_image_path(path: FilePath, pixel_data: PixelData, palette: Array) -> str:
    """Return the suffix of `path`. Raise if its format cannot store the rendered image.

    The image is rendered with `palette`, of shape (k, channels).
    """
    suffix = check_band_path(path, pixel_data, IMAGE_SUFFIXES)
    if suffix in _ARRAY_SUFFIXES:
        return suffix
    if palette.shape[1] not in (1, 3):
        raise create_format_error(path, f"{palette.shape[1]} channels of data")
    if palette.dtype == np.uint16 and suffix != ".png":
        raise create_format_error(path, "16-bit values", ".png or .tif")
    if pixel_data.opacity is not None and suffix in _JPEG_SUFFIXES:
        raise ValueError(f"cannot write {path}: JPEG has no transparency; use .png")
    if max(pixel_data.shape) > (max_length := _MAX_SIDE_LENGTHS.get(suffix, 2**31)):
        raise create_format_error(path, f"more than {max_length} pixels a side", ".png")
    return suffix


def check_band_path(
    path: FilePath, pixel_data: PixelData, suffixes: tuple[str, ...] = LABEL_SUFFIXES
) -> str:
    """Return the suffix of `path`. Raise if its format cannot store a single-band image."""
    suffix = check_output_path(path, suffixes)
    _check_not_input_file(path, pixel_data.input_paths)
    if len(pixel_data.shape) > 2 and suffix not in _ARRAY_SUFFIXES:
        raise create_format_error(path, "a volume")
    return suffix


def check_stream_path(path: FilePath, input_paths: tuple[Path, ...]) -> str:
    """Return the suffix of `path`. Raise if its format cannot be written tile by tile."""
    if not is_array_format(path):
        raise create_format_error(path, "an image that is written tile by tile")
    _check_not_input_file(path, input_paths)
    return check_output_path(path)


def create_format_error(
    path: FilePath, content: str, alternatives: str = ".tif or .npy"
) -> ValueError:
    """Return the error for a format that cannot store `content`."""
    return ValueError(
        f"cannot write {path}: {Path(path).suffix} cannot hold {content}; use {alternatives}"
    )


def _check_not_input_file(path: FilePath, input_paths: tuple[Path, ...]) -> None:
    if get_file_identity(path) in map(get_file_identity, input_paths):
        raise ValueError(
            f"cannot write {path}: it is the input image that was segmented, or its mask"
        )
