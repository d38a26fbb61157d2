"""Test tiled segmentation against the same call on the in-memory image."""

import json
import subprocess
import sys

import numpy as np
import pytest

da = pytest.importorskip("dask.array")
tifffile = pytest.importorskip("tifffile")

import xpcluster as xc
from tests.support.backends import BACKENDS
from tests.support.dask_callbacks import ComputeCounter
from tests.support.reference import assert_close, assert_equal, create_rng, make_photo
from xpcluster.arrays import lazy
from xpcluster.blockwise import collection
from xpcluster.cli import app
from xpcluster.image import source_factory
from xpcluster.image.pixel_data import ReadOptions

PHOTO = make_photo(70, 90)
UNEVEN_CHUNKS = (30, 0, 1, 39), (40, 50), 2
MASK = np.tri(70, 90, 5) > 0


@pytest.fixture(autouse=True)
def use_small_blocks(monkeypatch):
    monkeypatch.setattr(collection, "_BLOCK_BYTES", 2**13)
    monkeypatch.setattr(collection, "_SLAB_BYTES", 1)


def assert_segmentations_match(actual, expected):
    for attribute in "labels", "palette", "valid":
        assert getattr(actual, attribute).dtype == getattr(expected, attribute).dtype
        assert_equal(getattr(actual, attribute), getattr(expected, attribute))
    assert_close(actual.shares, expected.shares, 1e-6)
    assert_close(actual.inertia, expected.inertia, 1e-5)
    assert_equal(actual.render(), expected.render())
    assert_close(actual.memberships(), expected.memberships(), 1e-3, 1e-6)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"space": "lab", "scale": "standard", "mask": MASK},
        {"smooth": 7, "nodata": int(PHOTO[0, 0, 0])},
        {"method": "fuzzy", "smooth": 5, "mask": MASK},
        {"method": "gmm"},
        {"smooth": 201},
    ],
    ids=str,
)
def test_8_bit_images_give_identical_labels(options):
    actual, expected = (
        xc.segment(image, 4, **options) for image in (da.from_array(PHOTO, UNEVEN_CHUNKS), PHOTO)
    )
    assert isinstance(actual.labels, da.Array)
    assert_segmentations_match(actual, expected)
    assert_segmentations_match(
        expected.apply(da.from_array(PHOTO, 48), mask=options.get("mask")), expected
    )


def test_image_with_many_colors_needs_two_dask_computes():
    noise = create_rng(0).integers(256, size=(600, 600, 3), dtype="u1")
    with ComputeCounter() as compute_counter:
        labels = xc.segment(da.from_array(noise, 250), 5).labels.compute()
    assert compute_counter.count == 2
    assert_equal(labels, xc.segment(noise, 5).labels)


@pytest.mark.parametrize(
    ("image", "options"),
    [
        (PHOTO[..., 0], {}),
        (PHOTO[..., 0].astype(">u2") * 99, {}),
        (np.where(MASK[..., None], PHOTO * 1.0, np.nan).round(), {"smooth": 3}),
        (PHOTO.astype("u2").transpose(2, 0, 1), {"channel_axis": 0, "scale": "standard"}),
        (PHOTO, {"spatial": 2}),
        (PHOTO, {"mask": MASK * 0.5 + 0.25, "method": "fuzzy", "max_iter": 3}),
        (PHOTO.reshape(7, 10, 90, 3), {"smooth": 3}),
    ],
)
def test_tiled_fit_from_same_init_matches_in_memory_result(image, options):
    n_channels = 1 if image.ndim == 2 else 3
    value_scale = 99 if image.max() > 255 else 1
    initial_centers = value_scale * np.array([[60.1], [120.3], [180.7]]).repeat(n_channels, axis=1)
    actual, expected = (
        xc.segment(input_image, 3, init=initial_centers, **options)
        for input_image in (da.from_array(image, 45), image)
    )
    assert_equal(actual.labels, expected.labels)
    assert_close(actual.palette, expected.palette)
    assert_close(actual.inertia, expected.inertia, 1e-5)
    assert_close(actual.render(), expected.render())


