"""The transform from colors to clustered features: color space, scaling and position."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from xpcluster.arrays.context import Array, get_context
from xpcluster.arrays.validation import get_result_dtype
from xpcluster.exceptions import ParameterValueError
from xpcluster.image.colors import Colors
from xpcluster.image.spaces import convert_to_space
from xpcluster.kernels import select_primitives
from xpcluster.kernels.contracts import FeatureInputs


@dataclass(frozen=True, eq=False)
class FeatureTransform:
    """``(convert_to_space(color) - offsets) / scales``, then ``position * position_weight``."""

    space: str
    #: (n_color_features,) feature means on the host, or None for no scaling.
    offsets: Array | None = None
    #: (n_color_features,) divisors on the host, or None for no scaling.
    scales: Array | None = None
    #: The `spatial` argument of `segment`.
    spatial: float = 0.0
    #: `spatial` times the norm of the standard deviations of the scaled color features.
    position_weight: float = 0.0

    def compute_features(
        self, colors: Colors, *, on_sphere: bool, converted: Array | None = None
    ) -> Array:
        """Return (n, n_features). `converted` is ``colors.values`` in `space`, if available.

        `on_sphere` says whether the metric normalizes rows to unit length, as cosine does.
        """
        converted = convert_to_space(colors.values, self.space) if converted is None else converted
        features = self.scale_and_append_positions(converted, colors.positions)
        return _replace_zero_rows(features, colors.weights) if on_sphere else features

    def scale_and_append_positions(self, converted: Array, positions: Array | None) -> Array:
        """Return the features of (n, n_color_features) `converted` and (n, n_axes) `positions`."""
        if self.scales is None and positions is None:
            return converted
        context = get_context(converted)
        standardization = None if self.scales is None else np.array([self.offsets, self.scales])
        dtype = get_result_dtype(converted, context)
        inputs = FeatureInputs(converted, standardization, positions, self.position_weight, dtype)
        return select_primitives(context).assemble_features(inputs)

    def inverse_transform(self, centers: Array, n_color_features: int) -> Array:
        """Map (k, n_features) host `centers` to (k, n_color_features), in the units of `space`."""
        colors = centers[:, :n_color_features]
        if self.scales is None:
            return colors.copy()
        return (colors * self.scales + self.offsets).astype(centers.dtype)


def fit_feature_transform(
    compute_mean_and_std: Callable[[], tuple[Array, Array]],
    space: str,
    scale: str | None,
    spatial: float,
) -> FeatureTransform:
    """Return the transform. `compute_mean_and_std` is called only for `scale` or `spatial`."""
    scale, spatial = None if scale == "none" else scale, float(spatial or 0)
    if not scale and not spatial:
        return FeatureTransform(space)
    means, stds = compute_mean_and_std()
    if not scale:
        return FeatureTransform(space, None, None, spatial, spatial * math.hypot(*stds))
    # After a color space conversion, a constant feature still varies by rounding error.
    is_varying = stds > (0 if space == "raw" else 1e-4 * stds.max())
    scales = np.where(is_varying, stds, 1 if space == "raw" else stds.max() or 1)
    return FeatureTransform(space, means, scales, spatial, spatial * math.hypot(*stds / scales))


def _replace_zero_rows(features: Array, weights: Array | None) -> Array:
    """Replace all-zero rows, which cannot be normalized, with ones. Raise if one has weight > 0."""
    xp = get_context(features).xp
    is_zero_row = xp.all(features == 0, axis=1)
    if not bool(xp.any(is_zero_row)):
        return features
    if weights is None or bool(xp.any(is_zero_row & (weights > 0))):
        raise ParameterValueError(
            "image",
            "has pixels that are 0 in every feature, for which metric='cosine' is undefined: "
            "exclude them with nodata or mask",
        )
    return xp.where(is_zero_row[:, None], xp.ones_like(features[:1, :]), features)
