"""Lazy reading of TIFF, .npy and Zarr files as Dask arrays.

Each task opens the file by path and reads one window, which is a rectangular region of the array.
"""

from collections.abc import Callable
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from xpcluster.arrays.context import Array
from xpcluster.blockwise.collection import create_windowed_array
from xpcluster.extras import require_extra
from xpcluster.image.files import tiff
from xpcluster.image.files.image_file import ImageFile, NotStreamableError, wrap_raw_array

Window = tuple[slice, ...]

#: The maximum decoded size of a TIFF segment, which is a tile or a strip.
_MAX_SEGMENT_BYTES = 2**28


def open_npy(path: Path) -> ImageFile:
    """Return a .npy file as a Dask array of the stored shape."""
    memmap = np.load(path, mmap_mode="r")
    pixels = create_windowed_array(
        _add_modification_check(path, partial(_read_npy_window, path)), memmap.shape, memmap.dtype
    )
    return wrap_raw_array(pixels)


def open_zarr(path: Path) -> ImageFile:
    """Return a Zarr array as a Dask array of the stored shape."""
    with require_extra("dask"):
        import zarr
    node = zarr.open(path, mode="r")
    if isinstance(node, zarr.Group):
        names = ", ".join(sorted(node.keys())[:8]) or "none"
        raise NotStreamableError(f"is a Zarr group; pass the path of one of its members: {names}")
    pixels = create_windowed_array(node.__getitem__, node.shape, node.dtype, node.chunks)
    return wrap_raw_array(pixels)


def open_tiff(path: Path) -> tuple[ImageFile, int]:
    """Return the first image, with lazy pixels (H, W) or (H, W, C), and the number of images."""
    with path.open("rb") as file:
        layout = tiff.read_streamable_layout(file)
    samples = _open_samples(path, layout.page_index)
    # Converting one pixel gives the dtypes and channel counts without decoding the file.
    prototype = tiff.convert_samples(
        np.zeros((1, 1, samples.shape[2]), samples.dtype), _get_page(path, layout.page_index)
    )

    def map_samples(extract: Callable[[Path, int, Array], Array], template: Array) -> Array:
        return samples.map_blocks(
            partial(extract, path, layout.page_index),
            drop_axis=[2] * (template.ndim == 2),
            chunks=(*samples.chunks[:2], *template.shape[2:]),
            dtype=template.dtype,
            meta=template[:0],
        )

    pixels = map_samples(_extract_pixels, prototype.pixels)
    alpha = None if prototype.alpha is None else map_samples(_extract_alpha, prototype.alpha)
    if alpha is None and layout.mask_page_index is not None:
        alpha = (_open_samples(path, layout.mask_page_index)[..., 0] > 0) * np.uint8(255)
    pixels = pixels[..., 0] if prototype.pixels.shape[2] == 1 else pixels
    return ImageFile(pixels, alpha, prototype.nodata, layout.georeferencing), layout.n_images


def _add_modification_check(
    path: Path, read_window: Callable[[Window], Array]
) -> Callable[[Window], Array]:
    """Wrap `read_window` to raise if the file changes. Each Dask computation rereads the file."""
    mtime_and_size = _get_mtime_and_size(path)

    def read_checked_window(window: Window) -> Array:
        if _get_mtime_and_size(path) != mtime_and_size:
            raise ValueError(f"{path} has changed since it was opened")
        return read_window(window)

    return read_checked_window


def _get_mtime_and_size(path: Path) -> tuple[int, int]:
    stat_result = path.stat()
    return stat_result.st_mtime_ns, stat_result.st_size


def _read_npy_window(path: Path, window: Window) -> Array:
    # A long-lived memory map would keep every accessed memory page in the process's resident set.
    return np.array(np.load(path, mmap_mode="r")[window])


