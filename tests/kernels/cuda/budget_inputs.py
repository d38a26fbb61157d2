"""Small inputs on the emulated GPU, which take the same code paths as large ones."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

import xpcluster as xc
from tests.support.backends import BACKENDS
from tests.support.reference import create_rng, make_photo
from xpcluster.arrays.context import ArrayContext

_upload = BACKENDS["emulated"]
#: Divides the GPU chunk size, so that 32 x 32 pixels have as many chunks as 16 megapixels do.
_CHUNK_DIVISOR = 2**14
#: Fewer than 8, because emulating the kernels on the table of all 24-bit colors takes seconds.
_BITS_PER_CHANNEL = 5


def lower_size_thresholds(monkeypatch):
    """Make 1,000 rows use the color table, a summary and several chunks, as millions of rows do."""
    for name, value in {
        "kernels.portable.colors.MIN_PIXELS_FOR_FUSED_TABLE": 0,
        "kernels.cuda.colors.KEY_BITS": 3 * _BITS_PER_CHANNEL,
        "algorithms.summary._MIN_BINS": 64,
        "algorithms.summary._BINS_PER_CENTER": 4,
        "algorithms.summary._MIN_SAMPLE_SIZE": 128,
        "algorithms.summary._SAMPLED_ROWS_PER_CENTER": 8,
    }.items():
        monkeypatch.setattr(f"xpcluster.{name}", value)
    original_split_rows = ArrayContext.split_rows

    def split_rows(context, n_rows, elements_per_row):
        factor = 1 if context.on_cpu else _CHUNK_DIVISOR
        return original_split_rows(context, n_rows, factor * elements_per_row)

    monkeypatch.setattr(ArrayContext, "split_rows", split_rows)


@dataclass(frozen=True)
class Inputs:
    """The arguments of a `Budget.call`. There are ``side_length ** 2`` rows or pixels."""

    side_length: int
    k: int

    @cached_property
    def X(self):
        rng, n_rows = create_rng(0), self.side_length**2
        means = rng.normal(size=(300, 3))[rng.integers(300, size=n_rows)]
        return _upload(means + rng.normal(size=means.shape), "f4")

    @cached_property
    def labels(self):
        return _upload(np.arange(self.side_length**2) % self.k)

    @cached_property
    def photo(self):
        return _upload(make_photo(self.side_length, self.side_length) >> (8 - _BITS_PER_CHANNEL))

    @cached_property
    def float_photo(self):
        return _upload(make_photo(self.side_length, self.side_length) / 255, "f4")

    @cached_property
    def multiband_image(self):
        return _upload(
            make_photo(self.side_length, self.side_length) @ create_rng(0).uniform(0, 50, (3, 6)),
            "u2",
        )

    @cached_property
    def segmentation(self):
        return xc.segment(self.photo, self.k, max_iter=1)

    @cached_property
    def fuzzy_segmentation(self):
        return xc.segment(self.photo, self.k, method="fuzzy", m=2, max_iter=1)

    @cached_property
    def kmeans_fit(self):
        return xc.kmeans(self.X, self.k, init="random", max_iter=1)

    @cached_property
    def fuzzy_fit(self):
        return xc.fuzzy_cmeans(self.X, self.k, m=2, init="random", max_iter=1)

    @cached_property
    def mixture_fit(self):
        return xc.gaussian_mixture(self.X, self.k, init=self.X[: self.k, :], max_iter=1)

    @cached_property
    def kshape_fit(self):
        return xc.kshape(self.X, self.k, max_iter=1)

    @cached_property
    def tree(self):
        return xc.linkage(self.X, "average")
