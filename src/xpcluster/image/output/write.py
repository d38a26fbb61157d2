"""Writing host arrays, in the format that the suffix of the path selects."""

from typing import Any

import numpy as np
from PIL import Image

from xpcluster.arrays.context import Array
from xpcluster.files import FilePath, open_atomic
from xpcluster.image.output.formats import get_suffix, is_array_format
from xpcluster.image.output.plan import OutputPlan
from xpcluster.image.render import render_labels

_JPEG_OPTIONS: dict[str, Any] = {"format": "JPEG", "quality": 95, "subsampling": 0}
_PILLOW_OPTIONS: dict[str, dict[str, Any]] = {
    ".png": {"format": "PNG"},
    ".jpg": _JPEG_OPTIONS,
    ".jpeg": _JPEG_OPTIONS,
    ".webp": {"format": "WEBP", "lossless": True},
}


def write_npy(path: FilePath, array: Array) -> None:
    """Write `array` as a .npy file."""
    with open_atomic(path) as file:
        np.save(file, array)


def write_rendering(
    path: FilePath, labels: Array, palette: Array, alpha: Array | None, plan: OutputPlan
) -> None:
    """Write `labels` rendered with the (k, channels) `palette`. `alpha` has `labels`'s shape."""
    k = len(palette)
    fits_indexed_png = (
        get_suffix(path) == ".png"
        and palette.dtype == np.uint8
        and k + (alpha is not None) <= 256
        and (alpha is None or bool(np.all((alpha == 255) | (labels == k))))
    )
    if not fits_indexed_png:
        write_pixels(path, render_labels(labels, palette, alpha), plan)
        return
    image = Image.fromarray(labels.astype(np.uint8, copy=False))
    palette_bytes = np.broadcast_to(palette, (k, 3)).tobytes()
    image.putpalette(palette_bytes if alpha is None else palette_bytes + bytes(3))
    with open_atomic(path) as file:
        image.save(file, "PNG", transparency=None if alpha is None else k)


def write_pixels(path: FilePath, pixels: Array, plan: OutputPlan) -> None:
    """Write channels-last `pixels` as a TIFF, PNG, JPEG or WebP file."""
    with open_atomic(path) as file:
        if is_array_format(path):
            from xpcluster.image.files import tiff

            tiff.write_tiff(
                file,
                pixels,
                has_alpha=plan.has_alpha,
                georeferencing=plan.georeferencing,
                nodata=plan.nodata,
            )
        elif pixels.shape[2] > 1 and pixels.dtype == np.uint16:  # Pillow has no 16-bit color.
            import imagecodecs

            file.write(imagecodecs.png_encode(pixels))
        else:
            image = Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)
            image.save(file, **_PILLOW_OPTIONS[get_suffix(path)])
