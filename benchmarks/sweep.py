"""A parameter sweep of every function over shapes, dtypes and layouts that the suites omit.

Run ``python -m benchmarks.sweep [GROUP...]``, with groups such as ``kmeans`` and ``image``.
xpcluster must be twice as fast as the fastest peer or, if it takes under 10 ms, at most 1 ms
slower. Each `generate_*_cases` function yields (title, xpcluster function, peer functions).
"""

import sys
import time
import warnings
from functools import partial
from statistics import geometric_mean

import faiss
import fastcluster
import numpy as np
import sklearnex.cluster
from scipy.cluster import hierarchy, vq
from scipy.spatial import KDTree, distance
from skimage import color
from sklearn import cluster, metrics, mixture

import xpcluster as xc
from benchmarks.implementations import prepare_fcmeans_iterations, prepare_skfuzzy_iterations
from benchmarks.suites import load_photo

#: (n_rows, n_features, k, array_spec). See `generate_blobs` for `array_spec`.
FIT_CASES = [
    (100, 2, 3, "f8"),
    (100, 300, 5, "f4 W"),
    (1000, 13, 8, "i8"),
    (1000, 1, 40, "f8 S"),
    (10_000, 5, 2, "f4 F"),
    (10_000, 50, 20, "f8 W"),
    (10_000, 300, 10, "f4"),
    (20_000, 2, 1000, "f8"),
    (100_000, 1, 7, "i4"),
    (100_000, 13, 100, "f4 S"),
    (100_000, 300, 3, "f8 F"),
    (30_000, 50, 1000, "f4"),
    (1_000_000, 5, 12, "f8 W"),
    (1_000_000, 50, 2, "u1"),
    (10_000_000, 2, 4, "f4"),
]
#: (rows of X, rows of Y, n_features, array_spec).
PAIRWISE_CASES = [
    (100, 100, 2, "f8"),
    (100, 100, 300, "f4"),
    (1, 50_000, 50, "f8"),
    (50_000, 1, 300, "f4"),
    (1_000_000, 5, 5, "f8 F"),
    (2000, 3000, 13, "i8"),
    (2000, 3000, 1, "f4 S"),
    (20_000, 300, 300, "f8"),
]


def generate_blobs(n, d, array_spec, seed=0):
    """Return (n, d) rows in overlapping clusters of unequal size and variance, and their weights.

    `array_spec` is a dtype and optional flags: F for Fortran order, S for a strided view, and W for
    (n,) weights instead of None.
    """
    rng, (dtype, *flags) = np.random.default_rng(seed), array_spec.split()
    labels = rng.zipf(1.3, n) % 25
    X = rng.standard_normal((n, d), np.float32) * rng.uniform(0.5, 2, (25, 1)).astype("f4")[labels]
    X += (np.random.default_rng(9).normal(size=(25, d)) * 6 / d**0.25).astype("f4")[labels]
    X = (X if dtype[0] == "f" else (5 * X + 128).clip(0, 255)).astype(dtype)
    X = np.asfortranarray(X) if "F" in flags else X.repeat(2, axis=1)[:, ::2] if "S" in flags else X
    return X, rng.uniform(0.5, 2, n) if "W" in flags else None


def _prepare_fit(estimator_class, X, weights, *args, **options):
    return lambda: estimator_class(*args, **options).fit(X, sample_weight=weights)


def _query_kdtree(X, Y):
    return KDTree(Y).query(X, workers=-1)


def generate_kmeans_cases():
    peer_classes = cluster.KMeans, sklearnex.cluster.KMeans
    for n, d, k, array_spec in FIT_CASES:
        X, weights = generate_blobs(n, d, array_spec)
        description = f"{n:,} x {d}, k = {k}, {array_spec}"
        run_kmeans = partial(xc.kmeans, X, k, weights=weights)
        init = X[:k] + np.linspace(0, 0.1, k)[:, None]
        options = {"init": init, "max_iter": 10, "tol": 0}
        yield (
            f"kmeans, 10 iterations, {description}",
            partial(run_kmeans, **options),
            [_prepare_fit(cls, X, weights, k, **options) for cls in peer_classes],
        )
        yield (
            f"kmeans, refine=False, {description}",
            partial(run_kmeans, refine=False),
            [_prepare_fit(cluster.KMeans, X, weights, k, random_state=0)],
        )
        if n * d * k < 2e8:
            yield (
                f"kmeans, default, {description}",
                run_kmeans,
                [_prepare_fit(cluster.KMeans, X, weights, k, n_init=10, random_state=0)],
            )
        yield (
            f"kmeans_plusplus, {description}",
            partial(xc.kmeans_plusplus, X, k, weights=weights),
            [partial(cluster.kmeans_plusplus, X * 1.0, k, sample_weight=weights)],
        )
        model, sklearn_model, intelex_model = (
            _prepare_fit(cls, X, weights, k, init=init, max_iter=1)()
            for cls in (xc.KMeans, *peer_classes)
        )
        peers = [partial(sklearn_model.predict, X)]
        if hasattr(intelex_model, "_onedal_estimator"):  # Otherwise it fell back to scikit-learn.
            peers.append(partial(intelex_model.predict, X))
        yield f"KMeans.predict, {description}", partial(model.predict, X), peers
        if n * k < 5e7:
            yield (
                f"KMeans.transform, {description}",
                partial(model.transform, X),
                [partial(sklearn_model.transform, X)],
            )
        if n <= 10_000:
            yield (
                f"predict one row, {description}",
                partial(run_kmeans(init=init, max_iter=1).predict, X[:1]),
                [partial(vq.vq, X[:1] * 1.0, init)],
            )


