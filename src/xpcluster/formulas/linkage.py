"""The Lance-Williams formulas for the cost between a merged cluster and another cluster.

When clusters a and b merge, a formula returns the cost from a third cluster c to their union. It
takes c's costs to a and b (`cost_a`, `cost_b`), the cost between a and b (`cost_ab`), and the sizes
of the three clusters. A cost is a distance or, for the geometric methods (Ward, centroid and
median), a squared distance.
"""

from typing import Any, NamedTuple

from xpcluster.formulas.metrics import Formula


class LinkageMethod(NamedTuple):
    #: The Lance-Williams formula.
    cost_formula: Formula
    #: Whether costs can be computed from the cluster centers, so that no cost matrix is needed.
    is_geometric: bool = False
    #: Whether cost(c, a + b) >= min(cost(c, a), cost(c, b)) for mutual nearest neighbors a and b.
    is_reducible: bool = True
    #: A merged cluster's size is ``(size_a + size_b) * size_factor``. 0.5 keeps all sizes equal.
    size_factor: float = 1.0


def _complete_cost(xp: Any) -> Any:
    def update_cost(
        cost_a: Any, cost_b: Any, cost_ab: Any, size_a: Any, size_b: Any, size_c: Any
    ) -> Any:
        return xp.where(cost_a > cost_b, cost_a, cost_b)

    return update_cost


def _average_cost(xp: Any) -> Any:
    def update_cost(
        cost_a: Any, cost_b: Any, cost_ab: Any, size_a: Any, size_b: Any, size_c: Any
    ) -> Any:
        size_ab = size_a + size_b
        return cost_a * (size_a / size_ab) + cost_b * (size_b / size_ab)

    return update_cost


def _centroid_cost(xp: Any) -> Any:
    def update_cost(
        cost_a: Any, cost_b: Any, cost_ab: Any, size_a: Any, size_b: Any, size_c: Any
    ) -> Any:
        fraction_a, fraction_b = size_a / (size_a + size_b), size_b / (size_a + size_b)
        return cost_a * fraction_a + cost_b * fraction_b - cost_ab * (fraction_a * fraction_b)

    return update_cost


def _ward_cost(xp: Any) -> Any:
    def update_cost(
        cost_a: Any, cost_b: Any, cost_ab: Any, size_a: Any, size_b: Any, size_c: Any
    ) -> Any:
        numerator = (size_a + size_c) * cost_a + (size_b + size_c) * cost_b - size_c * cost_ab
        return numerator / (size_a + size_b + size_c)

    return update_cost


def merged_center(xp: Any) -> Any:
    """Return the elementwise update of two merging centers, for the geometric methods."""

    def merge_centers(center_a: Any, center_b: Any, size_a: Any, size_b: Any) -> Any:
        return center_a + (center_b - center_a) * (size_b / (size_a + size_b))

    return merge_centers


WARD = LinkageMethod(_ward_cost, is_geometric=True)
LINKAGE_METHODS = {
    "complete": LinkageMethod(_complete_cost),
    "average": LinkageMethod(_average_cost),
    "weighted": LinkageMethod(_average_cost, size_factor=0.5),
    "centroid": LinkageMethod(_centroid_cost, is_geometric=True, is_reducible=False),
    "median": LinkageMethod(_centroid_cost, is_geometric=True, is_reducible=False, size_factor=0.5),
    "ward": WARD,
}


def cost_divisor(xp: Any) -> Any:
    """Return a function that maps a cluster's size to its term in the divisor of a geometric cost.

    The cost between two clusters is ``squared_center_distance / (divisor_a + divisor_b)``. For
    Ward's method, the cost is twice the increase in squared error. Otherwise the divisors sum to 1.
    """

    def compute_divisor(size: Any, is_ward: bool) -> Any:
        # `size / size` is 1 with the type of `size`.
        return 0.5 / (size if is_ward else size / size)

    return compute_divisor
