"""Multiband images, large images, and the postprocessing that follows a fit."""

from functools import partial

import numpy as np
from PIL import Image

import xpcluster as xc
from benchmarks.implementations import prepare_sklearn_fit, prepare_xpcluster_segment
from benchmarks.measure import Job, measure_median_seconds
from benchmarks.suites import (
    DATA_DIRECTORY,
    PROJECT_ROOT,
    Suite,
    Target,
    compute_excess_error_percent,
    compute_inertia,
    compute_speedup,
    get_peak_megabytes,
    load_photo,
)

_SCENE_MEGABYTES = 120


def load_resized_photo(n_pixels):
    """Return the example photograph as (H, W, 3) uint8, resized to about `n_pixels`."""
    photo = Image.open(PROJECT_ROOT / "examples/data/dandelion.jpg")
    factor = (n_pixels / photo.width / photo.height) ** 0.5
    size = round(photo.width * factor), round(photo.height * factor)
    return np.asarray(photo.resize(size, Image.Resampling.BICUBIC))


def generate_noisy_scene():
    """Return the interior of the Landsat scene, tiled to 10 MP, with shot noise and read noise."""
    scene = xc.read_image(DATA_DIRECTORY / "satellite/landsat8_B2-B7_stack.tif")
    tiled = np.tile(scene.pixels[50:210, 50:210], (20, 20, 1))[:3163, :3163]
    rng = np.random.default_rng(0)
    noisy_rows = (rng.normal(row, np.sqrt(row + 30.0**2)) for row in tiled)
    return np.stack([row.round().clip(0, 2**16 - 1).astype(np.uint16) for row in noisy_rows])


def _create_multiband_suite():
    implementations = {
        "xpcluster": partial(prepare_xpcluster_segment, k=8),
        "scikit-learn": partial(prepare_sklearn_fit, k=8),
    }

    def evaluate_targets(results):
        (result,) = results
        speedup = compute_speedup(result, "scikit-learn")
        memory_ratio = get_peak_megabytes(result) / _SCENE_MEGABYTES
        return [
            Target("speedup over scikit-learn", speedup, min_value=10),
            Target("% more error", compute_excess_error_percent(result), max_value=0),
            Target("peak memory relative to the image size", memory_ratio, max_value=1.5),
        ]

    title = "segment 10 MP x 6 uint16, k = 8"
    job = Job(title, generate_noisy_scene, implementations, compute_inertia)
    return Suite([job], evaluate_targets)


def _create_large_image_suite():
    jobs = [
        Job(
            f"segment {megapixels} MP, k = 16",
            partial(load_resized_photo, megapixels * 10**6),
            {"xpcluster": partial(prepare_xpcluster_segment, k=16)},
            compute_inertia,
        )
        for megapixels in (20, 200)
    ]

    def evaluate_targets(results):
        small, large = (result["xpcluster"] for result in results)
        time_ratio = large.seconds / small.seconds
        return [Target("time for 200 MP relative to 20 MP", time_ratio, max_value=12)]

    return Suite(jobs, evaluate_targets)


def _evaluate_postprocessing_targets(_):
    """Time `render` and `apply`. The times for `smooth` and `min_size` include all of `apply`."""
    image, k = load_photo("dandelion"), 8
    segmentation = xc.segment(image, k)
    functions = {"render": segmentation.render, "apply": partial(segmentation.apply, image)}
    for options in {"smooth": 5}, {"smooth": 5, "method": "fuzzy"}, {"min_size": 50}:
        functions[str(options)] = partial(xc.segment(image, k, **options).apply, image)
    return [
        Target(f"seconds on 16 MP, {name}", measure_median_seconds(function), max_value=1)
        for name, function in functions.items()
    ]


SUITES = {
    "bands": _create_multiband_suite(),
    "large": _create_large_image_suite(),
    "afterwards": Suite([], _evaluate_postprocessing_targets),
}
