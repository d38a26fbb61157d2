"""Dask inputs. The expected result is that of the same call on an in-memory array."""

import os
import pickle
import signal
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest

dask = pytest.importorskip("dask")
da = pytest.importorskip("dask.array")

import xpcluster as xc
from tests.support.dask_callbacks import ComputeCounter
from tests.support.reference import (
    assert_close,
    assert_equal,
    create_rng,
    is_same_partition,
    make_blobs,
    make_column,
    make_photo,
)
from xpcluster.arrays import lazy
from xpcluster.arrays.settings import are_fused_kernels_enabled, get_thread_count
from xpcluster.blockwise import collection
from xpcluster.dataset.array_dataset import ArrayDataset
from xpcluster.dataset.dask_factory import prepare_dask_dataset

X, TRUE_LABELS = make_blobs(spread=2)
WEIGHTS = np.r_[np.zeros(60), create_rng(1).uniform(0, 3, 540)]
CHUNKINGS = {
    "even": lambda x: da.from_array(x, 200),
    "uneven": lambda x: da.from_array(x, ((0, 50, 1, 0, 549), *[1] * (x.ndim - 1))),
    "unknown": lambda x: da.from_array(x, 250)[da.arange(len(x), chunks=250) >= 0],
}
FIT_CASES = [
    (xc.kmeans, {"tol": 0}),
    (xc.kmeans, {"metric": "cosine"}),
    (xc.kmeans, {"metric": "mahalanobis"}),
    (xc.fuzzy_cmeans, {"m": 1.6, "max_iter": 4}),
    (xc.fuzzy_cmeans, {"metric": "gustafson-kessel", "m": 2, "max_iter": 4}),
    (xc.gaussian_mixture, {"max_iter": 4}),
]


@pytest.mark.parametrize("chunking", CHUNKINGS)
@pytest.mark.parametrize(("fit_function", "options"), FIT_CASES)
def test_fit_matches_in_memory_fit(fit_function, options, chunking):
    to_dask, weights = CHUNKINGS[chunking], None if chunking == "even" else WEIGHTS
    expected = fit_function(X, 4, init=X[:4], weights=weights, **options)
    lazy_weights = to_dask(WEIGHTS) if chunking == "unknown" else weights
    fit = fit_function(to_dask(X), 4, init=X[:4], weights=lazy_weights, **options)
    assert isinstance(fit.labels, da.Array)
    assert type(fit.centers) is np.ndarray
    assert_close(fit.history, expected.history, 1e-10)
    assert_close(fit.centers, expected.centers, 1e-9)
    assert_equal(fit.labels, expected.labels)
    assert_equal(fit.predict(to_dask(X)), expected.labels)
    assert_close(fit.objective_on(to_dask(X), lazy_weights), expected.history[-1], 1e-9)
    if hasattr(fit, "memberships"):
        assert_close(fit.memberships(to_dask(X)), expected.memberships(X), 1e-7)


@pytest.mark.gpu
@pytest.mark.parametrize(("fit_function", "options"), FIT_CASES)
def test_fit_on_cupy_blocks_matches_in_memory_fit(fit_function, options):
    if "cupy" not in xc.backends():
        pytest.skip("the cupy backend is not available")
    dask_rows = da.from_array(xc.asarray(X, "cupy"), 200, asarray=False)
    fit, expected = (fit_function(rows, 4, init=X[:4], **options) for rows in (dask_rows, X))
    assert_close(fit.history, expected.history, 1e-9)
    assert type(fit.labels.compute()).__module__.startswith("cupy")
    assert_equal(fit.predict(dask_rows), expected.labels)


@pytest.mark.parametrize("init", ["k-means||", "random", "random-partition"])
@pytest.mark.parametrize("weights", [None, WEIGHTS])
def test_initial_centers_do_not_depend_on_chunking(init, weights):
    options = {"init": init, "weights": weights, "refine": False, "max_iter": 1}
    fit = xc.kmeans(CHUNKINGS["uneven"](X), 5, **options)
    assert_close(fit.centers, xc.kmeans(X, 5, **options).centers)


def test_parallel_seeding_on_every_backend(backend):
    rows, true_labels = make_blobs(40, k=2, spread=50, dtype="f4")
    assert is_same_partition(
        xc.kmeans(backend(rows), 2, init="k-means||", refine=False).labels, true_labels
    )


