import io
import itertools

import numpy as np
import pytest

import xpcluster as xc
from tests.support.reference import assert_close, assert_equal, create_rng, make_blobs

pyplot = pytest.importorskip("matplotlib.pyplot")
to_hex = pytest.importorskip("matplotlib.colors").to_hex


@pytest.fixture(autouse=True)
def figure_cleanup():
    yield
    pyplot.close("all")


def test_points_and_centers_on_every_backend(backend):
    X, labels = make_blobs(40, 2, dtype="f4")
    points, centers = xc.plot.clusters(backend(X), backend(labels)).collections
    assert_equal(points.get_offsets(), X)
    assert list(map(to_hex, points.get_facecolors())) == xc.plot.cluster_colors(labels)
    assert_close(centers.get_offsets(), [X[labels == i].mean(axis=0) for i in range(4)], 1e-5)


@pytest.mark.parametrize("shape", [(200, 5), (12, 40)])
def test_more_than_two_features_are_projected_with_pca(shape):
    decomposition = pytest.importorskip("sklearn.decomposition")
    X = make_blobs(*shape)[0]
    fit, pca = xc.kmeans(X, 4), decomposition.PCA(2).fit(X)
    ax = xc.plot.clusters(X, fit)
    assert_close(np.abs(ax.collections[0].get_offsets()), np.abs(pca.transform(X)), atol=1e-8)
    assert_close(
        np.abs(ax.collections[1].get_offsets()), np.abs(pca.transform(fit.centers)), atol=1e-8
    )
    assert f"{pca.explained_variance_ratio_[0]:.0%}" in ax.get_xlabel()


def test_names_are_not_parsed_as_math_and_do_not_overlap():
    pytest.importorskip("textalloc")
    X, labels = make_blobs(60, 2)
    ax = xc.plot.clusters(X, labels, names=[rf"$\no{i}$" for i in range(60)], columns=["$^$", "b"])
    ax.figure.savefig(io.BytesIO())
    bounding_boxes = [text.get_window_extent() for text in ax.texts]
    assert len(bounding_boxes) > 45
    assert not any(a.overlaps(b) for a, b in itertools.combinations(bounding_boxes, 2))


def test_million_points_are_binned_into_image():
    X = create_rng(0).random((1_000_000, 2))
    X[:, 0] += X[:, 0] > 0.5
    image = xc.plot.clusters(X, X[:, 0] > 1).images[0].get_array()
    left_color, right_color = (
        image[:, column][image[:, column, 3] > 0][0, :3] for column in (5, -5)
    )
    assert [to_hex(left_color), to_hex(right_color)] == xc.plot.cluster_colors([0, 1])
    assert not image[:, 300, 3].any()


def test_missing_glyphs_warn_once(monkeypatch):
    monkeypatch.setattr("xpcluster.plot.fonts._CJK_FONTS", ())
    with pytest.warns(UserWarning, match="fonts-noto-cjk") as recorded_warnings:
        xc.plot.heatmap(np.eye(2), names=["札幌", "Zürich"], columns="米茶").savefig(io.BytesIO())
    assert len(recorded_warnings) == 1


def test_fallback_font_supplies_missing_glyphs(monkeypatch):
    monkeypatch.setattr("xpcluster.plot.fonts._CJK_FONTS", ("Not installed", "DejaVu Sans"))
    with pyplot.rc_context({"font.family": "cmtt10"}):
        (label,) = xc.plot.dendrogram(xc.linkage([[0]]), names=["Жук"]).get_yticklabels()
    assert (label.get_text(), label.get_fontfamily()) == ("Жук", ["cmtt10", "DejaVu Sans"])


def test_center_images_and_member_images():
    X = np.array([0, 1, 9, 100, 101])[:, None] * np.ones(6)
    center_images = [ax.images[0].get_array() for ax in xc.plot.center_images(X[::4], (2, 3)).axes]
    assert_equal(center_images, [np.zeros((2, 3)), np.ones((2, 3))])
    member_axes = xc.plot.member_images(X, [0, 0, 0, 1, 1], (2, 3), count=3).axes
    assert_close(
        [101 * image.get_array()[0, 0] for ax in member_axes for image in ax.images],
        [1, 0, 9, 100, 101],
    )
    with pytest.raises(ValueError, match="with 6 elements"):
        xc.plot.center_images(X)


def test_profiles_and_scores():
    X, labels = make_blobs(90)
    lines = xc.plot.profiles(X, labels, columns="xyz").lines
    assert_close(
        [line.get_ydata() for line in lines], [X[labels == i].mean(axis=0) for i in range(4)]
    )
    choice = xc.choose_k(X, range(2, 6), method="fuzzy")
    actual = [ax.lines[0].get_ydata() for ax in xc.plot.scores(choice).axes]
    assert_equal(actual, [list(scores_by_k.values()) for scores_by_k in choice.scores.values()])


def test_clusters_accepts_mixture_estimator():
    pytest.importorskip("sklearn")
    X = np.array([[0, 0], [1, 1], [50, 50], [51, 52]])
    centers = xc.plot.clusters(X, xc.GaussianMixture(2).fit(X)).collections[-1].get_offsets()
    assert sorted(centers.tolist()) == [[0.5, 0.5], [50.5, 51]]


def test_table_supplies_default_names(tmp_path):
    pytest.importorskip("pandas")
    path = tmp_path / "table.csv"
    for content, expected in ("n,x,y\na,4,2\nb,9,7\n", ["a", "b"]), ("x,y\n4,2\n9,7\n", ["0", "1"]):
        path.write_text(content)
        ax = xc.plot.heatmap(xc.read_table(path)).axes[0]
        assert [label.get_text() for label in ax.get_yticklabels()] == expected
        assert [label.get_text() for label in ax.get_xticklabels()] == ["x", "y"]
