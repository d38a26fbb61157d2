"""Transfers through pinned buffers, on a real GPU and on a fake CuPy that defers every copy."""

import ctypes
import tracemalloc
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from threading import Lock
from types import SimpleNamespace

import numpy as np
import pytest

import xpcluster as xc
from tests.support.backends import BACKENDS
from tests.support.reference import assert_equal, create_rng
from xpcluster.arrays import transfers

BUFFER_BYTES, BUFFER_COUNT = 2**12, 3
VALUES = create_rng(0).integers(0, 200, (7, 600, 5)).astype("f4")
ARRAYS_BY_LAYOUT = {
    "contiguous": VALUES,
    "fortran": np.asfortranarray(VALUES),
    "strided": VALUES[::-1, ::2, 1:],
    "permuted": VALUES.transpose(1, 0, 2),
    "broadcast": np.broadcast_to(VALUES[0, :, 0], (9, 600)),
    "big-endian": VALUES.astype(">u2"),
    "boolean": VALUES > 99,
    "one chunk": VALUES[0, :90],
    # At most `_MAX_INLINE_BYTES`.
    "inline": VALUES[0, :4, ::2],
    "0-d": VALUES[0, 0, 0, ...],
    "empty": VALUES[:, :0],
}


class FakeStream:
    """Runs its copies only when it is synchronized, so that premature buffer reuse is visible."""

    def __init__(self):
        self._copies, self._lock, self._n_completed = deque(), Lock(), 0

    def enqueue_copy(self, *args):
        self._copies.append(args)

    def record(self):
        """Return an event whose `synchronize` runs the copies that are enqueued so far."""
        with self._lock:
            n_copies = self._n_completed + len(self._copies)
        return SimpleNamespace(synchronize=lambda: self.synchronize(n_copies))

    def synchronize(self, n_copies=np.inf):
        with self._lock:
            while self._copies and self._n_completed < n_copies:
                ctypes.memmove(*self._copies.popleft())
                self._n_completed += 1


class FakeArray:
    """A `cupy.ndarray` in host memory. It also serves as its own `data` memory pointer."""

    device = SimpleNamespace(id=0)

    def __init__(self, values, stream):
        self._values, self._stream, self.data = values, stream, self
        self.shape, self.dtype, self.nbytes = values.shape, values.dtype, values.nbytes

    def __getitem__(self, index):
        return FakeArray(self._values[index], self._stream)

    @property
    def T(self):
        return FakeArray(self._values.T, self._stream)

    def copy_from_host_async(self, pointer, n_bytes, stream=None):
        assert self._values.flags.c_contiguous
        assert n_bytes == self.nbytes
        self._stream.enqueue_copy(self._values.ctypes.data, pointer, n_bytes)
        if stream is None:  # Only copies from pageable memory omit the stream.
            self._stream.synchronize()

    def get(self, out=None):
        self._stream.synchronize()
        out = np.empty(self.shape, self.dtype) if out is None else out
        out[...] = self._values
        return out


@pytest.fixture
def pinned_buffers(monkeypatch):
    """Reduce the buffer sizes and thresholds. Return a list that receives each pinned buffer."""
    buffers, allocate_pinned = [], transfers._allocate_pinned

    def record_allocation(n_bytes):
        buffers.append(allocate_pinned(n_bytes))
        return buffers[-1]

    monkeypatch.setattr(transfers, "_allocate_pinned", record_allocation)
    monkeypatch.setattr(transfers, "_MAX_INLINE_BYTES", 2**8)
    monkeypatch.setattr(transfers, "_MIN_CHUNK_BYTES", 2**11)
    monkeypatch.setattr(transfers, "_MIN_STAGED_BYTES", BUFFER_BYTES)
    monkeypatch.setattr(transfers, "_BUFFER_BYTES", BUFFER_BYTES)
    monkeypatch.setattr(transfers, "_BUFFER_COUNT", BUFFER_COUNT)
    monkeypatch.setattr(transfers, "_free_buffers", transfers._create_buffer_queue())
    return buffers


@pytest.fixture
def fake_cupy(monkeypatch):
    stream = FakeStream()
    cuda = SimpleNamespace(
        get_device_id=lambda: 0,
        get_current_stream=lambda: stream,
        Device=nullcontext,
        PinnedMemory=lambda n_bytes, flags: bytearray(n_bytes),
        PinnedMemoryPointer=lambda memory, offset: memory,
        runtime=SimpleNamespace(hostAllocPortable=1),
    )
    cupy = SimpleNamespace(
        cuda=cuda, ndarray=lambda shape, dtype: FakeArray(np.empty(shape, dtype), stream)
    )
    monkeypatch.setattr(transfers, "_get_cupy", lambda: cupy)
    return cupy


