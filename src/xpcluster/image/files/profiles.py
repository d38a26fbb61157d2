"""Conversion to sRGB from CMYK and from embedded ICC profiles."""

import io

import numpy as np
from PIL import ImageCms

from xpcluster.arrays.context import Array
from xpcluster.image.files.image_file import get_white_level

_COLOR_SPACES_BY_CHANNEL_COUNT = {3: "rgb", 4: "cmyk"}


def convert_to_srgb(colors: Array, icc_profile: bytes | None) -> Array:
    """Convert RGB colors (..., W, 3) or CMYK colors (..., W, 4) to sRGB (..., W, 3).

    The dtype is preserved. If no conversion is needed, return the `colors` object itself.
    """
    space = _COLOR_SPACES_BY_CHANNEL_COUNT[colors.shape[-1]]
    if (
        icc_profile
        and colors.dtype in (np.uint8, np.uint16)
        and _is_profile_applicable(icc_profile, space)
    ):
        import imagecodecs  # Pillow's transforms support only 8 bits.

        scanlines = np.ascontiguousarray(colors).reshape(-1, *colors.shape[-2:])
        srgb_profile = imagecodecs.cms_profile("srgb")
        # At 16 bits, Little CMS's optimized lookup table has a 1% error near the gamut boundary.
        flags = imagecodecs.CMS.FLAGS.NOOPTIMIZE if colors.dtype == np.uint16 else None
        scanlines = imagecodecs.cms_transform(
            scanlines, icc_profile, srgb_profile, colorspace=space, outcolorspace="rgb", flags=flags
        )
        return scanlines.reshape(*colors.shape[:-1], 3)
    if space == "rgb":
        return colors
    white_level = get_white_level(colors.dtype)
    rgb = (white_level - colors[..., :3]) * (1 - colors[..., 3:] / np.float32(white_level))
    return (rgb if white_level == 1 else rgb.round()).astype(colors.dtype)


def _is_profile_applicable(icc_profile: bytes, space: str) -> bool:
    """Return whether the profile is valid, describes `space`, and differs from sRGB.

    Image viewers also ignore a profile that is corrupt or has the wrong color space.
    """
    try:
        profile = ImageCms.ImageCmsProfile(io.BytesIO(icc_profile)).profile
    except OSError:
        return False
    description = (profile.profile_description or "").lower()
    # Profiles with sRGB primaries and a linear transfer function (gamma 1.0) are also named sRGB.
    is_srgb = "srgb" in description and "linear" not in description and "g10" not in description
    profile_space = profile.xcolor_space.strip().lower()
    is_compatible = profile_space == space and profile.is_intent_supported(0, 0)
    return bool(is_compatible and not is_srgb)
