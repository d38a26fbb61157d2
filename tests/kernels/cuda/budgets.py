"""The maximum number of device operations and synchronizations of every public call."""

from collections.abc import Callable
from typing import NamedTuple

import xpcluster as xc

#: The budget of each iteration that a call reports to `progress`, in addition to its `Budget`.
OPERATIONS_PER_STEP, SYNCHRONIZATIONS_PER_STEP = 3, 1
#: With this `Budget.side_length`, the library's size thresholds are unchanged, and the distance
#: matrix is a single tile. With a larger one, `budget_inputs.lower_size_thresholds` makes the
#: input take the code paths of millions of rows.
SMALL_SIDE_LENGTH = 8


class Budget(NamedTuple):
    #: Each parameter receives the `budget_inputs.Inputs` attribute of the same name, except
    #: `progress`, a callback. Each iteration reported to it may add `OPERATIONS_PER_STEP`.
    call: Callable
    max_operations: int
    max_synchronizations: int
    #: Whether the call loops over chunks of rows. If so, the maxima hold only for the baseline
    #: row count.
    loops_over_rows: bool = False
    #: Whether the call loops over clusters. If so, the maxima hold only for k up to 16.
    loops_over_clusters: bool = False
    #: Whether the size of a transfer is proportional to the number of rows.
    has_per_row_transfer: bool = False
    #: The baseline input has ``side_length ** 2`` rows, or is a square image of that many pixels.
    side_length: int = 32


def _make_segment_call(**options):
    return lambda photo, k, progress: xc.segment(photo, k, progress=progress, max_iter=3, **options)


def _make_fit_call(fit_function, **options):
    return lambda X, k, progress: fit_function(X, k, progress=progress, max_iter=3, **options)


