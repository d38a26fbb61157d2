"""GPU behavior that the emulator cannot test. Other modules use a GPU via `backend` fixtures."""

import gc
import warnings
from contextlib import contextmanager

import numpy as np
import pytest

import xpcluster as xc
from tests.support.backends import BACKENDS
from tests.support.reference import (
    assert_equal,
    create_rng,
    is_same_partition,
    make_blobs,
    make_photo,
)
from xpcluster.arrays.context import get_context
from xpcluster.arrays.memory import get_available_memory

pytestmark = pytest.mark.gpu


@pytest.fixture
def cupy():
    with BACKENDS["cupy"].activate():
        yield pytest.importorskip("cupy")


def test_device_cuda_returns_numpy_arrays(cupy):
    image = make_photo(height=700, width=900)
    on_gpu, on_cpu = (xc.segment(image, 5, device=device) for device in ("cuda", "cpu"))
    assert type(on_gpu.labels) is np.ndarray
    assert on_gpu.inertia == pytest.approx(on_cpu.inertia, rel=1e-2)


@pytest.mark.parametrize("fit_function", [xc.kmeans, xc.fuzzy_cmeans, xc.gaussian_mixture])
def test_repeated_fits_are_bit_identical(cupy, fit_function):
    X = cupy.asarray(create_rng(0).normal(size=(3_000_000, 3)).astype("f4"))
    first, second = (fit_function(X, 9, max_iter=10) for _ in range(2))
    assert_equal(first.centers, second.centers)
    assert first.history == second.history


def test_kernels_run_on_the_current_stream(cupy):
    X, expected_labels = make_blobs(n_rows=500_000, spread=50, dtype="f4")
    with cupy.cuda.Stream(non_blocking=True):
        # `* 2` queues work on this stream, which a kernel on another stream would not wait for.
        assert is_same_partition(xc.kmeans(cupy.asarray(X) * 2, 4).labels, expected_labels)


def test_kernels_run_on_the_current_torch_stream(cupy):
    with BACKENDS["torch-cuda"].activate() as backend:
        torch = pytest.importorskip("torch")
        X, expected_labels = make_blobs(n_rows=500_000, spread=50, dtype="f4")
        with torch.cuda.stream(torch.cuda.Stream()):
            labels = xc.kmeans(backend(X) * 2, 4).labels
            assert labels.is_cuda
            assert is_same_partition(labels, expected_labels)


def test_results_stay_on_a_non_current_gpu(cupy):
    if cupy.cuda.runtime.getDeviceCount() < 2:
        pytest.skip("needs two GPUs")
    segmentation = xc.segment(xc.asarray(make_photo(height=300, width=300), "cupy:1"), 3)
    assert segmentation.labels.device.id == segmentation.render().device.id == 1


@contextmanager
def limit_memory_pool(cupy, n_bytes):
    """Limit CuPy's memory pool to its current size plus `n_bytes`, and yield the pool."""
    gc.collect()
    pool = cupy.get_default_memory_pool()
    pool.free_all_blocks()
    previous_limit = pool.get_limit()
    pool.set_limit(size=pool.total_bytes() + n_bytes)
    try:
        yield pool
    finally:
        pool.set_limit(size=previous_limit)


def test_available_memory_respects_the_pool_limit(cupy):
    context = get_context(cupy.empty(0))
    with limit_memory_pool(cupy, 2**28) as pool:
        available_bytes = get_available_memory(context)
        assert available_bytes == 2**28 + pool.free_bytes()
        array = cupy.empty(2**27, np.uint8)
        assert get_available_memory(context) == available_bytes - array.nbytes
        del array
        assert get_available_memory(context) == available_bytes


@pytest.mark.parametrize(
    "call",
    [
        lambda X: xc.segment(np.zeros((3000, 3000, 3), np.uint8), 3, min_size=5, device="cuda"),
        lambda X: xc.segment(X.reshape(3000, -1, 3), 3, space="lab"),
        lambda X: xc.kmeans(X, 3),
        lambda X: xc.pairwise_distances(X[:20_000]),
        lambda X: xc.asarray(np.zeros(2**23), "cupy"),
    ],
    ids=["host image", "device image", "kmeans", "pairwise_distances", "asarray"],
)
def test_out_of_memory_frees_what_the_call_allocated(cupy, call):
    X = cupy.asarray(create_rng(0).random((36_000_000, 3), np.float32))
    with limit_memory_pool(cupy, 2**25) as pool:
        initial_used_bytes = pool.used_bytes()
        with pytest.raises(
            MemoryError, match=r"GPU \d is out of memory: .*\d (bytes|GB)"
        ) as caught:
            call(X)
        assert pool.used_bytes() == initial_used_bytes, caught.value


def test_torch_out_of_memory_raises_memory_error(cupy):
    with BACKENDS["torch-cuda-portable"].activate() as backend:
        torch = pytest.importorskip("torch")
        X = backend(create_rng(0).random((20_000_000, 3), np.float32))
        gc.collect()
        torch.cuda.empty_cache()
        initial_used_bytes, total_bytes = (
            torch.cuda.memory_allocated(),
            torch.cuda.mem_get_info()[1],
        )
        torch.cuda.set_per_process_memory_fraction(
            (torch.cuda.memory_reserved() + 2**25) / total_bytes
        )
        try:
            with pytest.raises(MemoryError, match=r"cannot allocate [\d.]+ .iB") as caught:
                xc.kmeans(X, 3)
            assert torch.cuda.memory_allocated() == initial_used_bytes, caught.value
        finally:
            torch.cuda.set_per_process_memory_fraction(1.0)


@pytest.mark.parametrize(
    ("dtype", "options"),
    [("u1", {}), ("u1", {"smooth": 3}), ("u1", {"spatial": 0.5}), ("f4", {"method": "fuzzy"})],
    ids=str,
)
def test_host_image_that_exceeds_the_pool_limit_is_tiled(cupy, dtype, options):
    pytest.importorskip("dask")
    image = np.tile(make_photo(1000, 1000).astype(dtype), (10, 10, 1))
    options = {**options, "init": image[:900:300, 0] + 0.1, "max_iter": 2, "tol": 0}
    with warnings.catch_warnings(action="ignore", category=xc.ConvergenceWarning):
        untiled = xc.segment(image, 3, device="cuda", **options)
        with limit_memory_pool(cupy, 2**30):
            tiled = xc.segment(image, 3, device="cuda", **options)
    assert tiled.inertia == pytest.approx(untiled.inertia, rel=1e-3)
    assert np.mean(tiled.labels != untiled.labels) < 1e-3


def test_concurrent_tiles_equal_the_untiled_image(cupy):
    da = pytest.importorskip("dask.array")
    image = make_photo(2000, 2000)
    untiled = xc.segment(image, 5, smooth=3, device="cuda")
    tiled = untiled.apply(da.from_array(image, (250, 500, 3)), device="cuda")
    assert_equal(tiled.labels.compute(), untiled.labels)
