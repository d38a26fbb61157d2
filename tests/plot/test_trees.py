import io
import itertools

import numpy as np
import pytest

import xpcluster as xc
from tests.support.reference import assert_close, assert_equal, create_rng, make_blobs, make_column

hierarchy = pytest.importorskip("scipy.cluster.hierarchy")
pyplot = pytest.importorskip("matplotlib.pyplot")
to_hex = pytest.importorskip("matplotlib.colors").to_hex


@pytest.fixture(autouse=True)
def figure_cleanup():
    yield
    pyplot.close("all")


def get_texts(tick_labels):
    return [label.get_text() for label in tick_labels]


def get_leaf_colors(ax):
    """Return the hex colors of the lines that start at height 0, in leaf order."""
    (line_collection,) = ax.collections
    lines_and_colors = zip(
        line_collection.get_segments(), line_collection.get_colors(), strict=True
    )
    return [
        color
        for _, color in sorted(
            (line[0, 1], to_hex(rgba)) for line, rgba in lines_and_colors if not line[0, 0]
        )
    ]


@pytest.mark.parametrize("method", ["ward", "centroid"])
def test_line_coordinates_match_scipy(method):
    tree = xc.linkage(create_rng(0).normal(size=(30, 2)), method)
    ax, expected = xc.plot.dendrogram(tree), hierarchy.dendrogram(tree.matrix, no_plot=True)
    actual_vertices = np.concatenate([line[:2] for line in ax.collections[0].get_segments()])
    expected_vertices = np.c_[np.ravel(expected["dcoord"]), (np.ravel(expected["icoord"]) - 5) / 10]
    assert_close(sorted(actual_vertices.tolist()), sorted(expected_vertices.tolist()))
    assert get_texts(ax.get_yticklabels()) == expected["ivl"]


@pytest.mark.parametrize("cut_options", [{"k": 4}, {"k": 1}, {"k": 20}, {"height": 3.0}])
def test_colors_and_cut_line_match_cut(cut_options):
    tree = xc.linkage(make_blobs(20)[0])
    ax, labels = xc.plot.dendrogram(tree, **cut_options), tree.cut(**cut_options)
    assert get_leaf_colors(ax) == xc.plot.cluster_colors(labels[tree.leaf_order])
    for line in ax.lines:
        assert_equal(tree.cut(height=line.get_xdata()[0]), labels)
    assert len(ax.lines) == (cut_options.get("k") not in (1, 20))


def test_deep_tree_has_all_leaves():
    ax = xc.plot.dendrogram(xc.linkage(make_column(np.arange(1500) ** 2), "single"))
    assert len(get_leaf_colors(ax)) == 1500


def test_large_tree_is_truncated():
    tree = xc.linkage(create_rng(0).normal(size=(5000, 2)))
    names = get_texts(xc.plot.dendrogram(tree, 3).get_yticklabels())
    leaf_row_counts = [int(name.strip("( rows)").replace(",", "")) for name in names]
    assert sorted(leaf_row_counts) == sorted(np.bincount(tree.cut(40)))


def test_figure_height_grows_with_leaves_and_names_are_not_parsed_as_math():
    figure_heights = []
    for n_leaves in 1, 10, 100:
        names = [rf"$\oops{i}$" for i in range(n_leaves)]
        ax = xc.plot.dendrogram(xc.linkage(make_column(range(n_leaves))), names=names)
        ax.figure.savefig(io.BytesIO())
        figure_heights.append(ax.figure.get_figheight())
    assert figure_heights == sorted(set(figure_heights))
    bounding_boxes = [label.get_window_extent() for label in ax.get_yticklabels()]
    assert not any(a.overlaps(b) for a, b in itertools.pairwise(bounding_boxes))


def test_heatmap_is_ordered_by_both_trees(backend):
    X = create_rng(0).normal(size=(5, 4)).astype("f4")
    ax = xc.plot.heatmap(backend(X), 2, method="single", names="abcde", columns="wxyz").axes[0]
    row_order, column_order = (
        hierarchy.leaves_list(hierarchy.linkage(x, "single")) for x in (X, X.T)
    )
    assert_equal(ax.images[0].get_array(), X[row_order][:, column_order])
    assert get_texts(ax.get_yticklabels()) == ["abcde"[i] for i in row_order]
    assert get_texts(ax.get_xticklabels()) == ["wxyz"[i] for i in column_order]


def test_invalid_arguments_raise():
    tree = xc.linkage(np.eye(3))
    with pytest.raises(ValueError, match="names must have 3 entries"):
        xc.plot.dendrogram(tree, names="ab")
    with pytest.raises(TypeError, match=r"result of xc\.linkage"):
        xc.plot.dendrogram(tree.matrix)
    with pytest.raises(ValueError, match="row_tree must have 4 leaves, got 3"):
        xc.plot.heatmap(np.eye(4), row_tree=tree)