def test_default_initialization_reaches_in_memory_inertia():
    pytest.importorskip("matplotlib")
    image = PHOTO / 255
    segmentation = xc.segment(
        da.from_array(image, UNEVEN_CHUNKS), 4, space="lab", mask=da.from_array(MASK, 33)
    )
    assert segmentation.inertia < 1.01 * xc.segment(image, 4, space="lab", mask=MASK).inertia
    assert_equal(segmentation.labels, segmentation.apply(image, mask=MASK).labels)
    assert xc.plot.segmentation(segmentation).axes[1].images[0].get_array().shape == (70, 90, 4)


def test_unsupported_operations_raise_and_fit_model_accepts_dask(tmp_path):
    image = da.from_array(PHOTO, 40)
    with pytest.raises(ValueError, match="min_size"):
        xc.segment(image, 2, min_size=5)
    for input_image in image, image * 1.0:
        with pytest.raises(ValueError, match="no valid pixel"):
            xc.segment(input_image, 2, mask=MASK & False)
    with pytest.raises(ValueError, match=r"use \.tif or \.npy"):
        xc.segment(image, 2).save(tmp_path / "a.png")
    with pytest.raises(ValueError, match="convert the image to dtype"):
        xc.segment(PHOTO, 2).apply(image / 255)
    assert_equal(
        xc.fit_model([image, PHOTO[::2]], 3).centers, xc.fit_model([PHOTO, PHOTO[::2]], 3).centers
    )


