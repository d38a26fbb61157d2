"""The `ImageSource` for an image that is processed tile by tile, in as few passes as possible."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from xpcluster.arrays.context import HOST, Array, ArrayContext, DType, get_context, to_numpy
from xpcluster.blockwise.collection import BlockCollection, da
from xpcluster.dataset.base import Dataset
from xpcluster.dataset.dask_factory import NoRowsError, prepare_dask_dataset
from xpcluster.exceptions import ParameterValueError
from xpcluster.files import FilePath
from xpcluster.image.colors import (
    Colors,
    can_count_colors,
    cast_to_pixel_dtype,
    compute_max_abs_value,
    extract_colors,
    list_pixel_colors,
    merge_colors,
)
from xpcluster.image.features import FeatureTransform, fit_feature_transform
from xpcluster.image.fitting import SegmentOptions, fit_colors, fit_dataset
from xpcluster.image.labeling import ClusterStats, ColorAssignment
from xpcluster.image.memory_source import MemorySource
from xpcluster.image.output import formats, stream
from xpcluster.image.output.plan import OutputMetadata, OutputPlan, encode_map, plan_output
from xpcluster.image.parameters import ModelParameters
from xpcluster.image.pixel_data import NO_PIXELS_MESSAGE, PixelData
from xpcluster.image.render import compute_alpha, render_labels, restore_channel_axis
from xpcluster.image.source import ImageSource
from xpcluster.image.spaces import check_space_supported
from xpcluster.image.tiled_image import Tile, TiledImage
from xpcluster.preprocessing.geometry import EUCLIDEAN
from xpcluster.preprocessing.metrics import MetricSpec
from xpcluster.progress import Progress, ProgressCallback, track_progress


class _AlphaTileCounts(NamedTuple):
    """The numbers of tiles that contain excluded pixels, and partially transparent pixels."""

    n_with_excluded_pixels: int = 0
    n_with_partial_alpha: int = 0


@dataclass
class _ColorHistogram:
    """A color histogram that ``+`` merges. `colors` is None if any tile has no histogram."""

    colors: Colors | None

    def __add__(self, other: "_ColorHistogram") -> "_ColorHistogram":
        if self.colors is None or other.colors is None:
            return _ColorHistogram(None)
        return _ColorHistogram(merge_colors([self.colors, other.colors]))


class _ClusterSums(NamedTuple):
    """The statistics of tiles under the postprocessed labels. Tiles are summed field by field."""

    #: (k, channels) weighted sums of ``color - palette``; None if every pixel is excluded,
    #: or if the image and the palette have different channel counts.
    offset_sums: Array | None
    #: (k,) total weights, in units of opaque pixels.
    masses: Array
    inertia: float
    alpha_tile_counts: _AlphaTileCounts
    #: Each tile's largest absolute value. Empty if the image and the palette have the same dtype.
    max_abs_values: list[float]


class _NoPixelsError(ValueError):
    """Every pixel of the image is excluded."""


class TiledSource:
    """See `ImageSource` for the methods. Per-pixel results are lazy if the input is lazy."""

    is_tiled = True
    #: A histogram is built at any size, because the fit then needs only one pass over the tiles.
    min_pixels_for_16_bit_histogram = 0
    map_suffix = ".tif"

    def __init__(self, image: TiledImage, *, shows_progress: bool = False) -> None:
        """`shows_progress` enables a progress bar for the passes that are not part of a fit."""
        self._image, self._shows_progress = image, shows_progress
        # Set by the first histogram or statistics pass, which always precedes `compute_labels`.
        self._alpha_tile_counts = _AlphaTileCounts()

    @property
    def shape(self) -> tuple[int, ...]:
        return self._image.shape

    @property
    def pixel_prototype(self) -> Array:
        return self._image.pixel_prototype

    @property
    def result_context(self) -> ArrayContext:
        return self._image.result_context

    @property
    def result_source(self) -> ImageSource:
        load_pixel_data = self._image.load_pixel_data
        return self if load_pixel_data is None else MemorySource(load_pixel_data)

    def expand_to_rgb(self) -> "TiledSource":
        return TiledSource(self._image.expand_to_rgb(), shows_progress=self._shows_progress)

    def use_device(self) -> AbstractContextManager[None]:
        return nullcontext()  # Each task selects the device on its worker.

    def count_colors(self, options: SegmentOptions) -> Colors | None:
        try:
            colors = self._try_count_colors(options)
        except _NoPixelsError:
            return None
        if colors is None:
            raise ValueError(
                "streamed images can share a model only if they are 8-bit with up to 3 channels "
                "or 16-bit gray, without spatial or fractional weights"
            )
        return colors

    def fit(self, options: SegmentOptions) -> tuple[ModelParameters, ColorAssignment | None]:
        _check_min_size(options.min_size or 1)
        check_space_supported(self.pixel_prototype, options.space)
        if (colors := self._try_count_colors(options)) is None:
            return self._fit_pixels(options), None
        assignment = fit_colors(colors, options)
        return assignment.parameters, assignment

    def compute_cluster_stats(
        self,
        parameters: ModelParameters,
        assignment: ColorAssignment | None = None,
        progress: bool | ProgressCallback | None = None,
    ) -> ClusterStats:
        """Compute the mean colors in one pass, from float64 sums of ``color - palette``."""
        if assignment is not None and not parameters.has_postprocessing:
            return assignment.color_stats
        _check_min_size(parameters.min_size)
        sums: _ClusterSums = _sum_tiles(
            self._image.split_tiles(parameters.smooth // 2),
            partial(_sum_tile_clusters, parameters),
            "measuring clusters",
            self._shows_progress if progress is None else progress,
        )
        self._alpha_tile_counts, palette, masses = (
            sums.alpha_tile_counts,
            parameters.palette,
            sums.masses,
        )
        if masses.any():
            parameters.check_value_range(
                self.pixel_prototype.dtype, lambda: max(sums.max_abs_values)
            )
        if sums.offset_sums is not None:  # An empty cluster keeps its color.
            mean_offsets = sums.offset_sums / np.where(masses > 0, masses, 1)[:, None]
            palette = cast_to_pixel_dtype(palette + mean_offsets, palette.dtype)
        return ClusterStats(palette, masses / (masses.sum() or 1), sums.inertia)

    def compute_labels(self, parameters: ModelParameters, stats: ClusterStats) -> Array:
        dtype = np.min_scalar_type(
            parameters.k - (not self._alpha_tile_counts.n_with_excluded_pixels)
        )
        task, context = partial(_label_tile, parameters), self.result_context
        # `select_label_dtype` explains why PyTorch needs int32.
        dtype = np.dtype(np.int32) if context.library == "torch" else dtype
        labels = self._image.map_tiles(task, parameters.smooth // 2, dtype)
        return labels if context is HOST else context.transfer(labels)

    def compute_valid_mask(self, labels: Array) -> Array:
        return self._image.map_tiles(_compute_tile_valid_mask, 0, bool)

    def compute_memberships(
        self, parameters: ModelParameters, labels: Array, dtype: DType
    ) -> Array:
        dtype = np.result_type(dtype, np.float32)
        if not parameters.has_memberships:
            clusters = np.arange(parameters.k, like=labels._meta)
            return (labels[..., None] == clusters).astype(dtype)
        task = partial(_compute_tile_memberships, parameters)
        return self._image.map_tiles(task, parameters.smooth // 2, dtype, parameters.k)

    def render(self, parameters: ModelParameters, labels: Array, palette: Array) -> Array:
        rendered = self._render_tiles(parameters, palette, any(self._alpha_tile_counts))
        return restore_channel_axis(np, rendered, self._image.channel_axis)

    def read_window(self, labels: Array, window: tuple[int | slice, ...]) -> tuple[Array, Array]:
        pixels, labels = da.compute(self._image.layers.pixels[window], labels[window])
        return to_numpy(pixels), to_numpy(labels)

    @property
    def output_metadata(self) -> OutputMetadata:
        image = self._image
        return OutputMetadata(image.georeferencing, image.nodata, any(self._alpha_tile_counts))

    def can_encode_alpha_as_nodata(self, palette: Array) -> bool:
        """Return whether every pixel is either opaque or excluded."""
        return not self._alpha_tile_counts.n_with_partial_alpha

    def check_image_path(self, path: FilePath, palette: Array) -> str:
        return self.check_band_path(path)

    def check_band_path(self, path: FilePath) -> str:
        return formats.check_stream_path(path, self._image.input_paths)

    def write_array(self, path: FilePath, values: Array) -> None:
        stream.write_npy(path, values, self._shows_progress)

    def write_band(self, path: FilePath, values: Array, plan: OutputPlan) -> None:
        stream.write_tiff(path, values.astype(plan.dtype)[..., None], plan, self._shows_progress)

    def write_image(
        self, path: FilePath, parameters: ModelParameters, labels: Array, palette: Array
    ) -> None:
        palette, plan = plan_output(
            path, palette, self.output_metadata, self.can_encode_alpha_as_nodata
        )
        rendered = self._render_tiles(parameters, palette, plan.has_alpha)
        stream.write_tiff(path, rendered, plan, self._shows_progress)

    def write_map(self, path: FilePath, values: Array, labels: Array, k: int) -> None:
        needs_nodata = self._alpha_tile_counts.n_with_excluded_pixels and self._image.georeferencing
        valid_mask = labels != k if needs_nodata else None
        self.write_band(path, *encode_map(path, values, valid_mask, self.output_metadata))

    def _try_count_colors(self, options: SegmentOptions) -> Colors | None:
        """Return the image's exact color histogram on the host, or None if none can be built."""
        if options.spatial or not can_count_colors(self.pixel_prototype):
            return None
        histogram, self._alpha_tile_counts = _sum_tiles(
            self._image.split_tiles(), _count_tile_colors, "counting colours", options.progress
        )
        if histogram is None:
            raise _NoPixelsError(NO_PIXELS_MESSAGE)
        colors: Colors | None = histogram.colors
        return colors and replace(colors, n_pixels=math.prod(self.shape))

    def _fit_pixels(self, options: SegmentOptions) -> ModelParameters:
        """Fit to one row per pixel, with a pass over the tiles for each iteration."""
        shape = self.shape

        def build_dataset(
            transform: FeatureTransform, metric_spec: MetricSpec, metric_params: Any = None
        ) -> Any:
            task = partial(_compute_tile_features, transform, shape, metric_spec.normalizes_rows)
            blocks = self._image.split_tiles().map_blocks(task)
            try:
                return prepare_dask_dataset(blocks, metric_spec.name, metric_params)
            except NoRowsError:
                raise ValueError(NO_PIXELS_MESSAGE) from None

        def compute_mean_and_std() -> tuple[Array, Array]:
            dataset: Dataset = build_dataset(FeatureTransform(options.space), EUCLIDEAN.spec)
            return dataset.compute_mean_and_std()

        transform = fit_feature_transform(
            compute_mean_and_std, options.space, options.scale, options.spatial
        )
        dataset = build_dataset(transform, options.metric_spec, options.metric_params)
        dataset = replace(dataset, n_pixels=math.prod(shape))
        image_center = (np.array(shape) - 0.5) / max(shape) / 2 if options.spatial else None
        return fit_dataset(dataset, options, transform, self.pixel_prototype, image_center)

    def _render_tiles(self, parameters: ModelParameters, palette: Array, has_alpha: bool) -> Array:
        task = partial(_render_tile, parameters, palette, has_alpha)
        n_channels = palette.shape[1] + has_alpha
        return self._image.map_tiles(task, parameters.smooth // 2, palette.dtype, n_channels)


def _check_min_size(min_size: int) -> None:
    if min_size > 1:
        raise ParameterValueError(
            "min_size",
            f"(--min-size) needs the whole image, so it must be 1 when streaming, got {min_size}",
        )


def _sum_tiles(
    tiles: BlockCollection,
    task: Callable[[Tile], Any],
    stage: str,
    progress: bool | ProgressCallback,
) -> Any:
    """Return the sum of ``task(tile)`` over `tiles`, and report progress under the name `stage`."""
    with track_progress(progress) as report_progress:

        def report_tile_count(n_done: int, n_total: int) -> None:
            report_progress(Progress(stage, n_done, n_total))

        return tiles.sum_blocks(task, report_tile_count if progress else None)


# The functions below run on workers, once per tile.


def _extract_tile_colors(
    pixel_data: PixelData, context: ArrayContext, *, with_positions: bool
) -> Colors:
    min_pixels = TiledSource.min_pixels_for_16_bit_histogram
    return extract_colors(pixel_data, context, min_pixels, with_positions=with_positions)


def _detect_alpha(pixel_data: PixelData) -> _AlphaTileCounts:
    """Return the counts for one tile, each of which is 0 or 1."""
    if (opacity := pixel_data.opacity) is None:
        return _AlphaTileCounts()
    xp = get_context(opacity).xp
    is_partial = (opacity > 0) & (opacity < pixel_data.max_opacity)
    return _AlphaTileCounts(int(bool(xp.any(opacity == 0))), int(bool(xp.any(is_partial))))


def _count_tile_colors(tile: Tile) -> tuple[_ColorHistogram | None, _AlphaTileCounts]:
    pixel_data = tile.pixel_data
    if pixel_data.is_fully_excluded:
        return None, _detect_alpha(pixel_data)
    colors = _extract_tile_colors(pixel_data, tile.context, with_positions=False)
    histogram = _ColorHistogram(None if colors.keys is None else colors.transfer(HOST))
    return histogram, _detect_alpha(pixel_data)


def _compute_tile_features(
    transform: FeatureTransform, image_shape: tuple[int, ...], on_sphere: bool, tile: Tile
) -> tuple[Array, Array | None, int] | None:
    """Return an (X, weights, start_row) tuple, as from `split_row_blocks`, or None for no rows.

    `start_row` numbers the image's pixels tile by tile, not in raster order.
    """
    pixel_data, context = tile.pixel_data, tile.context
    if pixel_data.is_fully_excluded:
        return None
    colors = list_pixel_colors(pixel_data, context, with_positions=bool(transform.spatial))
    weights = None
    if colors.weights is not None:
        weights = context.transfer(colors.weights, context.widest_float) / colors.unit_weight
    start_row = sum(
        math.prod(pixel_data.shape[:axis]) * offset * math.prod(image_shape[axis + 1 :])
        for axis, offset in enumerate(tile.origin)
    )
    return transform.compute_features(colors, on_sphere=on_sphere), weights, start_row


def _sum_tile_clusters(parameters: ModelParameters, tile: Tile) -> _ClusterSums:
    pixel_data, palette = tile.crop_margin().pixel_data, parameters.palette
    if pixel_data.is_fully_excluded:
        return _ClusterSums(None, np.zeros(parameters.k), 0.0, _detect_alpha(pixel_data), [])
    colors = _extract_tile_colors(pixel_data, tile.context, with_positions=parameters.has_positions)
    assignment = ColorAssignment(parameters, colors)
    if parameters.has_postprocessing:
        labels = _label_tile(parameters, tile)[*tile.interior, ...]
        means, masses = assignment.compute_pixel_means(pixel_data, labels)
    else:
        means, masses = assignment.compute_color_means()
    means = means.astype(np.float64)
    return _ClusterSums(
        (means - palette) * masses[:, None] if means.shape == palette.shape else None,
        masses,
        assignment.inertia,
        _detect_alpha(pixel_data),
        [compute_max_abs_value(colors)] if tile.layers.pixels.dtype != palette.dtype else [],
    )


def _assign_tile_colors(parameters: ModelParameters, tile: Tile) -> ColorAssignment:
    colors = _extract_tile_colors(
        tile.pixel_data, tile.context, with_positions=parameters.has_positions
    )
    return ColorAssignment(parameters, colors)


def _label_tile(parameters: ModelParameters, tile: Tile) -> Array:
    """Return the labels of the tile, including its margin."""
    pixel_data, context = tile.pixel_data, tile.context
    if pixel_data.is_fully_excluded:
        xp = context.xp
        return xp.full(pixel_data.shape, parameters.k, dtype=xp.int32, device=context.device)
    return _assign_tile_colors(parameters, tile).compute_labels(pixel_data)


def _compute_tile_valid_mask(tile: Tile) -> Array:
    shape, opacity = tile.pixel_data.shape, tile.pixel_data.opacity
    return np.ones(shape, bool) if opacity is None else (opacity > 0).reshape(shape)


def _compute_tile_memberships(parameters: ModelParameters, tile: Tile) -> Array:
    if tile.pixel_data.is_fully_excluded:
        return np.zeros((*tile.pixel_data.shape, parameters.k), np.float32)
    return _assign_tile_colors(parameters, tile).compute_memberships(tile.pixel_data)


def _render_tile(parameters: ModelParameters, palette: Array, has_alpha: bool, tile: Tile) -> Array:
    pixel_data, palette = tile.pixel_data, tile.context.transfer(palette)
    if has_alpha and pixel_data.opacity is None:
        opacity = np.ones(pixel_data.pixels.shape[0], np.uint8)
        pixel_data = replace(pixel_data, opacity=opacity, max_opacity=1)
    labels = _label_tile(parameters, tile)
    return render_labels(labels, palette, compute_alpha(pixel_data, palette) if has_alpha else None)
