import pickle
import tracemalloc

import numpy as np
import pytest

import xpcluster as xc
from tests.support.reference import (
    assert_close,
    assert_equal,
    compute_memberships,
    compute_squared_distances,
    create_rng,
    is_same_partition,
    make_photo,
)
from xpcluster.image.spaces import SPACES, convert_to_space

Image = pytest.importorskip("PIL.Image")


def assert_consistent_with_pixels(segmentation, image, weights=None):
    """Assert that labels, inertia, palette and shares match values recomputed from the centers."""
    pixels = image.reshape(xc.to_numpy(segmentation.labels).size, -1)
    weights = np.ones(len(pixels)) if weights is None else weights.ravel()
    is_valid, labels = weights > 0, xc.to_numpy(segmentation.labels).ravel()
    squared_distances = compute_squared_distances(
        convert_to_space(pixels[is_valid], segmentation.space), segmentation.centers
    )
    assert_close(
        squared_distances[np.arange(is_valid.sum()), labels[is_valid]],
        squared_distances.min(axis=1),
        1e-3,
    )
    assert segmentation.inertia == pytest.approx(
        weights[is_valid] @ squared_distances.min(axis=1), rel=1e-5
    )
    assert_equal(segmentation.valid, is_valid.reshape(segmentation.labels.shape))
    assert np.all(labels[~is_valid] == segmentation.nodata_label)
    cluster_masks = [labels == i for i in range(segmentation.nodata_label)]
    means = [
        np.average(pixels[is_member], axis=0, weights=weights[is_member])
        for is_member in cluster_masks
    ]
    assert_close(segmentation.palette, means, atol=1e-5 if image.dtype.kind == "f" else 0.501)
    assert xc.to_numpy(segmentation.palette).dtype == image.dtype
    assert_close(
        segmentation.shares,
        [weights[is_member].sum() / weights.sum() for is_member in cluster_masks],
        1e-6,
    )


@pytest.mark.parametrize(("method", "space"), [("kmeans", "raw"), ("fuzzy", "lab")])
def test_segmentation_is_consistent_on_every_backend(backend, method, space):
    image, mask = make_photo(40, 50), create_rng(0).random((40, 50)) < 0.9
    segmentation = xc.segment(backend(image), 2, method=method, space=space, mask=mask)
    assert_consistent_with_pixels(segmentation, image, mask)
    arrays = [
        segmentation.labels,
        segmentation.palette,
        segmentation.centers,
        segmentation.shares,
        segmentation.valid,
    ]
    assert all(
        map(
            backend.owns_array,
            [*arrays, segmentation.mask(0), segmentation.render(), segmentation.memberships()],
        )
    )
    assert xc.to_numpy(segmentation.labels).dtype == (
        "int32" if "torch" in backend.library else "uint8"
    )


def test_fit_seeded_from_color_cells_matches_kmeans_inertia(backend):
    image = make_photo(200, 200)
    segmentation = xc.segment(backend(image), 2)
    assert_consistent_with_pixels(segmentation, image)
    assert segmentation.inertia == pytest.approx(
        xc.kmeans(image.reshape(-1, 3), 2).inertia, rel=1e-3
    )


@pytest.mark.parametrize("space", SPACES)
@pytest.mark.parametrize("method", ["kmeans", "fuzzy"])
def test_clusters_are_consistent_and_sorted_by_lightness(kernel_backend, method, space):
    image = make_photo(150, 170)
    segmentation = xc.segment(kernel_backend(image), 4, method=method, space=space)
    assert_consistent_with_pixels(segmentation, image)
    assert np.all(
        np.diff(convert_to_space(xc.to_numpy(segmentation.palette), "lightness")[:, 0]) >= 0
    )