def test_dask_compute_count_is_bounded_for_large_k():
    rows = da.from_array(create_rng(0).normal(size=(4000, 2)), 1000)
    with ComputeCounter() as compute_counter:
        fit = xc.kmeans(rows, 60, tol=0, max_iter=3)
        n_fit_computes = compute_counter.count
        lazy_results = fit.predict(rows), fit.distances(rows), *xc.nearest(rows, fit.centers)
    assert n_fit_computes == compute_counter.count <= 10 + fit.n_iter
    assert all(isinstance(result, da.Array) for result in lazy_results)


def test_fit_handles_rare_clusters_duplicate_rows_and_extreme_values():
    imbalanced = create_rng(0).normal(size=(100_000, 2)).astype("f4")
    imbalanced[:20] += 1000
    assert_close(xc.kmeans(da.from_array(imbalanced, 30_000), 2).inertia, 200_477.8, 1e-6)
    with pytest.warns(xc.ClusterWarning, match="only 3 distinct"):
        fit = xc.kmeans(da.from_array(np.repeat(make_column([1, 5, 9]), 20, 0), 7), 5)
    assert sorted(fit.centers[:, 0]) == [1, 5, 9]
    rows, init = make_column([0, 1, 10, 11, 500], "f4") * 1e20, make_column([0, 1e30, -1e30])
    fit = xc.kmeans(da.from_array(rows, 2), 3, init=init, weights=[1, 1, 1, 1, 0])
    assert_equal(fit.centers, xc.kmeans(rows, 3, init=init, weights=[1, 1, 1, 1, 0]).centers)
    for fit_function in xc.fuzzy_cmeans, xc.gaussian_mixture:
        assert is_same_partition(
            fit_function(da.from_array(make_blobs(spread=30)[0], 200), 4).labels, TRUE_LABELS
        )


def test_errors_report_the_global_row_index():
    with_nan = X.copy()
    with_nan[450, 2] = np.nan
    for call in xc.kmeans, lambda rows, k: xc.kmeans(X, k).predict(rows).compute():
        with pytest.raises(ValueError, match="NaN at row 450, column 2"):
            call(da.from_array(with_nan, 200), 2)
    with pytest.raises(ValueError, match="2 columns, but the fit has 3"):
        xc.kmeans(X, 2).predict(da.ones((5, 2)))
    with pytest.raises(ValueError, match="no rows"):
        xc.kmeans(da.ones((0, 2)), 1)


def test_errors_report_the_row_within_a_block_if_chunk_sizes_are_unknown():
    with_nan = X.copy()
    with_nan[450, 2] = np.nan
    labels = xc.kmeans(X, 2).predict(CHUNKINGS["unknown"](with_nan))
    with pytest.raises(ValueError, match="Y has NaN at row 200, column 2 of a block"):
        labels.compute()


@pytest.mark.parametrize(
    "method_name",
    [
        "compute_distances",
        "compute_memberships",
        "compute_responsibilities",
        "compute_squared_errors",
        "create_seeding",
        "predict_labels",
        "slice_rows",
    ],
)
def test_dask_dataset_has_no_per_row_methods(method_name):
    """A `DaskDataset` keeps one row in memory. An inherited method would process only that row."""
    dataset = prepare_dask_dataset(collection.split_row_blocks(da.from_array(X, 200)))
    assert not isinstance(dataset, ArrayDataset)
    assert hasattr(ArrayDataset, method_name)
    assert not hasattr(dataset, method_name)


@pytest.mark.parametrize("chunking", CHUNKINGS)
def test_nearest_matches_in_memory_result(chunking):
    Y, rows = np.r_[X[:9], X[:9]], CHUNKINGS[chunking](X)
    for eager_or_lazy_Y in Y, da.from_array(Y, ((5, 0, 13), 2)):
        actual = dask.compute(*xc.nearest(rows, eager_or_lazy_Y, metric="manhattan"))
        assert_close(actual, xc.nearest(X, Y, metric="manhattan"))


