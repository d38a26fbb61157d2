"""Connected components and region merging, by the rule of `formulas.postprocessing.region_order`.

`parents` and `largest_neighbors` are forests over the pixels, in which a root points to itself.
Their paths depend on the thread schedule, but their roots do not. `sizes` is positive only at the
root of a region.
"""

from typing import Any

import numpy as np
from cupyx import jit

from xpcluster.arrays.context import Array, get_context, to_numpy
from xpcluster.formulas.postprocessing import N_SIZE_CHECKED_ROUNDS, region_order
from xpcluster.kernels.cuda.compiler import (
    THREADS_PER_BLOCK,
    compile_for_cuda,
    device_rawkernel,
    get_block_range,
    get_thread_index,
    launch_kernel,
    rawkernel,
)
from xpcluster.kernels.portable import regions as portable

#: Pixel indices are int32.
_MAX_PIXELS = 2**31 - 1
_PIXELS_PER_BLOCK = 16 * THREADS_PER_BLOCK
#: A run is a sequence of equal labels in an image row. Runs are split at pixel indices that are
#: multiples of this power of two, which bounds the scan for a run's start.
_MAX_RUN_LENGTH = 32
#: After a round without merges, the kernels return immediately, so extra rounds are cheap.
_ROUNDS_PER_SYNCHRONIZATION = 6

_is_larger = compile_for_cuda(region_order)


def merge_small_regions(labels: Array, excluded_label: int, min_size: int) -> Array:
    """Return the same labels as `host.regions.merge_small_regions`."""
    context, n_pixels = get_context(labels), labels.size
    if n_pixels > _MAX_PIXELS:
        return portable.merge_small_regions(labels, excluded_label, min_size)
    xp, device, labels = context.xp, context.device, context.make_contiguous(labels)
    parents, sizes, largest_neighbors, last_merge_round = (
        xp.empty(length, dtype=xp.int32, device=device) for length in (*[n_pixels] * 3, 1)
    )
    incoming_sizes = xp.zeros(n_pixels, dtype=xp.int32, device=device)
    height, width = labels.shape[-2:]
    image_args = labels, np.int32(excluded_label), np.int32(width), np.int32(height * width)
    state_args = parents, sizes, last_merge_round

    def launch_over_pixels(kernel: Any, *args: Any) -> None:
        launch_kernel(kernel, context, n_pixels, _PIXELS_PER_BLOCK, args)

    launch_over_pixels(_find_runs, *image_args[:3], largest_neighbors, *state_args)
    launch_over_pixels(_connect_runs, *image_args, parents)
    launch_over_pixels(_merge_into_roots, parents, *state_args, np.int32(0))
    capped_min_size, n_rounds = np.int32(min(min_size, n_pixels)), 0
    while not n_rounds or to_numpy(last_merge_round)[0] == n_rounds:
        for _ in range(_ROUNDS_PER_SYNCHRONIZATION):
            n_rounds += 1
            round_args = largest_neighbors, *state_args, np.int32(n_rounds)
            launch_over_pixels(_find_largest_neighbors, *image_args, capped_min_size, *round_args)
            if n_rounds <= N_SIZE_CHECKED_ROUNDS:
                launch_over_pixels(_sum_incoming_sizes, largest_neighbors, sizes, incoming_sizes)
                launch_over_pixels(
                    _cancel_merges, largest_neighbors, sizes, incoming_sizes, capped_min_size
                )
            launch_over_pixels(_merge_into_roots, *round_args)
    out = xp.empty(labels.shape, dtype=labels.dtype, device=device)
    launch_over_pixels(_relabel_pixels, labels, parents, out)
    return out


@device_rawkernel
def _find_root(forest: Any, node: Any) -> Any:
    """Return the root of `node`, and shorten its path by path splitting.

    Concurrent calls are safe: they only replace a non-root's parent with another of its ancestors.
    """
    parent = forest[node]
    while parent != node:
        grandparent = forest[parent]
        if grandparent != parent:
            forest[node] = grandparent
        node = parent
        parent = grandparent
    return node