def test_clustering_color_counts_matches_clustering_pixels(kernel_backend):
    sklearn_cluster = pytest.importorskip("sklearn.cluster")
    image = make_photo(200, 150)
    initial_centers = image[::50, 7].astype(float)
    segmentation = xc.segment(kernel_backend(image), 4, init=initial_centers, tol=0)
    expected = sklearn_cluster.KMeans(4, init=initial_centers, n_init=1, tol=0).fit(
        image.reshape(-1, 3).astype(float)
    )
    assert is_same_partition(segmentation.labels, expected.labels_)
    assert segmentation.inertia == pytest.approx(expected.inertia_, rel=1e-6)


def test_photo_inertia_matches_sklearn_with_ten_initializations(data_directory):
    sklearn_cluster = pytest.importorskip("sklearn.cluster")
    image = xc.read_image(data_directory / "photos" / "mountains.jpg").pixels
    packed_colors, counts = np.unique(
        image.reshape(-1, 3) @ np.int32([65536, 256, 1]), return_counts=True
    )
    colors = np.c_[packed_colors >> 16, (packed_colors >> 8) & 255, packed_colors & 255].astype(
        float
    )
    expected = sklearn_cluster.KMeans(16, n_init=10, random_state=0).fit(
        colors, sample_weight=counts
    )
    assert xc.segment(image, 16).inertia < 1.001 * expected.inertia_


def test_lab_matches_scikit_image(backend):
    skimage_color = pytest.importorskip("skimage.color")
    colors = np.r_[
        create_rng(0).integers(0, 256, (999, 3)), np.arange(256).repeat(3).reshape(-1, 3)
    ]
    expected = skimage_color.rgb2lab(colors / 255)
    for pixels in colors.astype("u1"), (257 * colors).astype("u2"), (colors / 255).astype("f4"):
        for space, channels in ("lab", [0, 1, 2]), ("ab", [1, 2]), ("lightness", [0]):
            assert_close(convert_to_space(backend(pixels), space), expected[:, channels], atol=3e-4)


def test_oklab_matches_reference_for_white_and_primaries():
    expected = [
        [1, 0, 0],
        [0.62796, 0.22486, 0.12585],
        [0.86644, -0.23389, 0.1795],
        [0.45201, -0.03246, -0.31153],
    ]
    assert_close(convert_to_space(np.r_[np.ones((1, 3)), np.eye(3)], "oklab"), expected, atol=1e-5)


@pytest.mark.parametrize(
    "image",
    [
        make_photo(30, 40, 1)[..., 0],
        make_photo(30, 40, 2),
        make_photo(30, 40, 6),
        make_photo(30, 40).astype("u2") * 257,
        make_photo(30, 40).astype("i2") - 100,
        make_photo(30, 40) / 255,
        make_photo(30, 40).reshape(5, 6, 40, 3),
        make_photo(300, 400)[::-2, ::2, ::-1],
    ],
    ids=lambda image: f"{image.shape}{image.dtype}",
)
def test_segment_supports_shapes_dtypes_and_strides(kernel_backend, image):
    segmentation = xc.segment(
        kernel_backend(image) if kernel_backend.library != "numpy" else image, 3
    )
    assert_consistent_with_pixels(segmentation, image)
    expected = xc.to_numpy(segmentation.palette)[xc.to_numpy(segmentation.labels)]
    assert_equal(segmentation.render(), expected.reshape(image.shape))


def test_channel_axis_selects_channel_dimension():
    image = make_photo(20, 30)
    channels_last, channels_first = (
        xc.segment(image, 3),
        xc.segment(image.transpose(2, 0, 1), 3, channel_axis=0),
    )
    assert_equal(channels_first.labels, channels_last.labels)
    assert_equal(channels_first.render(), channels_last.render().transpose(2, 0, 1))
    assert xc.segment(image, 3, channel_axis=None).labels.shape == (20, 30, 3)


