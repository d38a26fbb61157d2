"""The differences between the in-memory and the tiled `ImageSource`, and the package's imports."""

import ast
import subprocess
import sys
from graphlib import TopologicalSorter
from pathlib import Path

import numpy as np
import pytest

import xpcluster as xc
from tests.support.reference import assert_close, assert_equal, create_rng, make_photo
from xpcluster.image.fitting import SegmentOptions
from xpcluster.image.model import get_parameters, get_source
from xpcluster.image.pixel_data import ReadOptions
from xpcluster.image.source_factory import create_source

da = pytest.importorskip("dask.array")
tifffile = pytest.importorskip("tifffile")

PHOTO = make_photo(30, 40)
OPTIONS = SegmentOptions(3, ReadOptions())
IMAGE_PACKAGE = Path(xc.__file__).parent / "image"


def create_sources(image):
    """Return the in-memory and the tiled source of `image`."""
    return [create_source(x, None, ReadOptions(), None) for x in (image, da.from_array(image, 20))]


def segment_in_memory_and_tiled(image, **options):
    """Return the in-memory and the tiled segmentation of `image`."""
    return [xc.segment(x, 3, **options) for x in (image, da.from_array(image, 20))]


def test_membership_maps_are_uint8_png_in_memory_and_float_tiff_when_tiled(tmp_path):
    in_memory, tiled = segment_in_memory_and_tiled(PHOTO, method="fuzzy")
    assert (get_source(in_memory).map_suffix, get_source(tiled).map_suffix) == (".png", ".tif")
    png_path, tiff_path = (result.save_memberships(tmp_path)[0] for result in (in_memory, tiled))
    png_values, tiff_values = xc.read_image(png_path).pixels, tifffile.imread(tiff_path)
    assert (png_path.suffix, png_values.dtype) == (".png", np.uint8)
    assert (tiff_path.suffix, tiff_values.dtype) == (".tif", np.float32)
    assert_close(png_values, 255 * tiff_values, atol=0.51)


def test_only_tiled_source_builds_histogram_of_small_16_bit_image():
    image = PHOTO[..., 0].astype(np.uint16) * 99
    memory_source, tiled_source = create_sources(image)
    assert (
        tiled_source.min_pixels_for_16_bit_histogram
        <= image.size
        < memory_source.min_pixels_for_16_bit_histogram
    )
    assert_equal(memory_source.count_colors(OPTIONS).values[:, 0], image.ravel())
    assert_equal(np.sort(tiled_source.count_colors(OPTIONS).values[:, 0]), np.unique(image))


def test_memory_source_builds_histogram_of_large_16_bit_image():
    image = create_rng(0).integers(99, size=(512, 512), dtype=np.uint16)
    source = create_source(image, None, ReadOptions(), None)
    assert image.size == source.min_pixels_for_16_bit_histogram
    assert_equal(np.sort(source.count_colors(OPTIONS).values[:, 0]), np.unique(image))


def test_tiled_fit_of_float_image_returns_no_color_assignment():
    memory_source, tiled_source = create_sources(PHOTO / 255)
    assert memory_source.fit(OPTIONS)[1] is not None
    assert tiled_source.fit(OPTIONS)[1] is None


def test_palette_sums_agree_up_to_rounding():
    image = PHOTO / 255
    parameters = get_parameters(xc.segment(image, 3, smooth=3).model)
    in_memory, tiled = (
        source.compute_cluster_stats(parameters) for source in create_sources(image)
    )
    assert (in_memory.labels.shape, tiled.labels) == (image.shape[:2], None)
    assert_close(tiled.palette, in_memory.palette, 1e-12)
    assert_close(tiled.shares, in_memory.shares, 1e-12)


@pytest.mark.parametrize(
    ("alpha_values", "expected_band_counts"),
    [((1, 1), [3, 3]), ((0.5, 0.5), [3, 4]), ((0.5, 1), [4, 4])],
)
def test_constant_semitransparent_alpha_is_encoded_as_nodata_only_in_memory(
    tmp_path, alpha_values, expected_band_counts
):
    mask = np.tri(30, 40, 5) * np.resize(alpha_values, 40)
    segmentations = segment_in_memory_and_tiled(PHOTO, mask=mask, nodata=0)
    for result, n_bands in zip(segmentations, expected_band_counts, strict=True):
        assert get_source(result).can_encode_alpha_as_nodata(result.palette) == (n_bands == 3)
        result.save(tmp_path / "out.tif")
        assert tifffile.imread(tmp_path / "out.tif").shape == (30, 40, n_bands)


def test_segmenting_an_array_does_not_import_dask():
    code = (
        "import sys, numpy as np, xpcluster as xc; xc.segment(np.eye(4, dtype='u1'), 2); "
        "assert 'dask' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_image_modules_have_no_import_cycle():
    """The graph includes function-level and TYPE_CHECKING imports. A subpackage is one node."""
    dependencies = {}
    for path in IMAGE_PACKAGE.rglob("*.py"):
        importer = path.relative_to(IMAGE_PACKAGE).parts[0].removesuffix(".py")
        imported_names = (
            f"{node.module}.{alias.name}"
            for node in ast.walk(ast.parse(path.read_text(encoding="utf-8")))
            if isinstance(node, ast.ImportFrom)
            for alias in node.names
        )
        dependencies.setdefault(importer, set()).update(
            name.split(".")[2] for name in imported_names if name.startswith("xpcluster.image.")
        )
        dependencies[importer].discard(importer)
    assert not dependencies["files"]
    TopologicalSorter(dependencies).prepare()  # Raises CycleError.
