"""Test the estimators for compatibility with scikit-learn."""

import pickle

import numpy as np
import pytest

pytest.importorskip("sklearn")

from sklearn import cluster, mixture
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

import xpcluster as xc
from tests.support.reference import (
    assert_close,
    assert_equal,
    compute_memberships,
    create_rng,
    is_same_partition,
    make_blobs,
)


def get_expected_failed_checks(estimator):
    # scikit-learn's KMeans fails the sample weight check for the same reason.
    reason = "sampling by weight and sampling repeated rows select different initial centers"
    has_sampled_init = not isinstance(
        estimator, xc.AgglomerativeClustering | xc.DBSCAN | xc.GaussianMixture
    )
    failed_checks = (
        {"check_sample_weight_equivalence_on_dense_data": reason} if has_sampled_init else {}
    )
    if isinstance(estimator, xc.KShape):
        failed_checks["check_clustering"] = (
            "z-normalized series of length 2 have only two distinct shapes"
        )
    return failed_checks


@pytest.mark.filterwarnings("ignore::xpcluster.ClusterWarning")
@parametrize_with_checks(
    [
        xc.KMeans(),
        xc.FuzzyCMeans(),
        xc.AgglomerativeClustering(),
        xc.GaussianMixture(),
        xc.KShape(),
        xc.DBSCAN(),
    ],
    expected_failed_checks=get_expected_failed_checks,
)
def test_passes_scikit_learn_estimator_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize("name", ["KMeans", "AgglomerativeClustering", "DBSCAN"])
def test_parameter_defaults_match_scikit_learn(name):
    assert getattr(cluster, name)().get_params().items() <= getattr(xc, name)().get_params().items()


def test_kmeans_matches_scikit_learn_from_same_init():
    X, weights = make_blobs(spread=2)[0], create_rng(1).random(600)
    actual, expected = (
        library.KMeans(4, init=X[:4], tol=0).fit(X, sample_weight=weights)
        for library in (xc, cluster)
    )
    assert_equal(actual.labels_, expected.labels_)
    assert_close(actual.cluster_centers_, expected.cluster_centers_)
    assert_close(actual.transform(X[:9]), expected.transform(X[:9]))
    assert_close(actual.inertia_, expected.inertia_)
    assert_close(*(model.score(X[:9], sample_weight=weights[:9]) for model in (actual, expected)))
    assert_equal(actual.get_feature_names_out(), expected.get_feature_names_out())
    actual.cluster_centers_ = actual.cluster_centers_[::-1]
    assert_equal(actual.predict(X), actual.n_clusters - 1 - expected.labels_)


@pytest.mark.parametrize("metric", ["cosine", "manhattan"])
def test_transform_and_score_use_metric(metric):
    X = make_blobs()[0]
    model = xc.KMeans(4, metric=metric, random_state=0).fit(X)
    assert_close(
        model.transform(X), xc.pairwise_distances(X, model.cluster_centers_, metric=metric)
    )
    assert model.score(X) == pytest.approx(-model.inertia_)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize(
    ("covariance_type", "precisions"), [("full", [2 * np.eye(3)] * 2), ("diag", [[1, 2, 3]] * 2)]
)
def test_mixture_matches_scikit_learn_with_warm_start(covariance_type, precisions):
    X = make_blobs(spread=2)[0]
    options = {
        "means_init": X[:2],
        "weights_init": [0.5, 0.5],
        "precisions_init": np.array(precisions),
    }
    options |= {
        "covariance_type": covariance_type,
        "reg_covar": 0.1,
        "max_iter": 2,
        "tol": 0,
        "warm_start": True,
    }
    actual, expected = (
        library.GaussianMixture(2, **options).fit(X).fit(X) for library in (xc, mixture)
    )
    assert actual.get_params().keys() == expected.get_params().keys()
    for name in "weights_", "means_", "covariances_", "precisions_", "precisions_cholesky_":
        assert_close(getattr(actual, name), getattr(expected, name), rtol=1e-8)
    for name in "predict", "predict_proba", "score_samples", "score", "bic", "aic":
        assert_close(getattr(actual, name)(X), getattr(expected, name)(X), rtol=1e-8)
    samples, component_labels = actual.set_params(random_state=0).sample(40_000)
    covariance = (
        actual.covariances_[1] if covariance_type == "full" else np.diag(actual.covariances_[1])
    )
    np.testing.assert_allclose(
        np.cov(samples[component_labels == 1].T), covariance, atol=0.05 * covariance.max()
    )