@device_rawkernel
def _union_pixels(parents: Any, a: Any, b: Any) -> None:
    """Join the regions of `a` and `b` under the lower root, so a root is a region's first pixel."""
    while a != b:
        root_a, root_b = _find_root(parents, a), _find_root(parents, b)
        a, b = max(root_a, root_b), min(root_a, root_b)
        if a != b:
            # If another thread linked `a` first, its previous parent remains to be joined.
            previous_parent = jit.atomic_min(parents, a, b)
            a = b if previous_parent == a else previous_parent


@rawkernel
def _find_runs(
    labels: Any,
    excluded_label: Any,
    width: Any,
    largest_neighbors: Any,
    parents: Any,
    sizes: Any,
    last_merge_round: Any,
    n_pixels: Any,
    pixels_per_block: Any,
) -> None:
    """Initialize the state with one region per run of equal labels in a row."""
    start, stop = get_block_range(n_pixels, pixels_per_block)
    if start + get_thread_index() == 0:
        last_merge_round[0] = 0
    for index in range(start + get_thread_index(), stop, THREADS_PER_BLOCK):
        pixel, label = np.int32(index), labels[index]
        column, offset_from_split = pixel % width, pixel & (_MAX_RUN_LENGTH - 1)
        run_start, min_start = pixel, pixel - min(column, offset_from_split)
        while run_start > min_start and labels[run_start - 1] == label:
            run_start -= 1
        parents[pixel], largest_neighbors[pixel] = run_start, pixel
        if pixel != run_start:
            sizes[pixel] = 0
        if (
            column == width - 1
            or offset_from_split == _MAX_RUN_LENGTH - 1
            or labels[pixel + 1] != label
        ):
            sizes[run_start] = 0 if np.int32(label) == excluded_label else pixel - run_start + 1


@device_rawkernel
def _connect_across_rows(
    labels: Any, parents: Any, pixel: Any, stride: Any, continues_run: Any
) -> None:
    """Join `pixel` to ``pixel - stride`` if their labels are equal.

    `continues_run` is whether ``pixel - 1`` has the label of `pixel` and is in its image row. If
    the left neighbors of both pixels have that label, they already join the two runs.
    """
    label, neighbor = labels[pixel], pixel - stride
    if labels[neighbor] == label and not (continues_run and labels[neighbor - 1] == label):
        _union_pixels(parents, pixel, neighbor)


@rawkernel
def _connect_runs(
    labels: Any,
    excluded_label: Any,
    width: Any,
    plane_size: Any,
    parents: Any,
    n_pixels: Any,
    pixels_per_block: Any,
) -> None:
    start, stop = get_block_range(n_pixels, pixels_per_block)
    for index in range(start + get_thread_index(), stop, THREADS_PER_BLOCK):
        pixel = np.int32(index)
        if np.int32(labels[pixel]) != excluded_label:
            continues_run = pixel % width > 0 and labels[pixel - 1] == labels[pixel]
            if continues_run and (pixel & (_MAX_RUN_LENGTH - 1)) == 0:
                _union_pixels(parents, pixel, pixel - 1)
            if pixel % plane_size >= width:
                _connect_across_rows(labels, parents, pixel, width, continues_run)
            if pixel >= plane_size:
                _connect_across_rows(labels, parents, pixel, plane_size, continues_run)


@rawkernel
def _merge_into_roots(
    forest: Any,
    parents: Any,
    sizes: Any,
    last_merge_round: Any,
    round_number: Any,
    n_pixels: Any,
    pixels_per_block: Any,
) -> None:
    """Merge each region into its root in `forest`, and record `round_number` if any merged."""
    if last_merge_round[0] < round_number - 1:
        return
    # Consecutive merges into the same root share one atomic addition, which reduces contention.
    pending_root, pending_size = np.int32(0), np.int32(0)
    start, stop = get_block_range(n_pixels, pixels_per_block)
    for index in range(start + get_thread_index(), stop, THREADS_PER_BLOCK):
        region = np.int32(index)
        if sizes[region] > 0 and forest[region] != region:
            root = _find_root(forest, region)
            if root != pending_root and pending_size > 0:
                jit.atomic_add(sizes, pending_root, pending_size)
                pending_size = np.int32(0)
            pending_root = root
            pending_size += sizes[region]
            parents[region], sizes[region] = root, 0
    if pending_size > 0:
        jit.atomic_add(sizes, pending_root, pending_size)
        last_merge_round[0] = round_number


