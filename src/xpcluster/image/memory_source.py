"""The `ImageSource` for an image that is processed as one array."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import cached_property, partial

import numpy as np

from xpcluster.arrays.context import (
    Array,
    ArrayContext,
    DType,
    get_context,
    get_numpy_dtype,
    to_numpy,
)
from xpcluster.arrays.dispatch import select_compute_context, use_compute_context
from xpcluster.arrays.memory import check_memory
from xpcluster.files import FilePath
from xpcluster.image.colors import Colors, compute_max_abs_value, extract_colors, list_pixel_colors
from xpcluster.image.fitting import SegmentOptions, fit_colors
from xpcluster.image.labeling import ClusterStats, ColorAssignment, select_label_dtype
from xpcluster.image.output import formats, write
from xpcluster.image.output.plan import OutputMetadata, OutputPlan, encode_map, plan_output
from xpcluster.image.parameters import ModelParameters
from xpcluster.image.pixel_data import NO_PIXELS_MESSAGE, PixelData
from xpcluster.image.render import compute_alpha, render_labels, restore_channel_axis
from xpcluster.kernels import select_primitives
from xpcluster.progress import ProgressCallback


class MemorySource:
    """See `ImageSource` for the methods."""

    is_tiled = False
    #: In a smaller image, too few gray levels repeat for a histogram to save time.
    min_pixels_for_16_bit_histogram = 2**18

    def __init__(
        self, pixel_data: PixelData | Callable[[], PixelData], device: str | None = None
    ) -> None:
        """A callable `pixel_data` defers loading, which may copy a memory-mapped image."""
        self._pixel_data_or_loader, self._device = pixel_data, device

    @cached_property
    def pixel_data(self) -> PixelData:
        data_or_loader = self._pixel_data_or_loader
        return data_or_loader if isinstance(data_or_loader, PixelData) else data_or_loader()

    @property
    def shape(self) -> tuple[int, ...]:
        return self.pixel_data.shape

    @property
    def pixel_prototype(self) -> Array:
        return self.pixel_data.pixels[:1, :]

    @property
    def result_context(self) -> ArrayContext:
        return get_context(self.pixel_data.pixels)

    @property
    def result_source(self) -> "MemorySource":
        return self

    def expand_to_rgb(self) -> "MemorySource":
        return MemorySource(self.pixel_data.expand_to_rgb(), self._device)

    def use_device(self) -> AbstractContextManager[ArrayContext]:
        return use_compute_context(self.pixel_data.pixels, self._device)

    def count_colors(self, options: SegmentOptions) -> Colors | None:
        if self.pixel_data.is_fully_excluded:
            return None
        return self._extract_colors(self._device, with_positions=bool(options.spatial))

    def fit(self, options: SegmentOptions) -> tuple[ModelParameters, ColorAssignment]:
        if (colors := self.count_colors(options)) is None:
            raise ValueError(NO_PIXELS_MESSAGE)
        assignment = fit_colors(colors, options)
        return assignment.parameters, assignment

    def compute_cluster_stats(
        self,
        parameters: ModelParameters,
        assignment: ColorAssignment | None = None,
        progress: bool | ProgressCallback | None = None,
    ) -> ClusterStats:
        """Compute each mean color in one reduction over the image. The result includes `labels`."""
        pixel_data, k = self.pixel_data, parameters.k
        if pixel_data.is_fully_excluded:
            context = select_compute_context(self.result_context, self._device)
            dtype = select_label_dtype(context, pixel_data, k)
            labels = context.xp.full(self.shape, k, dtype=dtype, device=context.device)
            return ClusterStats(parameters.palette, np.zeros(k), 0.0, labels)
        if assignment is None:
            assignment = self._assign_colors(parameters)
        inertia, assignment = assignment.inertia, assignment.reassign(parameters)
        labels = assignment.compute_labels(pixel_data)
        if parameters.has_postprocessing:
            stats = assignment.compute_pixel_stats(pixel_data, labels)
        else:
            stats = assignment.color_stats
        return ClusterStats(stats.palette, stats.shares, inertia, labels)

    def compute_labels(self, parameters: ModelParameters, stats: ClusterStats) -> Array:
        return self.result_context.transfer(stats.labels)

    def compute_valid_mask(self, labels: Array) -> Array:
        xp, opacity = get_context(labels).xp, self.pixel_data.opacity
        if opacity is None:
            return xp.ones_like(labels, dtype=xp.bool)
        return xp.reshape(opacity > 0, self.shape)

    def compute_memberships(
        self, parameters: ModelParameters, labels: Array, dtype: DType
    ) -> Array:
        context, pixel_data, k = get_context(labels), self.pixel_data, parameters.k
        if not parameters.has_memberships or pixel_data.is_fully_excluded:
            check_memory(context, (*self.shape, k), dtype, "an array of memberships", "use mask(i)")
            one_hot_rows = context.xp.eye(k, dtype=dtype, device=context.device)
            return render_labels(labels, one_hot_rows, None)
        colors = self._extract_colors(None, with_positions=parameters.has_positions)
        return context.transfer(ColorAssignment(parameters, colors).compute_memberships(pixel_data))

    def render(self, parameters: ModelParameters, labels: Array, palette: Array) -> Array:
        rendered = render_labels(labels, palette, compute_alpha(self.pixel_data, palette))
        return restore_channel_axis(get_context(labels).xp, rendered, self.pixel_data.channel_axis)

    def read_window(self, labels: Array, window: tuple[int | slice, ...]) -> tuple[Array, Array]:
        pixels = get_context(labels).xp.reshape(self.pixel_data.pixels, (*labels.shape, -1))
        return to_numpy(pixels[*window, :]), to_numpy(labels[window])

    @property
    def output_metadata(self) -> OutputMetadata:
        pixel_data = self.pixel_data
        has_alpha = pixel_data.opacity is not None
        return OutputMetadata(pixel_data.georeferencing, pixel_data.nodata, has_alpha)

    @property
    def map_suffix(self) -> str:
        return ".tif" if self.pixel_data.georeferencing or len(self.shape) > 2 else ".png"

    def can_encode_alpha_as_nodata(self, palette: Array) -> bool:
        """Return whether all valid pixels have the same alpha, which may be semi-transparent."""
        alpha = compute_alpha(self.pixel_data, palette)
        return alpha is not None and bool(np.isin(alpha, (0, alpha.max())).all())

    def check_image_path(self, path: FilePath, palette: Array) -> str:
        return formats.check_image_path(path, self.pixel_data, palette)

    def check_band_path(self, path: FilePath) -> str:
        return formats.check_band_path(path, self.pixel_data)

    def write_array(self, path: FilePath, values: Array) -> None:
        write.write_npy(path, to_numpy(values))

    def write_band(self, path: FilePath, values: Array, plan: OutputPlan) -> None:
        write.write_pixels(path, to_numpy(values).astype(plan.dtype, copy=False)[..., None], plan)

    def write_image(
        self, path: FilePath, parameters: ModelParameters, labels: Array, palette: Array
    ) -> None:
        palette, plan = plan_output(
            path, parameters.palette, self.output_metadata, self.can_encode_alpha_as_nodata
        )
        self.check_image_path(path, palette)  # `plan_output` may return a 16-bit palette.
        alpha = compute_alpha(self.pixel_data, palette) if plan.has_alpha else None
        write.write_rendering(path, to_numpy(labels), palette, alpha, plan)

    def write_map(self, path: FilePath, values: Array, labels: Array, k: int) -> None:
        opacity, valid_mask = self.pixel_data.opacity, None
        if opacity is not None and self.pixel_data.georeferencing:
            valid_mask = to_numpy(opacity).reshape(self.shape) > 0
        self.write_band(path, *encode_map(path, to_numpy(values), valid_mask, self.output_metadata))

    def _extract_colors(self, device: str | None, *, with_positions: bool) -> Colors:
        context = select_compute_context(self.result_context, device)
        return extract_colors(
            self.pixel_data,
            context,
            self.min_pixels_for_16_bit_histogram,
            with_positions=with_positions,
        )

    def _assign_colors(self, parameters: ModelParameters) -> ColorAssignment:
        context = select_compute_context(self.result_context, self._device)
        if self._is_direct_assignment_faster(parameters, context):
            colors = list_pixel_colors(self.pixel_data, context, with_positions=False)
        else:
            colors = self._extract_colors(self._device, with_positions=parameters.has_positions)
        dtype = get_numpy_dtype(colors.values.dtype)
        parameters.check_value_range(dtype, partial(compute_max_abs_value, colors))
        return ColorAssignment(parameters, colors)

    def _is_direct_assignment_faster(
        self, parameters: ModelParameters, context: ArrayContext
    ) -> bool:
        """Return whether labeling each pixel is faster than labeling a histogram of the colors."""
        transform = parameters.feature_transform
        return (
            parameters.k <= select_primitives(context).max_direct_centers
            and self.pixel_data.opacity is None
            and (transform.space == "raw" and transform.scales is None and not transform.spatial)
            and not parameters.geometry.transforms_rows
            and parameters.geometry.norm_factors is None
            and not parameters.gaussians
            and not (parameters.has_memberships and parameters.smooth > 1)
        )
