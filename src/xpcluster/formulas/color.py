"""Color space conversions. A color is a sequence of equally shaped arrays, one per channel."""

from collections.abc import Sequence
from typing import Any, TypeAlias

Channels: TypeAlias = Sequence[Any]

# Rec. 709 primaries, and the D65 white point of the 2-degree observer.
_XYZ_FROM_RGB = (
    (0.412453, 0.357580, 0.180423),
    (0.212671, 0.715160, 0.072169),
    (0.019334, 0.119193, 0.950227),
)
_D65_WHITE = (0.95047, 1.0, 1.08883)

# The two matrices that define Björn Ottosson's Oklab. LMS is the cone response space.
_LMS_FROM_RGB = (
    (0.4122214708, 0.5363325363, 0.0514459929),
    (0.2119034982, 0.6806995451, 0.1073969566),
    (0.0883024619, 0.2817188376, 0.6299787005),
)
_OKLAB_FROM_LMS = (
    (0.2104542553, 0.7936177850, -0.0040720468),
    (1.9779984951, -2.4285922050, 0.4505937099),
    (0.0259040371, 0.7827717662, -0.8086757660),
)


def decode_srgb(xp: Any, encoded: Any) -> Any:
    """Convert sRGB-encoded values in [0, 1] to linear intensities, elementwise."""
    return xp.where(encoded > 0.04045, ((encoded + 0.055) / 1.055) ** 2.4, encoded / 12.92)


def convert_to_lab(xp: Any, linear_rgb: Channels) -> Channels:
    """Convert three linear RGB channels to the three channels of CIE L*a*b*."""
    xyz = _apply_matrix(_XYZ_FROM_RGB, linear_rgb)
    normalized = (value / white for value, white in zip(xyz, _D65_WHITE, strict=True))
    x, y, z = (xp.where(t > 0.008856, t ** (1 / 3), 7.787 * t + 16 / 116) for t in normalized)
    return 116 * y - 16, 500 * (x - y), 200 * (y - z)


def convert_to_oklab(xp: Any, linear_rgb: Channels) -> Channels:
    """Convert three linear RGB channels to the three channels of Oklab."""
    lms = _apply_matrix(_LMS_FROM_RGB, linear_rgb)
    return _apply_matrix(_OKLAB_FROM_LMS, [response ** (1 / 3) for response in lms])


def _apply_matrix(matrix: Sequence[Sequence[float]], channels: Channels) -> Channels:
    return [a * channels[0] + b * channels[1] + c * channels[2] for a, b, c in matrix]
