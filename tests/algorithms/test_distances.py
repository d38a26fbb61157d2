"""Test `pairwise_distances`, `pdist` and `nearest` against SciPy's float64 results."""

import numpy as np
import pytest
from array_api_compat import array_namespace

import xpcluster as xc
from tests.support.allocations import measure_peak_bytes
from tests.support.reference import assert_close, assert_equal, create_rng, make_column

scipy_distance = pytest.importorskip("scipy.spatial.distance")

METRICS = [
    *("euclidean", "sqeuclidean", "manhattan", "chebyshev", "minkowski"),
    *("cosine", "correlation", "mahalanobis", "hamming", "jaccard"),
]
#: Scaling the rows multiplies the distances by ``scale**degree``. Other metrics have degree 0.
HOMOGENEITY_DEGREES = {
    "euclidean": 1,
    "sqeuclidean": 2,
    "manhattan": 1,
    "chebyshev": 1,
    "minkowski": 1,
}
RTOL_BY_DTYPE = {"f4": 1e-4, "f8": 1e-10}


@pytest.fixture(params=METRICS)
def metric(request):
    return request.param


def make_options(metric, **extra_options):
    return {"metric": metric, **({"p": 3} if metric == "minkowski" else {}), **extra_options}


def make_rows(metric, n_rows, n_features, dtype="f8", seed=0):
    X = create_rng(seed).normal(size=(n_rows, n_features))
    return (X > 0 if metric == "jaccard" else X.round() if metric == "hamming" else X).astype(dtype)


def compute_scipy_distances(X, Y, metric, **params):
    """Return the matrix from `X` to `Y`, or the condensed distances of `X` if `Y` is None."""
    scipy_metric = "cityblock" if metric == "manhattan" else metric
    dtype = bool if metric == "jaccard" else float
    if Y is None:
        return scipy_distance.pdist(X.astype(dtype), scipy_metric, **params)
    return scipy_distance.cdist(X.astype(dtype), Y.astype(dtype), scipy_metric, **params)


def assert_distance_functions_match_scipy(backend, X, Y, options, rtol):
    expected = compute_scipy_distances(X, Y, **options)
    matrix = xc.pairwise_distances(backend(X), backend(Y), **options)
    condensed = xc.pdist(backend(X), **options)
    indices, min_distances = xc.nearest(backend(X), backend(Y), **options)
    assert all(map(backend.owns_array, (matrix, condensed, indices, min_distances)))
    assert {xc.to_numpy(x).dtype for x in (matrix, condensed, min_distances)} == {X.dtype}
    atol = 1e-15 if backend.has_float64 else 1e-7  # SciPy's rounding error in 1 - cos.
    assert_close(matrix, expected, rtol=rtol, atol=atol)
    assert_close(condensed, compute_scipy_distances(X, None, **options), rtol=rtol, atol=atol)
    assert_close(min_distances, expected.min(axis=1), rtol=rtol, atol=atol)
    assert_close(
        expected[np.arange(len(X)), xc.to_numpy(indices)], min_distances, rtol=rtol, atol=atol
    )


def test_every_metric_matches_scipy_on_every_backend(backend, metric):
    X, Y = (
        make_rows(metric, n_rows=30, n_features=4, dtype="f4"),
        make_rows(metric, n_rows=7, n_features=4, dtype="f4", seed=1),
    )
    assert_distance_functions_match_scipy(backend, X, Y, make_options(metric), rtol=1e-4)


@pytest.mark.parametrize("dtype", RTOL_BY_DTYPE)
@pytest.mark.parametrize(
    ("n_x_rows", "n_y_rows", "n_features"), [(199, 131, 3), (103, 70, 37), (7, 450, 401)]
)
def test_unaligned_shapes_match_scipy(
    kernel_backend, metric, dtype, n_x_rows, n_y_rows, n_features
):
    X, Y = (
        make_rows(metric, n_x_rows, n_features, dtype),
        make_rows(metric, n_y_rows, n_features, dtype, seed=1),
    )
    extra_options = (
        {"VI": np.cov(Y.T) + np.eye(n_features)}
        if metric == "mahalanobis" and n_features > n_x_rows
        else {}
    )
    assert_distance_functions_match_scipy(
        kernel_backend, X, Y, make_options(metric, **extra_options), RTOL_BY_DTYPE[dtype]
    )


@pytest.mark.parametrize("n_features", [5, 20])
@pytest.mark.parametrize("metric", [name for name in METRICS if name != "mahalanobis"])
def test_feature_weights_match_scipy(kernel_backend, metric, n_features):
    X, Y = (
        make_rows(metric, n_rows=20, n_features=n_features),
        make_rows(metric, n_rows=40, n_features=n_features, seed=1),
    )
    assert_distance_functions_match_scipy(
        kernel_backend,
        X,
        Y,
        make_options(metric, w=np.r_[0, create_rng(2).random(n_features - 1)]),
        rtol=1e-10,
    )


