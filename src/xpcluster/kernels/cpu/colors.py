"""Count 8-bit colors in a sparse histogram, and label pixels by their color.

The histogram has two levels. A directory maps each cell of 4 x 4 x 4 colors to a slot of 64
counters, which is allocated when the cell first occurs. Time and memory therefore scale with the
number of colors in the image, not with the 2**24 possible colors.

A color's key interleaves the bits of its channels, so ``key >> _CELL_BITS`` is the index of its
cell: see `formulas.color_keys`.
"""

from functools import partial
from typing import Any

import numpy as np

from xpcluster.arrays.context import HOST, Array
from xpcluster.arrays.settings import get_thread_count
from xpcluster.formulas.color_keys import KEY_BITS, KEY_CHANNELS, gather_bits, spread_bits
from xpcluster.kernels.contracts import ColorCounts
from xpcluster.kernels.jit import simd, threads
from xpcluster.kernels.jit.compiler import In, Kernel, Out, Scratch, compile_inline
from xpcluster.kernels.portable import colors as portable

_CELL_BITS = 6
_COLORS_PER_CELL = 2**_CELL_BITS
_N_CELLS = 2 ** (KEY_BITS - _CELL_BITS)
_CHUNK_PIXELS = 1024
_KEY_SCRATCH = Scratch(_CHUNK_PIXELS, np.uint32)
#: The estimated work per pixel, from which `threads.split_rows` sizes the tasks.
_WORK_PER_PIXEL = 64
#: One per-thread histogram is allocated per this many pixels, up to `_MAX_HISTOGRAMS`.
_PIXELS_PER_HISTOGRAM = 2**19
_MAX_HISTOGRAMS = 8
#: The number of cells by which a prefetch runs ahead of the loop.
_PREFETCH_DISTANCE = 8
#: From this pixel count on, the histogram is faster than sorting even if the colors are scattered.
_MIN_PIXELS_FOR_SCATTERED_COLORS = 2**21
#: Colors are scattered if n_distinct_cells / _N_SAMPLED_PIXELS exceeds _SCATTERED_CELL_FRACTION.
_N_SAMPLED_PIXELS, _SCATTERED_CELL_FRACTION = 512, 0.98

_spread_bits = compile_inline(spread_bits(np))
_gather_bits = compile_inline(gather_bits(np))


