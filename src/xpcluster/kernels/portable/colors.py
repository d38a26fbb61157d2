"""Counting 8-bit colors by sorting, and labeling pixels by their color."""

from xpcluster.arrays.context import Array, ArrayContext, get_context
from xpcluster.formulas.color_keys import KEY_BITS, gather_bits, spread_bits
from xpcluster.kernels.contracts import ColorCounts
from xpcluster.kernels.portable.sums import compute_segmented_cumsum

#: For fewer pixels, the fused forms call this module, because initializing their table of all keys
#: would take longer than sorting or searching.
MIN_PIXELS_FOR_FUSED_TABLE = 2**15
_PIXELS_PER_SORT = 2**22
#: With at least this many pixels, a table of all colors is faster than a binary search per pixel.
_MIN_PIXELS_FOR_PORTABLE_TABLE = 2**19


def count_colors(pixels: Array, opacity: Array | None) -> ColorCounts:
    """Count the colors of (n, n_channels) uint8 `pixels`, weighted by (n,) uint8 `opacity`."""
    context = get_context(pixels)
    xp = context.xp
    n_pixels, n_channels = pixels.shape
    histograms = []
    for start in range(0, n_pixels, _PIXELS_PER_SORT):
        chunk = slice(start, min(start + _PIXELS_PER_SORT, n_pixels))
        chunk_opacity = None if opacity is None else opacity[chunk]
        histograms.append(_count_keys(context, pixels[chunk, :], chunk_opacity))
    keys, counts = (xp.concat(parts) for parts in zip(*histograms, strict=True))
    if opacity is not None or len(histograms) > 1:
        keys, counts = _merge_duplicate_keys(
            context, keys, counts, max_repeats=255 * len(histograms)
        )
    return decode_color_keys(keys, counts, n_channels)


def decode_color_keys(keys: Array, counts: Array, n_channels: int) -> ColorCounts:
    """Return (n_colors,) `keys` and `counts` together with the colors that the keys encode."""
    xp = get_context(keys).xp
    channels = [gather_bits(xp)(keys, channel) for channel in range(n_channels)]
    return ColorCounts(keys, xp.astype(xp.stack(channels, axis=1), xp.uint8), counts)


def look_up_by_color(pixels: Array, keys: Array, values: Array) -> Array:
    """Map (n, n_channels) `pixels` to (n,) values, given sorted `keys` and one value per key."""
    context = get_context(pixels)
    xp = context.xp
    if pixels.shape[0] < _MIN_PIXELS_FOR_PORTABLE_TABLE:
        return xp.take(values, xp.searchsorted(keys[:-1], _encode_keys(context, pixels)))
    # Each value fills the table from its key up to the next key.
    key_limits = [
        xp.asarray([key], dtype=xp.int32, device=context.device) for key in (0, 2**KEY_BITS)
    ]
    run_edges = xp.astype(xp.concat([key_limits[0], keys[1:], key_limits[1]]), context.index_dtype)
    table = xp.repeat(values, run_edges[1:] - run_edges[:-1])
    chunks = context.split_rows(pixels.shape[0], 1)
    return xp.concat([xp.take(table, _encode_keys(context, pixels[chunk, :])) for chunk in chunks])


def look_up_palette(palette: Array, labels: Array) -> Array:
    """Return the (n, c) rows of the (k, c) `palette` that the (n,) `labels` index."""
    context, shape = get_context(labels), (labels.shape[0], palette.shape[1])
    out = context.xp.empty(shape, dtype=palette.dtype, device=context.device)
    for chunk in context.split_rows(*shape):
        indices = context.xp.astype(labels[chunk], context.index_dtype)
        out = context.set_item(out, (chunk, ...), context.xp.take(palette, indices, axis=0))
    return out


def _encode_keys(context: ArrayContext, pixels: Array) -> Array:
    xp = context.xp
    key_chunks = []
    for chunk in context.split_rows(pixels.shape[0], 4):
        keys = 0
        for channel in range(pixels.shape[1]):
            keys |= spread_bits(xp)(xp.astype(pixels[chunk, channel], xp.int32), channel)
        key_chunks.append(keys)
    return xp.concat(key_chunks)


def _count_keys(context: ArrayContext, pixels: Array, opacity: Array | None) -> tuple[Array, Array]:
    """Return sorted keys and their counts. A key repeats for each of its distinct opacities."""
    xp = context.xp
    keys = _encode_keys(context, pixels)
    if opacity is None:
        keys, counts = _compute_sorted_unique_counts(context, keys)
        return keys, xp.astype(counts, context.widest_float)
    # A key and an opacity fill all 32 bits, so subtract a bias to avoid int32 overflow.
    bias = 2 ** (KEY_BITS - 1)
    packed = (keys - bias) * 256 + xp.astype(opacity, xp.int32)
    packed, counts = _compute_sorted_unique_counts(context, packed[opacity > 0])
    dtype = context.widest_float
    opacity_sums = xp.astype(counts, dtype) * xp.astype(packed & 255, dtype)
    return (packed >> 8) + bias, opacity_sums


def _compute_sorted_unique_counts(context: ArrayContext, keys: Array) -> tuple[Array, Array]:
    # The array API does not specify the order of unique values.
    keys, counts = context.xp.unique_counts(keys)
    order = context.xp.argsort(keys, stable=True)
    return context.xp.take(keys, order), context.xp.take(counts, order)


def _merge_duplicate_keys(
    context: ArrayContext, keys: Array, counts: Array, max_repeats: int
) -> tuple[Array, Array]:
    xp = context.xp
    keys, cumulative_counts = compute_segmented_cumsum(context, keys, counts[:, None], max_repeats)
    is_last_of_key = xp.concat(
        [keys[1:] != keys[:-1], xp.ones(1, dtype=xp.bool, device=context.device)]
    )
    return keys[is_last_of_key], cumulative_counts[:, 0][is_last_of_key]
