"""Counting 8-bit colors in a table indexed by color key, and labeling pixels by their color."""

from typing import Any

import numpy as np
from cupyx import jit

from xpcluster.arrays.context import Array, get_context
from xpcluster.formulas.color_keys import KEY_BITS, spread_bits
from xpcluster.kernels.contracts import ColorCounts
from xpcluster.kernels.cuda.compaction import compact_color_table
from xpcluster.kernels.cuda.compiler import (
    THREADS_PER_BLOCK,
    compile_for_cuda,
    device_rawkernel,
    get_block_range,
    get_thread_index,
    launch_kernel,
    rawkernel,
)
from xpcluster.kernels.portable import colors as portable

_PIXELS_PER_BLOCK = 128 * THREADS_PER_BLOCK
_CACHE_BITS = 10
_CACHE_SIZE = 2**_CACHE_BITS
_EMPTY_SLOT = -1
#: For Fibonacci hashing: 2**32 divided by the golden ratio.
_HASH_MULTIPLIER = np.uint32(0x9E3779B9)

_spread_bits = compile_for_cuda(spread_bits)


def count_colors(pixels: Array, opacity: Array | None) -> ColorCounts:
    """Count the colors of (n, n_channels) uint8 `pixels`, weighted by (n,) uint8 `opacity`."""
    n_pixels, n_channels = pixels.shape
    if n_pixels < portable.MIN_PIXELS_FOR_FUSED_TABLE:
        return portable.count_colors(pixels, opacity)
    context = get_context(pixels)
    xp = context.xp
    max_count = n_pixels * (1 if opacity is None else 255)
    count_dtype = xp.uint32 if max_count < 2**32 else xp.uint64
    table = xp.zeros(2**KEY_BITS, dtype=count_dtype, device=context.device)
    if opacity is None:
        opacity = xp.empty(0, dtype=xp.uint8, device=context.device)
    args = pixels, np.int32(n_channels), opacity, table
    launch_kernel(_count_keys, context, n_pixels, _PIXELS_PER_BLOCK, args)
    return compact_color_table(table, n_channels)


def look_up_by_color(pixels: Array, keys: Array, values: Array) -> Array:
    """Map (n, n_channels) `pixels` to (n,) values, given sorted `keys` and one value per key."""
    n_pixels, n_channels = pixels.shape
    if n_pixels < portable.MIN_PIXELS_FOR_FUSED_TABLE:
        return portable.look_up_by_color(pixels, keys, values)
    context = get_context(pixels)
    table = context.xp.empty(2**KEY_BITS, dtype=values.dtype, device=context.device)
    out = context.xp.empty(n_pixels, dtype=values.dtype, device=context.device)
    launch_kernel(_fill_table, context, keys.shape[0], THREADS_PER_BLOCK, (keys, values, table))
    args = pixels, np.int32(n_channels), table, out
    launch_kernel(_look_up_pixels, context, n_pixels, _PIXELS_PER_BLOCK, args)
    return out


def look_up_palette(palette: Array, labels: Array) -> Array:
    context, n_pixels, n_channels = get_context(labels), labels.shape[0], palette.shape[1]
    out = context.xp.empty((n_pixels, n_channels), dtype=palette.dtype, device=context.device)
    args = palette, np.uint32(n_channels), labels, out
    launch_kernel(_look_up_labels, context, n_pixels, 16 * THREADS_PER_BLOCK, args)
    return out


@device_rawkernel
def _encode_key(pixels: Any, n_channels: Any, pixel: Any) -> Any:
    key = 0
    for channel in range(n_channels):
        key |= _spread_bits(np.int32(pixels[pixel * n_channels + channel]), channel)
    return key


@rawkernel
def _count_keys(
    pixels: Any, n_channels: Any, opacity: Any, table: Any, n_pixels: Any, pixels_per_block: Any
) -> None:
    """Add each pixel's opacity, or 1 if `opacity` is empty, to ``table[key]``.

    Adjacent pixels share colors, and would contend for the same global counter. So each thread
    block counts in a direct-mapped cache without eviction. A key whose slot holds another key is
    counted directly in `table`.
    """
    cached_keys = jit.shared_memory(np.int32, _CACHE_SIZE)
    cached_counts = jit.shared_memory(np.uint32, _CACHE_SIZE)
    for slot in range(get_thread_index(), _CACHE_SIZE, THREADS_PER_BLOCK):
        cached_keys[slot] = _EMPTY_SLOT
        cached_counts[slot] = np.uint32(0)
    jit.syncthreads()
    start, stop = get_block_range(n_pixels, pixels_per_block)
    for pixel in range(start + get_thread_index(), stop, THREADS_PER_BLOCK):
        key = _encode_key(pixels, n_channels, pixel)
        increment = np.uint32(opacity[pixel]) if opacity.size > 0 else np.uint32(1)
        key_slot = np.int32((np.uint32(key) * _HASH_MULTIPLIER) >> (32 - _CACHE_BITS))
        previous_key = jit.atomic_cas(cached_keys, key_slot, _EMPTY_SLOT, key)
        if previous_key == _EMPTY_SLOT or previous_key == key:  # noqa: SIM109
            jit.atomic_add(cached_counts, key_slot, increment)
        else:
            jit.atomic_add(table, key, increment)
    jit.syncthreads()
    for slot in range(get_thread_index(), _CACHE_SIZE, THREADS_PER_BLOCK):
        if cached_counts[slot] > 0:
            jit.atomic_add(table, cached_keys[slot], cached_counts[slot])


@rawkernel
def _fill_table(keys: Any, values: Any, table: Any, n_keys: Any, keys_per_block: Any) -> None:
    start, stop = get_block_range(n_keys, keys_per_block)
    for index in range(start + get_thread_index(), stop, THREADS_PER_BLOCK):
        table[keys[index]] = values[index]


@rawkernel
def _look_up_pixels(
    pixels: Any, n_channels: Any, table: Any, out: Any, n_pixels: Any, pixels_per_block: Any
) -> None:
    start, stop = get_block_range(n_pixels, pixels_per_block)
    for pixel in range(start + get_thread_index(), stop, THREADS_PER_BLOCK):
        out[pixel] = table[_encode_key(pixels, n_channels, pixel)]


@rawkernel
def _look_up_labels(
    palette: Any, n_channels: Any, labels: Any, out: Any, n_pixels: Any, pixels_per_block: Any
) -> None:
    """Write ``palette[labels]`` to `out`. Threads iterate over elements, to coalesce writes."""
    start, stop = get_block_range(n_pixels, pixels_per_block)
    n_values = np.uint32(stop - start) * n_channels
    for offset in range(jit.threadIdx.x, n_values, np.uint32(THREADS_PER_BLOCK)):
        pixel_offset = offset // n_channels
        index = np.int64(labels[start + pixel_offset]) * n_channels + (
            offset - pixel_offset * n_channels
        )
        # The caller may have edited the labels, which must not cause an out-of-bounds read.
        out[start * n_channels + offset] = palette[max(min(index, palette.size - 1), 0)]
