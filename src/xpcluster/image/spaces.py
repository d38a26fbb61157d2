"""The color spaces in which pixels can be clustered."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from xpcluster.arrays.context import Array, get_context
from xpcluster.arrays.validation import check_finite_range, get_result_dtype
from xpcluster.formulas import color
from xpcluster.preprocessing.chunking import build_by_chunks


class _ColorSpace(NamedTuple):
    #: Maps linear RGB to the three components of the space.
    transform: Callable[[Any, color.Channels], color.Channels]
    #: Selects the components that are clustered.
    components: slice


_PERCEPTUAL_SPACES = {
    "lab": _ColorSpace(color.convert_to_lab, slice(0, 3)),
    "ab": _ColorSpace(color.convert_to_lab, slice(1, 3)),
    "lightness": _ColorSpace(color.convert_to_lab, slice(0, 1)),
    "oklab": _ColorSpace(color.convert_to_oklab, slice(0, 3)),
}
#: How far a float color may lie outside [0, 1], since resampling overshoots slightly.
RANGE_TOLERANCE = 1e-4
SPACES = ("raw", *_PERCEPTUAL_SPACES)


def convert_to_space(colors: Array, space: str) -> Array:
    """Convert (n, channels) sRGB or gray `colors` to (n, n_color_features) in `space`."""
    if space == "raw":
        return colors
    check_space_supported(colors, space)
    context = get_context(colors)
    xp, (transform, components) = context.xp, _PERCEPTUAL_SPACES[space]
    decode = _create_srgb_decoder(colors)

    def convert_chunk(chunk: slice) -> Array:
        channels = [decode(colors[chunk, channel]) for channel in range(colors.shape[1])]
        rgb = channels if len(channels) == 3 else channels * 3
        return xp.stack(transform(xp, rgb)[components], axis=1)

    shape = colors.shape[0], count_space_features(space, colors.shape[1])
    return build_by_chunks(context, shape, get_result_dtype(colors, context), convert_chunk)


def check_space_supported(colors: Array, space: str) -> None:
    """Raise if (n, channels) `colors` cannot be converted to `space`."""
    if space != "raw" and (requirement := _find_unmet_requirement(colors, space)):
        raise ValueError(f"space={space!r} needs {requirement}; or use space='raw'")


def count_space_features(space: str, n_channels: int) -> int:
    """Return the number of features in `space` of a color with `n_channels`."""
    return n_channels if space == "raw" else len(range(3)[_PERCEPTUAL_SPACES[space].components])


def argsort_by_lightness(palette: Array) -> Array:
    """Return the (k,) indices that sort a host `palette` by L* if RGB, else by channel mean."""
    intensities = palette.astype(np.float64)
    if palette.shape[1] == 3 and intensities.min() >= 0:
        needs_rescaling = _find_unmet_requirement(palette, "lightness") is not None
        srgb = intensities / max(intensities.max(), 255) if needs_rescaling else palette
        intensities = convert_to_space(srgb, "lightness")
    return np.argsort(intensities.mean(axis=1), kind="stable")


def _find_unmet_requirement(colors: Array, space: str) -> str | None:
    xp, n_channels = get_context(colors).xp, colors.shape[1]
    if n_channels != 3 and (n_channels != 1 or space == "ab"):
        expected = "3 channels" if space == "ab" else "1 or 3 channels"
        return f"{expected}, but the image has {n_channels}: check channel_axis"
    if xp.isdtype(colors.dtype, "real floating"):
        low, high = check_finite_range(colors, "image")
        if low < -RANGE_TOLERANCE or high > 1 + RANGE_TOLERANCE:
            return f"floats from 0 to 1, not from {low:g} to {high:g}: scale or clip the image"
    elif colors.dtype not in (xp.bool, xp.uint8, xp.uint16):
        return f"uint8, uint16 or float pixels, but the image has {colors.dtype}: convert it"
    return None


def _create_srgb_decoder(colors: Array) -> Callable[[Array], Array]:
    """Return the function from one channel's stored values to linear light."""
    context = get_context(colors)
    xp, dtype = context.xp, get_result_dtype(colors, context)
    if not xp.isdtype(colors.dtype, "integral"):
        return lambda values: color.decode_srgb(
            xp, context.clip(xp.astype(values, dtype), 0.0, 1.0)
        )
    srgb_values = np.linspace(0, 1, xp.iinfo(colors.dtype).max + 1)
    lookup_table = context.transfer(color.decode_srgb(np, srgb_values), dtype)
    return lambda values: xp.take(lookup_table, xp.astype(values, context.index_dtype))
