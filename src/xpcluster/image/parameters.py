"""The fitted state of an image model, shared by fitting, labeling and serialization."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from xpcluster.algorithms.gaussians import Gaussians
from xpcluster.algorithms.registry import METHODS
from xpcluster.arrays.context import Array
from xpcluster.image.features import FeatureTransform
from xpcluster.image.pixel_data import ReadOptions
from xpcluster.image.spaces import argsort_by_lightness, count_space_features
from xpcluster.preprocessing.geometry import Geometry

#: The largest accepted ratio between the image's and the palette's maxima. White is 1, 255 or
#: 65,535 depending on the dtype, so a wrong dtype gives a far larger ratio.
_MAX_RANGE_RATIO = 16


@dataclass(frozen=True, eq=False)
class ModelParameters:
    """Everything that labeling an image needs. All arrays are on the host."""

    #: (k, channels), in the dtype of the fitted image.
    palette: Array
    #: (k, n_features), in the output space of `feature_transform`.
    centers: Array
    feature_transform: FeatureTransform
    #: The metric, with its fitted parameters.
    geometry: Geometry
    #: The fuzzy c-means exponent, or None for another method.
    m: float | None
    #: The proportions and covariances of a mixture model.
    gaussians: Gaussians | None
    #: The odd width of the window in which labels vote or memberships are averaged; 1 disables it.
    smooth: int
    #: Connected regions of fewer pixels are merged into their largest neighbor; 1 disables it.
    min_size: int
    converged: bool
    read_options: ReadOptions

    @property
    def k(self) -> int:
        return len(self.palette)

    @property
    def method(self) -> str:
        return "gmm" if self.gaussians else "kmeans" if self.m is None else "fuzzy"

    @property
    def has_memberships(self) -> bool:
        return METHODS[self.method].has_memberships

    @property
    def has_positions(self) -> bool:
        """Whether the features include the pixel coordinates."""
        return bool(self.feature_transform.spatial)

    @property
    def has_postprocessing(self) -> bool:
        """Whether a pixel's label can differ from the label of its color."""
        return self.smooth > 1 or self.min_size > 1

    @property
    def n_color_features(self) -> int:
        return count_space_features(self.feature_transform.space, self.palette.shape[1])

    @property
    def color_centers(self) -> Array:
        """The (k, n_color_features) centers, unscaled and without positions."""
        return self.feature_transform.inverse_transform(self.centers, self.n_color_features)

    def sort_by_lightness(self) -> "ModelParameters":
        """Return a copy with the clusters ordered from dark to light, or `self` if sorted."""
        order, geometry = argsort_by_lightness(self.palette), self.geometry
        if (order == np.arange(self.k)).all():
            return self
        if geometry.norm_factors is not None:
            geometry = replace(geometry, norm_factors=geometry.norm_factors[order])
        return replace(
            self,
            palette=self.palette[order],
            centers=self.centers[order],
            geometry=geometry,
            gaussians=self.gaussians and self.gaussians.reorder_components(order),
        )

    def check_channel_count(self, n_channels: int) -> None:
        """Raise unless `n_channels` matches the palette. Spaces other than "raw" accept 1 or 3."""
        n_expected, is_raw = self.palette.shape[1], self.feature_transform.space == "raw"
        if n_channels != n_expected and (is_raw or n_channels not in (1, 3)):
            raise ValueError(
                f"the model is for {n_expected} channels, but the image has {n_channels}"
            )

    def check_axis_count(self, n_axes: int) -> None:
        """Raise if the model was fitted with pixel coordinates on other than `n_axes` axes."""
        n_expected = self.centers.shape[1] - self.n_color_features
        if n_expected and n_expected != n_axes:
            raise ValueError(
                f"the model was fitted with pixel coordinates on {n_expected} spatial axes, "
                f"but the image has {n_axes} spatial axes"
            )

    def check_value_range(self, dtype: Any, compute_max_abs_value: Callable[[], float]) -> None:
        """Raise if the image's NumPy `dtype` and value range both differ from the palette's."""
        has_compatible_dtype = (
            dtype == self.palette.dtype or dtype.kind == self.palette.dtype.kind == "f"
        )
        if self.feature_transform.space != "raw" or has_compatible_dtype:
            return
        model_max, image_max = float(np.abs(self.palette * 1.0).max()), compute_max_abs_value()
        if not model_max / _MAX_RANGE_RATIO <= image_max <= model_max * _MAX_RANGE_RATIO:
            raise ValueError(
                f"the model was fitted to {self.palette.dtype} values up to about {model_max:g}, "
                f"but the image has {dtype} values up to {image_max:g}: convert the image to "
                f"dtype {self.palette.dtype} and to the model's value range"
            )
