"""Test data generators, float64 NumPy reference implementations, and assertion helpers."""

import numpy as np
from scipy import ndimage

from xpcluster import to_numpy

create_rng = np.random.default_rng


def make_column(values, dtype=float):
    """Return `values` as an (n, 1) array."""
    return np.array(values, dtype)[:, None]


def make_blobs(n_rows=600, n_features=3, k=4, *, spread=8.0, dtype=float, seed=0):
    """Return (n_rows, n_features) rows from `k` unit-variance Gaussians, and their labels.

    `spread` is the standard deviation of the centers.
    """
    rng = create_rng(seed)
    labels = np.arange(n_rows) % k
    X = spread * rng.normal(size=(k, n_features))[labels] + rng.normal(size=(n_rows, n_features))
    return X.astype(dtype), labels


def make_photo(height, width, n_channels=3, seed=0):
    """Return a (height, width, n_channels) uint8 image of smooth gradients with slight noise."""
    rng = create_rng(seed)
    y, x = np.mgrid[:height, :width] / max(height, width)
    waves = [np.sin(a * x + b * y + c) for a, b, c in rng.uniform(1, 7, (n_channels, 3))]
    noise = rng.normal(0, 4, (height, width, n_channels))
    return np.clip(128 + 110 * np.stack(waves, axis=-1) + noise, 0, 255).astype(np.uint8)


def make_weights(n_rows, *, allow_zero=True):
    """Return weights in multiples of 1/4. Their sums are exact, and `Dataset` keeps their scale."""
    return np.r_[3, create_rng(7).integers(0 if allow_zero else 1, 4, n_rows - 1)] / 4


def compute_squared_distances(X, centers):
    """Return the (n, k) squared Euclidean distances from the rows of `X` to `centers`."""
    X, centers = to_numpy(X).astype(float), to_numpy(centers).astype(float)
    return np.stack([((X - center) ** 2).sum(axis=1) for center in centers], axis=1)


def compute_memberships(X, centers, m):
    """Return the (n, k) fuzzy c-means memberships, by the textbook formula."""
    squared_distances = compute_squared_distances(X, centers)
    return 1 / (
        (squared_distances[:, :, None] / squared_distances[:, None, :]) ** (1 / (m - 1))
    ).sum(axis=2)


def is_same_partition(a, b):
    """Return whether two label arrays are equal up to a renumbering of the labels."""
    a, b = to_numpy(a).ravel().tolist(), to_numpy(b).ravel().tolist()
    return len(set(zip(a, b, strict=True))) == len(set(a)) == len(set(b))


def get_sorted_centers(fit):
    """Return the first feature of the fitted centers, as a sorted (k,) array."""
    return np.sort(to_numpy(fit.centers)[:, 0])


def assert_close(actual, expected, rtol=1e-9, atol=0.0):
    np.testing.assert_allclose(to_numpy(actual), to_numpy(expected), rtol=rtol, atol=atol)


def assert_equal(actual, expected):
    np.testing.assert_array_equal(to_numpy(actual), to_numpy(expected))


def compute_window_sums(values, window_width):
    """Return the sum of zero-padded `values` over the window centered on each element."""
    sums = values.astype(float)
    for axis in range(values.ndim):
        sums = ndimage.correlate1d(sums, np.ones(window_width), axis, mode="constant")
    return sums


def compute_majority_labels(labels, precedence, window_width):
    """Return the most frequent label in each window. Excluded pixels keep their label.

    Among equally frequent labels, the center pixel's label wins, then the first in `precedence`.
    """
    votes = [compute_window_sums(labels == i, window_width) + (labels == i) / 2 for i in precedence]
    return np.where(labels == len(precedence), labels, precedence[np.argmax(votes, axis=0)])