#: A key is a public name, optionally followed by a space and a description of the arguments.
BUDGETS = {
    "segment": Budget(lambda photo, k: xc.segment(photo, k, max_iter=3), 120, 30),
    "segment fuzzy": Budget(_make_segment_call(method="fuzzy"), 120, 30),
    "segment gmm": Budget(_make_segment_call(method="gmm"), 120, 30, loops_over_rows=True),
    "segment uint16 bands": Budget(
        lambda multiband_image, k, progress: xc.segment(
            multiband_image, k, progress=progress, max_iter=3
        ),
        60,
        15,
    ),
    "segment float32": Budget(
        lambda float_photo, k, progress: xc.segment(float_photo, k, progress=progress, max_iter=3),
        60,
        15,
    ),
    "segment spatial": Budget(_make_segment_call(spatial=0.5), 150, 30),
    "segment smooth": Budget(_make_segment_call(smooth=5), 150, 30),
    "segment min_size": Budget(_make_segment_call(min_size=50), 150, 30),
    "segment lab": Budget(_make_segment_call(space="lab"), 200, 25, loops_over_rows=True),
    "fit_model": Budget(lambda photo, k: xc.fit_model([photo], k, max_iter=3), 80, 20),
    # The colors of several images are merged on the host.
    "fit_model several images": Budget(
        lambda photo, k: xc.fit_model([photo, photo], k, max_iter=3),
        80,
        25,
        has_per_row_transfer=True,
    ),
    "Model.apply": Budget(lambda segmentation, photo: segmentation.model.apply(photo), 8, 2),
    "Segmentation.apply": Budget(lambda segmentation, photo: segmentation.apply(photo), 8, 2),
    "Segmentation.mask": Budget(lambda segmentation: segmentation.mask(0), 1, 0),
    "Segmentation.render": Budget(lambda segmentation: segmentation.render(), 3, 0),
    "Segmentation.memberships": Budget(lambda segmentation: segmentation.memberships(), 4, 0),
    "Segmentation.memberships fuzzy": Budget(
        lambda fuzzy_segmentation: fuzzy_segmentation.memberships(), 40, 3, loops_over_rows=True
    ),
    "kmeans": Budget(_make_fit_call(xc.kmeans), 60, 15),
    # An input this small is not subsampled, so all rows are downloaded for seeding and refinement.
    "kmeans few rows": Budget(
        _make_fit_call(xc.kmeans), 60, 15, has_per_row_transfer=True, side_length=SMALL_SIDE_LENGTH
    ),
    # side_length=64 gives 4,096 rows, the minimum for which the number of buckets is O(sqrt(n)).
    "kmeans_plusplus": Budget(
        lambda X, k: xc.kmeans_plusplus(X, k), 187, 51, loops_over_clusters=True, side_length=64
    ),
    "KMeansFit.predict": Budget(lambda kmeans_fit, X: kmeans_fit.predict(X), 6, 2),
    "KMeansFit.distances": Budget(lambda kmeans_fit, X: kmeans_fit.distances(X), 8, 2),
    "KMeansFit.objective_on": Budget(lambda kmeans_fit, X: kmeans_fit.objective_on(X), 7, 3),
    "fuzzy_cmeans": Budget(_make_fit_call(xc.fuzzy_cmeans), 60, 15),
    "FuzzyFit.predict": Budget(lambda fuzzy_fit, X: fuzzy_fit.predict(X), 6, 2),
    "FuzzyFit.distances": Budget(lambda fuzzy_fit, X: fuzzy_fit.distances(X), 8, 2),
    "FuzzyFit.memberships": Budget(lambda fuzzy_fit, X: fuzzy_fit.memberships(X), 5, 2),
    "FuzzyFit.objective_on": Budget(lambda fuzzy_fit, X: fuzzy_fit.objective_on(X), 6, 3),
    "gaussian_mixture": Budget(_make_fit_call(xc.gaussian_mixture), 60, 15),
    "MixtureFit.predict": Budget(lambda mixture_fit, X: mixture_fit.predict(X), 6, 2),
    "MixtureFit.log_density": Budget(lambda mixture_fit, X: mixture_fit.log_density(X), 7, 2),
    "MixtureFit.memberships": Budget(lambda mixture_fit, X: mixture_fit.memberships(X), 6, 2),
    "MixtureFit.objective_on": Budget(lambda mixture_fit, X: mixture_fit.objective_on(X), 7, 3),
    "calinski_harabasz": Budget(
        lambda X, labels: xc.calinski_harabasz(X, labels), 49, 9, loops_over_rows=True
    ),
    "davies_bouldin": Budget(
        lambda X, labels: xc.davies_bouldin(X, labels), 49, 9, loops_over_rows=True
    ),
    "nearest": Budget(lambda X, k: xc.nearest(X, X[:k, :]), 10, 2, side_length=SMALL_SIDE_LENGTH),
    "pairwise_distances": Budget(
        lambda X: xc.pairwise_distances(X), 5, 1, side_length=SMALL_SIDE_LENGTH
    ),
    "pdist": Budget(lambda X: xc.pdist(X), 10, 2, side_length=SMALL_SIDE_LENGTH),
    "silhouette": Budget(
        lambda X, labels: xc.silhouette(X, labels),
        58,
        6,
        has_per_row_transfer=True,
        side_length=SMALL_SIDE_LENGTH,
    ),
    "choose_k": Budget(
        lambda X, k: xc.choose_k(X, [2, k], max_iter=1),
        184,
        32,
        has_per_row_transfer=True,
        side_length=SMALL_SIDE_LENGTH,
    ),
    "kshape": Budget(
        lambda X, k: xc.kshape(X, k, max_iter=1),
        2808,
        84,
        loops_over_clusters=True,
        has_per_row_transfer=True,
        side_length=SMALL_SIDE_LENGTH,
    ),
    "KShapeFit.predict": Budget(
        lambda kshape_fit, X: kshape_fit.predict(X), 76, 2, side_length=SMALL_SIDE_LENGTH
    ),
    "dbscan": Budget(
        lambda X: xc.dbscan(X, 1.0), 56, 8, has_per_row_transfer=True, side_length=SMALL_SIDE_LENGTH
    ),
    "linkage": Budget(
        lambda X: xc.linkage(X),
        453,
        27,
        loops_over_rows=True,
        has_per_row_transfer=True,
        side_length=SMALL_SIDE_LENGTH,
    ),
    "linkage single": Budget(
        lambda X: xc.linkage(X, "single"),
        52,
        7,
        loops_over_rows=True,
        has_per_row_transfer=True,
        side_length=SMALL_SIDE_LENGTH,
    ),
    "linkage average": Budget(
        lambda X: xc.linkage(X, "average"),
        619,
        27,
        loops_over_rows=True,
        has_per_row_transfer=True,
        side_length=SMALL_SIDE_LENGTH,
    ),
    "Tree.cut": Budget(
        lambda tree, k: tree.cut(k), 1, 0, has_per_row_transfer=True, side_length=SMALL_SIDE_LENGTH
    ),
}

#: The public names that compute nothing on a device: settings, transfers and files.
EXEMPT_NAMES = {
    "asarray",
    "backends",
    "config",
    "load_model",
    "migrate_pickle",
    "read_image",
    "read_table",
    "to_numpy",
}