def test_dbscan_accepts_row_wise_callable_metric():
    X = make_blobs(n_rows=40)[0]
    options = {"eps": 3, "min_samples": 2, "metric": lambda a, b: abs(a - b).sum()}
    assert_equal(*(library.DBSCAN(**options).fit_predict(X) for library in (xc, cluster)))


def test_fuzzy_predict_proba_and_score_match_definitions():
    X = make_blobs()[0]
    model = xc.FuzzyCMeans(4, m=1.6, random_state=0).fit(X)
    assert_close(model.predict_proba(X), compute_memberships(X, model.cluster_centers_, model.m))
    assert model.score(X) == pytest.approx(-model.objective_)


@pytest.mark.parametrize(
    "options",
    [
        {"n_clusters": 5},
        {"n_clusters": 3, "linkage": "average", "metric": "l1"},
        {"n_clusters": None, "linkage": "complete", "distance_threshold": 4},
    ],
)
def test_agglomerative_matches_scikit_learn(options):
    X = make_blobs(n_rows=80)[0]
    actual, expected = (
        library.AgglomerativeClustering(compute_distances=True, **options).fit(X)
        for library in (xc, cluster)
    )
    assert is_same_partition(actual.labels_, expected.labels_)
    assert_equal(actual.children_, expected.children_)
    assert_close(actual.distances_, expected.distances_)
    assert (actual.n_clusters_, actual.n_leaves_) == (expected.n_clusters_, len(X))


def test_distance_threshold_is_exclusive():
    model = xc.AgglomerativeClustering(None, linkage="single", distance_threshold=2)
    assert model.fit_predict([[0], [1], [3]]).tolist() == [0, 0, 1]


def test_supports_pipeline_grid_search_and_dataframes():
    pandas = pytest.importorskip("pandas")
    X, true_labels = make_blobs(spread=30)
    frame = pandas.DataFrame(X, columns=list("abc"))
    pipeline = make_pipeline(StandardScaler(), xc.KMeans(random_state=0)).set_output(
        transform="pandas"
    )
    search = GridSearchCV(
        pipeline, {"kmeans__n_clusters": [2, 4, 6]}, scoring="adjusted_rand_score"
    )
    best_pipeline = pickle.loads(pickle.dumps(search.fit(frame, true_labels).best_estimator_))
    assert list(best_pipeline.transform(frame).columns) == [f"kmeans{i}" for i in range(4)]
    with pytest.raises(ValueError, match="feature names"):
        xc.KMeans(2).fit(frame).predict(frame[list("cba")])


def test_outputs_have_input_array_type_and_device(backend):
    X = backend(make_blobs(n_rows=8, dtype="f4")[0])
    model = xc.KMeans(2, init=X[:2, :], max_iter=1).fit(X)
    labels = xc.AgglomerativeClustering(linkage="single").fit_predict(X)
    assert all(
        map(
            backend.owns_array,
            (model.cluster_centers_, model.predict(X), model.transform(X), labels),
        )
    )


@pytest.mark.parametrize("options", [{"connectivity": np.eye(3)}, {"memory": "cache"}])
def test_unsupported_parameters_are_rejected(options):
    with pytest.raises(ValueError, match=f"does not support {next(iter(options))}"):
        xc.AgglomerativeClustering(**options).fit(np.eye(3))


def test_errors_use_scikit_learn_parameter_names():
    with pytest.raises(ValueError, match=r"^sample_weight must have shape"):
        xc.KMeans(2).fit(np.eye(3), sample_weight=[1, 2])
    with pytest.raises(ValueError, match=r"^means_init must have shape"):
        xc.GaussianMixture(2, means_init=[[1]]).fit(np.eye(3))
