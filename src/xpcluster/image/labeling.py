"""Assigning colors, and then pixels, to a model's clusters."""

from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple, cast

import numpy as np

from xpcluster.arrays.context import (
    Array,
    ArrayContext,
    DType,
    get_context,
    get_numpy_dtype,
)
from xpcluster.arrays.memory import check_memory
from xpcluster.dataset.array_dataset import ArrayDataset
from xpcluster.dataset.factory import prepare_dataset
from xpcluster.image import smoothing
from xpcluster.image.colors import Colors, cast_to_pixel_dtype
from xpcluster.image.parameters import ModelParameters
from xpcluster.image.pixel_data import PixelData
from xpcluster.kernels import select_primitives
from xpcluster.kernels.contracts import LabeledRows, MembershipFunction, MembershipTable
from xpcluster.kernels.portable.sums import compute_means_from_sums
from xpcluster.preprocessing.chunking import build_by_chunks


class ClusterStats(NamedTuple):
    """The statistics of one image under one model."""

    #: (k, channels) mean colors, on the host.
    palette: Array
    #: (k,) fractions of the total weight, on the host.
    shares: Array
    inertia: float
    #: The label image, if it was computed with the statistics.
    labels: Array | None = None


class ColorAssignment:
    """The cluster of each color, from which labels, memberships and statistics are derived."""

    def __init__(
        self, parameters: ModelParameters, colors: Colors, features: Array | None = None
    ) -> None:
        """Assign `colors` to clusters. Pass their (n, n_features) `features` if available."""
        self.parameters, self._colors, self._precomputed_features = parameters, colors, features
        geometry, transform = parameters.geometry, parameters.feature_transform
        if features is None:
            features = transform.compute_features(colors, on_sphere=geometry.on_sphere)
        self._dataset = dataset = prepare_dataset(
            features, colors.weights, centers=parameters.centers, geometry=geometry
        )
        self._centers = dataset.transform_centers(parameters.centers)
        self._features_are_colors = features is colors.values and not geometry.transforms_rows
        self._labeled_rows, self._compute_row_memberships = _assign_rows(
            dataset, self._centers, parameters, needs_sums=self._features_are_colors
        )
        self.inertia = (
            dataset.scaling.unscale_objective(self._labeled_rows.objective) / colors.unit_weight
        )

    def reassign(self, parameters: ModelParameters) -> "ColorAssignment":
        """Return the assignment of the same colors under a reordering of the clusters."""
        if parameters is self.parameters:
            return self
        return ColorAssignment(parameters, self._colors, self._precomputed_features)

    @cached_property
    def color_stats(self) -> ClusterStats:
        """The statistics before postprocessing.

        The palette entry of an empty cluster is the image color nearest to its center.
        """
        means, masses = self.compute_color_means()
        if masses.min() <= 0:
            nearest_row_indices = [
                self._find_nearest_row_index(i) for i in range(self.parameters.k)
            ]
            means, _ = self.compute_color_means(nearest_row_indices)
        return self._build_stats(means, masses)

    def compute_pixel_stats(self, pixel_data: PixelData, labels: Array) -> ClusterStats:
        """Return the statistics of postprocessed `labels`. An empty cluster keeps its color."""
        return self._build_stats(*self.compute_pixel_means(pixel_data, labels))

    def compute_color_means(
        self, fallback_row_indices: list[int] | None = None
    ) -> tuple[Array, Array]:
        """Return the (k, channels) mean colors and the (k,) masses, in units of opaque pixels.

        The mean of empty cluster i is the color in row ``fallback_row_indices[i]``.
        """
        if self._features_are_colors:
            dataset, anchors = self._dataset, self._centers
        else:
            dataset = prepare_dataset(self._colors.values, self._colors.weights)
            anchors = np.tile(dataset.get_max_weight_row(), (self.parameters.k, 1))
        sums = self._labeled_rows.sums if self._features_are_colors else None
        if fallback_row_indices is not None:
            anchors, sums = dataset.take_rows(fallback_row_indices), None
        if sums is None:
            sums = dataset.sum_by_label(self._labeled_rows.labels, anchors)
        means, masses = compute_means_from_sums(sums, anchors), sums[:, -1]
        unit_weight = dataset.scaling.weight_scale * self._colors.unit_weight
        return means / dataset.scaling.scale, masses / unit_weight

    def compute_pixel_means(self, pixel_data: PixelData, labels: Array) -> tuple[Array, Array]:
        """Return the mean colors and the masses under `labels` of shape ``pixel_data.shape``."""
        context, xp = self._dataset.context, self._dataset.xp
        opacity = None if pixel_data.opacity is None else context.transfer(pixel_data.opacity)
        dataset = prepare_dataset(context.transfer(pixel_data.pixels), opacity)
        # Resize to add a row for excluded pixels, and because a gray model may label an RGB
        # image, and vice versa.
        anchors = np.resize(self.parameters.palette, (self.parameters.k + 1, dataset.n_features))
        anchors = dataset.transform_centers(anchors)
        flat_labels = xp.reshape(labels, (-1,))
        means, masses = dataset.compute_means(flat_labels, anchors)
        unit_weight = dataset.scaling.weight_scale * pixel_data.max_opacity
        return means[:-1, :] / dataset.scaling.scale, masses[:-1] / unit_weight

    def compute_labels(self, pixel_data: PixelData) -> Array:
        """Return postprocessed labels of shape ``pixel_data.shape``, with k for excluded pixels."""
        labels = self._look_up_labels(pixel_data)
        if self.parameters.smooth > 1:
            labels = self._smooth_labels(pixel_data, labels)
        if self.parameters.min_size > 1:
            labels = self._merge_small_regions(labels)
        return labels

    def compute_memberships(self, pixel_data: PixelData) -> Array:
        """Return the smoothed (*pixel_data.shape, k) memberships of a fuzzy or mixture model."""
        context, dtype = self._dataset.context, self._dataset.scaling.dtype
        k, window_width = self.parameters.k, self.parameters.smooth
        shape = pixel_data.pixels.shape[0], k
        get_memberships = self._create_membership_function(pixel_data)
        check_memory(context, shape, dtype, "an array of memberships", "crop the image")
        if window_width > 1:
            labels = self._look_up_labels(pixel_data)
            return smoothing.average_memberships(labels, k, window_width, get_memberships, dtype)
        memberships = build_by_chunks(context, shape, dtype, get_memberships)
        return context.xp.reshape(memberships, (*pixel_data.shape, k))

    def _look_up_labels(self, pixel_data: PixelData) -> Array:
        context, xp, k = self._dataset.context, self._dataset.xp, self.parameters.k
        valid_mask = self._compute_valid_mask(pixel_data)
        has_excluded = valid_mask is not None and not bool(xp.all(valid_mask))
        dtype = select_label_dtype(context, pixel_data, k if has_excluded else k - 1)
        labels = self._colors.expand_to_pixels(
            xp.astype(self._labeled_rows.labels, dtype, copy=False)
        )
        return xp.reshape(
            xp.where(valid_mask, labels, k) if has_excluded else labels, pixel_data.shape
        )

    def _smooth_labels(self, pixel_data: PixelData, labels: Array) -> Array:
        k, window_width = self.parameters.k, self.parameters.smooth
        primitives = select_primitives(self._dataset.context)
        if self.parameters.has_memberships:
            get_memberships = self._create_membership_function(pixel_data)
            return primitives.smooth_by_memberships(labels, k, window_width, get_memberships)
        # Tied votes are decided by center coordinates and not by label, because the clusters are
        # renumbered by the mean colors of the smoothed labels.
        precedence = np.lexsort(self.parameters.centers.T[::-1]).tolist()
        return primitives.smooth_by_vote(labels, precedence, window_width)

    def _merge_small_regions(self, labels: Array) -> Array:
        primitives = select_primitives(self._dataset.context)
        return primitives.merge_small_regions(labels, self.parameters.k, self.parameters.min_size)

    def _create_membership_function(self, pixel_data: PixelData) -> MembershipFunction:
        dataset, context, xp = self._dataset, self._dataset.context, self._dataset.xp
        valid_mask = self._compute_valid_mask(pixel_data)

        def compute_chunk(chunk: slice) -> Array:
            memberships = self._compute_row_memberships(dataset.slice_rows(chunk))
            memberships = context.transfer(memberships, dataset.dtype)
            if valid_mask is None:
                return memberships
            return xp.where(valid_mask[chunk][:, None], memberships, 0.0)

        if self._colors.keys is None:
            return compute_chunk
        table = context.transfer(self._compute_row_memberships(dataset), dataset.dtype)
        table = xp.concat([table, xp.zeros_like(table[:1, :])])  # For excluded pixels.
        table_indices = self._colors.expand_to_pixels(
            xp.arange(dataset.n_rows, dtype=xp.int32, device=context.device)
        )
        table_indices = (
            table_indices
            if valid_mask is None
            else xp.where(valid_mask, table_indices, dataset.n_rows)
        )
        return MembershipTable(table, table_indices)

    def _compute_valid_mask(self, pixel_data: PixelData) -> Array | None:
        opacity = pixel_data.opacity
        return None if opacity is None else self._dataset.context.transfer(opacity) > 0

    def _find_nearest_row_index(self, cluster: int) -> int:
        dataset: ArrayDataset = self._dataset.to_euclidean()
        xp = dataset.xp
        _, distances = dataset.find_nearest(self._centers[cluster : cluster + 1, :])
        (positive_weight_indices,) = xp.nonzero(dataset.weights > 0)
        return int(
            positive_weight_indices[int(xp.argmin(xp.take(distances, positive_weight_indices)))]
        )

    def _build_stats(self, means: Array, masses: Array) -> ClusterStats:
        palette = cast_to_pixel_dtype(means, get_numpy_dtype(self._colors.values.dtype))
        return ClusterStats(palette, masses / masses.sum(), self.inertia)


