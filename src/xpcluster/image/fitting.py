"""Fitting model parameters to colors, with the clusters ordered from dark to light."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from xpcluster.algorithms.fits import get_geometry
from xpcluster.algorithms.fuzzy import FuzzyFit
from xpcluster.algorithms.mixture import MixtureFit, get_gaussians
from xpcluster.algorithms.mixture_steps import FeatureVariances
from xpcluster.algorithms.registry import METHODS, check_method
from xpcluster.arrays.context import HOST, Array, get_context, get_numpy_dtype, to_numpy
from xpcluster.arrays.options import Seed, check_choice, check_count, check_non_negative
from xpcluster.arrays.validation import as_matrix
from xpcluster.dataset.base import Dataset
from xpcluster.dataset.factory import create_fit_dataset, prepare_dataset
from xpcluster.exceptions import ParameterValueError
from xpcluster.image.colors import Colors, cast_to_pixel_dtype
from xpcluster.image.features import FeatureTransform, fit_feature_transform
from xpcluster.image.labeling import ClusterStats, ColorAssignment
from xpcluster.image.parameters import ModelParameters
from xpcluster.image.pixel_data import ReadOptions
from xpcluster.image.smoothing import check_smooth
from xpcluster.image.spaces import SPACES, convert_to_space, count_space_features
from xpcluster.preprocessing.metrics import METRICS, MetricSpec
from xpcluster.preprocessing.moments import compute_mean_and_std
from xpcluster.progress import ProgressCallback

#: The maximum number of times that `update_palette` computes the mean colors.
_MAX_PALETTE_UPDATES = 3
#: The fraction of the image's variance that is added to the variance of each Gaussian.
_VARIANCE_REGULARIZATION = 1e-3
#: In `_VARIANCE_REGULARIZATION`, the image's variance is capped at this multiple of the
#: within-cluster variance.
_MAX_VARIANCE_RATIO = 300


@dataclass(frozen=True)
class SegmentOptions:
    """The validated arguments of `segment` that do not depend on the image."""

    k: int
    read_options: ReadOptions
    method: str = "kmeans"
    space: str = "raw"
    scale: str | None = None
    spatial: float = 0.0
    smooth: int | None = None
    min_size: int | None = None
    rng: Seed = 0
    progress: bool | ProgressCallback = False
    method_options: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        check_count("k", self.k)
        check_choice("space", self.space, SPACES)
        check_method(self.method, self.method_options, "segment")
        if self.scale is not None:
            check_choice("scale", self.scale, ("standard", "none"))
        check_non_negative("spatial", self.spatial or 0)
        check_smooth(self.smooth or 1)
        check_count("min_size", self.min_size or 1)

    @property
    def metric_spec(self) -> MetricSpec:
        return METRICS[check_method(self.method, self.method_options, "segment")[1]]

    @property
    def metric_params(self) -> Any:
        return self.method_options.get("metric_params")


def fit_colors(colors: Colors, options: SegmentOptions) -> ColorAssignment:
    """Fit a model to `colors`. Return a `ColorAssignment` that holds the fitted `parameters`."""
    colors = colors.normalize_counts()
    converted_colors, metric_spec = (
        convert_to_space(colors.values, options.space),
        options.metric_spec,
    )
    transform = fit_feature_transform(
        partial(_compute_mean_and_std, converted_colors, colors.weights),
        options.space,
        options.scale,
        options.spatial,
    )
    features = transform.compute_features(
        colors, on_sphere=metric_spec.normalizes_rows, converted=converted_colors
    )
    del converted_colors

    dataset = create_fit_dataset(features, colors.weights, metric_spec.name, options.metric_params)
    dataset = replace(
        dataset,
        scaling=replace(dataset.scaling, input_context=HOST),  # A model's arrays are on the host.
        color_keys=colors.keys_if_8_bit,
        n_pixels=colors.n_pixels,
    )
    image_center = None if colors.positions is None else to_numpy(colors.positions[-1, :]) / 2
    pixel_prototype = np.zeros((1, colors.values.shape[1]), get_numpy_dtype(colors.values.dtype))
    parameters = fit_dataset(dataset, options, transform, pixel_prototype, image_center)
    del dataset  # Free its per-row arrays before the assignment allocates its own.

    assignment: ColorAssignment

    def compute_stats(parameters: ModelParameters) -> ClusterStats:
        nonlocal assignment
        assignment = ColorAssignment(parameters, colors, features)
        return assignment.color_stats

    parameters, _ = update_palette(parameters, compute_stats)
    assignment.parameters = parameters  # Only the palette differs.
    return assignment


def fit_dataset(
    dataset: Dataset,
    options: SegmentOptions,
    transform: FeatureTransform,
    pixel_prototype: Array,
    image_center: Array | None,
) -> ModelParameters:
    """Fit a model to the features in `dataset`.

    The palette is a placeholder until `update_palette` sets it to the clusters' mean colors.
    `pixel_prototype` is a (1, channels) host array in the image's dtype. `image_center` is the
    (n_axes,) position of the middle of the image, for a spatial model.
    """
    method_spec, method_options = METHODS[options.method], dict(options.method_options)
    n_channels = pixel_prototype.shape[1]
    if not isinstance(init := method_options.get("init", ""), str):
        method_options["init"] = _transform_init(transform, init, n_channels, image_center)
    if method_spec.fits_gaussians and not {"reg", "reg_covar"} & method_options.keys():
        method_options["reg_covar"] = partial(
            _compute_reg_covar, dataset.scaling.scale, transform, pixel_prototype
        )
    fit = method_spec.fit(
        dataset, options.k, rng=options.rng, progress=options.progress, **method_options
    )
    centers = fit.centers
    palette = pixel_prototype.repeat(len(centers), axis=0)
    if transform.space == "raw" and not options.metric_spec.normalizes_rows:
        color_centers = transform.inverse_transform(centers, n_channels)
        palette = cast_to_pixel_dtype(color_centers, pixel_prototype.dtype)
    return ModelParameters(
        palette=palette,
        centers=centers,
        feature_transform=transform,
        geometry=get_geometry(fit),
        m=fit.m if isinstance(fit, FuzzyFit) else None,
        gaussians=get_gaussians(fit) if isinstance(fit, MixtureFit) else None,
        smooth=int(options.smooth or 1),
        min_size=int(options.min_size or 1),
        converged=fit.converged,
        read_options=options.read_options,
    ).sort_by_lightness()


def update_palette(
    parameters: ModelParameters, compute_stats: Callable[[ModelParameters], ClusterStats]
) -> tuple[ModelParameters, ClusterStats]:
    """Set the palette to the clusters' mean colors, and sort the clusters by lightness.

    A pixel equidistant from two centers gets the lower label, so the statistics are recomputed
    after each reordering.
    """
    for n_remaining in reversed(range(_MAX_PALETTE_UPDATES)):
        stats = compute_stats(parameters)
        parameters = replace(parameters, palette=stats.palette)
        if not n_remaining or (reordered := parameters.sort_by_lightness()) is parameters:
            break
        parameters = reordered
    return parameters, stats


def _compute_mean_and_std(values: Array, weights: Array | None) -> tuple[Array, Array]:
    context = get_context(values)
    if values.dtype == context.widest_float:
        # A dataset has one scale for all columns, so the squares of a tiny channel would underflow.
        return compute_mean_and_std(context, values, weights)
    return prepare_dataset(values, weights).compute_mean_and_std()


def _compute_reg_covar(
    dataset_scale: float,
    transform: FeatureTransform,
    pixel_prototype: Array,
    variances: FeatureVariances,
) -> Array:
    """Return the (n_features,) term that is added to the variances of every Gaussian.

    Without it, the covariance of a single-color region (a point in color space) or of gray pixels
    (a line) would be singular.
    """
    reg_covar = _VARIANCE_REGULARIZATION * variances.cap_overall_variances(_MAX_VARIANCE_RATIO)
    if transform.space != "raw":  # In a gray image, a* and b* vary only by rounding error.
        return np.full_like(reg_covar, reg_covar.max())
    if pixel_prototype.dtype.kind in "iu":  # Add the variance of the quantization error.
        quantization_step = dataset_scale / (1 if transform.scales is None else transform.scales)
        reg_covar[: pixel_prototype.shape[1]] += quantization_step**2 / 12
    return reg_covar


def _transform_init(
    transform: FeatureTransform, init: Any, n_channels: int, image_center: Array | None
) -> Array:
    """Convert initial centers from the color space to features, positioned at `image_center`."""
    centers = to_numpy(as_matrix(init, "init")).astype(np.float64)
    n_color_features = count_space_features(transform.space, n_channels)
    if centers.shape[1] != n_color_features:
        raise ParameterValueError(
            "init", f"must have {n_color_features} columns, got {centers.shape[1]}"
        )
    positions = None if image_center is None else np.tile(image_center, (len(centers), 1))
    return transform.scale_and_append_positions(centers, positions)
