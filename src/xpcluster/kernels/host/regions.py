"""Merge the small regions of a label image into their neighbors.

A region is a connected component of one label: 4-connected in 2-D, and 6-connected in 3-D.
`region_ids` maps each pixel to an element of the union-find array `parents`, in which a root holds
its region's negated pixel count. There is one element per run of equal labels in an image row.
"""

from functools import partial

import numpy as np

from xpcluster.arrays.context import Array
from xpcluster.formulas.postprocessing import N_SIZE_CHECKED_ROUNDS, region_order
from xpcluster.kernels.host.union_find import find_root, union_roots
from xpcluster.kernels.jit import threads
from xpcluster.kernels.jit.compiler import In, Kernel, Out, compile_inline

#: Limits the duration of a kernel call, which Ctrl-C cannot interrupt.
_PIXELS_PER_CALL = 2**24
_WORK_PER_PIXEL = 32

_is_larger = compile_inline(region_order(np))


def merge_small_regions(labels: Array, excluded_label: int, min_size: int) -> Array:
    """Give each region of fewer than `min_size` pixels the label of its largest neighbor.

    Merge in rounds, by the rule of `region_order`, until no small region has a neighbor. Pixels of
    `excluded_label` neither change nor count as neighbors. `labels` and the result have the shape
    (height, width) or (depth, height, width).
    """
    flat_labels, (height, width) = np.ascontiguousarray(labels).reshape(-1), labels.shape[-2:]
    n_pixels = flat_labels.size
    index_dtype = np.int32 if n_pixels < 2**31 else np.int64
    region_ids, parents = np.empty(n_pixels, index_dtype), np.empty(n_pixels, index_dtype)
    region_labels = np.empty_like(flat_labels)
    n_runs, pixels_per_call = 0, max(_PIXELS_PER_CALL // width, 1) * width
    for start in range(0, n_pixels, pixels_per_call):
        stop = min(start + pixels_per_call, n_pixels)
        n_runs = _find_regions(
            flat_labels, height, width, region_ids, parents, region_labels, n_runs, start, stop
        )
    parents, region_labels = parents[:n_runs], region_labels[:n_runs]
    largest_neighbors, min_size = np.arange(n_runs, dtype=index_dtype), min(min_size, n_pixels + 1)
    common_args = region_ids, parents, region_labels, excluded_label, min_size
    pending_pixels = np.empty_like(region_ids)
    merge_args = parents, largest_neighbors, *np.zeros((2, n_runs), index_dtype)
    n_pending, n_rounds = _list_small_region_pixels(*common_args, pending_pixels), 0
    while n_pending:
        n_border_pixels = 0
        for start in range(0, n_pending, _PIXELS_PER_CALL):
            stop = min(start + _PIXELS_PER_CALL, n_pending)
            n_border_pixels = _find_largest_neighbors(
                *common_args,
                height,
                width,
                largest_neighbors,
                pending_pixels,
                n_border_pixels,
                start,
                stop,
            )
        n_rounds += 1
        size_limit = min_size if n_rounds <= N_SIZE_CHECKED_ROUNDS else n_pixels + 1
        n_pending = n_border_pixels if _merge_regions(*merge_args, size_limit) else 0
    out = np.empty_like(flat_labels)
    _relabel_regions(parents, region_labels)
    pixel_ranges = threads.split_rows(n_pixels, _WORK_PER_PIXEL, 1)
    threads.run_ranges(partial(_relabel_pixels, region_ids, region_labels, out), pixel_ranges)
    return out.reshape(labels.shape)


@Kernel
def _find_regions(
    labels: In,
    height: int,
    width: int,
    region_ids: Out,
    parents: Out,
    region_labels: Out,
    n_runs: int,
    start: int,
    stop: int,
) -> int:
    """Find the connected components of pixels `start` to `stop`, and return the new `n_runs`.

    Each run of equal labels in a row starts as a region, and is merged with the adjacent runs of
    its label in the previous row and the previous plane.
    """
    plane_size = height * width
    for row_start in range(start, stop, width):
        run_start = row_start
        while run_start < row_start + width:
            label, run_stop = labels[np.uint64(run_start)], run_start
            while run_stop < row_start + width and labels[np.uint64(run_stop)] == label:
                region_ids[np.uint64(run_stop)] = n_runs
                run_stop += 1
            parents[np.uint64(n_runs)] = run_start - run_stop
            region_labels[np.uint64(n_runs)] = label
            for stride, is_in_bounds in (
                (width, row_start % plane_size > 0),
                (plane_size, row_start >= plane_size),
            ):
                last_merged_run = -1
                for pixel in range(
                    np.uint64(run_start - stride if is_in_bounds else 0),
                    np.uint64(run_stop - stride if is_in_bounds else 0),
                ):
                    if labels[pixel] == label and region_ids[pixel] != last_merged_run:
                        last_merged_run = region_ids[pixel]
                        run_root, neighbor_root = (
                            find_root(parents, n_runs),
                            find_root(parents, last_merged_run),
                        )
                        union_roots(
                            parents, max(run_root, neighbor_root), min(run_root, neighbor_root)
                        )
            run_start, n_runs = run_stop, n_runs + 1
    return n_runs


@Kernel
def _list_small_region_pixels(
    region_ids: Out,
    parents: Out,
    region_labels: In,
    excluded_label: int,
    min_size: int,
    pending_pixels: Out,
) -> int:
    """Write the indices of the pixels in small regions to `pending_pixels`, and return the count.

    Also replace each entry of `region_ids` with its root.
    """
    # Each parent has a lower index than its child, so one ascending pass compresses all paths.
    for region in range(np.uint64(parents.size)):
        if parents[region] >= 0 and parents[np.uint64(parents[region])] >= 0:
            parents[region] = parents[np.uint64(parents[region])]
    n_pending = 0
    for pixel in range(np.uint64(region_ids.size)):
        run = np.uint64(region_ids[pixel])
        root = np.uint64(parents[run]) if parents[run] >= 0 else run
        region_ids[pixel], pending_pixels[np.uint64(n_pending)] = root, pixel
        n_pending += (-parents[root] < min_size) & (region_labels[root] != excluded_label)
    return n_pending


@Kernel
def _find_largest_neighbors(
    region_ids: In,
    parents: Out,
    region_labels: In,
    excluded_label: int,
    min_size: int,
    height: int,
    width: int,
    largest_neighbors: Out,
    pending_pixels: Out,
    n_border_pixels: int,
    start: int,
    stop: int,
) -> int:
    """Set `largest_neighbors` of each small region to the largest of its neighbors and itself.

    Scan ``pending_pixels[start:stop]``, compact that array to the pixels on the border of a small
    region, and return the new `n_border_pixels`.
    """
    plane_size, row_start, row_start_in_plane = height * width, np.int64(-width), np.int64(0)
    for i in range(start, stop):
        pixel = np.int64(pending_pixels[np.uint64(i)])
        region = np.uint64(find_root(parents, region_ids[np.uint64(pixel)]))
        if -parents[region] >= min_size:
            continue
        if pixel >= row_start + width:  # Indices are sorted, so divide only once per row.
            row_start = pixel - pixel % width
            row_start_in_plane = row_start % plane_size
        column, is_border = pixel - row_start, False
        largest_region = np.uint64(largest_neighbors[region])
        largest_size = -parents[largest_region]
        for offset, is_in_bounds in (
            (-plane_size, pixel >= plane_size),
            (-width, row_start_in_plane >= width),
            (np.int64(-1), column > 0),
            (np.int64(1), column < width - 1),
            (width, row_start_in_plane < plane_size - width),
            (plane_size, pixel < region_ids.size - plane_size),
        ):
            if is_in_bounds:
                neighbor = np.uint64(find_root(parents, region_ids[np.uint64(pixel + offset)]))
                neighbor_size, is_included = (
                    -parents[neighbor],
                    region_labels[neighbor] != excluded_label,
                )
                is_border |= is_included & (neighbor != region)
                is_larger = is_included & _is_larger(
                    neighbor_size, neighbor, largest_size, largest_region
                )
                largest_region = neighbor if is_larger else largest_region
                largest_size = neighbor_size if is_larger else largest_size
        largest_neighbors[region] = largest_region
        pending_pixels[np.uint64(n_border_pixels)] = pixel
        n_border_pixels += is_border
    return n_border_pixels


@Kernel
def _merge_regions(
    parents: Out, largest_neighbors: Out, incoming_sizes: Out, candidates: Out, size_limit: int
) -> int:
    """Merge each region into its `largest_neighbors` entry, and return the number of merges.

    A candidate is a region whose entry is another region. A candidate does not merge if its size
    plus `incoming_sizes`, the total size of the regions that selected it, reaches `size_limit`.
    `largest_neighbors` and `incoming_sizes` are reset for the next round.
    """
    n_candidates = n_merges = 0
    # The first three loops are branchless, because their conditions are unpredictable.
    for region in range(np.uint64(parents.size)):
        candidates[np.uint64(n_candidates)] = region
        n_candidates += np.uint64(largest_neighbors[region]) != region
    for i in range(n_candidates):
        candidate = np.uint64(candidates[i])
        neighbor = np.uint64(largest_neighbors[candidate])
        is_neighbor_candidate = np.uint64(largest_neighbors[neighbor]) != neighbor
        incoming_sizes[neighbor] -= parents[candidate] * is_neighbor_candidate
    for i in range(n_candidates):
        candidate = np.uint64(candidates[i])
        should_merge = incoming_sizes[candidate] - parents[candidate] < size_limit
        largest_neighbors[candidate] = (
            largest_neighbors[candidate] if should_merge else candidates[i]
        )
        candidates[np.uint64(n_merges)], incoming_sizes[candidate] = candidate, 0
        n_merges += should_merge
    for i in range(n_merges):
        candidate = np.uint64(candidates[i])
        union_roots(parents, np.int64(candidate), find_root(parents, largest_neighbors[candidate]))
        largest_neighbors[candidate] = candidate
    return n_merges


@Kernel
def _relabel_regions(parents: Out, region_labels: Out) -> None:
    for region in range(np.uint64(parents.size)):
        region_labels[region] = region_labels[np.uint64(find_root(parents, region))]


@Kernel
def _relabel_pixels(region_ids: In, region_labels: In, out: Out, start: int, stop: int) -> None:
    for pixel in range(np.uint64(start), np.uint64(stop)):
        out[pixel] = region_labels[np.uint64(region_ids[pixel])]
