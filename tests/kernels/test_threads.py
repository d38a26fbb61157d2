"""Thread-count independence, fork safety, interruption and kernel caching."""

import multiprocessing
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from threadpoolctl import threadpool_limits

import xpcluster as xc
from tests.support.reference import create_rng, make_blobs, make_photo
from xpcluster.arrays.settings import are_fused_kernels_enabled, get_thread_count


def compute_fit_bytes(_=None):
    """Return the results of three fits, for exact comparison. Ignore the `pool.map` argument."""
    X, weights = create_rng(0).normal(size=(150_000, 3)), create_rng(1).random(150_000)
    fits = [fit_function(X, 9, weights=weights) for fit_function in (xc.kmeans, xc.fuzzy_cmeans)]
    segmentation = xc.segment(make_photo(1100, 1000), 5)
    results = *fits, segmentation
    return [(fit.centers.tobytes(), fit.labels.tobytes()) for fit in results], fits[0].history


def test_results_are_bit_identical_across_thread_counts():
    results = []
    for n_threads in 1, 2, 5:
        with xc.config(threads=n_threads):
            results.append(compute_fit_bytes())
    assert results[0] == results[1] == results[2]


def test_results_are_bit_identical_across_blas_thread_counts():
    X, results = create_rng(0).normal(size=(6000, 70)), []
    for n_threads in 1, 2:
        with xc.config(kernels="portable"), threadpool_limits(n_threads):
            results.append(xc.kmeans(X, 30, init=X[:30], max_iter=4).centers.tobytes())
    assert results[0] == results[1]


def test_concurrent_fits_match_a_serial_fit():
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(compute_fit_bytes, range(2))) == [compute_fit_bytes()] * 2


@pytest.mark.skipif(sys.platform != "linux", reason="needs fork")
def test_fit_after_fork():
    code = f"from {__name__} import check_forked_fit; check_forked_fit()"
    assert subprocess.run([sys.executable, "-c", code], timeout=300).returncode == 0


def check_forked_fit():
    expected = compute_fit_bytes()
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert pool.apply(compute_fit_bytes) == expected


@pytest.mark.skipif(sys.platform == "win32", reason="needs signals")
def test_sigint_interrupts_a_long_lloyd_step():
    """Without the interrupt, the step would take several minutes."""
    code = """if True:
        import numpy as np, xpcluster as xc
        X = np.random.default_rng(0).random((1_500_000, 8))
        xc.kmeans(X[:9], 2, init=X[:2])
        print(flush=True)
        xc.kmeans(X, 400_000, init=X[:400_000])
    """
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", code], **pipes) as child:
        child.stdout.readline()
        with pytest.raises(subprocess.TimeoutExpired):
            child.wait(1)
        child.send_signal(signal.SIGINT)
        assert b"KeyboardInterrupt" in child.communicate(timeout=30)[1]


def test_config_is_nestable_and_thread_local():
    with xc.config(kernels="portable", threads=3), ThreadPoolExecutor(1) as pool:
        with xc.config(threads=7):
            assert (get_thread_count(), are_fused_kernels_enabled()) == (7, False)
        assert get_thread_count() == 3
        assert pool.submit(are_fused_kernels_enabled).result()
    assert are_fused_kernels_enabled()
    with pytest.raises(ValueError, match="kernels must be one of"), xc.config(kernels="fast"):
        pass


def test_omp_num_threads_caps_the_default_thread_count(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    assert get_thread_count() == 1
    monkeypatch.setenv("OMP_NUM_THREADS", "9999")
    assert get_thread_count() <= os.cpu_count()


def test_generic_cpu_kernels_match_native_kernels_and_are_cached(tmp_path):
    """Compile for a CPU without AVX-512, in two processes that share a cache directory."""
    code = """if True:
        import logging, xpcluster as xc
        from tests.support.reference import make_blobs
        logging.basicConfig(); logging.getLogger("xpcluster").setLevel("INFO")
        X, _ = make_blobs(1001)
        print(xc.fuzzy_cmeans(X, 4, m=1.5, init=X[:4]).objective)
    """
    env = {**os.environ, "NUMBA_CPU_NAME": "generic", "NUMBA_CACHE_DIR": str(tmp_path)}
    first_run, second_run = (
        subprocess.run([sys.executable, "-c", code], env=env, capture_output=True, check=True)
        for _ in range(2)
    )
    X, _ = make_blobs(1001)
    expected = xc.fuzzy_cmeans(X, 4, m=1.5, init=X[:4]).objective
    actual = float(first_run.stdout)
    assert actual == float(second_run.stdout) == pytest.approx(expected, rel=1e-12)
    assert b"compiling the 'compute fuzzy stats' kernel" in first_run.stderr
    assert b"compiling" not in second_run.stderr