def test_quadrature_weights_give_l2_distance_between_functions():
    t = np.linspace(0, np.pi, 2001)
    distance = xc.pdist([np.sin(t), np.cos(t)], w=np.gradient(t))
    assert_close(distance, [np.sqrt(np.pi)], rtol=1e-3)


@pytest.mark.parametrize("p", [0.1, 0.5, 1, 1.5, 2, 16, 100, np.inf])
def test_minkowski_matches_scipy_for_any_p_and_scale(kernel_backend, p):
    X = create_rng(0).normal(size=(20, 3))
    expected = scipy_distance.pdist(X, "minkowski", p=p)
    for scale in 1, 1e-100, 1e100:
        assert_close(
            xc.pdist(kernel_backend(X * scale), metric="minkowski", p=p),
            expected * scale,
            rtol=1e-10,
        )


@pytest.mark.parametrize("n_features", [3, 70, 1000])
@pytest.mark.parametrize("metric", ["hamming", "jaccard"])
def test_boolean_rows_match_scipy(kernel_backend, metric, n_features):
    X = create_rng(0).random((100, n_features)) < 0.2
    X[:2] = False
    expected = compute_scipy_distances(X, X, metric).astype("f4")
    assert_close(xc.pairwise_distances(kernel_backend(X), metric=metric), expected, rtol=1e-6)
    assert_equal(
        xc.nearest(kernel_backend(X[50:]), kernel_backend(X[:50]), metric=metric)[0],
        expected[50:, :50].argmin(1),
    )


def test_jaccard_accepts_sets():
    sets = [{"tea", "rice", 7}, frozenset({"rice"}), set(), set()]
    assert_close(xc.pdist(sets, metric="jaccard"), [2 / 3, 1, 1, 1, 1, 0], rtol=1e-6)
    assert_equal(xc.nearest([{"rice", "cake"}], sets, metric="jaccard"), [[1], [0.5]])


def test_callable_metric_receives_keywords_and_matches_scipy(backend):
    def compute_scaled_manhattan(a, b, factor):
        xp = array_namespace(a)
        return factor * xp.sum(xp.abs(a[:, None, :] - b[None, :, :]), axis=2)

    X = make_rows("manhattan", n_rows=110, n_features=2, dtype="f4")
    expected = 3 * compute_scipy_distances(X, X, "manhattan")
    options = {"metric": compute_scaled_manhattan, "factor": 3}
    assert_close(xc.pairwise_distances(backend(X), **options), expected, rtol=1e-5)
    assert_close(xc.pdist(backend(X), **options), scipy_distance.squareform(expected), rtol=1e-5)
    assert_equal(xc.nearest(backend(X), backend(X[:9]), **options)[0], expected[:, :9].argmin(1))


def test_precomputed_distances_convert_between_square_and_condensed(kernel_backend):
    condensed = scipy_distance.pdist(create_rng(0).normal(size=(150, 2)))
    square = scipy_distance.squareform(condensed)
    assert_equal(xc.pairwise_distances(kernel_backend(condensed), metric="precomputed"), square)
    assert_equal(xc.pdist(kernel_backend(square), metric="precomputed"), condensed)


@pytest.mark.parametrize("n_features", [7, 40])
def test_self_distances_are_exactly_symmetric(kernel_backend, metric, n_features):
    X = make_rows(metric, n_rows=250, n_features=n_features, dtype="f4") * 100
    matrix = xc.to_numpy(xc.pairwise_distances(kernel_backend(X), **make_options(metric)))
    assert_equal(matrix, matrix.T)
    assert not matrix.diagonal().any()


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("metric", sorted(set(METRICS) - {"sqeuclidean", "cosine", "correlation"}))
def test_true_metrics_satisfy_triangle_inequality(metric, seed):
    X = make_rows(metric, n_rows=60, n_features=create_rng(seed).integers(1, 40), seed=seed)
    matrix = xc.pairwise_distances(X, **make_options(metric))
    assert (matrix[:, None, :] <= (matrix[:, :, None] + matrix[None, :, :]) * (1 + 1e-10)).all()


@pytest.mark.parametrize("n_features", [4, 30])
@pytest.mark.parametrize(("dtype", "scale"), [("f4", 2.0**55), ("f4", 2.0**-55), ("f8", 2.0**480)])
def test_distances_are_shift_invariant_and_homogeneous(
    kernel_backend, metric, n_features, dtype, scale
):
    X, options = (
        (make_rows(metric, n_rows=50, n_features=n_features) * 64).round().astype(dtype),
        make_options(metric),
    )
    baseline = xc.to_numpy(xc.pdist(kernel_backend(X), **options)).astype(float)
    degree = HOMOGENEITY_DEGREES.get(metric, 0)
    if degree < 2 or dtype == "f8":  # Keep squared float32 distances in range.
        assert_close(
            xc.pdist(kernel_backend(X * scale), **options),
            baseline * scale**degree,
            RTOL_BY_DTYPE[dtype],
        )
    if metric not in ("cosine", "jaccard"):
        assert_close(xc.pdist(kernel_backend(X + 2**20), **options), baseline, RTOL_BY_DTYPE[dtype])


