"""Union-find on an integer array `parents` of shape (n,).

``parents[i]`` is the parent of element i or, if i is a root, the negated size of its set. Indices
are cast to uint64, so that Numba emits no check for negative indices.
"""

from typing import Any

import numpy as np

from xpcluster.kernels.jit.compiler import In, Kernel, Out, compile_inline


@compile_inline
def find_root(parents: Out, element: Any) -> Any:
    """Return the root of `element`, and shorten its path by path splitting."""
    node = np.uint64(element)
    while parents[node] >= 0:
        parent = np.uint64(parents[node])
        if parents[parent] >= 0:
            parents[node] = parents[parent]
        node = parent
    return np.int64(node)


@compile_inline
def union_roots(parents: Out, source: Any, target: Any) -> None:
    """Merge the set of `source` into that of `target`. Both must be roots."""
    if source != target:
        parents[np.uint64(target)] += parents[np.uint64(source)]
        parents[np.uint64(source)] = target


@Kernel
def union_pairs(parents: Out, left: In, right: In) -> None:
    """Merge the sets of ``left[i]`` and ``right[i]``, both (n_pairs,), where ``right[i] >= 0``."""
    for pair in range(left.size):
        if right[pair] >= 0:
            a, b = find_root(parents, left[pair]), find_root(parents, right[pair])
            union_roots(parents, max(a, b), min(a, b))


@Kernel
def find_roots(parents: Out, roots: Out, start: int) -> None:
    """Set ``roots[i]`` to the root of element ``start + i``, for each i in the 1-D `roots`."""
    for i in range(roots.size):
        roots[i] = find_root(parents, start + i)


@Kernel
def label_sets(
    parents: Out, representatives: In, elements: In, root_labels: Out, labels: Out
) -> None:
    """Set ``labels[i]`` to the label of the set of ``representatives[elements[i]]``.

    A negative representative gives the label -1. Sets are numbered in order of first occurrence in
    `elements`, counting only the elements that are their own representatives. `root_labels` is a
    scratch array. All arrays have the shape (n,).
    """
    n_sets = 0
    root_labels[:] = -1
    for element in elements:
        if representatives[element] == element and root_labels[find_root(parents, element)] < 0:
            root_labels[find_root(parents, element)], n_sets = n_sets, n_sets + 1
    for i in range(labels.size):
        representative = representatives[elements[i]]
        labels[i] = root_labels[find_root(parents, representative)] if representative >= 0 else -1
