import numpy as np
import pytest

import xpcluster as xc
from tests.support.reference import assert_close, assert_equal, create_rng, make_photo

Image = pytest.importorskip("PIL.Image")
tifffile = pytest.importorskip("tifffile")


@pytest.mark.parametrize(
    ("filename", "k", "mode"),
    [("a.png", 5, "P"), ("a.PNG", 257, "RGB"), ("a.webp", 5, "RGB"), ("a.tif", 5, "RGB")],
)
def test_save_is_lossless(tmp_path, filename, k, mode):
    segmentation = xc.segment(make_photo(30, 40), k, refine=False)
    segmentation.save(tmp_path / filename)
    saved = Image.open(tmp_path / filename)
    assert saved.mode == mode
    assert_equal(np.asarray(saved.convert("RGB")), segmentation.render())
    segmentation.save_labels(tmp_path / "labels.png")
    assert_equal(np.asarray(Image.open(tmp_path / "labels.png")), segmentation.labels)


@pytest.mark.parametrize(("mask", "mode"), [(np.tri(20) > 0, "P"), (np.tri(20) * 0.4, "RGBA")])
def test_save_keeps_transparency(tmp_path, mask, mode):
    segmentation = xc.segment(make_photo(20, 20), 4, mask=mask)
    segmentation.save(tmp_path / "a.png")
    saved = Image.open(tmp_path / "a.png")
    assert saved.mode == mode
    assert_equal(np.asarray(saved.convert("RGBA")), segmentation.render())
    with pytest.raises(ValueError, match="JPEG has no transparency"):
        segmentation.save(tmp_path / "a.jpg")


def test_save_scales_floats_for_png_and_needs_npy_for_four_channels(tmp_path):
    xc.segment(np.array([[0.0, 0.2, 1.0]]), 3).save(tmp_path / "a.png")
    assert_equal(np.asarray(Image.open(tmp_path / "a.png").convert("L")), [[0, 51, 255]])
    segmentation = xc.segment(make_photo(9, 9, 4), 2)
    with pytest.raises(ValueError, match="4 channels"):
        segmentation.save(tmp_path / "b.png")
    segmentation.save(tmp_path / "b.npy")
    assert_equal(np.load(tmp_path / "b.npy"), segmentation.render())


@pytest.mark.parametrize("error", [OSError(28, "No space left on device"), KeyboardInterrupt()])
def test_failed_save_preserves_existing_file(tmp_path, monkeypatch, error):
    def write_partially_and_raise(self, file, *args, **options):
        file.write(b"partial")
        raise error

    (tmp_path / "a.png").write_text("old")
    monkeypatch.setattr(Image.Image, "save", write_partially_and_raise)
    with pytest.raises(type(error)):
        xc.segment(make_photo(9, 9), 2).save(tmp_path / "a.png")
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


def test_save_rejects_image_exceeding_webp_size_limit(tmp_path):
    with pytest.raises(ValueError, match="16383 pixels a side"):
        xc.segment(make_photo(1, 20_000), 2).save(tmp_path / "a.webp")


@pytest.mark.parametrize("dtype", ["u1", "u2", "i2", "f4", "bool"])
@pytest.mark.parametrize(
    "shape", [(9, 8), (9, 8, 2), (9, 8, 3), (9, 8, 4), (3, 9, 8, 1), (4, 9, 8, 3)]
)
@pytest.mark.parametrize("has_mask", [False, True])
def test_tiff_round_trips_every_shape_and_dtype(tmp_path, shape, dtype, has_mask):
    image = create_rng(0).integers(0, 2 if dtype == "bool" else 200, shape).astype(dtype)
    spatial_shape = shape if len(shape) == 2 else shape[:-1]
    segmentation = xc.segment(
        image, 2, mask=create_rng(1).random(spatial_shape) < 0.8 if has_mask else None
    )
    segmentation.save(tmp_path / "a.tif")
    segmentation.save_labels(tmp_path / "labels.tif")
    saved, labels = xc.read_image(tmp_path / "a.tif"), xc.read_image(tmp_path / "labels.tif")
    expected = segmentation.palette[segmentation.labels[segmentation.valid]] * (
        255 if dtype == "bool" else 1
    )
    assert_equal(saved.pixels.reshape(*spatial_shape, -1)[segmentation.valid], expected)
    assert_equal(saved.alpha > 0 if has_mask else saved.alpha is None, segmentation.valid)
    assert_equal(labels.pixels.reshape(spatial_shape), segmentation.labels)
    assert labels.nodata == (2 if has_mask else None)


