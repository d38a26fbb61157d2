"""Generated inputs. `xp` is CuPy, which generates them on the device, or NumPy."""

import numpy as np
from PIL import Image

from benchmarks.suites import PROJECT_ROOT

PHOTO_PATH = PROJECT_ROOT / "examples/data/dandelion.jpg"
_NOISE_AMPLITUDE, _N_GAUSSIANS = 2, 300
#: Below this side length, the photograph is subsampled, because a small crop has few colors.
_MIN_CROPPED_SIDE = 1000
_ROWS_PER_CHUNK = 2**23


def generate_photo(xp, n_pixels):
    """Return a square uint8 RGB image: the example photograph, tiled, with uniform noise."""
    photo, side = np.asarray(Image.open(PHOTO_PATH)), round(n_pixels**0.5)
    stride = 1 if side >= _MIN_CROPPED_SIDE else min(photo.shape[:2]) // side
    photo = xp.asarray(photo[::stride, ::stride])
    tiled = xp.tile(photo, (-(-side // photo.shape[0]), -(-side // photo.shape[1]), 1))
    values = xp.random.default_rng(0).integers(
        0, 2 * _NOISE_AMPLITUDE + 1, (side, side, 3), dtype=xp.int16
    )
    values += tiled[:side, :side]
    return xp.clip(values - _NOISE_AMPLITUDE, 0, 255).astype(xp.uint8)


def generate_float_photo(xp, n_pixels):
    return generate_photo(xp, n_pixels).astype(xp.float32) / 255


def generate_bands(xp, n_pixels):
    """Return six uint16 bands: the photograph's channels and their squares, with noise."""
    photo = generate_photo(xp, n_pixels).astype(xp.int32)
    bands = xp.concatenate([photo * 40, photo * photo // 6], axis=2)
    bands += xp.random.default_rng(1).integers(0, 40, bands.shape, dtype=xp.int32)
    return bands.astype(xp.uint16)


def generate_rows(xp, n_rows, n_features=3):
    """Return float32 rows from a mixture of 300 overlapping Gaussians."""
    rng = xp.random.default_rng(2)
    means = rng.standard_normal((_N_GAUSSIANS, n_features), dtype=xp.float32)
    rows = rng.standard_normal((n_rows, n_features), dtype=xp.float32)
    for start in range(0, n_rows, _ROWS_PER_CHUNK):
        chunk = rows[start : start + _ROWS_PER_CHUNK]
        chunk += means[rng.integers(0, _N_GAUSSIANS, len(chunk))]
    return rows
