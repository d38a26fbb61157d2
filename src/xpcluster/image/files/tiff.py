"""TIFF and GeoTIFF: page selection, conversion of raw samples to pixels, and writing.

As in the TIFF specification, a sample is the value of one channel of one pixel.
"""

import logging
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from threading import get_ident
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import tifffile
from tifffile import EXTRASAMPLE, PHOTOMETRIC

from xpcluster.arrays.context import Array
from xpcluster.arrays.settings import get_thread_count
from xpcluster.image.files import pillow
from xpcluster.image.files.image_file import (
    ImageFile,
    NotStreamableError,
    TiffTags,
    apply_orientation,
    check_size,
    get_white_level,
)
from xpcluster.image.files.profiles import convert_to_srgb

#: The height and width of the tiles that `write_tiff` writes.
TILE_SIZE = 512
_COMPRESSION_BUFFER_BYTES = 2**25
_GEOREFERENCING_TAGS = 33550, 33922, 34264, 34735, 34736, 34737, 50844
_NODATA_TAG, _ORIENTATION_TAG = 42113, 274
#: The values of the Compression tag that denote JPEG.
_JPEG_COMPRESSIONS = 6, 7, 33007, 34892
_ALPHA_SAMPLE_TYPES = EXTRASAMPLE.ASSOCALPHA, EXTRASAMPLE.UNASSALPHA
#: tifffile's axis codes for channels and samples. It also uses T for time, Z for depth, Y for
#: height, X for width and Q for an unknown axis.
_CHANNEL_AXES = "CS"
#: tifffile saves an (H, W, n_bands) array as H pages of width n_bands. A page width up to this
#: limit is interpreted as a band count, because no real image is so narrow.
_MAX_BANDS_AS_PAGE_WIDTH = 32


class TiffLayout(NamedTuple):
    """The page indices and georeferencing of a file's first image, and the file's image count."""

    page_index: int
    mask_page_index: int | None
    georeferencing: TiffTags
    n_images: int


def decode_file(file: BinaryIO) -> tuple[ImageFile, int]:
    """Return the first image, (H, W[, C]), or volume, (D, H, W, C), and the number of images."""
    with _raise_logged_errors(), tifffile.TiffFile(file) as tiff:
        pages, layout = _find_first_image(tiff)
        first_page, georeferencing = pages[0], layout.georeferencing
        if _needs_pillow(first_page):
            image = replace(pillow.decode_file(file, "TIFF")[0], georeferencing=georeferencing)
            return image, len(pages) * layout.n_images
        image = _concatenate_volumes(_decode_pages(tiff, pages))
        if layout.mask_page_index is not None and image.alpha is None:
            mask = tiff.pages[layout.mask_page_index].asarray() > 0
            image = replace(image, alpha=_convert_mask_to_alpha(mask))
        orientation = _get_orientation(first_page, layout)
    image = replace(image, georeferencing=georeferencing)
    return apply_orientation(image, orientation), layout.n_images


def read_streamable_layout(file: BinaryIO) -> TiffLayout:
    """Return the layout, or raise `NotStreamableError` if the image cannot be read in windows."""
    with _raise_logged_errors(), tifffile.TiffFile(file) as tiff:
        pages, layout = _find_first_image(tiff)
        first_page = pages[0]
        if len(pages) > 1:
            raise NotStreamableError(f"its image spans {len(pages)} pages")
        if _needs_pillow(first_page):
            raise NotStreamableError("its color space is Lab or YCbCr")
        if (orientation := _get_orientation(first_page, layout)) not in (None, 1):
            raise NotStreamableError(f"it is rotated or flipped, with Orientation={orientation}")
        if _is_float_lerc(first_page):
            raise NotStreamableError("it contains LERC-compressed floats")
        _check_data_offsets(tiff, first_page)
    return layout


def get_first_page_bytes(path: Path) -> int:
    """Return the uncompressed size of the first page, in bytes."""
    with _raise_logged_errors(), tifffile.TiffFile(path) as tiff:
        return int(tiff.pages.first.nbytes)


def load_page(path: Path, page_index: int) -> Any:
    """Return a `TiffPage` whose decoder and tags remain usable after the file is closed."""
    with _raise_logged_errors(), tifffile.TiffFile(path) as tiff:
        page = tiff.pages[page_index].aspage()
        page.decode, [tag.value for tag in page.tags]  # tifffile loads these on first access.
        return page