@pytest.mark.parametrize(
    "tiff_options",
    [
        {"tile": (16, 32), "compression": "zlib"},
        {"tile": (32, 32), "compression": "jpeg"},
        {"rowsperstrip": 9},
        {"tile": (16, 16), "planarconfig": "separate"},
        {"tile": (16, 16), "extrasamples": ["assocalpha"]},
    ],
    ids=str,
)
def test_lazy_tiff_outputs_match_in_memory_outputs(tmp_path, tiff_options, monkeypatch):
    if tiff_options.get("compression") == "jpeg":
        pytest.importorskip("imagecodecs")
    monkeypatch.setattr("xpcluster.image.files.tiff.TILE_SIZE", 48)
    pixels = (
        np.dstack([PHOTO // 2, MASK * np.uint8(200)]) if "extrasamples" in tiff_options else PHOTO
    )
    pixels = pixels.transpose(2, 0, 1) if "planarconfig" in tiff_options else pixels
    tifffile.imwrite(tmp_path / "in.tif", pixels, photometric="rgb", **tiff_options)
    actual, expected = (
        xc.segment(xc.read_image(tmp_path / "in.tif", lazy=is_lazy), 3) for is_lazy in (True, False)
    )
    assert actual.labels.npartitions > 1
    for method_name in "save", "save_labels":
        for suffix in ".tif", ".npy":
            getattr(actual, method_name)(tmp_path / f"tiled{suffix}")
            getattr(expected, method_name)(tmp_path / f"in_memory{suffix}")
            assert_image_files_match(tmp_path / f"tiled{suffix}", tmp_path / f"in_memory{suffix}")
    assert_equal(tifffile.imread(actual.save_masks(tmp_path)[1]), expected.mask(1) * 255)
    with pytest.raises(ValueError, match="it is the input image"):
        actual.save(tmp_path / "in.tif")


def assert_image_files_match(actual_path, expected_path):
    actual, expected = xc.read_image(actual_path), xc.read_image(expected_path)
    assert (actual.nodata, actual.georeferencing, actual.pixels.dtype) == (
        expected.nodata,
        expected.georeferencing,
        expected.pixels.dtype,
    )
    assert_equal(actual.pixels, expected.pixels)
    assert_equal(actual.alpha, expected.alpha)


def test_lazy_and_eager_reads_of_real_files_match(data_directory, tmp_path, monkeypatch):
    pytest.importorskip("imagecodecs")
    monkeypatch.setattr(collection, "_BLOCK_BYTES", 2**19)
    for path in [
        *data_directory.glob("satellite/*.tif"),
        *data_directory.glob("formats/various/*16bit*.tif*"),
    ]:
        assert_equal(xc.read_image(path, lazy=True).pixels, xc.read_image(path).pixels)
    for name, is_lazy in ("tiled.tif", True), ("in_memory.tif", False):
        xc.segment(xc.read_image(data_directory / "satellite/RGB.byte.tif", lazy=is_lazy), 4).save(
            tmp_path / name
        )
    assert_image_files_match(tmp_path / "tiled.tif", tmp_path / "in_memory.tif")


def test_damaged_or_modified_source_raises_and_writes_nothing(tmp_path):
    tifffile.imwrite(tmp_path / "in.tif", PHOTO, tile=(16, 16), compression="zlib")
    segmentation = xc.segment(xc.read_image(tmp_path / "in.tif", lazy=True), 2)
    (tmp_path / "in.tif").write_bytes((tmp_path / "in.tif").read_bytes()[:-300] + bytes(301))
    with pytest.raises(ValueError, match="has changed since"):
        segmentation.save_labels(tmp_path / "out.tif")
    with pytest.raises(ValueError, match="damaged in tile"):
        xc.segment(xc.read_image(tmp_path / "in.tif", lazy=True), 2)
    assert [path.name for path in tmp_path.iterdir()] == ["in.tif"]


@pytest.mark.parametrize("filename", ["in.zarr", "in.npy"])
def test_cli_stream_option_writes_tiled_labels(tmp_path, filename):
    pytest.importorskip("typer")
    zarr = pytest.importorskip("zarr")
    zarr.create_array(tmp_path / "in.zarr", data=PHOTO, chunks=(32, 32, 1))
    np.save(tmp_path / "in.npy", PHOTO)
    arguments = f"-m xpcluster segment {filename} -k 3 --smooth 3 --stream --labels out.tif --json"
    process = subprocess.run(
        [sys.executable, *arguments.split()], cwd=tmp_path, capture_output=True, check=True
    )
    expected = xc.segment(PHOTO, 3, smooth=3)
    assert_close(json.loads(process.stdout)["shares"], expected.shares)
    with tifffile.TiffFile(tmp_path / "out.tif") as file:
        assert file.pages[0].is_tiled
        assert_equal(file.asarray(), expected.labels)


def test_memmap_is_tiled_and_returns_numpy_arrays(tmp_path, monkeypatch):
    monkeypatch.setattr(lazy, "MAX_COPY_BYTES", 0)
    np.save(tmp_path / "in.npy", np.asfortranarray(PHOTO))
    with ComputeCounter() as compute_counter:
        actual = xc.segment(np.load(tmp_path / "in.npy", "r"), 3, mask=MASK)
    assert compute_counter.count == 2
    assert type(actual.labels) is np.ndarray
    assert_segmentations_match(actual, xc.segment(PHOTO, 3, mask=MASK))
    with pytest.raises(ValueError, match="it is the input image"):
        actual.save_labels(tmp_path / "in.npy")
    float_memmap = np.memmap(tmp_path / "floats", "f4", "w+", shape=PHOTO.shape)
    float_memmap[:] = PHOTO
    assert (
        xc.segment(float_memmap, 2, metric="manhattan").model.k
        == xc.fit_model([float_memmap], 2).k
        == 2
    )


@pytest.fixture(params=["emulated", pytest.param("cupy", marks=pytest.mark.gpu)])
def set_gpu_memory(request, monkeypatch):
    """Activate a GPU. Yield a function that sets its free memory, in bytes per pixel of `PHOTO`."""

    def set_available_memory(bytes_per_pixel):
        n_bytes = source_factory._GPU_WORKSPACE_BYTES + bytes_per_pixel * MASK.size
        monkeypatch.setattr(source_factory, "get_available_memory", lambda context: n_bytes)

    monkeypatch.setattr(source_factory, "_MIN_TILED_BYTES", 0)
    with BACKENDS[request.param].activate():
        yield set_available_memory


@pytest.mark.parametrize(
    "image",
    [PHOTO, PHOTO.astype("f4"), np.ma.masked_greater(PHOTO, 200)],
    ids=["uint8", "float32", "masked"],
)
def test_image_exceeding_gpu_memory_is_tiled(set_gpu_memory, image):
    options = {"init": PHOTO[::30, 0] + 0.1, "smooth": 3}
    set_gpu_memory(1)
    with ComputeCounter() as compute_counter:
        actual = xc.segment(image, 3, device="cuda", **options)
    assert compute_counter.count > 1
    assert_equal(actual.labels, xc.segment(image, 3, **options).labels)


def test_cpu_tensor_exceeding_gpu_memory_returns_tensors(set_gpu_memory):
    image = pytest.importorskip("torch").tensor(PHOTO)
    set_gpu_memory(1)
    expected = xc.segment(image, 3)
    with ComputeCounter() as compute_counter:
        actual = expected.apply(image, device="cuda")
    assert compute_counter.count > 1
    assert_segmentations_match(actual, expected)


@pytest.mark.parametrize(
    ("dtype", "bytes_per_pixel", "options", "is_tiled"),
    [
        ("u1", 30, {}, False),
        ("u1", 30, {"mask": MASK}, False),
        ("u1", 30, {"mask": MASK / 2}, True),
        ("u1", 30, {"is_spatial": True}, True),
        ("f4", 30, {}, True),
        ("f4", 200, {}, False),
        ("u1", 1, {"needs_whole_image": True}, False),
        ("u1", 1, {"tiling_requires_histogram": True}, True),
        ("f4", 1, {"tiling_requires_histogram": True}, False),
    ],
    ids=str,
)
def test_tiling_depends_on_memory_and_options(
    set_gpu_memory, dtype, bytes_per_pixel, options, is_tiled
):
    set_gpu_memory(bytes_per_pixel)
    options = {"mask": None, "read_options": ReadOptions(), "device": "cuda", **options}
    assert source_factory.create_source(PHOTO.astype(dtype), **options).is_tiled == is_tiled


def test_fit_model_tiles_an_image_exceeding_gpu_memory(set_gpu_memory):
    set_gpu_memory(1)
    with ComputeCounter() as compute_counter:
        model = xc.fit_model([PHOTO], 3, device="cuda", init=PHOTO[::30, 0])
    assert compute_counter.count == 1
    assert_equal(model.palette, xc.fit_model([PHOTO], 3, init=PHOTO[::30, 0]).palette)


def test_file_exceeding_gpu_memory_can_be_written_as_png(set_gpu_memory, tmp_path):
    runner = pytest.importorskip("typer.testing").CliRunner()
    set_gpu_memory(1)
    tifffile.imwrite(tmp_path / "in.tif", PHOTO)
    args = ["segment", str(tmp_path / "in.tif"), "-k", "3", "-o", str(tmp_path / "out.png")]
    with ComputeCounter() as compute_counter:
        assert runner.invoke(app, [*args, "--device", "cuda"]).exit_code == 0
    assert compute_counter.count > 1
    assert xc.read_image(tmp_path / "out.png").pixels.shape == PHOTO.shape


def test_cli_tiles_image_if_spatial_model_exceeds_gpu_memory(set_gpu_memory, tmp_path):
    runner = pytest.importorskip("typer.testing").CliRunner()
    set_gpu_memory(30)
    tifffile.imwrite(tmp_path / "in.tif", PHOTO)
    xc.segment(PHOTO, 3, spatial=1).model.save(tmp_path / "model.json")
    args = ["segment", str(tmp_path / "in.tif"), "--model", str(tmp_path / "model.json")]
    with ComputeCounter() as compute_counter:
        assert runner.invoke(app, [*args, "--json", "--device", "cuda"]).exit_code == 0
    assert compute_counter.count > 0


def test_fit_model_skips_a_fully_excluded_tiled_image():
    images = [da.from_array(image, (35, 45, 3)) for image in (PHOTO, 0 * PHOTO)]
    assert_equal(xc.fit_model(images, 3, nodata=0).palette, xc.segment(PHOTO, 3, nodata=0).palette)


def test_random_initialization_handles_fully_masked_tiles():
    image, mask = da.from_array(PHOTO / 255, (35, 45, 3)), np.arange(70)[:, None] >= [35] * 90
    for method in "kmeans", "fuzzy":
        assert (
            xc.segment(image, 8, method=method, mask=mask, init="random", max_iter=1).model.k == 8
        )


def test_mask_accepts_lazy_image_file(tmp_path):
    tifffile.imwrite(tmp_path / "mask.tif", MASK * np.uint8(7), tile=(16, 16))
    actual = xc.segment(
        da.from_array(PHOTO, 40), 3, mask=xc.read_image(tmp_path / "mask.tif", lazy=True)
    )
    assert_equal(actual.labels, xc.segment(PHOTO, 3, mask=MASK).labels)
