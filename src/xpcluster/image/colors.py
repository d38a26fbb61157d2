"""The rows of a fit: an image's distinct colors with their counts, or else its pixels.

To count colors is to build a histogram of the distinct colors, keyed by their packed bytes.
"""

from dataclasses import dataclass, replace

import numpy as np

from xpcluster.arrays.context import Array, ArrayContext, get_context
from xpcluster.formulas.color_keys import KEY_CHANNELS
from xpcluster.image.pixel_data import PixelData
from xpcluster.kernels import select_primitives
from xpcluster.preprocessing.chunking import build_by_chunks


@dataclass(frozen=True, eq=False)
class Colors:
    """Weighted colors: one row per distinct color if `keys` is set, and otherwise per pixel."""

    #: (n, channels), in the image's dtype.
    values: Array
    #: (n,), or None if every row is one opaque pixel.
    weights: Array | None
    #: The weight of one opaque pixel.
    unit_weight: int
    #: The number of pixels in the image, including excluded pixels.
    n_pixels: int
    #: (n, 2 or 3) coordinates as fractions of the image's longest side, for a spatial model.
    positions: Array | None = None
    #: (n,) sorted keys of the distinct colors: each color's bytes, packed into one integer.
    keys: Array | None = None
    #: (n_pixels, 1 to 3) uint8, from which `expand_to_pixels` recomputes each pixel's key.
    pixel_bytes: Array | None = None

    @property
    def keys_if_8_bit(self) -> Array | None:
        """`keys` for 8-bit channels, where nearby keys are nearby colors; otherwise None."""
        return self.keys if self.values.dtype == get_context(self.values).xp.uint8 else None

    def transfer(self, context: ArrayContext) -> "Colors":
        """Return these colors in `context`, without `pixel_bytes`."""

        def transfer_optional(array: Array | None) -> Array | None:
            return None if array is None else context.transfer(array)

        return replace(
            self,
            values=context.transfer(self.values),
            weights=transfer_optional(self.weights),
            positions=transfer_optional(self.positions),
            keys=transfer_optional(self.keys),
            pixel_bytes=None,
        )

    def normalize_counts(self) -> "Colors":
        """Return these colors with their counts rescaled to a `unit_weight` of 1.

        Otherwise the scale of the counts would depend on whether any tile had alpha.
        """
        if self.keys is None or self.weights is None or self.unit_weight == 1:
            return self
        return replace(self, weights=self.weights / self.unit_weight, unit_weight=1)

    def expand_to_pixels(self, color_values: Array) -> Array:
        """Expand (n,) `color_values` to (n_pixels,). Excluded pixels get arbitrary values."""
        if self.keys is None:
            return color_values
        return select_primitives(get_context(self.keys)).look_up_by_color(
            self.pixel_bytes, self.keys, color_values
        )


def list_pixel_colors(
    pixel_data: PixelData, context: ArrayContext, *, with_positions: bool
) -> Colors:
    """Return one row per pixel, in `context`."""
    pixels = context.make_contiguous(pixel_data.pixels)
    opacity = None if pixel_data.opacity is None else context.make_contiguous(pixel_data.opacity)
    positions = _compute_positions(context, pixel_data) if with_positions else None
    return Colors(pixels, opacity, pixel_data.max_opacity, pixels.shape[0], positions)


def extract_colors(
    pixel_data: PixelData,
    context: ArrayContext,
    min_pixels_for_16_bit_histogram: int,
    *,
    with_positions: bool,
) -> Colors:
    """Return the color histogram if one can be built, and otherwise one row per pixel.

    A 16-bit image needs at least `min_pixels_for_16_bit_histogram` pixels to get a histogram.
    """
    colors = list_pixel_colors(pixel_data, context, with_positions=with_positions)
    xp, pixels, opacity = context.xp, colors.values, colors.weights
    is_histogram_worthwhile = (
        pixels.dtype == xp.uint8 or colors.n_pixels >= min_pixels_for_16_bit_histogram
    )
    has_float_weights = opacity is not None and opacity.dtype != xp.uint8
    if (
        with_positions
        or has_float_weights
        or not (is_histogram_worthwhile and can_count_colors(pixels))
    ):
        return colors
    return _count_colors(context, colors)


def can_count_colors(pixels: Array) -> bool:
    """Return whether (n, channels) `pixels` fit in color keys: up to 3 x 8 bits, or 1 x 16."""
    xp, n_channels = get_context(pixels).xp, pixels.shape[1]
    if pixels.dtype == xp.uint8:
        return bool(n_channels <= KEY_CHANNELS)
    return pixels.dtype in (xp.uint16, xp.int16) and n_channels == 1


