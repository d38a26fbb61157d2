import gc
import json
import subprocess
import sys
import weakref
from pathlib import Path

import numpy as np
import pytest

import xpcluster as xc
from tests.support.reference import assert_close, assert_equal, create_rng, make_photo
from xpcluster.image import fit_model

GOLDEN_DIRECTORY = Path(__file__).parents[1] / "models"
SEGMENT_OPTIONS = [
    {},
    {"space": "lab", "method": "fuzzy", "smooth": 3},
    {"scale": "standard", "spatial": 0.7, "min_size": 20, "smooth": 5},
    {"metric": "mahalanobis", "nodata": 200},
    {"metric": "cosine", "nodata": (1, 2, 3)},
    {"metric": "manhattan", "space": "ab"},
    {"metric": "gustafson-kessel", "method": "fuzzy", "space": "oklab"},
    {"method": "gmm", "smooth": 3},
    {"method": "gmm", "covariance": "spherical", "space": "lab", "spatial": 1},
]


@pytest.mark.parametrize("dtype", ["u1", "f8"])
@pytest.mark.parametrize("options", SEGMENT_OPTIONS, ids=str)
def test_loaded_model_reproduces_segmentation(tmp_path, options, dtype):
    image, mask = make_photo(50, 60), np.tri(50, 60, 30) > 0
    image = image / 255 if dtype == "f8" else image
    expected = xc.segment(image, 4, mask=mask, **options)
    expected.model.save(tmp_path / "model.json")
    actual = xc.load_model(tmp_path / "model.json").apply(image, mask=mask)
    for attribute in "labels", "palette", "centers", "shares", "inertia", "method", "space":
        assert_equal(getattr(actual, attribute), getattr(expected, attribute))
    assert_equal(actual.memberships(), expected.memberships())


def test_model_file_has_expected_keys(tmp_path):
    def save_and_parse_model(**options):
        xc.segment(make_photo(20, 20), 2, **options).model.save(tmp_path / "model.json")
        return json.loads((tmp_path / "model.json").read_text())

    document = save_and_parse_model(method="gmm", scale="standard")
    assert " ".join(document) == (
        "format version method m converged metric whitening shapes mixture space scaling spatial "
        "position_weight smooth min_size nodata channel_axis center_type centers pixel_type palette"
    )
    assert list(document["mixture"]) == ["covariance", "proportions", "factors"]
    assert list(document["scaling"]) == ["offsets", "scales"]
    assert list(save_and_parse_model(metric="mahalanobis")["whitening"]) == ["origin", "matrix"]


def test_saved_model_reproduces_labels_in_another_process(tmp_path):
    image = make_photo(200, 300).transpose(2, 0, 1)
    segmentation = xc.segment(image, 5, channel_axis=0, **SEGMENT_OPTIONS[2])
    segmentation.model.save(tmp_path / "model.json")
    np.save(tmp_path / "image.npy", image)
    code = (
        "import xpcluster as xc; "
        "xc.load_model('model.json').apply('image.npy').save_labels('labels.npy')"
    )
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)
    assert_equal(np.load(tmp_path / "labels.npy"), segmentation.labels)


@pytest.mark.parametrize(
    "golden_path", sorted(GOLDEN_DIRECTORY.glob("*.json")), ids=lambda path: path.stem
)
def test_every_format_version_loads_and_saves_without_loss(golden_path, tmp_path):
    """Never regenerate the golden files: they represent files saved by earlier releases."""
    model, arrays = xc.load_model(golden_path), np.load(golden_path.with_suffix(".npz"))
    assert_equal(model.apply(arrays["image"]).labels, arrays["labels"])
    model.save(tmp_path / "saved.json")
    saved_document, golden_document = (
        json.loads(path.read_text()) for path in (tmp_path / "saved.json", golden_path)
    )
    assert saved_document == {"mixture": None} | golden_document | {"version": 2}


def test_apply_assigns_new_pixels_to_nearest_centers(backend):
    segmentation, new_image = xc.segment(make_photo(30, 30), 4), make_photo(20, 25, seed=1)
    actual = segmentation.apply(backend(new_image))
    expected_labels, distances = xc.nearest(new_image.reshape(-1, 3), segmentation.centers)
    assert_equal(actual.labels, expected_labels.reshape(20, 25))
    assert_equal(actual.render(), segmentation.palette[expected_labels].reshape(new_image.shape))
    assert_close(actual.shares, np.bincount(expected_labels, minlength=4) / 500, 1e-6)
    assert actual.inertia == pytest.approx((distances**2).sum(), rel=1e-5)
    assert all(map(backend.owns_array, (actual.labels, actual.palette, actual.centers)))


