"""Copies between NumPy arrays and CuPy arrays, ordered on the caller's current stream.

A large array is staged chunk by chunk in reused pinned buffers. Worker threads copy between the
array and the buffers, while the DMA engine transfers other chunks. Only the calling thread calls
CUDA, because the current device and the per-thread default stream are thread-local.
"""

import math
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextvars import copy_context
from functools import cache, partial
from importlib import import_module
from queue import Empty, SimpleQueue
from typing import Any, NamedTuple

import numpy as np

from xpcluster.arrays.settings import get_thread_count

#: The value of both `cudaErrorMemoryAllocation` and `CUDA_ERROR_OUT_OF_MEMORY`.
OUT_OF_MEMORY_STATUS = 2

#: The driver embeds an upload up to this size in the stream's commands, without synchronizing.
_MAX_INLINE_BYTES = 2**16
#: A smaller copy runs on the calling thread, because waking workers costs more than it saves.
_MIN_STAGED_BYTES = 2**22
_MIN_CHUNK_BYTES, _BUFFER_BYTES = 2**20, 2**22
_BUFFER_COUNT = 16
#: Per transfer. Each thread holds a buffer, so this leaves buffers for the DMA engine and for
#: concurrent transfers.
_MAX_COPY_THREADS = 8


def upload_array(source: Any, dtype: Any, gpu_id: int) -> Any:
    """Return the NumPy array `source` as a new CuPy array. `source` may be modified afterwards."""
    cupy = _get_cupy()
    if cupy.cuda.get_device_id() != gpu_id:
        with cupy.cuda.Device(gpu_id):
            return upload_array(source, dtype, gpu_id)
    dtype = source.dtype if dtype is None else np.dtype(dtype)
    dtype = dtype if dtype.isnative else dtype.newbyteorder("=")
    n_bytes = source.size * dtype.itemsize
    if n_bytes <= _MAX_INLINE_BYTES:
        # Upload a pageable snapshot, which the driver reads before the call returns. `source` may
        # be pinned, and so be read later. `cupy.asarray` is slower: it also queries the pointer,
        # acquires a pinned buffer and records an event.
        snapshot, target = source.astype(dtype, order="C"), cupy.ndarray(source.shape, dtype)
        target.data.copy_from_host_async(snapshot.ctypes.data, n_bytes)
        return target
    if source.flags.fnc:  # Fortran order. The GPU transposes much faster than the host.
        return upload_array(source.T, dtype, gpu_id).T
    target = cupy.ndarray(source.shape, dtype)
    stream = cupy.cuda.get_current_stream()

    def prepare_chunk(buffer: _PinnedBuffer, index: Any) -> _ChunkCopy:
        chunk = source[index]
        staging_view = buffer.create_view(chunk.shape, dtype)

        def start_dma() -> None:
            target[index].data.copy_from_host_async(
                staging_view.ctypes.data, staging_view.nbytes, stream
            )
            buffer.pending_event = stream.record()

        return _ChunkCopy(staging_view, chunk, start_dma)

    _copy_chunks(source.shape, dtype.itemsize, prepare_chunk)
    return target


def download_array(source: Any) -> Any:
    """Return the CuPy array `source` as a C-ordered NumPy array in pageable memory."""
    if source.nbytes < _MIN_STAGED_BYTES:
        return source.get()
    cupy, target = _get_cupy(), np.empty(source.shape, source.dtype)

    def prepare_chunk(buffer: _PinnedBuffer, index: Any) -> _ChunkCopy:
        chunk = source[index]
        return _ChunkCopy(
            target[index], chunk.get(out=buffer.create_view(chunk.shape, chunk.dtype))
        )

    with cupy.cuda.Device(source.device.id):
        _copy_chunks(source.shape, source.dtype.itemsize, prepare_chunk)
    return target


class _PinnedBuffer:
    """A staging buffer that is allocated on first use, and can serve any GPU."""

    def __init__(self) -> None:
        self._memory: Any = None
        #: Recorded after the last upload from this buffer.
        self.pending_event: Any = None

    def wait_until_idle(self) -> None:
        if self.pending_event is not None:
            self.pending_event.synchronize()
            self.pending_event = None

    def create_view(self, shape: tuple[int, ...], dtype: Any) -> Any:
        if self._memory is None:
            self._memory = _allocate_pinned(_BUFFER_BYTES)
        return np.ndarray(shape, dtype, self._memory)


