"""Test that a new metric needs only a formula and a `METRICS` entry, using Canberra distance."""

import numpy as np
import pytest

import xpcluster as xc
from tests.support.reference import assert_close, assert_equal, create_rng, is_same_partition
from xpcluster.formulas.metrics import MANHATTAN
from xpcluster.preprocessing.metrics import METRICS, MetricSpec

scipy_distance = pytest.importorskip("scipy.spatial.distance")
scipy_hierarchy = pytest.importorskip("scipy.cluster.hierarchy")


def canberra_term(xp):
    def compute_term(a, b):
        denominator = xp.abs(a) + xp.abs(b)
        return xp.abs(a - b) / xp.where(denominator > 0, denominator, 1.0)

    return compute_term


@pytest.fixture(autouse=True)
def canberra_metric(monkeypatch):
    spec = MetricSpec(
        "canberra", MANHATTAN._replace(term=canberra_term), requires_unscaled_rows=True
    )
    monkeypatch.setitem(METRICS, spec.name, spec)


@pytest.mark.parametrize("n_features", [3, 37])
@pytest.mark.parametrize("scale", [1.0, 1e200])
def test_pairwise_distances_match_scipy(kernel_backend, n_features, scale):
    X, Y = (create_rng(n_rows).normal(size=(n_rows, n_features)) * scale for n_rows in (103, 70))
    X[::2, 0] = Y[::3, 0] = 0  # The term of two zeros is 0.
    actual = xc.pairwise_distances(kernel_backend(X), kernel_backend(Y), metric="canberra")
    assert_close(actual, scipy_distance.cdist(X, Y, "canberra"))


def test_nearest_matches_scipy(kernel_backend):
    """The inputs are large enough that a metric with `supports_kdtree` would use k-d trees."""
    X, Y = create_rng(0).normal(size=(2100, 2)), create_rng(1).normal(size=(4600, 2))
    indices, distances = xc.nearest(kernel_backend(X), kernel_backend(Y), metric="canberra")
    expected = scipy_distance.cdist(X, Y, "canberra")
    assert_equal(indices, expected.argmin(axis=1))
    assert_close(distances, expected.min(axis=1))


def test_dbscan_matches_scikit_learn(kernel_backend):
    sklearn_cluster = pytest.importorskip("sklearn.cluster")
    X = create_rng(0).normal(size=(600, 2))
    actual = xc.dbscan(kernel_backend(X), eps=0.2, min_samples=5, metric="canberra")
    expected = sklearn_cluster.DBSCAN(eps=0.2, min_samples=5, metric="canberra").fit(X)
    labels, core_indices = xc.to_numpy(actual.labels), expected.core_sample_indices_
    assert_equal(np.flatnonzero(xc.to_numpy(actual.core)), core_indices)
    assert_equal(labels < 0, expected.labels_ < 0)
    # A border row may belong to either of two clusters, so only core rows are compared.
    assert is_same_partition(labels[core_indices], expected.labels_[core_indices])


def test_average_linkage_matches_scipy(kernel_backend):
    X = create_rng(0).normal(size=(150, 5))
    actual = xc.linkage(kernel_backend(X), "average", metric="canberra")
    assert_close(actual.matrix, scipy_hierarchy.linkage(X, "average", "canberra"))