def test_apply_accepts_other_dtypes_and_grayscale():
    image = make_photo(20, 20)
    lab_segmentation = xc.segment(image, 3, space="lab")
    assert_equal(lab_segmentation.apply(image / 255).labels, lab_segmentation.labels)
    assert_equal(
        lab_segmentation.apply(image[..., 0]).labels,
        lab_segmentation.apply(image[..., [0, 0, 0]]).labels,
    )
    raw_segmentation = xc.segment(image, 3)
    assert_equal(raw_segmentation.apply(image.astype("f4")).labels, raw_segmentation.labels)


@pytest.mark.parametrize(
    ("transform", "message"),
    [
        (lambda image: image[..., :2], "for 3 channels, but the image has 2"),
        (lambda image: image / 255, "float64 values up to 0.9"),
        (lambda image: image * np.uint16(257), "uint16 values up to"),
        (lambda image: image[None], "pixel coordinates on 2 spatial axes"),
    ],
)
def test_apply_rejects_incompatible_image(transform, message):
    image = make_photo(20, 20)
    with pytest.raises(ValueError, match=message):
        xc.segment(image, 3, spatial=1).apply(transform(image))


def test_model_keeps_no_reference_to_image():
    image = create_rng(0).random((30, 30, 3))
    image_reference, model = weakref.ref(image), xc.segment(image, 2, metric="mahalanobis").model
    del image
    gc.collect()
    assert (image_reference(), model.k) == (None, 2)


@pytest.mark.parametrize("dtype", ["u1", "u2"])
def test_fit_model_matches_segmenting_stacked_images(kernel_backend, dtype, monkeypatch):
    monkeypatch.setattr(fit_model, "_MAX_UNMERGED_COLORS", 1000)
    images = [make_photo(30, 30, seed=seed).astype(dtype) for seed in range(5)]
    options = {"init": images[0][::8, 0], "tol": 0, "nodata": 200}
    model = xc.fit_model(map(kernel_backend, images), 4, **options)
    expected = xc.segment(np.vstack(images), 4, **options)
    assert_close(model.centers, expected.centers, 1e-6)
    assert_equal(model.palette, expected.palette)


def test_fit_model_accepts_grayscale_and_fully_masked_images():
    color_image, gray_image = make_photo(20, 20), make_photo(20, 20, 1, seed=1)
    masked_image = np.ma.masked_all((20, 20, 3), np.uint8)
    options = {"init": color_image[::8, 0], "method": "fuzzy", "m": 2}
    model = xc.fit_model([gray_image, masked_image, color_image, gray_image], 3, **options)
    expected = xc.segment(
        np.vstack([color_image, *[gray_image.repeat(3, axis=2)] * 2]), 3, **options
    )
    assert_close(model.centers, expected.centers, 1e-5)
    assert_equal(model.apply(gray_image[..., 0]).render(), expected.render()[-20:])
    masked_segmentation = model.apply(masked_image)
    assert (masked_segmentation.labels == 3).all()
    assert not any(
        array.any()
        for array in (
            masked_segmentation.shares,
            masked_segmentation.memberships(),
            masked_segmentation.render(),
        )
    )


def test_fit_model_rejects_mismatched_channel_counts():
    with pytest.raises(ValueError, match="this has 2 x uint8, and the first 3 x uint8"):
        xc.fit_model([make_photo(9, 9), make_photo(9, 9, 2)], 2)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"format": "other"}, "not a model that xpcluster saved"),
        ({"version": 99}, "format version 99"),
        ({"centers": [[1, 2, 3]]}, r"centers cannot have shape \(1, 3\)"),
        ({"centers": [[1], [2]]}, "centers cannot have 1 columns"),
        ({"centers": [[1, 2, 1e39]] * 2}, "must hold finite numbers"),
        ({"palette": [[0, 0, 256]] * 2}, "damaged model"),
        ({"method": "fuzzy"}, "m must be a number"),
        ({"metric": "mahalanobis"}, "damaged model"),
        ({"scaling": {}}, "it has no 'offsets'"),
        ({"smooth": 2}, "smooth must be odd"),
    ],
)
def test_load_model_rejects_invalid_file(tmp_path, overrides, message):
    path = tmp_path / "model.json"
    xc.segment(make_photo(9, 9), 2).model.save(path)
    path.write_text(json.dumps(json.loads(path.read_text()) | overrides))
    with pytest.raises(ValueError, match=message):
        xc.load_model(path)