def should_expand_to_rgb(pixels: Array, reference: Array) -> bool:
    """Return whether `pixels` are 8-bit gray and `reference` 8-bit RGB. Both are (n, channels)."""
    are_8_bit = all(x.dtype == get_context(x).xp.uint8 for x in (pixels, reference))
    return are_8_bit and (pixels.shape[1], reference.shape[1]) == (1, 3)


def merge_colors(parts: list[Colors]) -> Colors:
    """Merge the host colors of several images or tiles.

    Histogram counts remain whole numbers, so their sums do not depend on the order of `parts`.
    """
    unit_weight = max(part.unit_weight for part in parts)
    n_pixels = sum(part.n_pixels for part in parts)
    values, weights, positions = np.concatenate([part.values for part in parts]), None, None
    if any(part.weights is not None for part in parts):
        weights = np.concatenate([_rescale_weights(part, unit_weight) for part in parts])
    if weights is not None and all(part.keys is not None for part in parts):
        keys = np.concatenate([part.keys for part in parts])
        order = keys.argsort(kind="stable")
        keys = keys[order]
        run_starts = np.flatnonzero(np.diff(keys, prepend=np.int32(-1)))
        values = values.take(order[run_starts], axis=0)
        weights = np.add.reduceat(weights[order], run_starts)
        return Colors(values, weights, unit_weight, n_pixels, keys=keys[run_starts])
    if parts[0].positions is not None:
        positions = np.concatenate([part.positions for part in parts])
    return Colors(values, weights, unit_weight, n_pixels, positions)


def compute_max_abs_value(colors: Colors) -> float:
    """Return the largest magnitude of any channel, over the colors with a positive weight."""
    context = get_context(colors.values)
    magnitudes = context.xp.abs(context.transfer(colors.values, context.xp.float32))
    if colors.weights is not None:
        magnitudes = context.xp.where(colors.weights[:, None] > 0, magnitudes, 0.0)
    return float(context.xp.max(magnitudes))


def cast_to_pixel_dtype(values: Array, dtype: "np.dtype[np.generic]") -> Array:
    """Convert host floats of any shape to `dtype`, rounding and clipping for an integer type."""
    if dtype.kind == "f":
        return values.astype(dtype)
    if dtype.kind == "b":
        return values > 0.5
    limits = np.iinfo(dtype.name)
    # The maximum of a 64-bit type would round up in float64, out of range.
    max_value = limits.max - int(limits.max * np.finfo(np.float64).eps)
    return values.astype(np.float64).round().clip(limits.min, max_value).astype(dtype)


def _count_colors(context: ArrayContext, pixel_colors: Colors) -> Colors:
    xp, pixels = context.xp, pixel_colors.values
    pixel_bytes = _split_into_bytes(context, pixels)
    primitives = select_primitives(context)
    keys, values, counts = primitives.count_colors(pixel_bytes, pixel_colors.weights)
    if pixel_bytes is not pixels:
        values = xp.astype(values, xp.int32)
        values_16_bit = values[:, :1] * 256 + values[:, 1:] + xp.iinfo(pixels.dtype).min
        values = xp.astype(values_16_bit, pixels.dtype)
    return replace(pixel_colors, values=values, weights=counts, keys=keys, pixel_bytes=pixel_bytes)


def _rescale_weights(colors: Colors, unit_weight: int) -> Array:
    weights = np.ones(len(colors.values)) if colors.weights is None else colors.weights
    return weights * (unit_weight / colors.unit_weight)


def _split_into_bytes(context: ArrayContext, pixels: Array) -> Array:
    """Return uint8 pixels unchanged, and (n, 1) 16-bit pixels as (n, 2) high and low bytes."""
    xp, n_pixels = context.xp, pixels.shape[0]
    if pixels.dtype == xp.uint8:
        return pixels

    def split_chunk(chunk: slice) -> Array:
        unsigned = xp.astype(pixels[chunk, 0], xp.int32) - xp.iinfo(pixels.dtype).min
        return xp.stack(
            [xp.astype(byte, xp.uint8) for byte in (unsigned >> 8, unsigned & 255)], axis=1
        )

    return build_by_chunks(context, (n_pixels, 2), xp.uint8, split_chunk)


def _compute_positions(context: ArrayContext, pixel_data: PixelData) -> Array:
    xp, shape = context.xp, pixel_data.shape
    axis_coordinates = (
        xp.arange(start, start + length, dtype=xp.float32, device=context.device)
        for start, length in zip(pixel_data.origin or (0,) * len(shape), shape, strict=True)
    )
    longest_side = pixel_data.longest_side or max(shape)
    grids = xp.meshgrid(
        *((coordinates + 0.5) / longest_side for coordinates in axis_coordinates), indexing="ij"
    )
    return xp.reshape(xp.stack(grids, axis=-1), (-1, len(shape)))