def generate_soft_clustering_cases():
    for n, d, k, array_spec in FIT_CASES:
        if n * k * (d + 8) > 6e7:
            n = int(6e7 / k / (d + 8))
        if n < 2 * k:
            continue
        X = generate_blobs(n, d, array_spec)[0]
        description = f"{n:,} x {d}, k = {k}, {array_spec.removesuffix(' W')}"
        # With many features, m = 2 collapses the centers, and xpcluster then searches for a
        # smaller m, which the peers do not.
        m = 2.0 if d <= 5 else 1.1
        X_float, init = X * 1.0, X[:k] + np.linspace(0, 0.1, k)[:, None]
        yield (
            f"fuzzy_cmeans, 5 iterations, {description}",
            partial(xc.fuzzy_cmeans, X, k, init=init, m=m, max_iter=5, tol=0),
            [
                partial(prepare(X_float, k=k, n_iter=5, m=m), seed=0)
                for prepare in (prepare_fcmeans_iterations, prepare_skfuzzy_iterations)
            ],
        )
        for covariance_type in "full", "diag":
            options = {
                "covariance_type": covariance_type,
                "max_iter": 5,
                "tol": 0,
                "reg_covar": 0.01,
                "random_state": 0,
                "init_params": "k-means++",
            }
            model, peer = xc.GaussianMixture(k, **options), mixture.GaussianMixture(k, **options)
            yield (
                f"GaussianMixture, {covariance_type}, {description}",
                partial(model.fit, X),
                [partial(peer.fit, X)],
            )
            yield (
                f"predict_proba, {covariance_type}, {description}",
                partial(model.fit(X).predict_proba, X),
                [partial(peer.fit(X).predict_proba, X)],
            )