@pytest.mark.parametrize("side_length", [1, 20, 200])
@pytest.mark.parametrize("color", [(255, 255, 255), (255, 0, 0)])
@pytest.mark.parametrize(("method", "space"), [("kmeans", "raw"), ("fuzzy", "lab")])
def test_constant_image_warns_and_has_one_cluster(
    kernel_backend, side_length, color, method, space
):
    image = np.full((side_length, side_length, 3), color, np.uint8)
    with pytest.warns(xc.ClusterWarning, match="only 1 distinct color") as caught_warnings:
        segmentation = xc.segment(kernel_backend(image), 5, method=method, space=space)
    assert len(caught_warnings) == 1
    assert_equal(segmentation.render(), image)
    assert (xc.to_numpy(segmentation.shares).tolist(), segmentation.inertia) == ([1], 0)


def test_labels_use_smallest_sufficient_dtype():
    image, mask = make_photo(40, 40), np.eye(40) == 0
    assert xc.segment(image, 256, refine=False).labels.dtype == np.uint8
    masked = xc.segment(image, 256, mask=mask, refine=False)
    assert (masked.labels.dtype, masked.labels[0, 0]) == (np.uint16, 256)


@pytest.mark.parametrize("has_mask", [False, True])
def test_alpha_is_used_as_pixel_weights(has_mask):
    image, alpha = make_photo(140, 140), create_rng(0).choice(np.uint8([0, 0, 60, 255]), (140, 140))
    image[alpha == 0] = 0
    mask = np.tri(140, dtype=bool) if has_mask else None
    segmentation = xc.segment(Image.fromarray(np.dstack([image, alpha])), 3, mask=mask)
    alpha = alpha * mask if has_mask else alpha
    assert_consistent_with_pixels(segmentation, image, alpha / 255)
    assert_equal(segmentation.render()[..., 3], alpha)


def test_fractional_mask_is_used_as_pixel_weights(kernel_backend):
    image, mask = make_photo(30, 30), create_rng(0).random((30, 30)).round(1)
    assert_consistent_with_pixels(xc.segment(kernel_backend(image), 3, mask=mask), image, mask)


def test_nonfinite_and_masked_pixels_are_excluded():
    image = make_photo(20, 20) / 255
    image[3, 4, 1], image[5, 5, 0] = np.nan, np.inf
    for array in image, np.ma.masked_invalid(image):
        assert_consistent_with_pixels(
            xc.segment(array, 3, space="lab"), image, np.isfinite(image).all(-1)
        )


@pytest.mark.parametrize(
    ("dtype", "nodata", "excluded_indices"),
    [
        ("u1", 0, [0, 1]),
        ("u1", (0, 0), [0]),
        ("u1", -9999, []),
        ("u1", 256, []),
        ("u1", 0.5, []),
        ("i2", np.int16(7), [1, 2]),
        ("f4", 7, [1, 2]),
        ("f4", np.nan, []),
    ],
)
def test_nodata_excludes_matching_pixels(backend, dtype, nodata, excluded_indices):
    image = backend([[[0, 0], [0, 7], [7, 9], [50, 60], [90, 90]]], dtype)
    is_valid = xc.to_numpy(xc.segment(image, 1, nodata=nodata).valid)
    assert np.flatnonzero(~is_valid).tolist() == excluded_indices


@pytest.mark.parametrize(
    ("pixel_value", "nodata_tag"),
    [(np.finfo("f4").min, -3.40282e38), (-3.402823e38, -3.402823e38), (-9999.9, -9999.9)],
)
def test_float_nodata_tolerates_decimal_rounding(pixel_value, nodata_tag):
    image = (make_photo(20, 20) / 255).astype("f4")
    image[:5, :, 1] = pixel_value
    segmentation = xc.segment(image, 3, nodata=nodata_tag, space="lab")
    assert_consistent_with_pixels(segmentation, image, image[..., 1] >= 0)


@pytest.mark.parametrize("mode", ["1", "L", "RGB", "RGBA"])
def test_mask_accepts_image_file(tmp_path, mode):
    expected = np.tri(20, dtype=bool)
    mask = Image.fromarray(expected).convert(mode)
    if mode == "RGBA":
        mask = Image.new("RGBA", (20, 20))
        mask.putalpha(Image.fromarray(expected))
    mask.save(tmp_path / "mask.png")
    assert_equal(xc.segment(make_photo(20, 20), 2, mask=tmp_path / "mask.png").valid, expected)