class _ChunkCopy(NamedTuple):
    """A copy between two host arrays, one of which is a view of a pinned buffer."""

    target: Any
    source: Any
    #: Runs on the calling thread after the copy, before the buffer is released.
    finish: Callable[[], None] = lambda: None


def _copy_chunks(
    shape: tuple[int, ...], itemsize: int, prepare_chunk: Callable[[_PinnedBuffer, Any], _ChunkCopy]
) -> None:
    """Run the copy ``prepare_chunk(buffer, index)`` for every chunk of an array of `shape`."""
    n_bytes, n_threads = itemsize * math.prod(shape), min(get_thread_count(), _MAX_COPY_THREADS)
    chunk_bytes = min(max(n_bytes // n_threads, _MIN_CHUNK_BYTES), _BUFFER_BYTES)
    held_buffers: deque[_PinnedBuffer] = deque()
    pending_copies: deque[tuple[Future[None], _ChunkCopy]] = deque()

    def finish_oldest_copy() -> None:
        future, copy = pending_copies[0]
        future.result()
        copy.finish()
        pending_copies.popleft()
        _free_buffers.put(held_buffers.popleft())

    def acquire_buffer() -> _PinnedBuffer:
        while True:  # Blocking while holding buffers could deadlock with another transfer.
            try:
                return _free_buffers.get(block=not pending_copies)
            except Empty:
                finish_oldest_copy()

    try:
        for index in _split_chunks(shape, chunk_bytes // itemsize):
            held_buffers.append(buffer := acquire_buffer())
            buffer.wait_until_idle()
            copy = prepare_chunk(buffer, index)
            if len(pending_copies) == n_threads:
                finish_oldest_copy()
            pending_copies.append(
                (_start_copy(copy, is_parallel=n_bytes >= _MIN_STAGED_BYTES), copy)
            )
        while pending_copies:
            finish_oldest_copy()
    finally:
        wait([future for future, _ in pending_copies])
        for buffer in held_buffers:
            _free_buffers.put(buffer)


def _start_copy(copy: _ChunkCopy, *, is_parallel: bool) -> Future[None]:
    copy_values = partial(np.copyto, copy.target, copy.source, casting="unsafe")
    if is_parallel:  # `copy_context` passes NumPy's `errstate` to the worker thread.
        return _thread_pool.submit(copy_context().run, copy_values)
    future: Future[None] = Future()
    future.set_result(copy_values())
    return future


def _split_chunks(shape: tuple[int, ...], max_items: int) -> Iterator[tuple[int | slice, ...]]:
    """Yield indices that cover `shape`, each of up to `max_items` consecutive items in C order."""
    row_size = math.prod(shape[1:])
    if row_size > max_items:
        for row in range(shape[0]):
            yield from ((row, *index) for index in _split_chunks(shape[1:], max_items))
    else:
        rows_per_chunk = max_items // row_size
        yield from (
            (slice(start, start + rows_per_chunk),) for start in range(0, shape[0], rows_per_chunk)
        )


def _allocate_pinned(n_bytes: int) -> Any:
    cuda = _get_cupy().cuda
    try:
        memory = cuda.PinnedMemory(n_bytes, cuda.runtime.hostAllocPortable)
    except cuda.runtime.CUDARuntimeError as error:
        if error.status != OUT_OF_MEMORY_STATUS:
            raise
        return np.empty(n_bytes, np.uint8)  # Pageable memory is slower, but equally correct.
    return np.frombuffer(cuda.PinnedMemoryPointer(memory, 0), np.uint8, n_bytes)


def _create_buffer_queue() -> "SimpleQueue[_PinnedBuffer]":
    """Return a FIFO queue, so that the buffer with the oldest upload is reused first."""
    buffers: SimpleQueue[_PinnedBuffer] = SimpleQueue()
    for _ in range(_BUFFER_COUNT):
        buffers.put(_PinnedBuffer())
    return buffers


@cache
def _get_cupy() -> Any:
    return import_module("cupy")


_free_buffers = _create_buffer_queue()
# The executor starts threads on demand.
_thread_pool = ThreadPoolExecutor(_BUFFER_COUNT, thread_name_prefix="xpcluster-transfer")