def write_tiff(
    file: BinaryIO,
    pixels: Array,
    *,
    has_alpha: bool,
    georeferencing: TiffTags,
    nodata: float | None,
    tiles: Iterator[Array] | None = None,
) -> None:
    """Write `pixels`, of shape (H, W, C) or (D, H, W, C), as a Deflate-compressed TIFF.

    If `tiles` is passed, it supplies the data in row-major order. `pixels` then provides only the
    shape and dtype, and may be a Dask array.
    """
    n_bands = pixels.shape[-1] - has_alpha
    extra_samples = [EXTRASAMPLE.UNSPECIFIED] * (0 if n_bands == 3 else n_bands - 1)
    tags = list(georeferencing)
    if nodata is not None:
        tags.append((_NODATA_TAG, 2, 0, str(nodata)))
    is_multichannel = pixels.shape[-1] > 1
    shape = pixels.shape if is_multichannel else pixels.shape[:-1]
    tifffile.imwrite(
        file,
        pixels.reshape(shape) if tiles is None else tiles,
        shape=shape,
        dtype=pixels.dtype,
        tile=(TILE_SIZE, TILE_SIZE) if tiles or min(pixels.shape[-3:-1]) > TILE_SIZE else None,
        photometric="rgb" if n_bands == 3 else "minisblack",
        planarconfig="contig" if is_multichannel else None,
        extrasamples=extra_samples + [EXTRASAMPLE.UNASSALPHA] * has_alpha or None,
        compression="zlib",
        maxworkers=get_thread_count(),
        buffersize=_COMPRESSION_BUFFER_BYTES,
        bigtiff=pixels.nbytes > 2**31,
        extratags=[(*tag, True) for tag in tags],
        metadata=None,
    )


def _find_first_image(tiff: Any) -> tuple[list[Any], TiffLayout]:
    """Return the first image's pages (several for a volume) and its layout."""
    all_pages: list[Any] = [page.aspage() for page in tiff.pages]
    if not all_pages:
        raise ValueError("it has no pages")
    pages = [page for page in all_pages if not (page.is_reduced or page.is_mask)]
    first_page, *_ = pages = pages or all_pages[:1]
    n_images, series = 1, tiff.series[0]
    if any(_get_page_format(page) != _get_page_format(first_page) for page in pages):
        n_images, pages = len(pages), [first_page]
    if len(tiff.series) > 1 and series.kind in ("ome", "shaped") and len(series.pages) > 1:
        n_images, pages = len(tiff.series), all_pages[: len(series.pages)]
    if "T" in series.axes and "Z" in series.axes:
        n_images = max(n_images, series.shape[series.axes.index("T")])
    georeferencing = tuple(
        _read_raw_tag(tiff, tag) for tag in first_page.tags if tag.code in _GEOREFERENCING_TAGS
    )
    shape = first_page.imagelength, first_page.imagewidth
    mask_indices = (i for i, page in enumerate(all_pages) if page.is_mask and page.shape == shape)
    mask_page_index = next(mask_indices, None) if len(pages) == 1 else None
    page_index = next(i for i, page in enumerate(all_pages) if page is pages[0])
    return pages, TiffLayout(page_index, mask_page_index, georeferencing, n_images)


def _get_orientation(page: Any, layout: TiffLayout) -> Any:
    """Return the Orientation tag, or None for a GeoTIFF, because GIS software ignores the tag."""
    return None if layout.georeferencing else page.tags.valueof(_ORIENTATION_TAG)


def _check_data_offsets(tiff: Any, page: Any) -> None:
    end_offsets = map(sum, zip(page.dataoffsets, page.databytecounts, strict=True))
    if max(end_offsets, default=math.inf) > tiff.filehandle.size:
        raise ValueError("its pixel data extends past the end of the file")


def _is_float_lerc(page: Any) -> bool:
    """Return whether the page may store NaN in LERC's per-tile masks, which tifffile discards."""
    return bool(page.compression == tifffile.COMPRESSION.LERC and page.dtype.kind == "f")


@contextmanager
def _raise_logged_errors() -> Iterator[None]:
    """Raise the first error that tifffile logs on this thread as a `ValueError`.

    On a broken page chain or an unreadable tag, tifffile only logs an error and continues.
    """
    thread_id, messages = get_ident(), []

    def capture_record(record: logging.LogRecord) -> bool:
        if record.thread == thread_id and record.levelno >= logging.ERROR:
            messages.append(record.getMessage().partition("> ")[2] or record.getMessage())
        return record.thread != thread_id

    logger = logging.getLogger("tifffile")
    logger.addFilter(capture_record)
    try:
        yield
    finally:
        logger.removeFilter(capture_record)
    if messages:
        raise ValueError(messages[0])


