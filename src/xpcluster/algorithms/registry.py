"""The registry of methods that have a parameter `k`, for callers that select one by name."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from xpcluster.algorithms import fuzzy, kmeans, kshape, mixture
from xpcluster.arrays.options import check_choice
from xpcluster.preprocessing.geometry import check_center_metric


@dataclass(frozen=True)
class MethodSpec:
    name: str
    fit: Callable[..., Any]
    #: The supported metrics; the first is the default.
    metrics: tuple[str, ...]
    #: The scores that `choose_k` reports.
    scores: tuple[str, ...]
    #: The score that selects k by default.
    default_score: str = "silhouette"
    has_memberships: bool = False
    #: Whether the method takes the option `m`.
    has_fuzzy_exponent: bool = False
    #: Whether the fit has covariances, and accepts `reg_covar`.
    fits_gaussians: bool = False
    supports_images: bool = True
    #: Whether rows are time series, which the method normalizes itself.
    is_time_series_method: bool = False


_LABEL_SCORES = ("silhouette", "calinski_harabasz", "davies_bouldin")
_SPECS = (
    MethodSpec("kmeans", kmeans.kmeans, kmeans.METRICS, (*_LABEL_SCORES, "inertia")),
    MethodSpec(
        "fuzzy",
        fuzzy.fuzzy_cmeans,
        fuzzy.METRICS,
        (*_LABEL_SCORES, "xie_beni", "partition_coefficient", "objective"),
        has_memberships=True,
        has_fuzzy_exponent=True,
    ),
    MethodSpec(
        "gmm",
        mixture.gaussian_mixture,
        ("euclidean",),
        (*_LABEL_SCORES, "bic", "aic", "log_likelihood"),
        default_score="bic",
        has_memberships=True,
        fits_gaussians=True,
    ),
    MethodSpec(
        "kshape",
        kshape.kshape,
        ("sbd",),
        ("silhouette", "inertia"),
        supports_images=False,
        is_time_series_method=True,
    ),
)
METHODS = {spec.name: spec for spec in _SPECS}
IMAGE_METHODS = {spec.name: spec for spec in _SPECS if spec.supports_images}
#: Parameters of the fit functions that are not method options.
_COMMON_PARAMETERS = {"X", "k", "weights", "rng", "progress"}


def check_method(
    method: str,
    options: dict[str, Any],
    caller: str,
    methods: Mapping[str, MethodSpec] = IMAGE_METHODS,
) -> tuple[MethodSpec, str]:
    """Return the spec of `method` and the metric that `options` select.

    `caller` is the name of the public function, for error messages.
    """
    spec = methods[check_choice("method", method, methods)]
    if options:
        known_options = sorted(set(inspect.signature(spec.fit).parameters) - _COMMON_PARAMETERS)
        if unknown_options := sorted(set(options) - set(known_options)):
            raise TypeError(
                f"{caller} has no option {unknown_options[0]!r}; "
                f"the options of method={method!r} are {', '.join(known_options)}"
            )
    metric = options.get("metric", spec.metrics[0])
    return spec, check_center_metric(metric, options.get("metric_params"), spec.metrics)
