"""Plotting a segmentation beside its image."""

from collections.abc import Callable
from typing import Any

import numpy as np
from matplotlib import colormaps, pyplot
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from xpcluster.arrays.context import Array, to_numpy
from xpcluster.image.model import Segmentation, get_source
from xpcluster.image.spaces import RANGE_TOLERANCE

_MAX_THUMBNAIL_SIZE = 1600
_MAX_LABELED_BARS = 24


def segmentation(seg: Segmentation) -> Figure:
    """Plot the original image, the segmented image, and each cluster's share of the pixels.

    For a volume, the middle slice is shown. If the image is neither gray nor RGB, its first three
    bands are shown, and the clusters take their colors from a colormap.

    Examples
    --------
    >>> figure = xc.plot.segmentation(xc.segment(np.eye(9), 2))
    >>> [axes.get_title() for axes in figure.axes]
    ['Original', '2 clusters', 'Shares']
    """
    pixels, labels = _read_thumbnails(seg)
    # The nodata label equals the number of clusters.
    palette, k = seg.model.palette, seg.nodata_label
    is_valid = labels < k
    convert_to_rgb = _create_rgb_converter(pixels[is_valid] if is_valid.any() else palette)
    if palette.shape[1] not in (1, 3):
        colors = colormaps["viridis"](np.linspace(0, 1, k))[:, :3]
    elif palette.dtype != pixels.dtype:  # The model was fitted to another image.
        colors = _create_rgb_converter(palette)(palette)
    else:
        colors = convert_to_rgb(palette)

    height_inches = float(np.clip(4.2 * labels.shape[0] / labels.shape[1], 2.6, 5.5)) + 0.6
    figure, (original_axes, result_axes, bar_axes) = pyplot.subplots(
        1, 3, figsize=(11, height_inches), width_ratios=(2, 2, 1), layout="constrained"
    )
    segmented_rgb = np.vstack([colors, np.zeros(3)])[labels]
    for axes, rgb, title in (
        (original_axes, convert_to_rgb(pixels), "Original"),
        (result_axes, segmented_rgb, f"{k} cluster{'s' * (k > 1)}"),
    ):
        axes.imshow(np.dstack([rgb, is_valid]))
        axes.set_title(title)
        axes.set_axis_off()
    _draw_shares(bar_axes, to_numpy(seg.shares), colors)
    return figure


def _read_thumbnails(seg: Segmentation) -> tuple[Array, Array]:
    """Return subsampled (H, W, channels) pixels and (H, W) labels, on the host."""
    shape = seg.labels.shape
    strided_slice = slice(None, None, -(-max(shape[-2:]) // _MAX_THUMBNAIL_SIZE))
    window = *(length // 2 for length in shape[:-2]), strided_slice, strided_slice
    return get_source(seg).read_window(seg.labels, window)


def _create_rgb_converter(reference_pixels: Array) -> Callable[[Array], Array]:
    """Return a function that converts pixels to RGB values in [0, 1].

    The function stretches the contrast if `reference_pixels` are not gray or RGB, are outside
    [0, 1] ([0, 255] for uint8), or are all below 1% of that range.
    """
    channel_indices = [0, 1, 2] if reference_pixels.shape[-1] > 2 else [0, 0, 0]
    values = reference_pixels[:, channel_indices].astype(np.float64)
    black_level, white_level, gamma = 0, 255 if reference_pixels.dtype == np.uint8 else 1, 1.0
    is_gray_or_rgb = reference_pixels.shape[-1] in (1, 3) and values.min() >= -RANGE_TOLERANCE
    if (
        not is_gray_or_rgb
        or values.max() > white_level + RANGE_TOLERANCE
        or values.max() < white_level / 100
    ):
        (black_level, white_level), gamma = np.percentile(values, [0.5, 99]), 0.6

    def convert_to_rgb(pixels: Array) -> Array:
        intensities = (pixels[..., channel_indices].astype(np.float64) - black_level) / (
            white_level - black_level or 1
        )
        return intensities.clip(0, 1) ** gamma

    return convert_to_rgb


def _draw_shares(axes: Any, shares: Array, colors: Array) -> None:
    k = len(shares)
    has_bar_labels = k <= _MAX_LABELED_BARS
    bars = axes.barh(
        range(k), shares, color=colors, edgecolor="0.3", linewidth=0.5 * has_bar_labels
    )
    if has_bar_labels:
        axes.bar_label(bars, [f"{fraction:.1%}" for fraction in shares], padding=3)
        axes.set_yticks(range(k))
    axes.xaxis.set_major_locator(MaxNLocator(4))
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    axes.set(title="Shares", ylabel="Cluster", xlim=(0, 1.35 * shares.max()))
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
