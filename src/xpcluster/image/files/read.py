"""`read_image`, which detects a file's format from its signature and dispatches to a decoder."""

import os
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from xpcluster.exceptions import emit_warning
from xpcluster.image.files import pillow
from xpcluster.image.files.image_file import (
    MAX_BYTES,
    MAX_PIXELS,
    ImageFile,
    NotStreamableError,
    TooLargeError,
    check_size,
    wrap_raw_array,
)

_FORMATS_BY_SIGNATURE = {
    **pillow.FORMATS_BY_SIGNATURE,
    **dict.fromkeys((b"II*\0", b"MM\0*", b"II+\0", b"MM\0+"), "TIFF"),
    b"\x93NUMPY": "NPY",
}
_STREAMABLE_FORMATS = ("TIFF", "NPY", "Zarr")
_ZARR_METADATA_FILES = ("zarr.json", ".zarray", ".zgroup")


def read_image(path: str | os.PathLike[str], *, lazy: bool = False) -> ImageFile:
    """Read a PNG, JPEG, WebP, GIF, BMP, TIFF, GeoTIFF or .npy file, as a viewer would display it.

    Bit depth, bands, alpha and nodata are preserved. Palettes are expanded, the EXIF orientation
    is applied, and CMYK and embedded ICC profiles are converted to sRGB. TIFF pages of the same
    shape form a volume. For any other file with several images, the first is returned with a
    warning.

    With ``lazy=True``, a TIFF, a .npy file or a Zarr array of any size is opened as Dask arrays.

    Examples
    --------
    >>> xc.read_image("examples/data/dandelion.jpg").pixels.dtype
    dtype('uint8')
    """
    format = _detect_format(Path(path))
    read_file = _open_lazily if lazy or format == "Zarr" else _decode_file
    try:
        image, n_images = read_file(Path(path).absolute(), format)
        if format == "Zarr" and not lazy:
            check_size(image.pixels.shape[:2], image.pixels.nbytes)
            image = wrap_raw_array(np.asarray(image.pixels))
    except TooLargeError as error:
        limit = f"{MAX_PIXELS:,} pixels and {MAX_BYTES // 2**30} GiB"
        hint = ", unless it is streamed from a TIFF, .npy or Zarr file, with the dask extra"
        raise ValueError(f"{path} is too large: {error}; the limit is {limit}{hint}") from None
    except NotStreamableError as error:
        if format == "Zarr":
            raise ValueError(f"{path} {error}") from None
        raise NotStreamableError(f"{path} cannot be read tile by tile: {error}") from None
    except MemoryError:
        raise MemoryError(f"{path} needs more memory than is available, or is damaged") from None
    except ImportError:
        raise
    except Exception as error:  # Decoders raise arbitrary exception types.
        raise ValueError(
            f"{path} is damaged or truncated, or uses an unsupported feature: {error}"
        ) from error
    if n_images > 1:
        emit_warning(f"{path} contains {n_images} images; only the first is read")
    if format == "TIFF" and image.alpha is None and (mask_path := Path(f"{path}.msk")).is_file():
        image = _attach_sidecar_mask(image, read_image(mask_path, lazy=lazy).pixels)
    return replace(image, path=Path(path).absolute())


def get_uncompressed_bytes(path: Path) -> int:
    """Return the uncompressed image size in bytes, or 0 if the format is not streamable."""
    format = _detect_format(path)
    with suppress(Exception):  # `read_image` reports the error later.
        if format == "TIFF":
            from xpcluster.image.files import tiff

            return tiff.get_first_page_bytes(path)
        if format in _STREAMABLE_FORMATS:
            return (
                path.stat().st_size
                if format == "NPY"
                else int(_open_lazily(path, format)[0].pixels.nbytes)
            )
    return 0


def _detect_format(path: Path) -> str:
    if path.is_dir() and any((path / name).is_file() for name in _ZARR_METADATA_FILES):
        return "Zarr"
    with path.open("rb") as file:
        header = file.read(8)
    for signature, format in _FORMATS_BY_SIGNATURE.items():
        if header.startswith(signature):
            return format
    raise ValueError(f"{path} is not a PNG, JPEG, WebP, GIF, BMP, TIFF or .npy file")


def as_image_file(image: Any) -> Any:
    """Return a path or a Pillow image as an `ImageFile`, and any other object unchanged."""
    if isinstance(image, Image.Image):
        filename = getattr(image, "filename", None)  # Pillow defines it only for opened files.
        return replace(
            pillow.convert_image(image),
            path=Path(os.fsdecode(filename)).absolute() if filename else None,
        )
    return read_image(image) if isinstance(image, str | os.PathLike) else image


def _attach_sidecar_mask(image: ImageFile, mask: Any) -> ImageFile:
    """Return `image` with a GDAL .msk `mask` as alpha. Per-band masks are intersected."""
    mask = mask.min(axis=2) if mask.ndim > 2 else mask
    return replace(image, alpha=mask) if mask.shape == image.pixels.shape[:2] else image


def _open_lazily(path: Path, format: str) -> tuple[ImageFile, int]:
    """Return the first image as Dask arrays, and the number of images."""
    if format not in _STREAMABLE_FORMATS:
        raise NotStreamableError(f"it is a {format} file, not a TIFF, a .npy file or a Zarr array")
    from xpcluster.image.files import windows

    if format == "TIFF":
        return windows.open_tiff(path)
    return (windows.open_npy if format == "NPY" else windows.open_zarr)(path), 1


def _decode_file(path: Path, format: str) -> tuple[ImageFile, int]:
    """Return the first image as NumPy arrays, and the number of images."""
    if format == "NPY":
        memmap = np.load(path, mmap_mode="r")
        check_size(memmap.shape[:-1] if memmap.ndim > 2 else memmap.shape, memmap.nbytes)
        pixels = np.load(path)
        return wrap_raw_array(pixels), 1
    with path.open("rb") as file:
        if format != "TIFF":
            return pillow.decode_file(file, format)
        from xpcluster.image.files import tiff

        return tiff.decode_file(file)