def test_estimators_accept_unknown_chunk_sizes():
    pytest.importorskip("sklearn")
    rows = CHUNKINGS["unknown"](X)
    for estimator in xc.KMeans(3), xc.FuzzyCMeans(3, max_iter=3), xc.GaussianMixture(3, tol=1):
        assert_equal(estimator.fit(rows).predict(rows), estimator.predict(X))
        assert_close(estimator.score(rows), estimator.score(X))
    assert_equal(rows[xc.kmeans(rows, 1).labels == 0], X)


def fit_dbscan_estimator(rows):
    pytest.importorskip("sklearn")
    return xc.DBSCAN().fit(rows)


@pytest.mark.parametrize(
    "call",
    [
        xc.pdist,
        xc.linkage,
        lambda rows: xc.dbscan(rows, 1),
        lambda rows: xc.kshape(rows, 2),
        lambda rows: xc.kmeans_plusplus(rows, 2),
        lambda rows: xc.choose_k(rows, [2, 3]),
        lambda rows: xc.silhouette(X, rows[:, 0] > 0),
        lambda rows: xc.kmeans(X, 2, weights=rows[:, 0] ** 2),
        lambda rows: xc.nearest(X, rows),
        fit_dbscan_estimator,
        lambda rows: xc.kmeans(dask.delayed(X), 2),
        lambda rows: xc.kmeans(rows, 2, metric="manhattan"),
    ],
)
def test_unsupported_calls_raise_without_computing(call):
    with (
        ComputeCounter() as compute_counter,
        pytest.raises((TypeError, ValueError), match=r"Dask|blocks"),
    ):
        call(da.from_array(X, 200))
    assert not compute_counter.count


def test_tasks_inherit_kernels_setting_and_use_one_thread():
    with xc.config(kernels="portable", threads=5):
        task_settings = collection.split_row_blocks(da.ones((4, 1), chunks=2)).sum_blocks(
            lambda _: [(get_thread_count(), are_fused_kernels_enabled())]
        )
    assert task_settings == [(1, False)] * 2


def test_memmap_is_not_copied(tmp_path, monkeypatch):
    monkeypatch.setattr(lazy, "MAX_COPY_BYTES", 0)
    monkeypatch.setattr(collection, "_BLOCK_BYTES", 2**17)
    rows = np.asfortranarray(create_rng(0).integers(99, size=(50_000, 40)))
    np.save(tmp_path / "rows.npy", rows)
    memmap, options = np.load(tmp_path / "rows.npy", "r"), {"init": rows[:3], "max_iter": 1}
    expected = xc.kmeans(rows, 3, **options)
    tracemalloc.start()
    with dask.config.set(num_workers=2):
        fit = xc.kmeans(memmap, 3, **options)
        labels = fit.predict(memmap)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < rows.nbytes / 3
    assert type(labels) is type(fit.labels) is np.ndarray
    assert_equal(labels, expected.labels)
    assert_equal(pickle.loads(pickle.dumps(fit)).labels, expected.labels)


def test_distributed_fit_survives_worker_loss(tmp_path):
    distributed = pytest.importorskip("distributed")
    rows = da.random.default_rng(0).normal(size=(40_000, 3), chunks=10_000)
    image = make_photo(90, 80)
    np.save(tmp_path / "in.npy", image)
    expected = xc.kmeans(rows, 5, init="random", tol=0, max_iter=6)
    options = {"host": "127.0.0.1", "dashboard_address": None, "local_directory": tmp_path}
    with (
        distributed.LocalCluster(n_workers=2, threads_per_worker=1, **options) as cluster,
        distributed.Client(cluster) as client,
    ):
        persisted, initial_workers = rows.persist(), set(client.nthreads())

        def kill_worker(progress):
            if progress.step == 2:
                os.kill(cluster.workers[0].pid, signal.SIGKILL)

        fit = xc.kmeans(persisted, 5, init="random", tol=0, max_iter=6, progress=kill_worker)
        assert fit.history == expected.history
        assert_equal(fit.labels, expected.labels.compute(scheduler="sync"))
        assert initial_workers - set(client.nthreads())
        arguments = f"segment in.npy -k 3 --labels out.npy --scheduler {cluster.scheduler_address}"
        subprocess.run(
            [sys.executable, "-m", "xpcluster", *arguments.split()], cwd=tmp_path, check=True
        )
    assert_equal(np.load(tmp_path / "out.npy"), xc.segment(image, 3).labels)
