"""The smoothing and region primitives, against SciPy's filters and connected components."""

from itertools import count

import numpy as np
import pytest
from scipy import ndimage

from tests.support.reference import (
    assert_equal,
    compute_majority_labels,
    compute_window_sums,
    create_rng,
)
from xpcluster.arrays.context import ArrayContext, get_context, to_numpy
from xpcluster.formulas.postprocessing import N_SIZE_CHECKED_ROUNDS
from xpcluster.kernels import select_primitives
from xpcluster.kernels.contracts import MembershipTable


def run_primitive(name, labels, *args):
    result = getattr(select_primitives(get_context(labels)), name)(labels, *args)
    assert (result.dtype, result.device) == (labels.dtype, labels.device)
    return to_numpy(result)


def make_labels(shape, k, patch_width=1, excluded_fraction=0.2, dtype="u1"):
    """Return an image of constant patches with 20% random labels. Excluded pixels have label k."""
    rng = create_rng(0)
    labels = rng.integers(0, k, shape)[tuple(np.indices(shape) // patch_width)]
    labels = np.where(rng.random(shape) < 0.2, rng.integers(0, k, shape), labels)
    return np.where(rng.random(shape) < excluded_fraction, k, labels).astype(dtype)


def iterate_region_masks(labels, k):
    for label in range(k):
        components, n_components = ndimage.label(labels == label)
        yield from (components == index for index in range(1, n_components + 1))


def compute_reference_merge(labels, k, min_size):
    """Return the expected result of `merge_small_regions`, computed with a mask per region."""
    # A region's root is the flat index of its first pixel. A merge keeps the larger region's root.
    roots = np.full(labels.shape, -1)
    for region in iterate_region_masks(labels, k):
        roots[region] = region.argmax()
    for round_number in count(1):
        sizes, target_by_root = np.bincount(roots[roots >= 0]), {}
        sizes_with_incoming = sizes.copy()
        for root in np.flatnonzero((sizes > 0) & (sizes < min_size)):
            adjacent_roots = set(roots[ndimage.binary_dilation(roots == root)]) - {-1}
            target_root = min(adjacent_roots, key=lambda candidate: (-sizes[candidate], candidate))
            if target_root != root:
                target_by_root[root] = target_root
        for child, parent in target_by_root.items():
            sizes_with_incoming[parent] += sizes[child]
        # In the first rounds, a region does not merge if its incoming merges grow it to `min_size`.
        if round_number <= N_SIZE_CHECKED_ROUNDS:
            target_by_root = {
                root: target_by_root[root]
                for root in target_by_root
                if sizes_with_incoming[root] < min_size
            }
        if not target_by_root:
            break
        for root, target_root in target_by_root.items():
            while target_root in target_by_root:
                target_root = target_by_root[target_root]
            roots[roots == root] = target_root
    return np.where(roots < 0, k, labels.ravel()[roots])


@pytest.mark.parametrize(
    ("shape", "k", "window_width", "dtype"),
    [
        ((1, 1), 1, 3, "u1"),
        ((1, 70), 1, 5, "u1"),
        ((250, 601), 4, 7, "u1"),
        ((9, 7), 3, 31, "u1"),
        ((40, 70), 3, 31, "u1"),
        ((40, 70), 3, 35, "u1"),
        ((7, 8, 9), 5, 3, "u1"),
        ((4, 19, 66), 5, 5, "i4"),
        ((20, 70), 255, 11, "u1"),
        ((20, 70), 300, 3, "u2"),
    ],
)
def test_vote_smoothing_matches_reference(kernel_backend, shape, k, window_width, dtype):
    labels, precedence = make_labels(shape, k, 4, dtype=dtype), create_rng(1).permutation(k)
    assert_equal(
        run_primitive("smooth_by_vote", kernel_backend(labels), precedence.tolist(), window_width),
        compute_majority_labels(labels, precedence, window_width),
    )


def test_vote_smoothing_with_256_labels_does_not_overflow(kernel_backend):
    """Excluded pixels have the label k = 256, which must not wrap around to 0 in uint8."""
    labels, precedence = make_labels((9, 70), 256, 3, 0), np.arange(256)
    assert_equal(
        run_primitive("smooth_by_vote", kernel_backend(labels), precedence.tolist(), 3),
        compute_majority_labels(labels, precedence, 3),
    )


@pytest.mark.parametrize("uses_table", [True, False])
@pytest.mark.parametrize(
    ("shape", "window_width", "dtype"),
    [
        ((1, 1), 3, "f4"),
        ((37, 70), 5, "f4"),
        ((20, 40), 33, "f8"),
        ((20, 40), 35, "f4"),
        ((9, 18, 35), 3, "f4"),
    ],
)
def test_membership_smoothing_selects_the_largest_window_sum(
    kernel_backend, monkeypatch, shape, window_width, dtype, uses_table
):
    # One-row chunks make the portable form split the image into as many slabs as possible.
    monkeypatch.setattr(ArrayContext, "split_rows", lambda *_: iter([slice(0, 1)]))
    k, color_indices = 4, make_labels(shape, 50, dtype="i4")
    # The window sums of these memberships are exact, and have ties.
    color_memberships = create_rng(1).integers(0, 5, (51, k)) / 4
    color_memberships[50] = 0
    labels = np.where(color_indices == 50, k, 0).astype("u1")
    window_sums = [
        compute_window_sums(column[color_indices], window_width) for column in color_memberships.T
    ]
    membership_table = MembershipTable(
        kernel_backend(color_memberships, dtype), kernel_backend(color_indices.ravel())
    )
    get_memberships = membership_table if uses_table else membership_table.__call__
    assert_equal(
        run_primitive(
            "smooth_by_memberships", kernel_backend(labels), k, window_width, get_memberships
        ),
        np.where(labels == k, k, np.argmax(window_sums, axis=0)),
    )


def test_membership_smoothing_with_256_labels_does_not_overflow(kernel_backend):
    labels = kernel_backend(np.zeros((3, 3), "u1"))
    table = MembershipTable(kernel_backend(np.eye(256), "f4"), kernel_backend([255] * 9, "i4"))
    assert_equal(run_primitive("smooth_by_memberships", labels, 256, 3, table), 255)


@pytest.mark.parametrize("min_size", [2, 7, 60, 10**12])
@pytest.mark.parametrize("shape", [(1, 1), (1, 70), (70, 1), (40, 55), (9, 10, 11)])
@pytest.mark.parametrize(("patch_width", "excluded_fraction"), [(1, 0), (1, 0.35), (40, 0.05)])
def test_merging_leaves_no_small_region_with_a_neighbor(
    fused_backend, monkeypatch, shape, min_size, patch_width, excluded_fraction
):
    monkeypatch.setattr("xpcluster.kernels.host.regions._PIXELS_PER_CALL", 300)
    labels = make_labels(shape, 3, patch_width, excluded_fraction)
    merged = run_primitive("merge_small_regions", fused_backend(labels), 3, min_size)
    assert_equal(merged, compute_reference_merge(labels, 3, min_size))
    assert_equal(merged == 3, labels == 3)
    for region in iterate_region_masks(labels, 3):
        assert len(set(merged[region])) == 1
        assert region.sum() < min_size or (merged[region] == labels[region]).all()
    for region in iterate_region_masks(merged, 3):
        border = ndimage.binary_dilation(region) & ~region
        assert region.sum() >= min_size or (merged[border] == 3).all()


@pytest.mark.parametrize(
    ("labels", "min_size", "expected"),
    [
        pytest.param([2, 2, 0, 1, 1], 2, [2, 2, 2, 1, 1], id="first of two equal neighbors wins"),
        pytest.param([0, 0, 0, 1], 9, [0, 0, 0, 0], id="all regions below min_size"),
        pytest.param(
            [0, 1, 1, 2, 2, 2], 3, [1, 1, 1, 2, 2, 2], id="incoming merge reaches min_size"
        ),
        pytest.param([0, 1, 1, 2, 2, 2], 4, [2] * 6, id="transitive merges"),
        pytest.param([1, 0] * 3000, 2, [1] * 5994 + [0] * 3 + [1] * 3, id="long transitive merges"),
    ],
)
def test_merging_matches_known_results(fused_backend, labels, min_size, expected):
    merged = run_primitive("merge_small_regions", fused_backend([labels], "u1"), 3, min_size)
    assert_equal(merged, [expected])


def test_merging_over_many_rounds_matches_reference(fused_backend):
    """The run lengths are a ruler sequence (2, 3, 2, 4, ...), so each round halves the regions."""
    run_lengths = [1 + (index & -index).bit_length() for index in range(1, 1024)]
    labels = np.repeat(np.arange(1023) % 3, run_lengths)[None].astype("u1")
    merged = run_primitive("merge_small_regions", fused_backend(labels), 3, 10**6)
    assert_equal(merged, compute_reference_merge(labels, 3, 10**6))