def generate_distance_cases():
    for n_x, n_y, d, array_spec in PAIRWISE_CASES:
        X, Y = generate_blobs(n_x, d, array_spec)[0], generate_blobs(n_y, d, array_spec, seed=1)[0]
        description = f"{n_x:,} x {n_y:,} x {d}, {array_spec}"
        for metric in ("euclidean", "cityblock", "cosine") if d > 1 else ("euclidean", "cityblock"):
            peers = [
                partial(metrics.pairwise_distances, X, Y, metric),
                partial(distance.cdist, X, Y, metric),
            ]
            yield (
                f"pairwise_distances, {metric}, {description}",
                partial(xc.pairwise_distances, X, Y, metric=metric),
                peers,
            )
            peers = [partial(metrics.pairwise_distances_argmin_min, X, Y, metric=metric)]
            if metric == "euclidean" and d < 20:
                peers.append(partial(_query_kdtree, X, Y))
            yield (
                f"nearest, {metric}, {description}",
                partial(xc.nearest, X, Y, metric=metric),
                peers,
            )
    for d in 2, 5:
        X, Y = generate_blobs(200_000, d, "f8")[0], generate_blobs(100_000, d, "f8", seed=1)[0]
        yield (
            f"nearest, 200,000 x 100,000 x {d}",
            partial(xc.nearest, X, Y),
            [partial(_query_kdtree, X, Y)],
        )
    for n, d, array_spec in (
        (100, 5, "f8"),
        (1000, 300, "f4"),
        (1000, 2, "i8"),
        (6000, 1, "f8"),
        (6000, 13, "f4 F"),
    ):
        X, labels = generate_blobs(n, d, array_spec)[0], np.arange(n) % (n // 30)
        description = f"{n:,} x {d}, {array_spec}"
        yield f"pdist, {description}", partial(xc.pdist, X), [partial(distance.pdist, X)]
        yield (
            f"pairwise_distances, Y=None, {description}",
            partial(xc.pairwise_distances, X),
            [partial(metrics.pairwise_distances, X), partial(distance.cdist, X, X)],
        )
        yield (
            f"silhouette, {description}",
            partial(xc.silhouette, X, labels),
            [partial(metrics.silhouette_score, X, labels)],
        )


def _score_k_with_sklearn(X, k_values):
    for k in k_values:
        metrics.silhouette_score(X, cluster.KMeans(k, n_init=10).fit_predict(X))


def generate_score_cases():
    for n, d, k, array_spec in FIT_CASES:
        X, labels = generate_blobs(n, d, array_spec)[0], np.arange(n) % k
        for score, peer_score in (
            (xc.calinski_harabasz, metrics.calinski_harabasz_score),
            (xc.davies_bouldin, metrics.davies_bouldin_score),
        ):
            yield (
                f"{score.__name__}, {n:,} x {d}, k = {k}, {array_spec}",
                partial(score, X, labels),
                [partial(peer_score, X, labels)],
            )
    for n in 150, 4000:
        X, k_values = generate_blobs(n, 5, "f8")[0], range(2, 7)
        yield (
            f"choose_k, {n:,} x 5",
            partial(xc.choose_k, X, k_values),
            [partial(_score_k_with_sklearn, X, k_values)],
        )


def generate_tree_cases():
    for n, d, array_spec in (
        (100, 2, "f8"),
        (1000, 300, "f4"),
        (1000, 5, "i8"),
        (5000, 1, "f8"),
        (5000, 13, "f4 F"),
        (4000, 300, "f8"),
    ):
        X, description = generate_blobs(n, d, array_spec)[0], f"{n:,} x {d}, {array_spec}"
        for method in "single", "average", "centroid", "ward":
            peers = [partial(fastcluster.linkage, X, method)]
            if method != "average":
                peers.append(partial(fastcluster.linkage_vector, X, method))
            yield f"linkage, {method}, {description}", partial(xc.linkage, X, method), peers
        yield (
            f"linkage, single, manhattan, {description}",
            partial(xc.linkage, X, "single", metric="manhattan"),
            [partial(fastcluster.linkage_vector, X, "single", "cityblock")],
        )
        condensed, tree = distance.pdist(X), xc.linkage(X)
        for method in ("single", "average") if d in (2, 13) else ():
            yield (
                f"linkage, {method}, precomputed, {n:,}",
                partial(xc.linkage, condensed, method, metric="precomputed"),
                [partial(fastcluster.linkage, condensed, method)],
            )
        yield (
            f"cut, {description}",
            partial(tree.cut, 7),
            [partial(hierarchy.fcluster, tree.matrix, 7, "maxclust")],
        )


def generate_dbscan_and_kshape_cases():
    from dbscan import DBSCAN
    from tslearn.clustering import KShape

    for n, d, array_spec in (
        (100, 2, "f8"),
        (1000, 50, "f4"),
        (20_000, 1, "f8"),
        (30_000, 5, "f4 W"),
        (20_000, 13, "i8"),
        (15_000, 50, "f8 F"),
        (8000, 300, "f4"),
        (1_000_000, 2, "f8"),
    ):
        X, weights = generate_blobs(n, d, array_spec)
        eps = float(np.median(np.sort(distance.cdist(X[:20], X), axis=1)[:, 12]))
        peer_classes = [cluster.DBSCAN, sklearnex.cluster.DBSCAN] if n < 10**5 else [cluster.DBSCAN]
        peers = [
            _prepare_fit(cls, X, weights, eps, min_samples=10, n_jobs=-1) for cls in peer_classes
        ]
        if 1 < d <= 5 and weights is None:
            peers.append(partial(DBSCAN, X * 1.0, eps, 10))
        yield (
            f"dbscan, {n:,} x {d}, {array_spec}",
            partial(xc.dbscan, X, eps, min_samples=10, weights=weights),
            peers,
        )
    for n, d, k in (100, 13, 2), (3000, 50, 12), (200, 300, 5):
        X = generate_blobs(n, d, "f8")[0].cumsum(axis=1)
        X = (X - X.mean(axis=1, keepdims=True)) / X.std(axis=1, keepdims=True)
        peer = KShape(k, init=X[:k, :, None], max_iter=2)
        yield (
            f"kshape, 2 iterations, {n:,} x {d}, k = {k}",
            partial(xc.kshape, X, k, init=X[:k], max_iter=2),
            [partial(peer.fit, X)],
        )


def _segment_with_faiss(image, k, convert_colors=None, n_init=10):
    """Label the pixels with faiss, the fastest peer. It trains on a sample, so has more error."""
    pixels = (convert_colors(image) if convert_colors else image).astype(np.float32)
    pixels = pixels.reshape(image.shape[0] * image.shape[1], -1)
    model = faiss.Kmeans(pixels.shape[1], k, nredo=n_init, min_points_per_centroid=1)
    model.train(pixels)
    return model.index.search(pixels, 1)


def generate_image_cases():
    rng, photo = np.random.default_rng(0), load_photo("mountains")
    for size in 64, 512, 2000, 14_142:
        crop = (
            np.tile(photo, (7, 5, 1))[:size, :size]
            if size > 2000
            else photo[:: 2000 // size, :: 2000 // size][:size, :size]
        )
        images = {"photo": crop.copy(), "gray": crop[..., 1].copy(), "posterized": crop // 64 * 64}
        images["noise"] = rng.integers(256, size=crop.shape, dtype=np.uint8)
        if size <= 2000:
            images |= {
                "float": crop / np.float32(255),
                "16-bit": crop * np.uint16(257),
                "4 bands": np.dstack([crop, crop[::-1, :, 0]]),
            }
        for name, image in images.items():
            for k in (2, 8, 64) if size == 512 else (8,):
                yield (
                    f"segment, {name}, {size} x {size}, k = {k}",
                    partial(xc.segment, image, k),
                    [partial(_segment_with_faiss, image, k)],
                )
            if name in ("photo", "noise", "float") and size <= 2000:
                yield (
                    f"segment, refine=False, {name}, {size} x {size}",
                    partial(xc.segment, image, 8, refine=False),
                    [partial(_segment_with_faiss, image, 8, n_init=1)],
                )
        for space in ("lab", "ab", "lightness", "oklab") if size <= 2000 else ():
            for name in ("photo", "float") if space == "lab" else ("photo",):
                yield (
                    f"segment, {space}, {name}, {size} x {size}",
                    partial(xc.segment, images[name], 8, space=space),
                    [partial(_segment_with_faiss, images[name], 8, color.rgb2lab)],
                )
    thumbnails = [photo[i % 29 :: 30, i // 29 :: 50][:64, :64].copy() for i in range(1000)]
    yield (
        "segment, 1,000 thumbnails",
        lambda: [xc.segment(thumbnail, 6) for thumbnail in thumbnails],
        [lambda: [_segment_with_faiss(thumbnail, 6) for thumbnail in thumbnails]],
    )


CASE_GENERATORS = {
    "kmeans": generate_kmeans_cases,
    "soft": generate_soft_clustering_cases,
    "distance": generate_distance_cases,
    "score": generate_score_cases,
    "tree": generate_tree_cases,
    "density": generate_dbscan_and_kshape_cases,
    "image": generate_image_cases,
}


def measure_min_seconds(function):
    """Return the minimum time of up to 20 runs."""
    durations = []
    time.sleep(0.03)  # Let the previous library's threads stop busy-waiting.
    while (
        len(durations) < 20
        and (sum(durations[1:]) < 0.1 or not durations[1:])
        and sum(durations) < 1.5
    ):
        start = time.perf_counter()
        function()
        durations.append(time.perf_counter() - start)
    return min(durations)


def main(requested_groups):
    warnings.simplefilter("ignore")
    groups = [group for group in CASE_GENERATORS if group in requested_groups]
    for group in groups or CASE_GENERATORS:
        speedups, n_missed = [], 0
        for title, function, peers in CASE_GENERATORS[group]():
            function()  # The first call may compile kernels.
            seconds = measure_min_seconds(function)
            peer_seconds = min(map(measure_min_seconds, peers))
            is_met = peer_seconds >= 2 * seconds or seconds <= min(0.01, peer_seconds + 0.001)
            speedups.append(peer_seconds / seconds)
            n_missed += not is_met
            status = "met" if is_met else "MISSED"
            times = f"{1e3 * seconds:9.2f}{1e3 * peer_seconds:10.2f}"
            print(f"{status:>6}  {title:<62}{times} ms{speedups[-1]:7.1f}x", flush=True)
        mean = geometric_mean(speedups)
        print(f"{group}: {n_missed} of {len(speedups)} missed; geometric mean {mean:.1f}x")


if __name__ == "__main__":
    main(sys.argv[1:])
