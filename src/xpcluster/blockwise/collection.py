"""Run a task on every block of Dask arrays. A block is only ever accessed as a task's argument."""

import math
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import accumulate
from typing import Any, TypeAlias

import numpy as np

from xpcluster.arrays import streams
from xpcluster.arrays.context import HOST, Array, get_context, to_numpy
from xpcluster.arrays.dispatch import use_compute_context
from xpcluster.arrays.lazy import is_lazy, resolve_chunk_sizes
from xpcluster.arrays.out_of_memory import release_memory_on_error
from xpcluster.arrays.settings import are_fused_kernels_enabled, config
from xpcluster.arrays.validation import as_numeric_array
from xpcluster.exceptions import ParameterError, ParameterValueError
from xpcluster.extras import require_extra

with require_extra("dask"):
    import dask.array

da = dask.array

#: A block's index in the grid of blocks.
BlockIndex: TypeAlias = tuple[int, ...]

#: The target size of a block of `create_windowed_array`.
_BLOCK_BYTES = 2**24
#: The target size of a slab: a range of blocks along the first axis that is computed at once.
_SLAB_BYTES = 2**26
#: An axis up to this length is never split, because it may be the channel axis.
_MAX_UNSPLIT_LENGTH = 64
_REDUCTION_FAN_IN = 4
#: To report progress, a sum is split into groups of blocks, with one Dask compute per group.
_MAX_BLOCK_GROUPS, _MIN_BLOCKS_PER_GROUP = 20, 32