@pytest.mark.parametrize("stem", ["landsat8_B2-B7_stack", "RGB.byte", "rgb16", "rgbn_suba"])
def test_outputs_preserve_georeferencing_and_nodata(data_directory, tmp_path, stem):
    if stem in ("rgb16", "rgbn_suba"):  # These files are LZW-compressed.
        pytest.importorskip("imagecodecs")
    input_path = data_directory / "satellite" / f"{stem}.tif"
    segmentation = xc.segment(input_path, 3, method="fuzzy", m=2)
    segmentation.save(tmp_path / "rendered.tif")
    segmentation.save_labels(tmp_path / "labels.tif")
    segmentation.save_masks(tmp_path)
    segmentation.save_memberships(tmp_path)
    with tifffile.TiffFile(input_path) as original:
        expected = original.geotiff_metadata
    assert len(list(tmp_path.iterdir())) == 8
    for file in tmp_path.iterdir():
        with tifffile.TiffFile(file) as written:
            assert written.geotiff_metadata == expected
            nodata = float(written.pages[0].tags.valueof("GDAL_NODATA", "inf"))
            values = np.atleast_3d(written.asarray())
        assert_equal(((values != nodata) & ~np.isnan(values)).all(axis=2), segmentation.valid)


def test_non_ascii_georeferencing_text_is_preserved(tmp_path):
    # The value of TIFF tag 34737, GeoAsciiParams.
    citation = "Réseau géodésique|\0".encode()
    tifffile.imwrite(
        tmp_path / "a.tif", make_photo(9, 9), extratags=[(34737, 2, len(citation), citation)]
    )
    xc.segment(tmp_path / "a.tif", 2).save_labels(tmp_path / "b.tif")
    assert citation in (tmp_path / "b.tif").read_bytes()


def test_masks_and_memberships_are_saved_per_cluster(tmp_path):
    segmentation = xc.segment(make_photo(20, 30), 3, method="fuzzy")
    mask_paths, membership_paths = (
        segmentation.save_masks(tmp_path / "new"),
        segmentation.save_memberships(tmp_path / "new"),
    )
    assert [mask_paths[2].name, membership_paths[0].name] == ["mask-2.png", "membership-0.png"]
    for i in range(3):
        assert_equal(np.asarray(Image.open(mask_paths[i])), 255 * (segmentation.labels == i))
        assert_close(
            np.asarray(Image.open(membership_paths[i])),
            255 * segmentation.memberships()[..., i],
            atol=0.501,
        )
    with pytest.warns(xc.ClusterWarning, match="mask-2.png and any later maps are stale"):
        xc.segment(make_photo(20, 30), 2).save_masks(tmp_path / "new")


def test_save_rejects_overwriting_input(tmp_path):
    Image.fromarray(make_photo(9, 9)).save(tmp_path / "mask-1.png")
    (tmp_path / "link.png").symlink_to(tmp_path / "mask-1.png")
    segmentation = xc.segment(tmp_path / "mask-1.png", 2)
    for save, filename in (
        (segmentation.save, "link.png"),
        (segmentation.save_labels, "mask-1.png"),
        (segmentation.save_masks, ""),
    ):
        with pytest.raises(ValueError, match="the input image that was segmented"):
            save(tmp_path / filename)
    for image, mask in (
        (Image.open(tmp_path / "link.png"), None),
        (np.eye(9), tmp_path / "link.png"),
    ):
        with pytest.raises(ValueError, match="the input image that was segmented, or its mask"):
            xc.segment(image, 2, mask=mask).save_masks(tmp_path)
    with pytest.raises(ValueError, match="a model is not an image"):
        segmentation.model.save(tmp_path / "mask-1.png")
    assert len(list(tmp_path.iterdir())) == 2


@pytest.mark.parametrize("shape", [(30, 40), (30, 40, 3), (30, 40, 6), (5, 30, 40, 3)])
def test_segmentation_plot_shows_image_rendering_and_shares(shape):
    pyplot = pytest.importorskip("matplotlib.pyplot")
    image = create_rng(0).integers(1, 256, shape, dtype="u1")
    image[..., :5, :] = 0
    segmentation = xc.segment(image, 3, nodata=0)
    image_axes, rendered_axes, share_axes = xc.plot.segmentation(segmentation).axes
    pyplot.close("all")
    assert_close([bar.get_width() for bar in share_axes.patches], segmentation.shares)
    assert_equal(
        rendered_axes.images[0].get_array()[..., 3],
        segmentation.valid[2] if len(shape) == 4 else segmentation.valid,
    )
    if shape == (30, 40, 3):
        assert_close(image_axes.images[0].get_array()[..., :3], image / 255)
        assert_close(rendered_axes.images[0].get_array(), segmentation.render() / 255)