@pytest.mark.parametrize(("dtype", "nodata"), [("u1", 255), ("f4", np.nan), ("f4", -9999)])
def test_nodata_in_mask_file_excludes_pixels(tmp_path, dtype, nodata):
    tifffile = pytest.importorskip("tifffile")
    mask_values = np.array([[1, 1, 0, nodata]], dtype)
    # TIFF tag 42113 is GDAL_NODATA.
    tifffile.imwrite(tmp_path / "mask.tif", mask_values, extratags=[(42113, 2, 0, str(nodata))])
    assert_equal(
        xc.segment(make_photo(1, 4), 1, mask=tmp_path / "mask.tif").valid, mask_values == 1
    )


def test_channels_first_array_warns_about_channel_axis():
    with pytest.warns(xc.ClusterWarning, match="set channel_axis=0"):
        xc.segment(make_photo(40, 50).transpose(2, 0, 1), 2)


def test_standard_scale_keeps_a_channel_whose_squares_underflow():
    is_right_half = np.tile(np.arange(10) >= 5, (10, 1))
    image = np.stack([1e-170 * is_right_half, 1 + create_rng(0).random((10, 10))], axis=-1)
    labels = xc.segment(image, 2, scale="standard").labels
    assert_equal(labels == labels[0, -1], is_right_half)


def test_standard_scale_matches_sklearn_on_standardized_pixels(kernel_backend):
    sklearn_cluster = pytest.importorskip("sklearn.cluster")
    image, mask = make_photo(30, 40, 4) * np.array([1, 1e4, 1e-4, 0]) + 5, np.tri(30, 40, 9) > 0
    image[~mask] = 1e12
    X = image[mask]
    mean, std = X.mean(axis=0), np.r_[X.std(axis=0)[:3], 1]
    segmentation = xc.segment(
        kernel_backend(image), 3, scale="standard", mask=mask, init=X[::200][:3], tol=0
    )
    expected = sklearn_cluster.KMeans(3, init=(X[::200][:3] - mean) / std, n_init=1, tol=0).fit(
        (X - mean) / std
    )
    assert is_same_partition(xc.to_numpy(segmentation.labels)[mask], expected.labels_)
    assert segmentation.inertia == pytest.approx(expected.inertia_)
    assert_close(segmentation.centers, segmentation.palette)


@pytest.mark.parametrize("dtype", ["u2", "i2"])
def test_large_16_bit_grayscale_segmentation_is_consistent(kernel_backend, dtype):
    image = (make_photo(520, 520, 1).astype(int) * 250 + np.iinfo(dtype).min).astype(dtype)
    assert_consistent_with_pixels(xc.segment(kernel_backend(image), 3), image)


def test_multiband_image_is_not_copied():
    image = np.tile(make_photo(500, 500, 6).astype("u2"), (3, 3, 1))
    xc.segment(image[:400], 4)  # Compile the kernels before measuring.
    tracemalloc.start()
    xc.segment(image, 4)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 1.5 * image.nbytes


def test_cosine_rejects_zero_pixels_unless_excluded():
    image = make_photo(9, 9, 5)
    image[0] = 0
    assert xc.segment(image, 2, metric="cosine", nodata=0).valid.sum() == 72
    with pytest.raises(ValueError, match="exclude them with nodata"):
        xc.segment(image, 2, metric="cosine")


def test_memberships_match_fuzzy_formula_or_one_hot_labels():
    image, mask = make_photo(20, 30), np.tri(20, 30, dtype=bool)
    fuzzy_segmentation = xc.segment(image, 3, method="fuzzy", m=1.6, mask=mask)
    assert_close(
        fuzzy_segmentation.memberships()[mask],
        compute_memberships(image[mask], fuzzy_segmentation.centers, 1.6),
        atol=1e-5,
    )
    assert not fuzzy_segmentation.memberships()[~mask].any()
    kmeans_segmentation = xc.segment(image, 3, mask=mask)
    assert_equal(kmeans_segmentation.memberships(), np.eye(4)[kmeans_segmentation.labels][..., :3])
    assert_equal(kmeans_segmentation.mask(-1), kmeans_segmentation.labels == 2)


