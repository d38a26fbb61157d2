"""The interface between the segmentation pipeline and an image, in memory or in tiles."""

from contextlib import AbstractContextManager
from typing import Any, Protocol

from xpcluster.arrays.context import Array, ArrayContext, DType
from xpcluster.files import FilePath
from xpcluster.image.colors import Colors
from xpcluster.image.fitting import SegmentOptions
from xpcluster.image.labeling import ClusterStats, ColorAssignment
from xpcluster.image.output.plan import OutputMetadata, OutputPlan
from xpcluster.image.parameters import ModelParameters
from xpcluster.progress import ProgressCallback


class ImageSource(Protocol):
    """An image, with every operation that reads its pixels.

    `MemorySource` and `TiledSource` give different results in four respects:

    - `map_suffix`: membership maps are 8-bit PNG in memory, and floating-point TIFF in tiles.
    - `fit`: if no color histogram is built, the pixels are fitted as an `ArrayDataset` in memory
      and as a `DaskDataset` in tiles. `min_pixels_for_16_bit_histogram` also differs. Float images
      and small 16-bit images can therefore reach different optima.
    - `compute_cluster_stats`: the summation order differs, so the mean colors round differently.
    - `can_encode_alpha_as_nodata`: a constant, semi-transparent alpha is dropped in memory, and
      written as an extra band in tiles.
    """

    @property
    def is_tiled(self) -> bool: ...

    @property
    def min_pixels_for_16_bit_histogram(self) -> int:
        """The minimum pixel count at which a 16-bit gray image is reduced to a histogram."""

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape without the channel axis."""

    @property
    def pixel_prototype(self) -> Array:
        """A (1, channels) array in the image's dtype. Its values are arbitrary."""

    @property
    def result_context(self) -> ArrayContext:
        """The context of a result's palette, centers and shares."""

    @property
    def result_source(self) -> "ImageSource":
        """The source that a `Segmentation` keeps for rendering and writing."""

    def expand_to_rgb(self) -> "ImageSource":
        """Return this gray image with its channel repeated three times."""

    # Fitting and labeling. These run inside `use_device`.

    def use_device(self) -> AbstractContextManager[Any]:
        """Return a context manager that makes the compute device current."""

    def count_colors(self, options: SegmentOptions) -> Colors | None:
        """Return the weighted colors for a `ColorAccumulator`, or None if no pixel is valid."""

    def fit(self, options: SegmentOptions) -> tuple[ModelParameters, ColorAssignment | None]:
        """Return the fitted parameters, and the assignment of the colors if one was computed.

        If the assignment is None, the caller must set the palette with `update_palette`.
        """

    def compute_cluster_stats(
        self,
        parameters: ModelParameters,
        assignment: ColorAssignment | None = None,
        progress: bool | ProgressCallback | None = None,
    ) -> ClusterStats:
        """Return the statistics of the postprocessed labels, reusing `assignment` from `fit`."""

    def compute_labels(self, parameters: ModelParameters, stats: ClusterStats) -> Array:
        """Return the label image. `stats` is the last result of `compute_cluster_stats`."""

    # Results. `labels` is the array that `compute_labels` returned.

    def compute_valid_mask(self, labels: Array) -> Array:
        """Return a Boolean array of shape `self.shape` that is False for excluded pixels."""

    def compute_memberships(
        self, parameters: ModelParameters, labels: Array, dtype: DType
    ) -> Array:
        """Return (*shape, k) memberships. `dtype` is the dtype of `Segmentation.centers`."""

    def render(self, parameters: ModelParameters, labels: Array, palette: Array) -> Array:
        """Return the image recolored with the (k, channels) `palette`, in the input's layout."""

    def read_window(self, labels: Array, window: tuple[int | slice, ...]) -> tuple[Array, Array]:
        """Return the pixels, channels last, and the labels in `window`, on the host."""

    # Output files.

    @property
    def output_metadata(self) -> OutputMetadata: ...

    @property
    def map_suffix(self) -> str:
        """The file suffix of masks and membership maps."""

    def can_encode_alpha_as_nodata(self, palette: Array) -> bool:
        """Return whether nodata can replace the alpha band of the image rendered with `palette`."""

    def check_image_path(self, path: FilePath, palette: Array) -> str:
        """Return the suffix of `path`. Raise if its file format cannot store `palette`'s colors."""

    def check_band_path(self, path: FilePath) -> str:
        """Return the suffix of `path`. Raise if its file format cannot store labels or maps."""

    def write_array(self, path: FilePath, values: Array) -> None:
        """Write `values` of any shape as a .npy file."""

    def write_band(self, path: FilePath, values: Array, plan: OutputPlan) -> None:
        """Write `values`, of shape `self.shape`, as a single-band image."""

    def write_image(
        self, path: FilePath, parameters: ModelParameters, labels: Array, palette: Array
    ) -> None:
        """Write the rendered image to a file. `palette` is `Segmentation.palette`."""

    def write_map(self, path: FilePath, values: Array, labels: Array, k: int) -> None:
        """Write `values`, one cluster's mask or memberships, of shape `self.shape`."""