def _open_samples(path: Path, page_index: int) -> Array:
    """Return a page's raw samples as a Dask array (H, W, n_samples) of segment-aligned blocks."""
    page = _get_page(path, page_index)
    n_planes, depth, height, width, samples_per_plane = page.shaped
    segment_shape = segment_height, segment_width = (
        (page.tilelength, page.tilewidth)
        if page.is_tiled
        else (min(page.rowsperstrip, height), width)
    )
    if depth > 1:
        raise NotStreamableError(f"its page is three-dimensional, with ImageDepth={depth}")
    segment_bytes = segment_height * segment_width * samples_per_plane * page.dtype.itemsize
    if segment_bytes > _MAX_SEGMENT_BYTES:
        raise NotStreamableError(
            f"each tile or strip takes {segment_bytes:,} bytes; the limit is {_MAX_SEGMENT_BYTES:,}"
        )
    n_segments = n_planes * -(-height // segment_height) * -(-width // segment_width)
    if len(page.dataoffsets) != n_segments:
        raise ValueError(f"it has {len(page.dataoffsets)} tiles or strips, expected {n_segments}")
    n_samples = n_planes * samples_per_plane
    read_window = _add_modification_check(
        path, partial(_read_tiff_window, path, page_index, segment_shape)
    )
    return create_windowed_array(
        read_window, (height, width, n_samples), page.dtype, (*segment_shape, n_samples)
    )


def _read_tiff_window(
    path: Path, page_index: int, segment_shape: tuple[int, int], window: Window
) -> Array:
    """Decode the samples in `window`, which must start on a segment boundary."""
    page, (row_slice, column_slice, _) = _get_page(path, page_index), window
    n_planes, _, image_height, image_width, samples_per_plane = page.shaped
    segment_height, segment_width = segment_shape
    n_segment_rows, n_segment_columns = (
        -(-image_height // segment_height),
        -(-image_width // segment_width),
    )
    window_height, window_width = (
        row_slice.stop - row_slice.start,
        column_slice.stop - column_slice.start,
    )
    out = np.empty((window_height, window_width, n_planes, samples_per_plane), page.dtype)
    with path.open("rb") as file:
        for plane, segment_row, segment_column in np.ndindex(
            n_planes, -(-window_height // segment_height), -(-window_width // segment_width)
        ):
            segment_index = (
                (plane * n_segment_rows + row_slice.start // segment_height + segment_row)
                * n_segment_columns
                + column_slice.start // segment_width
                + segment_column
            )
            top, left = segment_row * segment_height, segment_column * segment_width
            target = out[top : top + segment_height, left : left + segment_width, plane]
            file.seek(page.dataoffsets[segment_index])
            encoded_bytes = (
                file.read(page.databytecounts[segment_index])
                if page.dataoffsets[segment_index]
                else None
            )
            try:
                segment = page.decode(
                    encoded_bytes or None,
                    segment_index,
                    jpegtables=page.jpegtables,
                    jpegheader=page.jpegheader,
                )[0]
                target[...] = (
                    page.nodata if segment is None else segment[0, : len(target), : target.shape[1]]
                )
            except MemoryError:
                raise
            except Exception as error:  # Decoders raise arbitrary exception types.
                raise ValueError(
                    f"{path} is damaged in tile or strip {segment_index}: {error}"
                ) from error
    return out.reshape(window_height, window_width, -1)


def _extract_pixels(path: Path, page_index: int, samples: Array) -> Array:
    return tiff.convert_samples(samples, _get_page(path, page_index)).pixels


def _extract_alpha(path: Path, page_index: int, samples: Array) -> Array:
    return tiff.convert_samples(samples, _get_page(path, page_index)).alpha


def _get_page(path: Path, page_index: int) -> Any:
    return _load_cached_page(path, page_index, _get_mtime_and_size(path))


@lru_cache(maxsize=8)
def _load_cached_page(path: Path, page_index: int, mtime_and_size: tuple[int, int]) -> Any:
    """Return the parsed page. `mtime_and_size` invalidates the cache when the file changes."""
    return tiff.load_page(path, page_index)