def test_empty_fuzzy_cluster_gets_nearest_pixel_color():
    image = np.uint8([[0, 10, 20, 200, 210, 220]])
    segmentation = xc.segment(image, 3, method="fuzzy", m=2, init=[[10], [110], [210]], max_iter=1)
    assert segmentation.shares.tolist() == [0.5, 0, 0.5]
    assert segmentation.palette[1, 0] in (20, 200)


def test_segmentation_is_picklable_and_has_short_repr():
    segmentation = xc.segment(make_photo(20, 20), 3)
    assert_equal(pickle.loads(pickle.dumps(segmentation)).render(), segmentation.render())
    assert len(repr(segmentation)) < 120


def test_small_image_allocates_no_color_table():
    image = make_photo(64, 64)
    xc.segment(image, 4)  # Compile the kernels before measuring.
    tracemalloc.start()
    xc.segment(image, 4)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 1e6


@pytest.mark.parametrize(
    ("arguments", "error_type", "message"),
    [
        ({"image": np.zeros(5)}, ValueError, r"shape \(5,\)"),
        ({"image": np.zeros((0, 5, 3))}, ValueError, r"shape \(0, 5, 3\)"),
        ({"image": np.zeros((4, 4, 6)), "space": "lab"}, ValueError, "the image has 6"),
        ({"image": np.full((4, 4, 3), 255.0), "space": "lab"}, ValueError, "floats from 0 to 1"),
        ({"image": np.eye(4), "space": "ab"}, ValueError, "needs 3 channels"),
        ({"space": "hsv"}, ValueError, "space must be one of"),
        ({"method": "best"}, ValueError, "method must be one of"),
        ({"m": 2}, TypeError, "no option 'm'"),
        ({"mask": np.ones((4, 5), bool)}, ValueError, r"mask must have shape \(4, 4\)"),
        ({"mask": 255 * np.eye(4)}, ValueError, "from 0 to 1"),
        ({"mask": np.zeros((4, 4), bool)}, ValueError, "no valid pixel"),
        ({"channel_axis": 3}, ValueError, "channel_axis is 3"),
        ({"nodata": (0, 0)}, ValueError, "nodata has 2 values, but the image has 3"),
        ({"nodata": "none"}, TypeError, "nodata must be"),
        ({"scale": "log"}, ValueError, "scale must be one of"),
        ({"spatial": -1}, ValueError, "spatial must be finite and not negative"),
        ({"smooth": 4}, ValueError, "smooth must be odd"),
        ({"min_size": 2.5}, TypeError, "min_size must be an integer"),
        ({"device": "gpu"}, ValueError, "device must be"),
    ],
)
def test_segment_rejects_invalid_arguments(arguments, error_type, message):
    with pytest.raises(error_type, match=message):
        xc.segment(**{"image": make_photo(4, 4), "k": 2, **arguments})


@pytest.mark.parametrize("dtype", ["u1", "i8", "f8"])
def test_blue_sorts_before_green_in_every_dtype(dtype):
    assert_equal(xc.segment(np.array([[[0, 0, 255], [0, 200, 0]]], dtype), 2).labels, [[0, 1]])


def test_palette_does_not_overflow_int64():
    assert_close(xc.segment(np.array([[0, 2**63 - 1]]), 2).palette, [[0], [2**63 - 1]])


def test_floats_just_outside_unit_range_are_accepted(tmp_path):
    image = np.array([[[-1e-7] * 3, [1 + 1e-7] * 3]])
    segmentation = xc.segment(image, 2, space="oklab")
    assert_close(segmentation.centers[:, 0], [0, 1], atol=1e-6)
    segmentation.save(tmp_path / "a.png")
    assert_equal(xc.read_image(tmp_path / "a.png").pixels, [[[0] * 3, [255] * 3]])