@device_rawkernel
def _update_largest_neighbor(
    largest_neighbors: Any, sizes: Any, region: Any, candidate: Any
) -> None:
    """Replace ``largest_neighbors[region]`` with `candidate` if that region is larger."""
    current = largest_neighbors[region]
    while _is_larger(sizes[candidate], candidate, sizes[current], current):
        previous = jit.atomic_cas(largest_neighbors, region, current, candidate)
        current = candidate if previous == current else previous


@rawkernel
def _find_largest_neighbors(
    labels: Any,
    excluded_label: Any,
    width: Any,
    plane_size: Any,
    min_size: Any,
    largest_neighbors: Any,
    parents: Any,
    sizes: Any,
    last_merge_round: Any,
    round_number: Any,
    n_pixels: Any,
    pixels_per_block: Any,
) -> None:
    """Point each small region to the largest of its neighbors and itself.

    Excluded pixels have size 0, so no region selects them.
    """
    if last_merge_round[0] < round_number - 1:
        return
    start, stop = get_block_range(n_pixels, pixels_per_block)
    for index in range(start + get_thread_index(), stop, THREADS_PER_BLOCK):
        pixel = np.int32(index)
        region = _find_root(parents, pixel)
        if sizes[region] < min_size and np.int32(labels[pixel]) != excluded_label:
            largest = region
            for axis in jit.range(3, unroll=True):
                stride = 1 if axis == 0 else width if axis == 1 else plane_size
                outer_stride = (
                    width if axis == 0 else plane_size if axis == 1 else np.int32(n_pixels)
                )
                position = pixel % outer_stride
                for direction in jit.range(-1, 2, 2, unroll=True):
                    neighbor_offset = direction * stride
                    is_in_bounds = (
                        neighbor_offset >= -position and neighbor_offset < outer_stride - position
                    )
                    if is_in_bounds and labels[pixel + neighbor_offset] != labels[pixel]:
                        neighbor = _find_root(parents, pixel + neighbor_offset)
                        if _is_larger(sizes[neighbor], neighbor, sizes[largest], largest):
                            largest = neighbor
            if largest != region:
                _update_largest_neighbor(largest_neighbors, sizes, region, largest)


@rawkernel
def _sum_incoming_sizes(
    largest_neighbors: Any, sizes: Any, incoming_sizes: Any, n_pixels: Any, pixels_per_block: Any
) -> None:
    """Add each region's size to ``incoming_sizes[neighbor]``, for the neighbor that it selected.

    A neighbor that selected itself is skipped, because it has no merge to cancel.
    """
    start, stop = get_block_range(n_pixels, pixels_per_block)
    for region in range(start + get_thread_index(), stop, THREADS_PER_BLOCK):
        if sizes[region] > 0:
            neighbor = largest_neighbors[region]
            if largest_neighbors[neighbor] != neighbor:
                jit.atomic_add(incoming_sizes, neighbor, sizes[region])


@rawkernel
def _cancel_merges(
    largest_neighbors: Any,
    sizes: Any,
    incoming_sizes: Any,
    min_size: Any,
    n_pixels: Any,
    pixels_per_block: Any,
) -> None:
    """Cancel the merge of each region whose size plus incoming size reaches `min_size`.

    Also reset `incoming_sizes` for the next round.
    """
    start, stop = get_block_range(n_pixels, pixels_per_block)
    for region in range(start + get_thread_index(), stop, THREADS_PER_BLOCK):
        if incoming_sizes[region] > 0:
            if sizes[region] + incoming_sizes[region] >= min_size:
                largest_neighbors[region] = np.int32(region)
            incoming_sizes[region] = 0


@rawkernel
def _relabel_pixels(
    labels: Any, parents: Any, out: Any, n_pixels: Any, pixels_per_block: Any
) -> None:
    start, stop = get_block_range(n_pixels, pixels_per_block)
    for pixel in range(start + get_thread_index(), stop, THREADS_PER_BLOCK):
        out[pixel] = labels[_find_root(parents, np.int32(pixel))]
