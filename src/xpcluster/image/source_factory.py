"""Selecting the `ImageSource` for an input: in memory, or tile by tile."""

import math
import os
from pathlib import Path
from typing import Any

import numpy as np

from xpcluster.arrays import lazy
from xpcluster.arrays.context import HOST, get_context, to_numpy
from xpcluster.arrays.dispatch import select_compute_context
from xpcluster.arrays.memory import get_available_memory
from xpcluster.image.colors import can_count_colors
from xpcluster.image.files.image_file import ImageFile, wrap_raw_array
from xpcluster.image.files.read import as_image_file, read_image
from xpcluster.image.memory_source import MemorySource
from xpcluster.image.pixel_data import (
    ReadOptions,
    as_pixel_data,
    move_channels_last,
    select_pixel_array,
)
from xpcluster.image.source import ImageSource

#: The GPU memory for color tables and for the temporary arrays of one chunk of rows.
_GPU_WORKSPACE_BYTES = 2**28
#: The GPU memory per pixel for labels, opacity, weights and distances.
_BYTES_PER_PIXEL_WITH_HISTOGRAM, _BYTES_PER_PIXEL_WITHOUT_HISTOGRAM = 12, 32
#: The rows of a fit exist as converted colors, as features, and as scaled features.
_FEATURE_COPY_COUNT = 3
#: An image up to this size is not tiled for the GPU, because it would be a single tile.
_MIN_TILED_BYTES = 2**24


def create_source(
    image: Any,
    mask: Any,
    read_options: ReadOptions,
    device: str | None,
    *,
    is_spatial: bool = False,
    needs_whole_image: bool = False,
    tiling_requires_histogram: bool = False,
    shows_progress: bool = False,
) -> ImageSource:
    """Return a `TiledSource` or a `MemorySource` for `image`.

    A lazy image is always tiled. A large memory map, or an image that exceeds the GPU's memory, is
    tiled unless `needs_whole_image` is set. With `tiling_requires_histogram`, a non-lazy image is
    tiled only if it exceeds the GPU's memory and a histogram of its colors can be built.
    `is_spatial` says whether pixel positions are features.
    """
    is_zarr_store = isinstance(image, str | os.PathLike) and Path(image).is_dir()
    image = read_image(image, lazy=True) if is_zarr_store else as_image_file(image)
    file = image if isinstance(image, ImageFile) else wrap_raw_array(image)
    if not lazy.is_lazy(file.pixels):
        mask = as_image_file(mask)
        is_tiled = not needs_whole_image and (
            (lazy.is_large_memmap(file.pixels) and not tiling_requires_histogram)
            or _should_tile_for_gpu(
                file, mask, read_options, device, is_spatial, tiling_requires_histogram
            )
        )
        if not is_tiled:
            return MemorySource(as_pixel_data(image, mask, read_options), device)
        if (gpu_id := select_compute_context(HOST, device).gpu_id) is not None:
            device = f"cuda:{gpu_id}"  # Worker threads do not inherit the current device.
    # Imported here, because these modules import Dask.
    from xpcluster.image.tiled_image import as_tiled_image
    from xpcluster.image.tiled_source import TiledSource

    tiled_image = as_tiled_image(file, as_image_file(mask), read_options, device)
    return TiledSource(tiled_image, shows_progress=shows_progress)


def _should_tile_for_gpu(
    file: ImageFile,
    mask: Any,
    read_options: ReadOptions,
    device: str | None,
    is_spatial: bool,
    requires_histogram: bool,
) -> bool:
    """Return whether a host image can be tiled, and is estimated to exceed free GPU memory."""
    if device in (None, "cpu") or getattr(file.pixels, "nbytes", 0) <= _MIN_TILED_BYTES:
        return False
    if not get_context(file.pixels).on_cpu or not lazy.has_dask():
        return False
    pixels, channel_axis = select_pixel_array(file, read_options)
    pixels = to_numpy(pixels)
    if channel_axis == "auto":
        channel_axis = None if pixels.ndim == 2 else -1
    *shape, n_channels = move_channels_last(pixels, channel_axis)[0].shape
    pixel_prototype = np.empty((0, n_channels), pixels.dtype.newbyteorder("="))
    can_build_histogram = (
        not is_spatial and can_count_colors(pixel_prototype) and _has_8_bit_opacity(file, mask)
    )
    if requires_histogram and not can_build_histogram:
        return False
    # The factor 2 allows for the device's C-order copy of a Fortran-order image.
    bytes_per_pixel = 2 * n_channels * pixel_prototype.itemsize
    if can_build_histogram:
        bytes_per_pixel += _BYTES_PER_PIXEL_WITH_HISTOGRAM
    else:
        n_features = n_channels + is_spatial * len(shape)
        feature_bytes = n_features * max(pixel_prototype.itemsize, 4)
        bytes_per_pixel += _BYTES_PER_PIXEL_WITHOUT_HISTOGRAM + _FEATURE_COPY_COUNT * feature_bytes
    available_bytes = get_available_memory(select_compute_context(HOST, device))
    return bool(_GPU_WORKSPACE_BYTES + math.prod(shape) * bytes_per_pixel > available_bytes)


def _has_8_bit_opacity(file: ImageFile, mask: Any) -> bool:
    """Return whether the dtypes of the alpha and `mask` guarantee that the weights are uint8."""
    is_binary_mask = mask is None or str(getattr(mask, "dtype", "")).endswith("bool")
    return is_binary_mask and (file.alpha is None or file.alpha.dtype.itemsize == 1)
