"""The metric registry. Other modules read a metric's properties here, and never test its name."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from xpcluster.exceptions import ParameterValueError
from xpcluster.formulas import metrics as formulas
from xpcluster.preprocessing import metric_inputs
from xpcluster.preprocessing.metric_inputs import MetricInputs

_NO_CLOSED_FORM = "no formula gives the center that minimizes a cluster's sum of these distances"


@dataclass(frozen=True)
class MetricSpec:
    """The properties of a metric. The defaults enable no metric-specific optimization."""

    name: str
    #: None for a metric that is not a reduction of per-feature terms.
    formula: formulas.MetricFormula | None = None
    aliases: tuple[str, ...] = ()
    #: The `metric_params` keys that are accepted when computing a distance matrix.
    parameters: tuple[str, ...] = ("w",)
    #: Applied to the inputs of a distance matrix before the formula.
    transform: Callable[[MetricInputs], MetricInputs] | None = None
    #: A faster equivalent of `formula` for Boolean rows.
    boolean_formula: formulas.MetricFormula | None = None
    #: Whether the per-feature term is monotonic in ``|x - y|``, as k-d tree pruning assumes.
    supports_kdtree: bool = False
    #: Whether this is a p-norm of ``x - y``, or a squared one: see `pairwise.extreme_range`.
    is_p_norm: bool = False
    #: Whether rows must not be multiplied by the scale that prevents overflow.
    requires_unscaled_rows: bool = False
    #: Whether Ward, centroid and median linkage may treat the distances as Euclidean.
    supports_geometric_linkage: bool = False
    #: Whether a row may be a Python set.
    accepts_sets: bool = False
    #: Whether rows are time series, compared by cross-correlation. See `pairwise.shape_based`.
    compares_series: bool = False
    is_precomputed: bool = False
    #: The metric that center-based methods use instead, if it gives the same clusters.
    equivalent_center_metric: str | None = None
    #: Appended to the error message of a center-based method that does not support this metric.
    unsupported_reason: str | None = _NO_CLOSED_FORM
    has_median_centers: bool = False
    normalizes_rows: bool = False
    whitens_rows: bool = False
    #: Whether each cluster has its own norm. Such a metric has no distance matrix.
    has_norm_factors: bool = False

    @property
    def transforms_rows(self) -> bool:
        return self.normalizes_rows or self.whitens_rows

    @property
    def supports_dask(self) -> bool:
        """Whether centers can be fitted from sums over blocks."""
        return not self.has_median_centers


_SPECS = (
    MetricSpec(
        "euclidean",
        formulas.EUCLIDEAN,
        supports_kdtree=True,
        is_p_norm=True,
        supports_geometric_linkage=True,
        unsupported_reason=None,
    ),
    MetricSpec(
        "sqeuclidean",
        formulas.SQEUCLIDEAN,
        supports_kdtree=True,
        is_p_norm=True,
        equivalent_center_metric="euclidean",
        unsupported_reason=None,
    ),
    MetricSpec(
        "manhattan",
        formulas.MANHATTAN,
        aliases=("cityblock",),
        supports_kdtree=True,
        has_median_centers=True,
        unsupported_reason="its centers are medians, which only kmeans finds",
    ),
    MetricSpec(
        "chebyshev",
        formulas.CHEBYSHEV,
        transform=metric_inputs.binarize_feature_weights,
        supports_kdtree=True,
    ),
    MetricSpec(
        "minkowski",
        formulas.MINKOWSKI,
        parameters=("p", "w"),
        transform=metric_inputs.widen_inputs,
        supports_kdtree=True,
        is_p_norm=True,
        unsupported_reason=f"{_NO_CLOSED_FORM}, except at p=1 ('manhattan') and p=2 ('euclidean')",
    ),
    MetricSpec(
        "cosine",
        formulas.COSINE,
        transform=metric_inputs.normalize_inputs,
        supports_kdtree=True,
        normalizes_rows=True,
        unsupported_reason=None,
    ),
    MetricSpec(
        "correlation",
        formulas.COSINE,
        transform=partial(metric_inputs.normalize_inputs, centered=True),
        supports_kdtree=True,
        unsupported_reason="subtract each row's mean and use 'cosine', which is then equivalent",
    ),
    MetricSpec(
        "mahalanobis",
        formulas.EUCLIDEAN,
        parameters=("VI",),
        transform=metric_inputs.whiten_inputs,
        supports_kdtree=True,
        whitens_rows=True,
        unsupported_reason=None,
    ),
    MetricSpec(
        "hamming",
        formulas.HAMMING,
        transform=metric_inputs.set_hamming_divisor,
        boolean_formula=formulas.BINARY_HAMMING,
        supports_kdtree=True,
        requires_unscaled_rows=True,
        unsupported_reason="its center is a mode; for rows of 0 and 1, 'manhattan' finds it",
    ),
    MetricSpec(
        "jaccard",
        formulas.JACCARD,
        transform=metric_inputs.binarize_inputs,
        requires_unscaled_rows=True,
        accepts_sets=True,
    ),
    MetricSpec(
        "sbd",
        parameters=(),
        compares_series=True,
        unsupported_reason="its centers are shapes, which kshape computes",
    ),
    MetricSpec(
        "precomputed",
        parameters=(),
        requires_unscaled_rows=True,
        supports_geometric_linkage=True,
        is_precomputed=True,
        unsupported_reason="centers need coordinates, which a distance matrix does not give",
    ),
    MetricSpec(
        "gustafson-kessel",
        parameters=(),
        has_norm_factors=True,
        unsupported_reason="only fuzzy_cmeans fits a norm for each cluster",
    ),
)
#: Keyed by name and by alias.
METRICS = {name: spec for spec in _SPECS for name in (spec.name, *spec.aliases)}
#: The spec of any function that the caller passes as the metric.
CALLABLE_METRIC = MetricSpec("callable")


def get_pairwise_spec(metric: Any) -> MetricSpec:
    """Return the spec of `metric`, a name or a function. Raise if it has no distance matrix."""
    if callable(metric):
        return CALLABLE_METRIC
    spec = METRICS.get(metric) if isinstance(metric, str) else None
    if spec is None or spec.has_norm_factors:
        names = ", ".join(repr(name) for name, spec in METRICS.items() if not spec.has_norm_factors)
        raise ParameterValueError(
            "metric", f"must be one of {names}, or a function, not {metric!r}"
        )
    return spec