def _read_raw_tag(tiff: Any, tag: Any) -> tuple[int, int, int, Any]:
    """Return (code, type, count, value).

    Text is kept as bytes, because its encoding is unknown and other tags hold offsets into it.
    """
    value = tag.value
    if tag.dtype == tifffile.DATATYPE.ASCII:
        tiff.filehandle.seek(tag.valueoffset)
        value = tiff.filehandle.read(tag.count)
    return tag.code, int(tag.dtype), tag.count, value


def _get_page_format(page: Any) -> tuple[Any, ...]:
    return page.shape, page.dtype, page.photometric, page.extrasamples


def _needs_pillow(page: Any) -> bool:
    """Return whether the page is Lab or non-JPEG YCbCr, which tifffile does not convert to RGB."""
    is_jpeg = page.compression in _JPEG_COMPRESSIONS
    return page.photometric == PHOTOMETRIC.CIELAB or (
        page.photometric == PHOTOMETRIC.YCBCR and not is_jpeg
    )


def _decode_pages(tiff: Any, pages: list[Any]) -> list[ImageFile]:
    """Return one (D, H, W, C) volume per page, or a single volume if `pages` form one series."""
    series, first_page = tiff.series[0], pages[0]
    # Prefer the series, because its metadata may mark some pages as channels.
    is_one_series = series.keyframe.index == first_page.index and len(series.pages) == len(pages)
    pages_or_series = (
        [series] if is_one_series and first_page.photometric != PHOTOMETRIC.PALETTE else pages
    )
    shape, axes = pages_or_series[0].shape, pages_or_series[0].axes
    spatial_shape = tuple(
        size for size, axis in zip(shape, axes, strict=True) if axis not in _CHANNEL_AXES
    )
    check_size(
        (len(pages_or_series), *spatial_shape) if pages_or_series[1:] else spatial_shape,
        len(pages_or_series) * pages_or_series[0].nbytes,
    )
    for page in pages:
        _check_data_offsets(tiff, page)
    if axes.endswith("QYX") and shape[-1] <= _MAX_BANDS_AS_PAGE_WIDTH < min(shape[-3:-1]):
        axes = axes[:-3] + "YXC"
    return [
        convert_samples(
            _reshape_to_volume(_decode_samples(page_or_series), axes), page_or_series.keyframe
        )
        for page_or_series in pages_or_series
    ]


def _decode_samples(page_or_series: Any) -> Array:
    """Return the raw samples of a page or a series, with NaN restored from LERC's masks."""
    samples, keyframe = page_or_series.asarray(), page_or_series.keyframe
    if not _is_float_lerc(keyframe):
        return samples
    import imagecodecs

    is_series = isinstance(page_or_series, tifffile.TiffPageSeries)
    pages: list[Any] = list(page_or_series.pages) if is_series else [page_or_series]
    for page, planes in zip(pages, samples.reshape(-1, *keyframe.shaped), strict=True):
        for encoded_bytes, segment_index in keyframe.parent.filehandle.read_segments(
            page.dataoffsets, page.databytecounts
        ):
            values, is_valid = (
                imagecodecs.lerc_decode(encoded_bytes, masks=True)
                if encoded_bytes
                else (None, None)
            )
            if values is None or is_valid is None:
                continue
            _, (plane, depth, top, left, _), (_, height, width, _) = keyframe.decode(
                None, segment_index
            )
            tile = planes[plane, depth, top : top + height, left : left + width]
            crop = slice(tile.shape[0]), slice(tile.shape[1])
            if is_valid.ndim == 3:  # With per-band masks, the band axis is first.
                tile[:] = np.moveaxis(np.where(is_valid, values, np.nan), 0, -1)[crop]
            else:
                tile[~is_valid[crop]] = np.nan
    return samples


def _reshape_to_volume(array: Array, axes: str) -> Array:
    """Return `array`, with tifffile's axis codes `axes`, as (D, H, W, C).

    From a time series of volumes, take the first volume.
    """
    if "T" in axes and "Z" in axes:
        array, axes = array.take(0, axes.index("T")), axes.replace("T", "")
    axis_order = sorted(range(len(axes)), key=lambda i: (axes[i] in _CHANNEL_AXES, axes[i] in "YX"))
    height, width = (array.shape[axes.index(axis)] if axis in axes else 1 for axis in "YX")
    n_channels = math.prod(array.shape[i] for i in axis_order if axes[i] in _CHANNEL_AXES)
    return array.transpose(axis_order).reshape(-1, height, width, n_channels)


