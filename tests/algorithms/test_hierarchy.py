"""Test `linkage` and `Tree` against SciPy and the definitions of the linkage methods."""

import pickle

import numpy as np
import pytest

pytest.importorskip("scipy")

from scipy.cluster import hierarchy as scipy_hierarchy
from scipy.spatial.distance import cdist, pdist, squareform

import xpcluster as xc
from tests.support.allocations import measure_peak_bytes
from tests.support.reference import (
    assert_close,
    assert_equal,
    create_rng,
    is_same_partition,
    make_blobs,
    make_column,
)
from xpcluster.formulas import merge_algorithms

GEOMETRIC_METHODS = ["centroid", "median", "ward"]
METHODS = ["single", "complete", "average", "weighted", *GEOMETRIC_METHODS]
#: The columns of a linkage matrix.
CHILD_A, CHILD_B, HEIGHT, SIZE = range(4)


@pytest.fixture(params=METHODS)
def method(request):
    return request.param


def assert_same_tree(tree, expected, rtol=1e-9):
    assert (type(tree.matrix), tree.matrix.dtype) == (np.ndarray, np.float64)
    exact_columns = [CHILD_A, CHILD_B, SIZE]
    assert_equal(tree.matrix[:, exact_columns], expected[:, exact_columns])
    assert_close(tree.matrix[:, HEIGHT], expected[:, HEIGHT], rtol)


def assert_merges_are_optimal(X, tree):
    """Assert that each merge joins a closest pair under `tree.method`, at that pair's distance."""
    # Maps each active cluster to {row index: the row's fractional weight in the cluster}.
    row_weights_by_cluster = {row: {row: 1.0} for row in range(len(X))}
    row_distances, method = squareform(pdist(X)), tree.method

    def compute_cluster_distance(a, b):
        (indices_a, weights_a), (indices_b, weights_b) = (
            (list(cluster), np.array(list(cluster.values())))
            for cluster in (row_weights_by_cluster[a], row_weights_by_cluster[b])
        )
        if method in GEOMETRIC_METHODS:
            n_a, n_b = len(indices_a), len(indices_b)
            ward_factor = 2 * n_a * n_b / (n_a + n_b) if method == "ward" else 1
            return np.sqrt(ward_factor) * np.linalg.norm(
                weights_a @ X[indices_a] - weights_b @ X[indices_b]
            )
        submatrix = row_distances[np.ix_(indices_a, indices_b)]
        weighted_mean = weights_a @ submatrix @ weights_b
        return {"single": submatrix.min(), "complete": submatrix.max()}.get(method, weighted_mean)

    cluster_distances = np.full((2 * len(X) - 1,) * 2, np.inf)
    cluster_distances[: len(X), : len(X)] = row_distances + np.diag([np.inf] * len(X))
    for new_cluster, (a, b, height, size) in enumerate(tree.matrix, len(X)):
        a, b = int(a), int(b)
        assert (height, cluster_distances[a, b]) == pytest.approx(
            (cluster_distances.min(),) * 2, rel=1e-9, abs=1e-12
        )
        children = row_weights_by_cluster.pop(a), row_weights_by_cluster.pop(b)
        child_fractions = [
            0.5 if method in ("weighted", "median") else len(child) / size for child in children
        ]
        row_weights_by_cluster[new_cluster] = {
            row: weight * fraction
            for child, fraction in zip(children, child_fractions, strict=True)
            for row, weight in child.items()
        }
        assert len(row_weights_by_cluster[new_cluster]) == size
        cluster_distances[[a, b]] = cluster_distances[:, [a, b]] = np.inf
        for other_cluster in list(row_weights_by_cluster)[:-1]:
            cluster_distances[new_cluster, other_cluster] = cluster_distances[
                other_cluster, new_cluster
            ] = compute_cluster_distance(new_cluster, other_cluster)


def test_matches_scipy_on_every_backend(backend, method):
    X = create_rng(0).normal(size=(8 if backend.library == "jax" else 40, 3)).astype("f4")
    tree, expected = xc.linkage(backend(X), method), scipy_hierarchy.linkage(X, method)
    assert_same_tree(tree, expected, rtol=1e-5)
    assert_equal(tree.leaf_order, scipy_hierarchy.leaves_list(expected))
    assert all(map(backend.owns_array, (tree.cut(2), tree.leaf_order)))