def count_colors(pixels: Array, opacity: Array | None) -> ColorCounts:
    """Count the distinct colors of (n_pixels, n_channels) uint8 `pixels`.

    With an (n_pixels,) uint8 `opacity`, each color's count is the sum of its pixels' opacities.
    """
    n_pixels, n_channels = pixels.shape
    if n_pixels < portable.MIN_PIXELS_FOR_FUSED_TABLE or (
        n_pixels < _MIN_PIXELS_FOR_SCATTERED_COLORS and _has_scattered_colors(pixels)
    ):
        return portable.count_colors(pixels, opacity)
    # Counts are integers, so using one histogram per thread does not change the result.
    n_histograms = min(get_thread_count(), _MAX_HISTOGRAMS, -(-n_pixels // _PIXELS_PER_HISTOGRAM))
    max_count = n_pixels * (1 if opacity is None else 255)
    count_dtype = np.uint32 if max_count < 2**32 else np.uint64
    # Slot 0 stays zero and represents every absent cell. Untouched pages use no physical memory.
    counters = np.empty(
        (n_histograms, (min(n_pixels, _N_CELLS) + 1) * _COLORS_PER_CELL), count_dtype
    )
    counters[:, :_COLORS_PER_CELL] = 0
    directories, n_used_slots = np.zeros((n_histograms, _N_CELLS), np.uint32), [0] * n_histograms
    opacity = np.empty(0, np.uint8) if opacity is None else opacity
    free_histogram_indices = list(range(n_histograms))

    def count_range(start: int, stop: int) -> None:
        histogram = free_histogram_indices.pop()
        n_used_slots[histogram] = _count_colors(
            pixels,
            opacity,
            directories[histogram],
            counters[histogram],
            n_used_slots[histogram],
            _KEY_SCRATCH,
            start,
            stop,
        )
        free_histogram_indices.append(histogram)

    pixel_ranges = threads.split_rows(n_pixels, _WORK_PER_PIXEL, _CHUNK_PIXELS)
    threads.run_ranges(count_range, pixel_ranges, n_histograms)
    occupied_cells = np.flatnonzero(directories.any(axis=0))
    max_colors = min(n_pixels, len(occupied_cells) * _COLORS_PER_CELL)
    keys, counts = np.empty(max_colors, np.int32), np.empty(max_colors)
    colors = np.empty((max_colors, n_channels), np.uint8)
    counts_in_cell = Scratch(_COLORS_PER_CELL, count_dtype)
    n_colors = _merge_histograms(
        occupied_cells, directories, counters, counts_in_cell, keys, colors, counts
    )
    return ColorCounts(keys[:n_colors], colors[:n_colors], counts[:n_colors])


def look_up_by_color(pixels: Array, keys: Array, values: Array) -> Array:
    """Return the (n_pixels,) value of each pixel's color, given one value per color key."""
    if len(pixels) < portable.MIN_PIXELS_FOR_FUSED_TABLE:
        return portable.look_up_by_color(pixels, keys, values)
    table, out = np.empty(2**KEY_BITS, values.dtype), np.empty(len(pixels), values.dtype)
    table[keys] = values
    pixel_ranges = threads.split_rows(len(pixels), _WORK_PER_PIXEL, _CHUNK_PIXELS)
    threads.run_ranges(partial(_look_up_by_color, pixels, table, out, _KEY_SCRATCH), pixel_ranges)
    return out


def look_up_palette(palette: Array, labels: Array) -> Array:
    out = np.empty((len(labels), palette.shape[1]), palette.dtype)
    threads.map_slices(
        lambda chunk: palette.take(labels[chunk], axis=0, out=out[chunk]),
        list(HOST.split_rows(len(labels), 1)),
    )
    return out


def _has_scattered_colors(pixels: Array) -> bool:
    """Return whether nearly all sampled pixels are in distinct color cells."""
    cell_coordinates = pixels[:: len(pixels) // _N_SAMPLED_PIXELS] >> _CELL_BITS // KEY_CHANNELS
    return len(set(map(bytes, cell_coordinates))) > _SCATTERED_CELL_FRACTION * len(cell_coordinates)


@compile_inline
def _encode_keys(channel_values: In, n_channels: int, n_pixels: int, keys: Out) -> None:
    for pixel in range(n_pixels):
        key = 0
        for channel in range(n_channels):
            key |= _spread_bits(np.int32(channel_values[pixel * n_channels + channel]), channel)
        keys[pixel] = key


@compile_inline
def _compute_chunk_keys(pixels: In, first_pixel: int, n_pixels: int, keys: Out) -> None:
    # A literal channel count lets the compiler vectorize the loop.
    channel_values = pixels[first_pixel : first_pixel + n_pixels].reshape(-1)
    if pixels.shape[1] == 3:
        _encode_keys(channel_values, 3, n_pixels, keys)
    elif pixels.shape[1] == 2:
        _encode_keys(channel_values, 2, n_pixels, keys)
    else:
        _encode_keys(channel_values, 1, n_pixels, keys)


@compile_inline
def _add_pixel(key: Any, weight: Any, directory: Out, counters: Out, n_used_slots: int) -> int:
    """Add `weight` to the counter of `key`, and return the number of slots now in use."""
    slot = directory[key >> _CELL_BITS]
    if not slot:
        n_used_slots += 1
        slot = directory[key >> _CELL_BITS] = np.uint32(n_used_slots)
        for index_in_cell in range(_COLORS_PER_CELL):
            counters[np.uint64(slot * _COLORS_PER_CELL + index_in_cell)] = 0
    counters[np.uint64(slot * _COLORS_PER_CELL + (key & (_COLORS_PER_CELL - 1)))] += weight
    return n_used_slots


@Kernel
def _count_colors(
    pixels: In,
    opacity: In,
    directory: Out,
    counters: Out,
    n_used_slots: int,
    chunk_keys: Out,
    start: int,
    stop: int,
) -> int:
    for first_pixel in range(start, stop, _CHUNK_PIXELS):
        n_chunk_pixels = min(_CHUNK_PIXELS, stop - first_pixel)
        _compute_chunk_keys(pixels, first_pixel, n_chunk_pixels, chunk_keys)
        if opacity.size:
            for pixel in range(n_chunk_pixels):
                n_used_slots = _add_pixel(
                    chunk_keys[pixel],
                    opacity[first_pixel + pixel],
                    directory,
                    counters,
                    n_used_slots,
                )
        else:
            for pixel in range(n_chunk_pixels):
                n_used_slots = _add_pixel(chunk_keys[pixel], 1, directory, counters, n_used_slots)
    return n_used_slots


@Kernel
def _merge_histograms(
    occupied_cells: In,
    directories: In,
    counters: In,
    counts_in_cell: Out,
    keys: Out,
    colors: Out,
    counts: Out,
) -> int:
    """Sum the histograms, write the colors with count > 0 in key order, and return `n_colors`."""
    n_colors = 0
    for i, cell in enumerate(occupied_cells):
        # Slots are in order of first occurrence, so reading them in key order is random access.
        for histogram in range(directories.shape[0]):
            prefetch_offset = (
                directories[
                    histogram, occupied_cells[min(i + _PREFETCH_DISTANCE, occupied_cells.size - 1)]
                ]
                * _COLORS_PER_CELL
            )
            for index_in_cell in range(0, _COLORS_PER_CELL, 16):
                simd.prefetch(
                    counters,
                    histogram * counters.shape[1] + np.int64(prefetch_offset) + index_in_cell,
                )
        for index_in_cell in range(_COLORS_PER_CELL):
            counts_in_cell[index_in_cell] = 0
        for histogram in range(directories.shape[0]):
            offset = directories[histogram, cell] * _COLORS_PER_CELL
            for index_in_cell in range(_COLORS_PER_CELL):
                counts_in_cell[index_in_cell] += counters[
                    histogram, np.uint64(offset + index_in_cell)
                ]
        nonzero_mask = 0
        for index_in_cell in range(_COLORS_PER_CELL):
            nonzero_mask |= np.int64(counts_in_cell[index_in_cell] > 0) << index_in_cell  # type: ignore[assignment]
        while nonzero_mask:
            index_in_cell = simd.find_lowest_bit(nonzero_mask)
            nonzero_mask &= nonzero_mask - 1
            keys[np.uint64(n_colors)] = cell * _COLORS_PER_CELL + index_in_cell
            counts[np.uint64(n_colors)] = counts_in_cell[index_in_cell]
            n_colors += 1
    for row in range(n_colors):
        for channel in range(KEY_CHANNELS):
            if channel < colors.shape[1]:
                colors[row, channel] = _gather_bits(keys[row], channel)
    return n_colors


@Kernel
def _look_up_by_color(
    pixels: In, table: In, out: Out, chunk_keys: Out, start: int, stop: int
) -> None:
    for first_pixel in range(start, stop, _CHUNK_PIXELS):
        n_chunk_pixels = min(_CHUNK_PIXELS, stop - first_pixel)
        _compute_chunk_keys(pixels, first_pixel, n_chunk_pixels, chunk_keys)
        for pixel in range(n_chunk_pixels):
            out[np.uint64(first_pixel + pixel)] = table[chunk_keys[pixel]]
