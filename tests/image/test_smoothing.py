"""Test `spatial`, `smooth` and `min_size` through `segment`."""

import numpy as np
import pytest

import xpcluster as xc
from tests.support.reference import (
    assert_close,
    assert_equal,
    compute_majority_labels,
    compute_memberships,
    compute_window_sums,
    create_rng,
    is_same_partition,
    make_photo,
)


def make_noise_image(shape, seed=0):
    return create_rng(seed).integers(0, 256, (*shape, 3), dtype=np.uint8)


def test_smoothed_kmeans_matches_majority_vote(backend):
    image, mask = make_noise_image((20, 24)), create_rng(1).random((20, 24)) < 0.9
    segmentation = xc.segment(backend(image), 3, mask=mask, smooth=3, init=image[0, :3])
    unsmoothed = xc.segment(image, 3, mask=mask, init=image[0, :3])
    nearest_labels = xc.nearest(image.reshape(-1, 3), xc.to_numpy(segmentation.centers))[0].reshape(
        20, 24
    )
    labels = xc.to_numpy(segmentation.labels)
    assert_equal(
        labels,
        compute_majority_labels(
            np.where(mask, nearest_labels, 3), xc.to_numpy(segmentation.centers)[:, 0].argsort(), 3
        ),
    )
    assert_close(
        segmentation.palette, [image[labels == i].mean(axis=0) for i in range(3)], atol=0.501
    )
    assert_close(segmentation.shares, np.bincount(labels[mask]) / mask.sum(), 1e-6)
    assert segmentation.inertia == pytest.approx(unsmoothed.inertia, rel=1e-5)


def assert_smoothed_memberships_match_reference(to_backend, image, mask):
    segmentation = xc.segment(
        to_backend(image),
        3,
        method="fuzzy",
        m=2,
        mask=mask,
        smooth=5,
        init=image.reshape(-1, 3)[:3] + 0.5,
    )
    memberships = (
        compute_memberships(image.reshape(-1, 3), segmentation.centers, 2).T.reshape(3, *mask.shape)
        * mask
    )
    expected = np.stack(
        [compute_window_sums(membership_map, 5) for membership_map in memberships], axis=-1
    )[mask]
    expected /= expected.sum(axis=1, keepdims=True)
    actual, labels = xc.to_numpy(segmentation.memberships()), xc.to_numpy(segmentation.labels)
    assert_close(actual[mask], expected, atol=1e-5)
    assert_close(expected[np.arange(mask.sum()), labels[mask]], expected.max(axis=1), atol=1e-5)
    assert not actual[~mask].any()
    assert (labels[~mask] == 3).all()


def test_smoothed_memberships_match_window_sums(backend):
    assert_smoothed_memberships_match_reference(
        backend, make_photo(20, 24), create_rng(1).random((20, 24)) < 0.9
    )


@pytest.mark.parametrize("dtype", ["u1", "f4"])
@pytest.mark.parametrize("shape", [(300, 400), (12, 20, 20)])
def test_smoothed_memberships_match_across_chunk_boundaries(shape, dtype):
    assert_smoothed_memberships_match_reference(
        np.asarray, make_noise_image(shape).astype(dtype), create_rng(1).random(shape) < 0.9
    )


@pytest.mark.parametrize("seed", range(20))
def test_smoothed_clusters_are_sorted_by_lightness(seed):
    image = create_rng(seed).random((20, 20))
    segmentation = xc.segment(image, 6, smooth=5)
    assert (np.diff(segmentation.palette[:, 0]) >= 0).all()
    assert_equal(segmentation.apply(image).labels, segmentation.labels)


def test_smoothing_reduces_label_errors_from_noise():
    clean_image = pytest.importorskip("skimage.data").camera()
    noisy_image = (
        np.clip(clean_image + create_rng(0).normal(0, 25, clean_image.shape), 0, 255)
        .round()
        .astype(np.uint8)
    )
    expected = xc.segment(clean_image, 3, method="fuzzy").labels
    error_rates = [
        (xc.segment(noisy_image, 3, method="fuzzy", smooth=window_width).labels != expected).mean()
        for window_width in (None, 5)
    ]
    assert error_rates[0] > 0.12
    assert error_rates[1] < 0.06


def test_cluster_emptied_by_postprocessing_keeps_its_color():
    image = np.zeros((9, 9), np.uint8)
    image[4, 4] = 162
    for options in {"smooth": 3}, {"min_size": 2}:
        segmentation = xc.segment(image, 2, **options)
        assert (segmentation.palette.tolist(), segmentation.shares.tolist()) == (
            [[2], [162]],
            [1, 0],
        )


def test_small_region_merges_into_largest_neighbor(backend):
    image = backend([[0, 0, 0, 100, 200, 200, 200, 200]], "u1")
    assert_equal(xc.segment(image, 3, min_size=3).labels == 0, [[1, 1, 1, 0, 0, 0, 0, 0]])


@pytest.mark.parametrize("shape", [(30, 40), (8, 10, 12)])
def test_spatial_adds_weighted_position_features(kernel_backend, shape):
    image = make_photo(shape[0], np.prod(shape[1:])).reshape(*shape, 3)
    colors = image.reshape(-1, 3).astype(float)
    positions = np.indices(shape).reshape(len(shape), -1).T / max(shape)
    X = np.c_[colors, 2.5 * np.sqrt(colors.var(axis=0).sum()) * positions]
    segmentation = xc.segment(kernel_backend(image), 4, spatial=2.5, tol=0)
    labels = xc.to_numpy(segmentation.labels).ravel()
    means = np.array([X[labels == i].mean(axis=0) for i in range(4)])
    assert is_same_partition(xc.nearest(X, means)[0], labels)
    assert segmentation.inertia == pytest.approx(((X - means[labels]) ** 2).sum(), rel=1e-4)
    assert_close(segmentation.centers, means[:, :3], atol=1e-3)


def test_spatial_separates_distant_regions_of_same_color(backend):
    image = np.zeros((4, 40), "f4")
    image[:, 18:22] = 1
    labels = xc.to_numpy(xc.segment(backend(image), 3, spatial=20, scale="standard").labels)
    assert len({labels[0, 0], labels[0, 20], labels[0, -1]}) == 3