@pytest.mark.parametrize(("n_rows", "n_features"), [(2, 1), (3, 2), (131, 1), (450, 40)])
def test_linkage_matrix_matches_scipy(kernel_backend, method, n_rows, n_features):
    X = make_blobs(n_rows, n_features, spread=2)[0]
    assert_same_tree(xc.linkage(kernel_backend(X), method), scipy_hierarchy.linkage(X, method))


@pytest.mark.parametrize(("n_rows", "n_features"), [(3001, 1), (4097, 2), (5000, 4), (2500, 20)])
def test_large_input_matches_scipy(method, n_rows, n_features):
    X = make_blobs(n_rows, n_features, k=9)[0] * create_rng(1).choice([1, 1, 30], (n_rows, 1))
    assert_same_tree(xc.linkage(X, method), scipy_hierarchy.linkage(X, method), rtol=1e-8)


@pytest.mark.parametrize("n_rows", [30, 600])
def test_precomputed_distances_match_scipy(kernel_backend, method, n_rows):
    condensed = pdist(create_rng(0).normal(size=(n_rows, 5)))
    for inputs in condensed, squareform(condensed):
        tree = xc.linkage(kernel_backend(inputs), method, metric="precomputed")
        assert_same_tree(tree, scipy_hierarchy.linkage(condensed, method))


@pytest.mark.parametrize("metric", ["cityblock", "cosine", "sqeuclidean", "mahalanobis", cdist])
@pytest.mark.parametrize("method", ["single", "average"])
def test_other_metrics_match_scipy(method, metric):
    X = create_rng(0).normal(size=(500, 4))
    expected = scipy_hierarchy.linkage(X, method, "euclidean" if metric is cdist else metric)
    assert_same_tree(xc.linkage(X, method, metric=metric), expected)


def test_jaccard_accepts_sets():
    tree = xc.linkage([{1, 2}, {9}, {1, 2, 3}], "complete", metric="jaccard")
    assert_close(tree.matrix, [[0, 2, 1 / 3, 2], [1, 3, 1, 3]])


TIED_INPUTS = {
    "line": make_column(range(40)),
    "grid": np.indices((7, 7)).reshape(2, -1).T,
    "duplicates": create_rng(0).integers(0, 3, (60, 2)),
    "constant": np.ones((30, 2)),
    "star": np.vstack([np.zeros(60), np.eye(60)]),
}


@pytest.mark.parametrize("input_name", TIED_INPUTS)
def test_tied_distances_give_valid_tree(kernel_backend, method, input_name):
    X = TIED_INPUTS[input_name].astype(float)
    assert_merges_are_optimal(X, xc.linkage(kernel_backend(X), method))


def test_tied_distances_give_valid_tree_on_large_input(method):
    """520 rows select the k-d tree search, and the algorithm that merges many pairs per round."""
    X = create_rng(0).integers(0, 60, (520, 1)).astype(float)
    assert_merges_are_optimal(X, xc.linkage(X, method))


