import io
import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageCms, ImageOps

import xpcluster as xc
from tests.support.reference import assert_close, assert_equal, create_rng, make_photo

tifffile = pytest.importorskip("tifffile")


def test_pngsuite_matches_expected_rgba(data_directory, caplog):
    pytest.importorskip("imagecodecs")
    directory = data_directory / "formats" / "pngsuite"
    files = sorted(directory.glob("*.png"))
    expected = np.load(directory / "expected_rgba8.npz")
    assert len(files) == 161
    for file in files:
        image, rgba = xc.read_image(file), expected[file.stem].astype(float)
        scale_to_uint8 = 255 / np.iinfo(image.pixels.dtype).max
        is_visible = rgba[..., 3] > 0
        pixels = np.broadcast_to(np.atleast_3d(image.pixels), rgba[..., :3].shape) * scale_to_uint8
        alpha = 255 if image.alpha is None else image.alpha * scale_to_uint8
        assert np.abs(pixels - rgba[..., :3])[is_visible].max() <= 1, file.name
        assert np.abs(alpha - rgba[..., 3]).max() <= 1, file.name
    assert not caplog.records


@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation_is_applied(tmp_path, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation  # The Orientation tag.
    Image.fromarray(make_photo(16, 24)).save(tmp_path / "a.jpg", exif=exif)
    expected = ImageOps.exif_transpose(Image.open(tmp_path / "a.jpg"))
    assert_equal(xc.read_image(tmp_path / "a.jpg").pixels, np.asarray(expected))


def test_cmyk_and_icc_profiles_are_converted_to_srgb(data_directory, tmp_path):
    Image.new("CMYK", (8, 8), (0, 255, 255, 0)).save(tmp_path / "red.jpg")
    assert_close(xc.read_image(tmp_path / "red.jpg").pixels[0, 0], [255, 0, 0], atol=2)
    adobe_rgb_profile = Image.open(data_directory / "formats/various/rocket.jpg").info[
        "icc_profile"
    ]
    Image.new("RGB", (8, 8), (219, 0, 0)).save(tmp_path / "red.png", icc_profile=adobe_rgb_profile)
    assert_close(xc.read_image(tmp_path / "red.png").pixels[0, 0], [255, 0, 0], atol=2)


@pytest.mark.parametrize("channel_shape", [(), (3,)])
def test_16_bit_png_round_trips(tmp_path, channel_shape):
    imagecodecs = pytest.importorskip("imagecodecs")
    values = np.uint16([[1000, 20000, 40000, 65535]])
    stored_pixels = np.dstack([values, values // 2, values // 3]) if channel_shape else values
    (tmp_path / "16-bit.png").write_bytes(imagecodecs.png_encode(stored_pixels))
    segmentation = xc.segment(tmp_path / "16-bit.png", 4)
    assert_equal(segmentation.palette, stored_pixels.reshape(4, -1))
    segmentation.save(tmp_path / "out.png")
    assert_equal(imagecodecs.png_decode((tmp_path / "out.png").read_bytes()), stored_pixels)
    with pytest.raises(ValueError, match="16-bit"):
        segmentation.save(tmp_path / "out.jpg")


def test_max_pixels_replaces_pillow_limit_for_png(tmp_path, monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 10)
    file = tmp_path / "a.png"
    Image.new("L", (30, 30)).save(file)
    assert xc.read_image(file).pixels.shape == (30, 30)
    content = bytearray(file.read_bytes())
    # Overwrite the width and height in the IHDR chunk, and then its checksum.
    content[16:24] = struct.pack(">II", 60_000, 60_000)
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    file.write_bytes(content)
    with pytest.raises(ValueError, match=r"too large: .* the limit is 1,073,741,824 pixels"):
        xc.read_image(file)


@pytest.mark.parametrize(("suffix", "dtype"), [("jpg", "u1"), ("png", "u1"), ("png", "u2")])
def test_truncated_jpeg_and_png_raise(tmp_path, suffix, dtype):
    file = tmp_path / f"a.{suffix}"
    Image.fromarray(create_rng(0).integers(0, 256, (60, 60)).astype(dtype)).save(file)
    if dtype == "u2":
        pytest.importorskip("imagecodecs")
    content = file.read_bytes()
    for length in 4, 20, 40, 300, len(content) // 2, len(content) - 50:
        file.write_bytes(content[:length])
        with pytest.raises(ValueError, match="damaged or truncated"):
            xc.read_image(file)


def test_png_without_pixel_data_raises(tmp_path):
    file = tmp_path / "a.png"
    Image.new("L", (3, 3)).save(file)
    # Keep only the signature, the IHDR chunk and the IEND chunk.
    file.write_bytes(file.read_bytes()[:33] + file.read_bytes()[-12:])
    with pytest.raises(ValueError, match="damaged or truncated"):
        xc.read_image(file)


def test_16_bit_pillow_image_preserves_transparency(tmp_path):
    Image.fromarray(np.uint16([[7, 500, 9000]])).save(tmp_path / "a.png", transparency=500)
    assert_equal(xc.segment(Image.open(tmp_path / "a.png"), 2).valid, [[True, False, True]])


def test_pillow_limit_is_overridden_and_restored(tmp_path, monkeypatch):
    for suffix in "jpg", "webp", "gif", "bmp":
        Image.new("RGB", (30, 20)).save(tmp_path / f"a.{suffix}")
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 10)
    assert {xc.read_image(file).pixels.shape[:2] for file in tmp_path.iterdir()} == {(20, 30)}
    assert Image.MAX_IMAGE_PIXELS == 10


def test_real_exif_files_decode_to_same_orientation(data_directory):
    expected, *others = (
        xc.read_image(file).pixels for file in sorted(data_directory.glob("formats/exif/*.jpg"))
    )
    assert [np.abs(actual - expected.astype(int)).mean() < 5 for actual in others] == [True, True]


@pytest.mark.filterwarnings("ignore::xpcluster.ClusterWarning")
def test_real_files_match_pillow(data_directory):
    files = [file for file in (data_directory / "formats/various").iterdir() if file.suffix]
    assert len(files) == 13
    for file in files:
        image, expected = xc.read_image(file), Image.open(file)
        assert xc.segment(file, 2).labels.shape == (expected.height, expected.width)
        if image.pixels.ndim == 2:
            assert_equal(image.pixels, np.asarray(expected))
            continue
        if profile := expected.info.get("icc_profile"):
            srgb = ImageCms.createProfile("sRGB")
            mode = "RGBA" if expected.mode == "RGBA" else "RGB"
            expected = ImageCms.profileToProfile(
                expected, io.BytesIO(profile), srgb, outputMode=mode
            )
        rgba = np.asarray(expected.convert("RGBA"))
        scale_to_uint8 = 255 / np.iinfo(image.pixels.dtype).max
        assert np.abs(image.pixels * scale_to_uint8 - rgba[..., :3]).max() <= 1.5, file.name
        assert_equal(rgba[..., 3], 255 if image.alpha is None else image.alpha)


@pytest.mark.parametrize(
    ("name", "n_bands", "dtype", "nodata"),
    [
        ("landsat8_B2-B7_stack", 6, "u2", 0),
        ("RGB.byte", 3, "u1", 0),
        ("rgb16", 3, "u2", None),
        ("rgbn_suba", 4, "u1", 0),
        ("rgbn_subb", 4, "u1", 0),
    ],
)
def test_satellite_scenes_preserve_bands_dtype_and_nodata(
    data_directory, name, n_bands, dtype, nodata
):
    file = data_directory / "satellite" / f"{name}.tif"
    image, stored_pixels = xc.read_image(file), tifffile.imread(file)
    assert (image.pixels.shape[2], image.pixels.dtype) == (n_bands, dtype)
    assert (image.alpha, image.nodata) == (None, nodata)
    assert_equal(image.pixels, stored_pixels)
    assert_equal(xc.segment(file, 4).valid, (stored_pixels != nodata).all(axis=2))


def test_nodata_pixels_are_excluded_from_fit(data_directory):
    file = data_directory / "satellite/landsat8_B2-B7_stack.tif"
    segmentation = xc.segment(file, 6)
    assert np.count_nonzero(segmentation.labels == segmentation.nodata_label) == 19_952
    assert segmentation.palette.min() > 4000
    assert xc.segment(file, 6, nodata=None).palette.min() < 100


GRAY, RGB = make_photo(40, 36, 1)[..., 0], make_photo(40, 36)
MULTIBAND = make_photo(40, 36, 5).astype("i2") - 99


@pytest.mark.parametrize(
    ("stored_pixels", "options", "expected"),
    [
        (255 - GRAY, {"photometric": "miniswhite"}, GRAY),
        (GRAY > 99, {"photometric": "minisblack"}, 255 * (GRAY > 99)),
        (
            GRAY,
            {"colormap": 257 * np.uint16([range(256)] * 3)[:, ::-1]},
            np.dstack([255 - GRAY] * 3),
        ),
        (np.dstack([255 - RGB, 0 * GRAY]), {"photometric": "separated"}, RGB),
        (RGB.transpose(2, 0, 1), {"photometric": "rgb", "planarconfig": "separate"}, RGB),
        (np.rot90(RGB), {"extratags": [(274, 3, 1, 6)]}, RGB),  # The Orientation tag.
        (RGB / 255, {"photometric": "rgb", "byteorder": ">", "bigtiff": True}, RGB / 255),
        (MULTIBAND, {"planarconfig": "contig", "tile": (16, 16)}, MULTIBAND),
        (MULTIBAND, {}, MULTIBAND),
        (MULTIBAND.transpose(2, 0, 1), {"imagej": True, "metadata": {"axes": "CYX"}}, MULTIBAND),
        (MULTIBAND.transpose(2, 0, 1), {"ome": True, "metadata": {"axes": "CYX"}}, MULTIBAND),
        (MULTIBAND.transpose(2, 0, 1), {}, MULTIBAND.transpose(2, 0, 1)[..., None]),
        (np.stack([RGB, RGB[::-1]]), {"metadata": None}, np.stack([RGB, RGB[::-1]])),
    ],
)
def test_tiff_tags_determine_pixel_values_and_axes(tmp_path, stored_pixels, options, expected):
    tifffile.imwrite(tmp_path / "a.tif", stored_pixels, **options)
    image = xc.read_image(tmp_path / "a.tif")
    assert (image.pixels.shape, image.alpha) == (expected.shape, None)
    assert_equal(image.pixels, expected)


@pytest.mark.parametrize(
    ("mode", "compression"), [("YCbCr", "raw"), ("YCbCr", "jpeg"), ("LAB", "raw")]
)
def test_ycbcr_and_lab_tiffs_are_converted_to_rgb(tmp_path, mode, compression):
    Image.new("RGB", (16, 16), (200, 60, 30)).convert(mode).save(
        tmp_path / "a.tif", compression=compression
    )
    assert_close(xc.read_image(tmp_path / "a.tif").pixels[8, 8], [200, 60, 30], atol=3)


def test_extrasamples_tag_determines_whether_fourth_band_is_alpha(tmp_path):
    actual = {}
    for sample_type in "unspecified", "unassalpha", "assocalpha":
        tifffile.imwrite(
            tmp_path / "a.tif",
            np.uint8([[[10, 20, 30, 51]]]),
            photometric="rgb",
            extrasamples=[sample_type],
        )
        image = xc.read_image(tmp_path / "a.tif")
        actual[sample_type] = image.pixels.ravel().tolist(), image.alpha and image.alpha.item()
    assert list(actual.values()) == [
        ([10, 20, 30, 51], None),
        ([10, 20, 30], 51),
        ([50, 100, 150], 51),
    ]


def test_tiff_pages_are_read_as_volume_overview_or_mask(tmp_path):
    with tifffile.TiffWriter(tmp_path / "volume.tif") as tiff:
        for page in GRAY, 255 - GRAY, GRAY:
            tiff.write(page)
    assert xc.segment(tmp_path / "volume.tif", 2).labels.shape == (3, 40, 36)
    assert xc.segment(tmp_path / "volume.tif", 2, channel_axis=0).palette.shape == (2, 3)
    with tifffile.TiffWriter(tmp_path / "masked.tif") as tiff:
        tiff.write(RGB, metadata=None)
        tiff.write(GRAY > 99, photometric="mask", subfiletype=4, metadata=None)
        tiff.write(RGB[::2, ::2], subfiletype=1, metadata=None)
    assert_equal(xc.segment(tmp_path / "masked.tif", 2).valid, GRAY > 99)


@pytest.mark.parametrize("suffix", ["gif", "png", "webp", "tif"])
def test_multi_image_file_returns_first_image_and_warns(tmp_path, suffix):
    second_frame = Image.new("RGB", (5, 5) if suffix == "tif" else (8, 8), "blue")
    file = tmp_path / f"a.{suffix}"
    Image.new("RGB", (8, 8), "red").save(
        file, save_all=True, append_images=[second_frame], lossless=True
    )
    with pytest.warns(xc.ClusterWarning, match="contains 2 images; only the first"):
        assert_equal(xc.read_image(file).pixels, np.full((8, 8, 3), [255, 0, 0]))


@pytest.mark.parametrize(("axes", "n_series"), [("CYX", 2), ("TZCYX", 1)])
def test_ome_series_and_time_points_are_separate_images(tmp_path, axes, n_series):
    stored_pixels = create_rng(0).integers(0, 99, (2, 4, 3, 9, 8)[-len(axes) :], dtype="u1")
    with tifffile.TiffWriter(tmp_path / "a.tif", ome=True) as tiff:
        for _ in range(n_series):
            tiff.write(stored_pixels, photometric="minisblack", metadata={"axes": axes})
    with pytest.warns(xc.ClusterWarning, match="contains 2 images"):
        pixels = xc.read_image(tmp_path / "a.tif").pixels
    assert_equal(pixels, np.moveaxis(stored_pixels if n_series > 1 else stored_pixels[0], -3, -1))


def test_lerc_masks_are_restored_as_nan(tmp_path):
    imagecodecs = pytest.importorskip("imagecodecs")
    image = create_rng(0).random((32, 16), "f4")
    image[3:20, 5:9] = np.nan
    tiles = (
        imagecodecs.lerc_encode(np.nan_to_num(tile), masks=~np.isnan(tile))
        for tile in np.split(image, 2)
    )
    tifffile.imwrite(
        tmp_path / "a.tif", tiles, shape=image.shape, dtype="f4", tile=(16, 16), compression="lerc"
    )
    assert_equal(xc.read_image(tmp_path / "a.tif").pixels, image)


def test_tiff_sidecar_mask_is_applied(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", RGB)
    tifffile.imwrite(tmp_path / "a.tif.msk", np.uint8(255) * (GRAY > 99))
    assert_equal(xc.segment(tmp_path / "a.tif", 2).valid, GRAY > 99)


def test_icc_profile_is_applied_to_16_bit_tiff(data_directory, tmp_path):
    adobe_rgb_profile = Image.open(data_directory / "formats/various/rocket.jpg").info[
        "icc_profile"
    ]
    tifffile.imwrite(
        tmp_path / "a.tif",
        np.full((4, 4, 3), [219 * 257, 0, 0], "u2"),
        iccprofile=adobe_rgb_profile,
    )
    assert_close(xc.read_image(tmp_path / "a.tif").pixels[0, 0], [65535, 0, 0], atol=300)


def test_npy_supports_channel_axis_and_rejects_object_arrays(tmp_path):
    np.save(tmp_path / "a.npy", MULTIBAND.transpose(2, 0, 1).astype(">f4"))
    assert_equal(
        xc.segment(tmp_path / "a.npy", 3, channel_axis=0).labels, xc.segment(MULTIBAND, 3).labels
    )
    np.save(tmp_path / "a.npy", np.array([[{}]]))
    with pytest.raises(ValueError, match="Python objects"):
        xc.read_image(tmp_path / "a.npy")


@pytest.mark.parametrize("suffix", ["tif", "webp", "bmp", "gif", "npy"])
def test_truncated_files_raise_without_logging(tmp_path, suffix, caplog):
    file, noise = tmp_path / f"a.{suffix}", create_rng(0).integers(0, 256, (5, 60, 60), dtype="u1")
    writers = {"tif": tifffile.imwrite, "npy": np.save}
    writers.get(suffix, lambda file, pages: Image.fromarray(pages[0]).save(file))(file, noise)
    content = file.read_bytes()
    for length in 10, 40, 300, len(content) // 2, len(content) - 300:
        file.write_bytes(content[:length])
        with pytest.raises(ValueError, match="damaged or truncated"):
            xc.read_image(file)
    assert not caplog.records


def test_tiff_header_above_pixel_limit_raises(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", GRAY, compression="zlib", metadata=None)
    with tifffile.TiffFile(tmp_path / "a.tif", mode="r+") as tiff:
        for tag in "ImageWidth", "ImageLength", "RowsPerStrip":
            tiff.pages[0].tags[tag].overwrite(60_000)
    with pytest.raises(ValueError, match="too large: it has 60000 x 60000 pixels"):
        xc.read_image(tmp_path / "a.tif")
