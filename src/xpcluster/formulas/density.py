"""The density of a Gaussian mixture, in a log-sum-exp form that cannot overflow.

For one row, with its squared Mahalanobis distance to each component::

    s = squared_distance / 2 - log_constant    neg_log_density: -log(proportion * density)
    r = exp(min(s) - s)                        relative_density, in [0, 1]
    r / sum(r)                                 responsibility
    log(sum(r)) - min(s)                       log_density of the mixture
"""

from typing import Any

#: Relative densities below exp(-230), about 1e-100, are flushed to 0. This keeps their products
#: out of the slow subnormal range.
_MAX_LOG_RATIO = 230.0


def neg_log_density(xp: Any) -> Any:
    def evaluate(squared_distance: Any, log_constant: Any, max_float: Any) -> Any:
        # The distance of an extreme outlier may be infinite or NaN.
        clipped = xp.where(squared_distance < max_float, squared_distance, max_float)
        return clipped * 0.5 - log_constant

    return evaluate


def relative_density(xp: Any) -> Any:
    def evaluate(min_neg_log: Any, neg_log: Any) -> Any:
        return xp.where(neg_log - min_neg_log < _MAX_LOG_RATIO, xp.exp(min_neg_log - neg_log), 0.0)

    return evaluate


def log_density(xp: Any) -> Any:
    def evaluate(min_neg_log: Any, relative_density_sum: Any) -> Any:
        return xp.log(relative_density_sum) - min_neg_log

    return evaluate
