"""The orderings that decide a pixel's label in vote smoothing, and in region merging."""

from typing import Any

#: In this many initial rounds, a region does not merge if it reaches the minimum size together with
#: the regions that selected it. This check preserves detail, but later rounds skip it, because it
#: makes merging converge slowly on a checkerboard.
N_SIZE_CHECKED_ROUNDS = 2


def vote_score(xp: Any) -> Any:
    """Return a function that packs (n_votes, is_center, priority) into one integer sort key.

    `is_center` is 1 for the label of the window's center pixel, and otherwise 0. `priority` breaks
    the remaining ties, and can be recovered as the key modulo `n_priorities`.
    """

    def evaluate(n_votes: Any, is_center: Any, priority: Any, n_priorities: Any) -> Any:
        return (n_votes * 2 + is_center) * n_priorities + priority

    return evaluate


def region_order(xp: Any) -> Any:
    """Return a comparison of regions by size. On equal sizes, the lower root counts as larger.

    A root is a region's union-find representative, and roots ascend in raster order. In each round,
    every small region selects the largest of its neighbors and itself, by their sizes at the start
    of the round. It merges into that region, subject to `N_SIZE_CHECKED_ROUNDS`. The order is
    strict, so the merges form a forest that is independent of their sequence. Each tree keeps the
    root and the label of its largest region.
    """

    def is_larger(size: Any, root: Any, other_size: Any, other_root: Any) -> Any:
        return (size > other_size) | ((size == other_size) & (root < other_root))

    return is_larger