def convert_samples(samples: Array, page: Any) -> ImageFile:
    """Convert samples (..., n_samples) to pixels (..., C) and alpha (...), using `page`'s tags."""
    alpha, nodata = None, page.tags.valueof(_NODATA_TAG)
    nodata = None if nodata in (None, "") else float(str(nodata).replace(",", "."))
    n_samples, extra_samples = page.samplesperpixel, page.extrasamples
    alpha_types_by_index = {
        index: sample_type
        for index, sample_type in enumerate(extra_samples, n_samples - len(extra_samples))
        if sample_type in _ALPHA_SAMPLE_TYPES
    }
    if alpha_types_by_index and samples.shape[-1] == n_samples:
        alpha_index = min(alpha_types_by_index)
        alpha, samples = samples[..., alpha_index], np.delete(samples, alpha_index, axis=-1)
        if alpha_types_by_index[alpha_index] == EXTRASAMPLE.ASSOCALPHA:
            samples = _unpremultiply_alpha(samples, alpha)
    pixels = _apply_photometric(samples, page)
    # The nodata value applies only to unconverted samples, so mark nodata pixels with alpha 0.
    if nodata is not None and pixels is not samples:
        is_valid = (samples != nodata).all(axis=-1)
        alpha, nodata = (
            _convert_mask_to_alpha(is_valid) if alpha is None else alpha * is_valid,
            None,
        )
    return ImageFile(pixels, alpha, nodata)


def _apply_photometric(samples: Array, page: Any) -> Array:
    """Apply the page's photometric interpretation. If that is a no-op, return `samples` itself."""
    photometric, n_channels = page.photometric, samples.shape[-1]
    if photometric == PHOTOMETRIC.PALETTE and n_channels == 1:
        palette = page.colormap.T
        palette = palette >> 8 if palette.max() > 255 else palette
        colors = palette.astype(np.uint8).take(samples[..., 0], axis=0)
        return convert_to_srgb(colors, page.iccprofile)
    if (photometric, n_channels) in (
        (PHOTOMETRIC.RGB, 3),
        (PHOTOMETRIC.YCBCR, 3),
        (PHOTOMETRIC.SEPARATED, 4),
    ):
        return convert_to_srgb(samples, page.iccprofile)
    n_bits = page.bitspersample
    if n_bits in (1, 2, 4):
        samples, n_bits = samples.astype(np.uint8) * np.uint8(255 // (2**n_bits - 1)), 8
    if photometric == PHOTOMETRIC.MINISWHITE and samples.dtype.kind == "u":
        return 2**n_bits - 1 - samples
    return samples


def _unpremultiply_alpha(premultiplied: Array, alpha: Array) -> Array:
    opaque_alpha = get_white_level(alpha.dtype)
    colors = (
        premultiplied
        * (np.float32(opaque_alpha) / np.where(alpha > 0, alpha, opaque_alpha))[..., None]
    )
    return (colors if opaque_alpha == 1 else colors.round().clip(max=opaque_alpha)).astype(
        premultiplied.dtype
    )


def _convert_mask_to_alpha(is_valid: Array) -> Array:
    return is_valid * np.uint8(255)


def _concatenate_volumes(volumes: list[ImageFile]) -> ImageFile:
    """Concatenate (D, H, W, C) volumes along D. A total depth of 1 gives a 2-D image."""

    def concatenate_arrays(arrays: list[Any]) -> Any:
        return np.concatenate(arrays) if arrays[1:] and arrays[0] is not None else arrays[0]

    pixels = concatenate_arrays([volume.pixels for volume in volumes])
    alpha = concatenate_arrays([volume.alpha for volume in volumes])
    nodata, is_grayscale = volumes[0].nodata, pixels.shape[-1] == 1
    if len(pixels) > 1:  # Grayscale pages may be bands, so let `channel_axis` select the page axis.
        raw_array = pixels[..., 0] if is_grayscale and alpha is None else None
        return ImageFile(pixels, alpha, nodata, _raw_array=raw_array)
    return ImageFile(
        pixels[0, ..., 0] if is_grayscale else pixels[0],
        None if alpha is None else alpha[0],
        nodata,
    )