def test_large_offset_causes_no_catastrophic_cancellation(backend):
    X = (create_rng(0).normal(size=(200, 64)) + 300 * (-1) ** np.arange(200)[:, None]).astype("f4")
    assert_close(
        xc.pairwise_distances(backend(X)), compute_scipy_distances(X, X, "euclidean"), rtol=1e-4
    )
    if backend.has_float64:
        assert_equal(xc.pdist(backend(1.7e9 + make_column([0, 1, 10, 11])))[:3], [1, 10, 11])


@pytest.mark.parametrize("n_features", [3, 64])
def test_cosine_is_accurate_for_nearly_parallel_rows(kernel_backend, n_features):
    X = (1000 + create_rng(0).normal(size=(40, n_features))).astype("f4")
    assert_close(
        xc.pdist(kernel_backend(X), metric="cosine"),
        compute_scipy_distances(X, None, "cosine"),
        rtol=1e-4,
    )


@pytest.mark.parametrize(
    ("coordinates", "options", "expected_first_distance"),
    [
        ([0, 5, np.finfo(float).max, np.finfo(float).min], {}, 5),
        ([0, 5, 1e300], {"metric": "sqeuclidean", "w": [2]}, 50),
        ([1e-11, 2e-11, 1e6, 1e6 + 1, 1e6 + 2], {"metric": "minkowski", "p": 3}, 1e-11),
        ([0, 1, 1e7], {"metric": "minkowski", "p": 300}, 1),
        ([0, 1], {"metric": "minkowski", "p": 3, "w": [1e30]}, 1e10),
    ],
)
def test_small_distances_are_accurate_with_extreme_outlier(
    kernel_backend, coordinates, options, expected_first_distance
):
    X = kernel_backend(make_column(coordinates))
    assert_close(xc.pdist(X, **options)[:1], expected_first_distance)
    assert_equal(xc.nearest(X[1:2, :], X, **options)[0], [1])


def test_mahalanobis_matches_scipy_on_ill_conditioned_input():
    X = pytest.importorskip("sklearn.datasets").load_digits().data[:300]
    VI = np.linalg.pinv(np.cov(X.T))
    assert_close(
        xc.pdist(X, metric="mahalanobis", VI=VI),
        compute_scipy_distances(X, None, "mahalanobis", VI=VI),
        rtol=1e-7,
    )
    a, b, c = create_rng(0).normal(size=(3, 300))
    X = np.c_[1e5 + a, b, b + c / 100, 1.7e9 + 100 * a[::-1]].astype("f4")
    assert_close(
        xc.pdist(X, metric="mahalanobis"),
        compute_scipy_distances(X, None, "mahalanobis"),
        rtol=1e-4,
    )
    with pytest.raises(ValueError, match="is a linear combination of the other columns"):
        xc.pdist(np.c_[a + 1000, b, a + b].astype("f4"), metric="mahalanobis")


def test_slightly_asymmetric_precomputed_matrix_is_symmetrized():
    exact = scipy_distance.squareform(scipy_distance.pdist(make_column([0, 0, 3])))
    noisy = exact + 1e-4 * np.array([[1, -1, 1], [0, -1, 0], [0, 0, 1]])
    symmetrized = xc.pairwise_distances(noisy, metric="precomputed")
    assert_equal(symmetrized, symmetrized.T)
    assert_close(symmetrized, exact, rtol=1e-4)


def test_tie_with_partial_last_chunk_resolves_to_lowest_index():
    # `nearest` processes Y in chunks. With 1537 rows, the last chunk has one row.
    Y = create_rng(0).normal(size=(1537, 64)).astype("f4")
    Y[-1] = Y[0]
    assert not xc.nearest(Y[0] + create_rng(1).random((300, 64), "f4") / 10, Y)[0].any()


def test_integer_input_does_not_overflow(kernel_backend):
    X = kernel_backend([[10, 200], [40, 160]], np.uint8)
    actual = [
        float(xc.pdist(X, metric=name)[0]) for name in ("euclidean", "cityblock", "chebyshev")
    ]
    assert actual == [50, 70, 40]


def test_ties_resolve_to_lowest_index(kernel_backend, metric):
    Y = np.tile(make_rows(metric, n_rows=40, n_features=20, dtype="f4"), (50, 1))
    indices, min_distances = xc.nearest(
        kernel_backend(Y[40:80]), kernel_backend(Y), **make_options(metric)
    )
    assert_equal(indices, np.arange(40))
    assert_close(min_distances, 0, atol=1e-12)


