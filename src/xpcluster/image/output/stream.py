"""Writing a Dask array to a tiled TIFF or a .npy file, one slab of its first axis at a time."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from xpcluster.arrays.context import Array
from xpcluster.blockwise.collection import iterate_slabs
from xpcluster.files import FilePath, open_atomic
from xpcluster.image.files import tiff
from xpcluster.image.output.plan import OutputPlan
from xpcluster.progress import Progress, ProgressCallback, track_progress


def write_npy(path: FilePath, values: Array, shows_progress: bool) -> None:
    """Write `values` of any shape as a .npy file."""
    with open_atomic(path) as file, track_progress(shows_progress) as report_progress:
        header = {"descr": values.dtype.str, "fortran_order": False, "shape": values.shape}
        np.lib.format.write_array_header_1_0(file, header)
        for slab in _iterate_slabs_with_progress(path, values, report_progress):
            file.write(np.ascontiguousarray(slab).data)


def write_tiff(path: FilePath, pixels: Array, plan: OutputPlan, shows_progress: bool) -> None:
    """Write `pixels`, of shape (H, W, C) or (D, H, W, C), as a tiled TIFF."""
    with open_atomic(path) as file, track_progress(shows_progress) as report_progress:
        slabs = _iterate_slabs_with_progress(path, pixels, report_progress)
        tiff.write_tiff(
            file,
            pixels,
            has_alpha=plan.has_alpha,
            georeferencing=plan.georeferencing,
            nodata=plan.nodata,
            tiles=_iterate_tiles(slabs, pixels.ndim),
        )


def _iterate_slabs_with_progress(
    path: FilePath, values: Array, report_progress: ProgressCallback
) -> Iterator[Array]:
    written_length = 0
    for slab in iterate_slabs(values):
        yield slab
        written_length += len(slab)
        report_progress(Progress(f"writing {Path(path).name}", written_length, values.shape[0]))


def _iterate_tiles(slabs: Iterator[Array], ndim: int) -> Iterator[Array]:
    """Split slabs of any height into TIFF tiles, in row-major order."""
    if ndim > 3:
        for slab in slabs:
            for page in slab:
                yield from _iterate_tiles(iter([page]), 3)
        return
    pending_rows: Array | None = None
    for slab in slabs:
        if pending_rows is not None:
            # Append only enough pixel rows to reach the tile height, to avoid copying the slab.
            n_missing_rows = tiff.TILE_SIZE - len(pending_rows)
            pending_rows, slab = (
                np.concatenate([pending_rows, slab[:n_missing_rows]]),
                slab[n_missing_rows:],
            )
            if len(pending_rows) < tiff.TILE_SIZE:
                continue
            yield from _split_into_tiles(pending_rows)
        aligned_height = len(slab) - len(slab) % tiff.TILE_SIZE
        yield from _split_into_tiles(slab[:aligned_height])
        pending_rows = slab[aligned_height:].copy() if aligned_height < len(slab) else None
    if pending_rows is not None:
        yield from _split_into_tiles(pending_rows)


def _split_into_tiles(slab: Array) -> Iterator[Array]:
    for top in range(0, slab.shape[0], tiff.TILE_SIZE):
        for left in range(0, slab.shape[1], tiff.TILE_SIZE):
            yield slab[top : top + tiff.TILE_SIZE, left : left + tiff.TILE_SIZE]
