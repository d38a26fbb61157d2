"""Decoding of the formats that Pillow reads, and conversion of in-memory Pillow images."""

import logging
import warnings
from threading import Lock
from typing import Any, BinaryIO

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from xpcluster.arrays.context import Array
from xpcluster.image.files.image_file import MAX_PIXELS, ImageFile, TooLargeError, apply_orientation
from xpcluster.image.files.profiles import convert_to_srgb

FORMATS_BY_SIGNATURE = {
    b"\xff\xd8\xff": "JPEG",
    b"\x89PNG": "PNG",
    b"GIF8": "GIF",
    b"BM": "BMP",
    b"RIFF": "WEBP",
}
_HIGH_BIT_DEPTH_MODES = ("I", "I;16", "I;16B", "I;16L", "F")

_pixel_limit_lock = Lock()


def decode_file(file: BinaryIO, format: str) -> tuple[ImageFile, int]:
    """Return the first image in `file`, of shape (H, W) or (H, W, 3), and the number of images."""
    image = _open_image(file, format)
    raw_mode = str(image.tile[0].args) if format == "PNG" and image.tile else ""
    # Pillow truncates 16-bit color to 8 bits, and its handling of transparency in 2- and 4-bit
    # grayscale depends on the Pillow version.
    needs_libpng = ";16" in raw_mode or (raw_mode.startswith("L;") and image.has_transparency_data)
    first_image = (
        _apply_metadata(image, *_decode_png(file)) if needs_libpng else convert_image(image)
    )
    # The additional frames of a JPEG are previews and gain maps. Pillow defines `n_frames` only
    # for multi-frame formats.
    return first_image, 1 if format == "JPEG" else getattr(image, "n_frames", 1)


def convert_image(image: Image.Image) -> ImageFile:
    """Return a Pillow image as an `ImageFile` with pixels of shape (H, W) or (H, W, 3)."""
    if image.mode in _HIGH_BIT_DEPTH_MODES:
        pixels, transparent_value = np.asarray(image), image.info.get("transparency")
        if transparent_value is None:
            return _apply_metadata(image, pixels, None)
        return _apply_metadata(
            image, pixels, np.where(pixels == transparent_value, 0, 65535).astype(np.uint16)
        )
    is_grayscale = Image.getmodebase(image.mode) == "L" and image.mode not in ("P", "PA")
    mode = "L" if is_grayscale else "CMYK" if image.mode == "CMYK" else "RGB"
    converted, alpha = image, None
    if image.has_transparency_data:
        converted = image.convert(mode + "A")
        alpha = np.asarray(converted.getchannel("A"))
    return _apply_metadata(
        image, np.asarray(converted if converted.mode == mode else converted.convert(mode)), alpha
    )


def _open_image(file: BinaryIO, format: str) -> Any:
    """Open `file` without decoding it, enforcing `MAX_PIXELS` instead of Pillow's pixel limit."""
    with (
        _pixel_limit_lock,
        warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning),
    ):
        # Pillow raises only above 2 * MAX_IMAGE_PIXELS.
        original_limit, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, MAX_PIXELS // 2
        try:
            return Image.open(file, formats=[format])
        except Image.DecompressionBombError as error:
            raise TooLargeError("its header declares too many pixels") from error
        except UnidentifiedImageError as error:
            raise OSError(f"its {format} header cannot be read") from error
        finally:
            Image.MAX_IMAGE_PIXELS = original_limit


def _apply_metadata(image: Image.Image, pixels: Array, alpha: Array | None) -> ImageFile:
    """Apply the ICC profile and the EXIF orientation of `image` to its decoded arrays."""
    if pixels.ndim == 3:
        pixels = convert_to_srgb(pixels, image.info.get("icc_profile"))
    return apply_orientation(
        ImageFile(pixels, alpha), image.getexif().get(ExifTags.Base.Orientation)
    )


def _decode_png(file: BinaryIO) -> tuple[Array, Array | None]:
    """Return the pixels and the alpha channel, decoded by libpng."""
    import imagecodecs

    logging.getLogger("imagecodecs").addFilter(_filter_interlace_warning)
    file.seek(0)
    decoded = imagecodecs.png_decode(file.read())
    if decoded.ndim == 2 or decoded.shape[2] == 3:
        return decoded, None
    return decoded[..., 0] if decoded.shape[2] == 2 else decoded[..., :3], decoded[..., -1]


def _filter_interlace_warning(record: logging.LogRecord) -> bool:
    """Return False for libpng's harmless warning about interlaced files, to suppress it."""
    return "Interlace handling" not in record.getMessage()