@dataclass(frozen=True)
class BlockCollection:
    """A lazy collection with one value per block index of `arrays`."""

    #: Dask arrays that have the same grid of blocks.
    arrays: tuple[Array, ...]
    #: ``load_block(block_index, *blocks)`` returns a task's argument, or None to skip the block.
    load_block: Callable[..., Any]
    #: Whether this process holds the data. If so, tasks run locally and results are eager.
    is_local: bool = False
    #: The caller's `device` argument, which selects each task's compute context.
    device: str | None = None
    #: The input's chunk sizes along the rows, NaN if unknown. Labels must have the same chunk
    #: sizes for ``X[labels == i]`` to work.
    row_chunks: tuple[float, ...] = ()
    #: The caller's `config(kernels=...)`, which workers do not inherit.
    kernels: Any = field(
        default_factory=lambda: "auto" if are_fused_kernels_enabled() else "portable"
    )

    def map_blocks(self, transform: Callable[[Any], Any]) -> "BlockCollection":
        """Return the collection of ``transform(value)``, without computing it."""
        return replace(self, load_block=partial(_load_and_transform, self.load_block, transform))

    def sum_blocks(
        self, task: Callable[[Any], Any], report_progress: Callable[[int, int], Any] | None = None
    ) -> Any:
        """Return the sum of ``task(value)`` on the host, or None if every block is skipped.

        Tuples are added field by field, and lists are concatenated. `report_progress` receives
        the completed and the total number of blocks along the first axis.
        """
        results = _build_result_array(self.map_blocks(task).map_blocks(_move_to_host))
        n_first_axis_blocks = results.numblocks[0]
        n_groups = (
            min(_MAX_BLOCK_GROUPS, results.npartitions // _MIN_BLOCKS_PER_GROUP)
            if report_progress
            else 1
        )
        step, total = -(-n_first_axis_blocks // max(n_groups, 1)), _BlockResult(None)
        for start in range(0, n_first_axis_blocks, step):
            group_results = (
                results if step == n_first_axis_blocks else results.blocks[start : start + step]
            )
            total += group_results.sum(split_every=_REDUCTION_FAN_IN).compute(
                scheduler=self._scheduler
            )
            if report_progress:
                report_progress(min(start + step, n_first_axis_blocks), n_first_axis_blocks)
        return total.value

    def build_arrays(
        self, task: Callable[[Any], Any], chunks: Sequence[Any], *metas: Array
    ) -> list[Array]:
        """Return one array per output of ``task(value)``: NumPy if `is_local`, otherwise Dask.

        `chunks` holds the outputs' Dask chunk sizes along each grid axis except the last. `metas`
        holds an empty array per output, with that output's array type, dtype and trailing shape.
        """
        results, lazy_arrays = _build_result_array(self.map_blocks(task)), []
        for output_index, meta in enumerate(metas):
            last_axis, trailing_shape = len(chunks), meta.shape[len(chunks) :]
            lazy_array = results.map_blocks(
                _BlockFunction(partial(_extract_output, output_index, meta)),
                drop_axis=[] if trailing_shape else [last_axis],
                chunks=(*chunks, *((length,) for length in trailing_shape)),
                meta=meta,
                dtype=meta.dtype,
            )
            lazy_arrays.append(lazy_array)
        if not self.is_local:
            return lazy_arrays
        outputs = [np.empty(lazy_array.shape, lazy_array.dtype) for lazy_array in lazy_arrays]
        da.store(lazy_arrays, outputs, lock=False, scheduler=self._scheduler)
        return outputs

    @property
    def _scheduler(self) -> str | None:
        # None selects the scheduler that the caller configured.
        return "threads" if self.is_local else None


def split_row_blocks(
    X: Any, weights: Any = None, name: str = "X", *, resolve_row_counts: bool = True
) -> BlockCollection:
    """Split `X` (n, d) and `weights` (n,) into blocks of (rows, weights or None, start_row).

    If `resolve_row_counts` is False, start_row is NaN after a chunk of unknown size.
    """
    is_local = not isinstance(X, da.Array)
    if is_local:
        X = create_windowed_array(X.__getitem__, X.shape, X.dtype, (1, X.shape[1]))
    if X.ndim != 2:
        raise ParameterValueError(name, f"must be 2-D, one row per sample, got shape {X.shape}")
    row_chunks = X.chunks[0]
    if math.isnan(X.shape[1]) or (resolve_row_counts and math.isnan(X.shape[0])):
        X = resolve_chunk_sizes(X)
    arrays = [X.rechunk({1: -1})]
    if weights is not None:
        if not is_lazy(weights):
            weights = da.from_array(to_numpy(as_numeric_array(weights, "weights")), name=False)
        weights = resolve_chunk_sizes(weights)
        if weights.shape != X.shape[:1]:
            raise ParameterValueError(
                "weights", f"must have shape ({X.shape[0]},), one per row, got {weights.shape}"
            )
        arrays.append(weights.rechunk(X.chunks[:1])[:, None])
    start_rows = np.array([0, *accumulate(X.chunks[0])], object)
    return BlockCollection(
        tuple(arrays), partial(_load_row_block, start_rows), is_local, row_chunks=row_chunks
    )


def create_windowed_array(
    read_window: Callable[[tuple[slice, ...]], Array],
    shape: tuple[int, ...],
    dtype: Any,
    alignments: Sequence[int] | None = None,
) -> Array:
    """Return a Dask array of `shape` whose blocks are ``read_window(slices)``.

    Blocks start at multiples of `alignments` along each axis. The block shape is enlarged, from
    the last axis to the first, until a block has about `_BLOCK_BYTES`.
    """
    alignments = alignments or [_MAX_UNSPLIT_LENGTH] * len(shape)
    block_shape = [
        max(length, 1) if length <= _MAX_UNSPLIT_LENGTH else min(alignment, length)
        for length, alignment in zip(shape, alignments, strict=True)
    ]
    for axis in reversed(range(len(shape))):
        length, min_block_length = shape[axis], block_shape[axis]
        max_multiple = max(_BLOCK_BYTES // np.dtype(dtype).itemsize // math.prod(block_shape), 1)
        n_blocks = max(-(-length // (min_block_length * max_multiple)), 1)
        block_shape[axis] = (
            min(-(-length // (n_blocks * min_block_length)) * min_block_length, length) or 1
        )
    chunks = da.core.normalize_chunks(tuple(block_shape), shape)
    meta = np.empty((0,) * len(shape), dtype)
    return da.map_blocks(
        _BlockFunction(partial(_read_block, read_window, get_chunk_edges(chunks))),
        chunks=chunks,
        dtype=dtype,
        meta=meta,
    )


def get_chunk_edges(chunks: Sequence[Sequence[int]]) -> list[list[int]]:
    """Return, for each axis, the start of every chunk followed by the length of the axis."""
    return [[0, *accumulate(sizes)] for sizes in chunks]


def get_block_slices(edges: Sequence[Sequence[int]], block_index: BlockIndex) -> tuple[slice, ...]:
    """Return a block's slice along each axis of `edges`, a result of `get_chunk_edges`."""
    return tuple(
        slice(axis_edges[i], axis_edges[i + 1])
        for axis_edges, i in zip(edges, block_index, strict=False)
    )


def iterate_slabs(x: Array) -> Iterator[Array]:
    """Compute the Dask array `x` in slabs along its first axis, and yield them as NumPy arrays."""
    one_block_slab_bytes = x.nbytes // x.shape[0] * max(x.chunks[0])
    slab_length_in_blocks = max(_SLAB_BYTES // one_block_slab_bytes, 1)
    for start in range(0, x.numblocks[0], slab_length_in_blocks):
        yield to_numpy(x.blocks[start : start + slab_length_in_blocks].compute())


def offset_row_errors(start: Any, function: Callable[[], Any]) -> Any:
    """Return ``function()``. Add `start`, the block's first row index, to a raised error's `row`.

    If `start` is NaN, the error message says instead that the row is relative to a block.
    """
    try:
        return function()
    except ParameterError as error:
        if error.row is not None and math.isnan(start):
            error.update_fields(suffix=f" of a block{error.suffix}")
        elif error.row is not None:
            error.update_fields(row=error.row + start)
        raise


class _BlockFunction:
    """A block function with a unique token, so that Dask does not hash the data it refers to."""

    __name__ = "xpcluster"

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function, self._token = function, uuid.uuid4().hex

    def __dask_tokenize__(self) -> str:
        return self._token

    def __call__(self, *blocks: Array, block_id: Any = None) -> Any:
        return self._function(block_id, *blocks)


@dataclass
class _BlockResult:
    """Wraps a task's result as one object-array element, which Dask's tree reduction can sum."""

    value: Any

    def __add__(self, other: "_BlockResult") -> "_BlockResult":
        return _BlockResult(_add_results(self.value, other.value))


def _build_result_array(collection: BlockCollection) -> Array:
    """Return a Dask array of objects that has one `_BlockResult` per block."""
    task = _BlockFunction(
        partial(_compute_block, collection.load_block, collection.device, collection.kernels)
    )
    chunks = tuple((1,) * n_blocks for n_blocks in collection.arrays[0].numblocks)
    meta = np.empty((0,) * len(chunks), object)
    return da.map_blocks(task, *collection.arrays, chunks=chunks, dtype=object, meta=meta)


def _add_results(a: Any, b: Any) -> Any:
    if a is None or b is None:
        return b if a is None else a
    return _rebuild_sequence(a, map(_add_results, a, b)) if isinstance(a, tuple) else a + b


def _move_to_host(result: Any) -> Any:
    if isinstance(result, tuple | list):
        return _rebuild_sequence(result, map(_move_to_host, result))
    return result if get_context(result) is HOST else to_numpy(result)


def _rebuild_sequence(template: Any, items: Iterator[Any]) -> Any:
    """Return `items` as a list, tuple or named tuple of the same type as `template`."""
    return template._make(items) if hasattr(template, "_make") else type(template)(items)


def _load_and_transform(
    load_block: Callable[..., Any], transform: Callable[[Any], Any], *args: Any
) -> Any:
    value = load_block(*args)
    return None if value is None else transform(value)


@release_memory_on_error
def _compute_block(
    load_block: Callable[..., Any],
    device: Any,
    kernels: Any,
    block_index: BlockIndex,
    *blocks: Array,
) -> Array:
    result = np.empty((1,) * len(block_index), object)
    with (
        config(kernels=kernels, threads=1),
        use_compute_context(blocks[0], device) as context,
        streams.use_task_stream(context, blocks[0].nbytes)
        if context.library == "cupy" and get_context(blocks[0]) is HOST
        else nullcontext(),
    ):
        result[(0,) * len(block_index)] = _BlockResult(load_block(block_index, *blocks))
    return result


def _extract_output(output_index: int, meta: Array, _: BlockIndex, result_block: Array) -> Array:
    outputs = result_block.item().value
    return meta if outputs is None else outputs[output_index]


def _read_block(
    read_window: Callable[..., Array], edges: list[list[int]], block_index: BlockIndex
) -> Array:
    return np.asarray(read_window(get_block_slices(edges, block_index)))


def _load_row_block(
    start_rows: Array, block_index: BlockIndex, rows: Array, weights: Array = None
) -> Any:
    if not rows.shape[0]:
        return None
    return rows, None if weights is None else weights[:, 0], start_rows[block_index[0]]
