"""A metric of the center-based methods, with the parameters that were fitted for it."""

from dataclasses import dataclass
from typing import Any

from xpcluster.arrays.context import Array, ArrayContext, DType
from xpcluster.arrays.options import check_metric_params
from xpcluster.exceptions import ParameterValueError
from xpcluster.formulas.metrics import Formula, absolute_difference, squared_difference
from xpcluster.preprocessing.metrics import CALLABLE_METRIC, METRICS, MetricSpec
from xpcluster.preprocessing.transforms import Whitening, normalize_rows


@dataclass(frozen=True, eq=False)
class Geometry:
    """A metric's name and fitted parameters. The arrays are on the host."""

    metric: str = "euclidean"
    #: None unless the metric is Mahalanobis.
    whitening: Whitening | None = None
    #: The (k, d, d) `RowBlock.norm_factors` of a Gustafson-Kessel fit, or None for other metrics.
    norm_factors: Array | None = None

    @property
    def spec(self) -> MetricSpec:
        return METRICS[self.metric]

    @property
    def term(self) -> Formula:
        """The per-feature term of the objective."""
        return absolute_difference if self.spec.has_median_centers else squared_difference

    @property
    def distance_exponent(self) -> int:
        """The power to which the objective raises each distance."""
        return 1 if self.spec.has_median_centers else 2

    @property
    def on_sphere(self) -> bool:
        """Whether rows and centers are normalized to unit length."""
        return self.spec.normalizes_rows

    @property
    def transforms_rows(self) -> bool:
        return self.on_sphere or self.whitening is not None

    def transform(self, context: ArrayContext, x: Array, name: str, dtype: DType) -> Array:
        """Map (n, d) rows or centers to the space in which `term` applies.

        `name` identifies `x` in error messages.
        """
        if self.whitening:
            return self.whitening.transform(context, x, dtype)
        return normalize_rows(context, x, name, dtype) if self.on_sphere else x

    def inverse_transform(self, context: ArrayContext, centers: Array) -> Array:
        """Map (k, d) centers back to the caller's space."""
        return self.whitening.inverse_transform(context, centers) if self.whitening else centers


EUCLIDEAN: Geometry = Geometry()


def create_mahalanobis_geometry(whitening: Whitening) -> Geometry:
    """Return the geometry of `whitening`, which must be invertible to recover centers."""
    if whitening.inverse is None:
        raise ParameterValueError(
            "metric_params['VI']",
            "must be positive definite to fit centers, got a singular matrix of shape "
            f"{whitening.matrix.shape}",
        )
    return Geometry("mahalanobis", whitening)


def check_center_metric(metric: Any, metric_params: Any, supported: tuple[str, ...]) -> str:
    """Return the canonical name of `metric`, which must be among the `supported` names."""
    spec = METRICS.get(metric) if isinstance(metric, str) else None
    if spec is None or (name := spec.equivalent_center_metric or spec.name) not in supported:
        spec = CALLABLE_METRIC if callable(metric) else spec
        raise ParameterValueError(
            "metric",
            f"must be one of {', '.join(map(repr, supported))}, not {metric!r}",
            suffix=f": {spec.unsupported_reason}" if spec and spec.unsupported_reason else "",
        )
    check_metric_params(name, metric_params, ("VI",) if spec.whitens_rows else ())
    return name