def select_label_dtype(context: ArrayContext, pixel_data: PixelData, max_label: int) -> DType:
    """Return the smallest unsigned dtype that holds `max_label`, or int32 for a PyTorch image.

    PyTorch treats uint8 indices as a mask, and has few operations on other unsigned types.
    """
    xp = context.xp
    if get_context(pixel_data.pixels).library == "torch":
        return xp.int32
    return xp.uint8 if max_label < 2**8 else xp.uint16 if max_label < 2**16 else xp.uint32


def _assign_rows(
    dataset: ArrayDataset, centers: Array, parameters: ModelParameters, *, needs_sums: bool
) -> tuple[LabeledRows, Callable[[ArrayDataset], Array]]:
    """Return the labeled rows, and a function that computes the memberships of a row subset."""
    if not parameters.gaussians:
        labeled_rows = dataset.label_rows(centers, needs_sums=needs_sums)
        m = cast(float, parameters.m)  # None for k-means, which never computes memberships.
        return labeled_rows, lambda subset: subset.compute_memberships(centers, m)
    components = parameters.gaussians.to_dataset_components(dataset, centers)
    labels, _ = dataset.predict_components(components)
    inertia = dataset.sum_weighted(dataset.compute_squared_errors(labels, centers))
    return LabeledRows(labels, None, inertia), lambda subset: subset.compute_responsibilities(
        components
    )