@pytest.mark.parametrize("metric", ["euclidean", "chebyshev"])
def test_nearest_does_not_allocate_distance_matrix(metric):
    X = create_rng(0).normal(size=(12_000, 2))
    xc.nearest(X[:5], X[:5], metric=metric)  # Compile the kernels before measuring.
    (indices, _), peak_bytes = measure_peak_bytes(xc.nearest, X, X[::-1], metric=metric)
    assert_equal(indices, np.arange(12_000)[::-1])
    assert peak_bytes < 20e6


def test_empty_input_gives_empty_result():
    empty, nonempty = np.zeros((0, 2)), np.ones((3, 2))
    assert xc.pairwise_distances(empty, nonempty).shape == (0, 3)
    assert (
        xc.pdist(empty).shape
        == xc.pdist(nonempty[:1]).shape
        == xc.nearest(empty, nonempty)[0].shape
        == (0,)
    )


@pytest.mark.parametrize(("function", "terabytes"), [(xc.pairwise_distances, 32), (xc.pdist, 16)])
def test_oversized_result_raises_memory_error(function, terabytes):
    with pytest.raises(MemoryError, match=f"needs {terabytes},000.0 GB"):
        function(np.zeros((2_000_000, 1)))


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"metric": "best"}, ValueError, "metric must be one of"),
        ({"p": 3}, TypeError, "takes only w, but was given 'p'"),
        ({"metric": "minkowski", "p": 0}, ValueError, "p must be above 0"),
        ({"w": [1]}, ValueError, r"w must have shape \(2,\)"),
        ({"w": [1, -1]}, ValueError, "negative value at column 1"),
        ({"Y": [[1, 2, 3]]}, ValueError, "X has 2 columns, but Y has 3"),
        ({"Y": [[1, np.nan]]}, ValueError, "Y has NaN at row 0, column 1"),
        ({"metric": "cosine"}, ValueError, "X is all zeros at row 0"),
        ({"metric": "correlation"}, ValueError, "X is constant at row 0"),
        ({"X": [[1, 2], [2, 4], [4, 8]], "metric": "mahalanobis"}, ValueError, "combination"),
        ({"X": [[1, 2], [2, 2], [4, 2]], "metric": "mahalanobis"}, ValueError, "1 is constant"),
        ({"metric": "mahalanobis", "VI": -np.eye(2)}, ValueError, "not positive semi-definite"),
        ({"metric": lambda a, b: a}, ValueError, r"must return \(3, 3\) distances"),
        ({"X": [{1}, {2}], "metric": "jaccard", "w": [1, 2]}, TypeError, "have no columns"),
        ({"X": [{1}, {2}]}, TypeError, "need metric='jaccard'"),
        ({"X": [[0, 1], [2, 0]], "metric": "precomputed"}, ValueError, "row 0, column 1 differs"),
        ({"X": [1, 2], "metric": "precomputed"}, ValueError, "must be a square matrix"),
    ],
)
def test_invalid_arguments_are_rejected(arguments, error, message):
    with pytest.raises(error, match=message):
        xc.pairwise_distances(**{"X": [[0, 0], [1, 0], [1, 1]], **arguments})


@pytest.mark.parametrize("metric", ["euclidean", "cityblock", "cosine"])
@pytest.mark.parametrize(("n_x_rows", "n_y_rows"), [(2100, 7000), (2, 50_000)])
def test_nearest_on_large_inputs_resolves_ties_to_lowest_index(metric, n_x_rows, n_y_rows):
    """The first shape selects the k-d tree search. The second computes the transposed matrix."""
    X, Y = create_rng(0).normal(size=(n_x_rows, 3)), create_rng(1).normal(size=(n_y_rows // 2, 3))
    Y = np.asfortranarray(np.r_[Y, Y])
    indices, min_distances = xc.nearest(X, Y, metric=metric)
    expected = scipy_distance.cdist(X, Y, metric)
    assert_equal(indices, expected.argmin(axis=1))
    assert_close(min_distances, expected.min(axis=1), atol=1e-14)
    assert_close(xc.pairwise_distances(X[:2], Y, metric=metric), expected[:2], atol=1e-14)


def test_cosine_and_correlation_are_accurate_at_extreme_magnitudes():
    assert_close(xc.pdist([[1e308, -1e308, 0], [-1, 1, 0]], metric="correlation"), [2])
    assert_close(xc.pdist([[5e-324, 0], [0, 1]], metric="cosine", w=[1, 9]), [1])
    with pytest.raises(ValueError, match="Y has NaN"):
        xc.kmeans([[0], [1]], 1).distances([[np.nan]])