@pytest.fixture(params=["fake", pytest.param("cupy", marks=pytest.mark.gpu)])
def gpu(request, pinned_buffers):
    """Yield the fake or the real `cupy` module, which `transfers` then uses."""
    if request.param == "fake":
        yield request.getfixturevalue("fake_cupy")
    else:
        with BACKENDS["cupy"].activate():
            yield pytest.importorskip("cupy")


@pytest.mark.parametrize("n_threads", [1, 2, 8])
@pytest.mark.parametrize("dtype", [None, np.float64])
@pytest.mark.parametrize("layout", ARRAYS_BY_LAYOUT)
def test_round_trip_preserves_values(gpu, pinned_buffers, layout, dtype, n_threads):
    source = ARRAYS_BY_LAYOUT[layout]
    with xc.config(threads=n_threads):
        device_array = transfers.upload_array(source, dtype, 0)
        result = transfers.download_array(device_array)
    assert result.dtype == (dtype or source.dtype.newbyteorder("="))
    assert result.shape == source.shape
    assert_equal(device_array.get(), source)
    assert_equal(result, source)
    assert result.flags.c_contiguous
    assert result.flags.owndata
    assert len(pinned_buffers) <= BUFFER_COUNT == transfers._free_buffers.qsize()


def test_strided_device_array_is_downloaded(gpu):
    index = slice(None, None, -1), slice(1, None, 2)
    device_array = transfers.upload_array(VALUES, None, 0)
    assert_equal(transfers.download_array(device_array[index]), VALUES[index])


@pytest.mark.parametrize("size", [10, 500, 50_000])
def test_source_may_be_modified_after_an_upload(gpu, size):
    source = np.arange(size, dtype="f4")
    device_array = transfers.upload_array(source, None, 0)
    source[:] = -1
    assert_equal(device_array.get(), np.arange(size))


def test_concurrent_transfers_share_the_buffers(gpu, pinned_buffers):
    def check_round_trip(offset):
        with xc.config(threads=4):
            device_array = transfers.upload_array(VALUES + offset, None, 0)
            assert_equal(transfers.download_array(device_array), VALUES + offset)

    with ThreadPoolExecutor(6) as executor:
        list(executor.map(check_round_trip, range(18)))
    assert len(pinned_buffers) == BUFFER_COUNT


def test_read_only_memory_map_is_not_copied_whole(gpu, tmp_path):
    values = np.tile(VALUES, (30, 1, 1))
    np.save(tmp_path / "values.npy", values)
    source = np.load(tmp_path / "values.npy", "r")[:, ::-1]
    transfers.upload_array(VALUES, None, 0).get()  # Start the copy threads before measuring.
    tracemalloc.start()
    try:
        device_array = transfers.upload_array(source, np.float64, 0)
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    fake_device_bytes = device_array.nbytes if isinstance(device_array, FakeArray) else 0
    assert peak_bytes - fake_device_bytes < source.nbytes / 2
    assert_equal(device_array.get(), values[:, ::-1])


def test_failed_copy_releases_its_buffers(gpu):
    source = np.full(10_000, 1e300)
    with np.errstate(over="raise"), pytest.raises(FloatingPointError):
        transfers.upload_array(source, np.float32, 0)
    assert transfers._free_buffers.qsize() == BUFFER_COUNT


def test_failed_pinned_allocation_falls_back_to_pageable_memory(fake_cupy, pinned_buffers):
    error_type = pytest.importorskip("cupy").cuda.runtime.CUDARuntimeError

    def raise_allocation_error(n_bytes, flags):
        raise error_type(2)

    fake_cupy.cuda.PinnedMemory = raise_allocation_error
    fake_cupy.cuda.runtime.CUDARuntimeError = error_type
    assert_equal(transfers.download_array(transfers.upload_array(VALUES, None, 0)), VALUES)


@pytest.mark.gpu
@pytest.mark.parametrize("stream_options", [{"non_blocking": True}, {"ptds": True}], ids=str)
@pytest.mark.parametrize("size", [100, 2**13, 2**18, 2**25])
def test_transfers_are_ordered_on_a_busy_stream(stream_options, size):
    with BACKENDS["cupy"].activate():
        cupy, cupyx = pytest.importorskip("cupy"), pytest.importorskip("cupyx")
        source, matrix = cupyx.empty_pinned(size, np.int32), cupy.zeros((8192, 8192), "f4")
        source[:] = np.arange(size)
        cupy.cuda.Device().synchronize()
        with cupy.cuda.Stream(**stream_options):
            (matrix @ matrix)[0, :1].astype(np.int32) + 1  # Compile the kernels in advance.
            product = matrix @ matrix  # Keeps the stream busy while the uploads are queued.
            device_array = xc.asarray(source, "cupy")
            source[:] = -1
            # These uploads would overwrite a pinned buffer that was released too early.
            overwriting_arrays = [xc.asarray(source, "cupy") for _ in range(3)]
            result = xc.to_numpy(device_array + 1)
            cupy.cuda.get_current_stream().synchronize()
        del product, overwriting_arrays
        assert_equal(result, np.arange(size) + 1)