#: Inputs with few mutual nearest neighbors: a "chain" is a line with increasing spacing, and all
#: rows of a "star" have its center as their nearest neighbor.
WORST_CASE_FACTORIES = {
    "chain": lambda n_rows: make_column(np.arange(n_rows) ** 2),
    "star": lambda n_rows: np.vstack(
        [np.zeros(n_rows - 1), np.diag(1 + create_rng(0).random(n_rows - 1) / 1000)]
    ),
    "star with duplicated center": lambda n_rows: np.vstack(
        [np.zeros((n_rows // 2, n_rows // 2)), np.eye(n_rows // 2)]
    ),
    "constant": lambda n_rows: np.ones((n_rows, 2)),
}


@pytest.mark.parametrize("input_name", WORST_CASE_FACTORIES)
def test_worst_case_inputs_take_quadratic_work(method, input_name, monkeypatch):
    """The number of distance-matrix rows that are scanned must be linear in the row count."""
    from xpcluster.kernels.portable import merging
    from xpcluster.neighbors import clusters

    n_rows, max_scans_per_row = 300, 12
    tile_sizes, find_row_minima = [], merging.find_row_minima

    def record_tile_size(context, tile, is_excluded):
        tile_sizes.append(tile.size)
        return find_row_minima(context, tile, is_excluded)

    for module in merging, clusters:
        monkeypatch.setattr(module, "find_row_minima", record_tile_size)
    with xc.config(kernels="portable"):
        xc.linkage(WORST_CASE_FACTORIES[input_name](n_rows), method)
    assert n_rows**2 <= sum(tile_sizes) < max_scans_per_row * n_rows**2


def test_nearest_neighbor_chain_terminates_with_asymmetric_costs():
    """The nearest neighbors form the cycle 0 -> 1 -> 2 -> 0, which has no mutual pair."""
    costs = np.array([[np.inf, 3, 8], [8, np.inf, 2], [1, 8, np.inf]])
    n_clusters, n_merges = 3, 2

    def find_nearest_cluster(_, cluster):
        return costs[cluster].argmin(), costs[cluster].min()

    def merge_clusters(_, update_rule, kept, removed, cost, step):
        costs[:, removed] = np.inf

    loop_state = np.full((merge_algorithms.N_STATE_ROWS, n_clusters), merge_algorithms.NO_CLUSTER)
    loop_state[merge_algorithms.CHAIN_ENDS, merge_algorithms.CHAIN_TIP] = 0
    merged_pairs = np.zeros((n_merges, 2), int)
    merge_algorithms.nearest_neighbor_chain(np)(
        clusters=None,
        find_nearest_cluster=find_nearest_cluster,
        merge_clusters=merge_clusters,
        update_rule=None,
        loop_state=loop_state,
        neighbor_costs=np.zeros(n_clusters),
        merged_pairs=merged_pairs,
        merge_costs=np.zeros(n_merges),
        start=0,
        stop=n_merges,
    )
    assert merged_pairs.tolist() == [[1, 2], [0, 1]]


@pytest.mark.parametrize("precomputed", [False, True])
@pytest.mark.parametrize("n_rows", [40, 700])
def test_integer_weights_equal_repeated_rows(kernel_backend, method, n_rows, precomputed):
    X, weights = create_rng(0).normal(size=(n_rows, 2)), create_rng(1).integers(0, 4, n_rows)
    input_arguments = (
        {"X": kernel_backend(pdist(X)), "metric": "precomputed"}
        if precomputed
        else {"X": kernel_backend(X)}
    )
    tree = xc.linkage(method=method, weights=weights, **input_arguments)
    expected, has_positive_weight = (
        scipy_hierarchy.linkage(X.repeat(weights, axis=0), method),
        weights > 0,
    )
    # The earlier merges, at height 0, join duplicate rows or attach zero-weight rows.
    n_compared_merges = has_positive_weight.sum() - 1
    assert_close(
        tree.matrix[-n_compared_merges:, HEIGHT], expected[-n_compared_merges:, HEIGHT], rtol=1e-8
    )
    assert scipy_hierarchy.is_valid_linkage(tree.matrix)
    assert tree.matrix[-1, SIZE] == n_rows
    labels = xc.to_numpy(tree.cut(5))
    assert is_same_partition(
        labels.repeat(weights), xc.linkage(X.repeat(weights, axis=0), method).cut(5)
    )
    assert_equal(
        labels, labels[has_positive_weight][cdist(X, X[has_positive_weight]).argmin(axis=1)]
    )


@pytest.mark.parametrize(("shift", "scale"), [(1.7e9, 1), (0, 2.0**-600), (0, 2.0**600)])
def test_tree_is_invariant_to_shift_and_scale(kernel_backend, method, shift, scale):
    X = (create_rng(0).normal(size=(30, 2)) * 2**20).round() / 2**20
    expected = scipy_hierarchy.linkage(X, method) * [1, 1, scale, 1]
    assert_same_tree(xc.linkage(kernel_backend(X * scale + shift), method), expected)


def test_ward_heights_are_accurate_with_unbalanced_weights(backend):
    tree = xc.linkage(backend(make_column([0, 1, 3, 7], "f4")), weights=[2e7, 1, 1, 1])
    assert_close(tree.matrix[:, HEIGHT], [2**0.5, 4, 10], rtol=1e-5)


def test_small_distances_are_accurate_with_distant_rows(method):
    X = make_column([0, 1e-9, 3e-9, 1e9, 1e9 + 1, 1e9 + 3, 1e9 + 8])
    assert_same_tree(xc.linkage(X, method), scipy_hierarchy.linkage(X, method), rtol=1e-7)


def test_max_float_is_valid_distance(kernel_backend):
    max_float = np.finfo(float).max
    tree = xc.linkage(kernel_backend([1, max_float, max_float]), "average", metric="precomputed")
    assert_equal(tree.matrix, [[0, 1, 1, 2], [2, 3, max_float, 3]])


@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize("method", ["single", "average"])
def test_callable_metric_may_return_nan_on_diagonal(method):
    X = make_column([1, 2, 0, 5])
    tree = xc.linkage(X, method, metric=lambda a, b: abs(a - b.T) / (a + b.T))
    assert_same_tree(tree, scipy_hierarchy.linkage(X, method, "canberra"))


def test_cut_is_exact_with_ties_and_inversions(kernel_backend):
    tree_with_ties = xc.linkage(kernel_backend(make_column(range(6))), "single")
    assert set(xc.to_numpy(tree_with_ties.cut(3))) == {0, 1, 2}
    tree_with_inversion = xc.linkage(kernel_backend([[0.0, 0], [10, 0], [5, 9]]), "centroid")
    assert_equal(tree_with_inversion.cut(2), [0, 0, 1])
    assert_equal(tree_with_inversion.cut(height=9.5), [0, 1, 2])


def test_cut_and_leaf_order_match_scipy(method):
    tree = xc.linkage(create_rng(0).normal(size=(200, 3)), method)
    for height in 0, *tree.matrix[::19, HEIGHT], 99:
        assert is_same_partition(
            tree.cut(height=height), scipy_hierarchy.fcluster(tree.matrix, height, "distance")
        )
    for k in 1, 2, 7, 200:
        labels = tree.cut(k)
        assert_equal(labels[np.sort(np.unique(labels, return_index=True)[1])], np.arange(k))
        assert np.count_nonzero(np.diff(labels[tree.leaf_order])) == k - 1
    assert (
        scipy_hierarchy.dendrogram(tree.matrix, no_plot=True)["leaves"] == tree.leaf_order.tolist()
    )


def test_single_row_tree_round_trips_through_pickle(method):
    tree = pickle.loads(pickle.dumps(xc.linkage([[1, 2]], method)))
    assert (tree.matrix.shape, tree.cut(1).tolist(), tree.leaf_order.tolist()) == ((0, 4), [0], [0])


@pytest.mark.parametrize("method", ["single", *GEOMETRIC_METHODS])
def test_memory_is_linear_in_row_count(method):
    X = create_rng(0).normal(size=(50_000, 2))
    xc.linkage(X[:3000], method)  # Compile the kernels before measuring.
    _, peak_bytes = measure_peak_bytes(xc.linkage, X, method)
    assert peak_bytes < 20e6


def test_result_is_bit_identical_across_thread_counts(method):
    X, results = create_rng(0).integers(0, 25, (4000, 3)), []
    for n_threads in 1, 3:
        with xc.config(threads=n_threads):
            results.append(xc.linkage(X, method).matrix)
    assert_equal(*results)


def test_progress_steps_increase_to_merge_count(method):
    steps, n_rows = [], 900
    xc.linkage(
        create_rng(0).normal(size=(n_rows, 2)),
        method,
        progress=lambda progress: steps.append(progress.step),
    )
    assert steps == sorted(set(steps))
    assert steps[-1] == n_rows - 1


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda X: xc.linkage(X, "best"), ValueError, "method must be one of"),
        (lambda X: xc.linkage(X, metric="cosine"), ValueError, "needs metric='euclidean'"),
        (lambda X: xc.linkage(X[0]), ValueError, "pass metric='precomputed'"),
        (lambda X: xc.linkage(X, weights=[1e70, 1, 1]), ValueError, "span more than"),
        (
            lambda X: xc.linkage(X, "single", metric=lambda a, b: -cdist(a, b)),
            ValueError,
            "negative",
        ),
        (lambda X: xc.linkage(X[:0]), ValueError, "no rows"),
        (lambda X: xc.linkage(X * np.nan), ValueError, "NaN at row 0, column 0"),
        (lambda X: xc.linkage(X).cut(4), ValueError, "at most the number of rows"),
        (lambda X: xc.linkage(X).cut(), TypeError, "either k or height"),
        (
            lambda X: xc.linkage(X, "single", metric=lambda a, b: cdist(a, b) + np.inf),
            ValueError,
            "infinite",
        ),
        (
            lambda X: xc.linkage(X, "average", metric=lambda a, b: cdist(a, b) + np.inf),
            ValueError,
            "infinite",
        ),
        (
            lambda X: xc.linkage(np.zeros((2_000_000, 1)), "average"),
            MemoryError,
            "32,000.0 GB.*'ward'",
        ),
    ],
)
def test_invalid_arguments_are_rejected(call, error, message):
    with pytest.raises(error, match=message):
        call(np.eye(3))
