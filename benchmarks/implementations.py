"""Adapters that give the k-means and fuzzy c-means of each library the same interface.

Each `prepare_*` function takes the input and returns the function to time, which takes a seed and
returns (labels, centers). The `*_iterations` variants run `n_iter` iterations from the centers
``X[:k]``.
"""

import os

import numpy as np

import xpcluster as xc


def prepare_xpcluster_segment(image, *, k, kernels="auto"):
    def run_segment(seed):
        with xc.config(kernels=kernels):
            segmentation = xc.segment(image, k, rng=seed)
        return segmentation.labels, segmentation.centers

    return run_segment


def prepare_xpcluster_fit(X, *, k, fit_function=xc.kmeans, **options):
    def run_fit(seed):
        fit = fit_function(X, k, rng=seed, **options)
        return fit.labels, fit.centers

    return run_fit


def prepare_xpcluster_iterations(X, *, k, n_iter, **options):
    return prepare_xpcluster_fit(X, k=k, init=X[:k], max_iter=n_iter, tol=0, **options)


def prepare_sklearn_fit(data, *, k, use_intelex=False, **options):
    if use_intelex:
        from sklearnex.cluster import KMeans

        options["n_jobs"] = int(os.environ["OMP_NUM_THREADS"])
    else:
        from sklearn.cluster import KMeans

    def run_fit(seed):
        fit = KMeans(k, random_state=seed, **options).fit(_flatten_pixels(data))
        return fit.labels_, fit.cluster_centers_

    return run_fit


def prepare_sklearn_iterations(X, *, k, n_iter, **options):
    return prepare_sklearn_fit(X, k=k, init=X[:k], n_init=1, max_iter=n_iter, tol=0, **options)


def prepare_faiss_fit(data, *, k, init=None, **options):
    import faiss

    def run_fit(seed):
        rows = _flatten_pixels(data)
        model = faiss.Kmeans(rows.shape[1], k, seed=seed, **options)
        model.train(rows, init_centroids=init)
        return model.index.search(rows, 1)[1][:, 0], model.centroids

    return run_fit


def prepare_faiss_iterations(X, *, k, n_iter):
    X = X.astype(np.float32, copy=False)  # faiss does not support float64.
    return prepare_faiss_fit(X, k=k, init=X[:k], niter=n_iter, max_points_per_centroid=len(X))


def prepare_skfuzzy_iterations(X, *, k, n_iter, m):
    from skfuzzy import cmeans

    init = compute_memberships(X, X[:k], m).T

    def run_fit(seed):
        centers, memberships, *_ = cmeans(X.T, k, m, error=0, maxiter=n_iter, init=init)
        return memberships.argmax(axis=0), centers

    return run_fit


def prepare_fcmeans_iterations(X, *, k, n_iter, m):
    from fcmeans import FCM

    init = compute_memberships(X, X[:k], m).astype(X.dtype)

    class FixedInitFCM(FCM):
        def _init_u(self, X):
            self.u = init

    def run_fit(seed):
        model = FixedInitFCM(n_clusters=k, m=m, max_iter=n_iter, error=1e-9)
        model.fit(X)
        return model.u.argmax(axis=1), model.centers

    return run_fit


def compute_memberships(X, centers, m):
    """Return the (n, k) fuzzy memberships of `X`, (n, d), for `centers`, (k, d)."""
    from scipy.spatial.distance import cdist

    unnormalized = np.maximum(cdist(X, centers, "sqeuclidean"), 1e-30) ** (-1 / (m - 1))
    return unnormalized / unnormalized.sum(axis=1, keepdims=True)


def _flatten_pixels(data):
    """Return an image as rows of float32, the peers' fastest dtype, and 2-D data unchanged."""
    return data if data.ndim == 2 else data.reshape(-1, data.shape[-1]).astype(np.float32)
