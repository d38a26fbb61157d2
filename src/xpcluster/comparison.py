"""Running one segmentation on every available backend."""

from collections.abc import Iterator
from dataclasses import dataclass
from time import perf_counter

import numpy as np

from xpcluster.arrays.backends import asarray, backends
from xpcluster.arrays.context import Array, get_context, to_numpy
from xpcluster.arrays.dispatch import select_compute_context
from xpcluster.arrays.settings import config
from xpcluster.image.files.image_file import ImageFile
from xpcluster.image.pixel_data import ReadOptions, as_pixel_data
from xpcluster.image.segment import segment
from xpcluster.kernels import select_primitives
from xpcluster.kernels.portable import PORTABLE


@dataclass(frozen=True)
class BackendResult:
    backend: str
    #: "fused" or "portable".
    kernels: str
    #: The duration of a run after one warm-up run, with the image already on the device.
    seconds: float
    inertia: float
    #: The fraction of pixels that have the same label as in the first result.
    agreement: float


def compare_backends(image: ImageFile, k: int, seed: int = 0) -> Iterator[BackendResult]:
    """Yield per backend a result for its fused kernels, if any, and one for the portable form."""
    pixel_data, host_mask, reference_labels = as_pixel_data(image, None, ReadOptions()), None, None
    shape = pixel_data.shape
    if pixel_data.opacity is not None:
        host_mask = (pixel_data.opacity / np.float32(pixel_data.max_opacity)).reshape(shape)
    for backend in backends():
        pixels = asarray(pixel_data.pixels.reshape(*shape, -1), backend)
        mask = None if host_mask is None else asarray(host_mask, backend)
        for kernels in ("fused", "portable") if _has_fused_kernels(pixels) else ("portable",):
            with config(kernels="auto" if kernels == "fused" else "portable"):
                _time_segment(pixels, mask, k, seed)  # Warm-up run.
                seconds, inertia, labels = _time_segment(pixels, mask, k, seed)
            reference_labels = labels if reference_labels is None else reference_labels
            agreement = float(np.mean(labels == reference_labels))
            yield BackendResult(backend, kernels, seconds, inertia, agreement)


def create_synthetic_image(size: int = 1024) -> ImageFile:
    """Return a synthetic (size, size, 3) image of smooth gradients with noise."""
    y, x = np.mgrid[:size, :size] / size
    waves = np.stack([np.sin(5 * x + y), np.sin(3 * y - 2 * x), np.cos(7 * x * y)], axis=-1)
    noise = np.random.default_rng(0).normal(0, 3, waves.shape)
    return ImageFile(np.clip(128 + 110 * waves + noise, 0, 255).astype(np.uint8))


def _has_fused_kernels(pixels: Array) -> bool:
    with config(kernels="auto"):
        return select_primitives(select_compute_context(get_context(pixels))) is not PORTABLE


def _time_segment(
    pixels: Array, mask: Array | None, k: int, seed: int
) -> tuple[float, float, Array]:
    """Return the duration in seconds, the inertia, and the labels on the host."""
    start = perf_counter()
    result = segment(pixels, k, mask=mask, rng=seed)
    to_numpy(result.labels[-1:, -1:, ...])  # Synchronizes with the device.
    return perf_counter() - start, result.inertia, to_numpy(result.labels)
