"""`Model` and `Segmentation`, which refer to each other."""

import operator
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from xpcluster.arrays.context import Array
from xpcluster.arrays.dispatch import use_compute_context
from xpcluster.arrays.out_of_memory import release_memory_on_error
from xpcluster.exceptions import ParameterValueError, emit_warning
from xpcluster.files import FilePath, check_output_directory
from xpcluster.image.colors import should_expand_to_rgb
from xpcluster.image.labeling import ClusterStats
from xpcluster.image.output.formats import get_map_paths
from xpcluster.image.output.plan import plan_label_output
from xpcluster.image.parameters import ModelParameters
from xpcluster.image.pixel_data import check_read_options
from xpcluster.image.serialization import read_parameters, write_parameters
from xpcluster.image.source import ImageSource
from xpcluster.image.source_factory import create_source
from xpcluster.picklable import Picklable

#: A sentinel default that selects the value that the model was fitted with.
_AS_FITTED: Any = "as fitted"


@dataclass(frozen=True, eq=False, repr=False)
class Model(Picklable):
    """Fitted clusters that can label other images. Its arrays are NumPy arrays.

    Attributes
    ----------
    k : int
    palette : numpy.ndarray of shape (k, channels)
    centers : numpy.ndarray of shape (k, features)
        In `space`, without the scaling that ``scale`` applied.
    method, space : str
    m : float or None
    spatial : float
    smooth, min_size : int
    converged : bool
    """

    __module__ = "xpcluster"

    _parameters: ModelParameters

    @property
    def k(self) -> int:
        return self._parameters.k

    @property
    def palette(self) -> Array:
        return self._parameters.palette

    @property
    def centers(self) -> Array:
        return self._parameters.color_centers

    @property
    def method(self) -> str:
        return self._parameters.method

    @property
    def space(self) -> str:
        return self._parameters.feature_transform.space

    @property
    def m(self) -> float | None:
        return self._parameters.m

    @property
    def spatial(self) -> float:
        return self._parameters.feature_transform.spatial

    @property
    def smooth(self) -> int:
        return self._parameters.smooth

    @property
    def min_size(self) -> int:
        return self._parameters.min_size

    @property
    def converged(self) -> bool:
        return self._parameters.converged

    @release_memory_on_error
    def apply(
        self,
        image: Any,
        *,
        mask: Any = None,
        nodata: Any = _AS_FITTED,
        channel_axis: Any = _AS_FITTED,
        device: str | None = None,
    ) -> "Segmentation":
        """Label an image with this model's clusters. The result has this model's palette.

        The arguments are those of `segment`. `nodata` and `channel_axis` default to the values
        that the model was fitted with.
        """
        defaults = self._parameters.read_options
        read_options = check_read_options(
            defaults.nodata if nodata is _AS_FITTED else nodata,
            defaults.channel_axis if channel_axis is _AS_FITTED else channel_axis,
        )
        source = create_source(
            image,
            mask,
            read_options,
            device,
            is_spatial=bool(self.spatial),
            needs_whole_image=self.min_size > 1,
        )
        return apply_model(self, source)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the model as JSON, for `load_model`."""
        write_parameters(path, self._parameters)

    def __repr__(self) -> str:
        return (
            f"Model(k={self.k}, channels={self.palette.shape[1]}, method={self.method!r}, "
            f"space={self.space!r})"
        )


@dataclass(frozen=True, eq=False, repr=False)
class Segmentation(Picklable):
    """The result of `segment`. Clusters are numbered from dark to light.

    A pixel is excluded if it is transparent, masked, nodata or NaN, and is valid otherwise.

    Attributes
    ----------
    labels : array
        Each pixel's cluster, in the image's shape without its channel axis.
    palette : array of shape (k, channels)
        Each cluster's mean color, in the image's channels and dtype.
    centers : array of shape (k, features)
        The fitted centers, in `space`.
    shares : array of shape (k,)
        Each cluster's fraction of the valid pixels. They sum to 1.
    inertia : float
        The sum of squared distances from the pixels to their centers, before any smoothing.
    model : Model
        Labels other images with the same clusters. It holds no reference to this image.
    method, space : str
    m : float or None
        The fuzzy c-means exponent, or None for another method.
    converged : bool
    """

    __module__ = "xpcluster"

    labels: Array
    palette: Array
    centers: Array
    shares: Array
    inertia: float
    model: Model
    _source: ImageSource

    @property
    def method(self) -> str:
        return self.model.method

    @property
    def space(self) -> str:
        return self.model.space

    @property
    def m(self) -> float | None:
        return self.model.m

    @property
    def converged(self) -> bool:
        return self.model.converged

    @property
    def nodata_label(self) -> int:
        """The label of excluded pixels."""
        return int(self.palette.shape[0])

    @property
    @release_memory_on_error
    def valid(self) -> Array:
        """A Boolean array that is False for excluded pixels."""
        with use_compute_context(self.labels):
            return self._source.compute_valid_mask(self.labels)

    @release_memory_on_error
    def mask(self, i: int) -> Array:
        """Return True for each pixel of cluster `i`. A negative `i` counts from the lightest."""
        k = self.nodata_label
        if not -k <= operator.index(i) < k:
            raise ParameterValueError("i", f"is {i}, but the clusters are numbered 0 to {k - 1}")
        with use_compute_context(self.labels):
            return self.labels == operator.index(i) % k

    @release_memory_on_error
    def memberships(self) -> Array:
        """Return each pixel's membership in each cluster, along a last axis of length k.

        For k-means, the memberships are 0 or 1. An excluded pixel has only zeros.
        """
        parameters = get_parameters(self.model)
        with use_compute_context(self.labels):
            return self._source.compute_memberships(parameters, self.labels, self.centers.dtype)

    def apply(self, image: Any, **options: Any) -> "Segmentation":
        """Label another image with these clusters: see `Model.apply`."""
        return self.model.apply(image, **options)

    @release_memory_on_error
    def render(self) -> Array:
        """Return the image with each pixel in its cluster's color.

        If any pixel was partially transparent or excluded, an alpha channel is appended.
        """
        with use_compute_context(self.labels):
            return self._source.render(get_parameters(self.model), self.labels, self.palette)

    @release_memory_on_error
    def save(self, path: FilePath) -> None:
        """Write the rendered image, as .png (indexed if possible), .jpg, .webp, .tif or .npy."""
        source, parameters = self._source, get_parameters(self.model)
        with use_compute_context(self.labels):
            if source.check_image_path(path, parameters.palette) == ".npy":
                source.write_array(path, self.render())
            else:
                source.write_image(path, parameters, self.labels, self.palette)

    def save_labels(self, path: FilePath) -> None:
        """Write the labels as gray values, in a lossless format: .png, .tif or .npy."""
        source = self._source
        if source.check_band_path(path) == ".npy":
            source.write_array(path, self.labels)
        else:
            plan = plan_label_output(path, self.nodata_label, source.output_metadata)
            source.write_band(path, self.labels, plan)

    def save_masks(self, folder: FilePath, name: str = "mask") -> list[Path]:
        """Write ``mask-0.png`` and so on, white inside the cluster, and return their paths."""
        return self._save_maps(folder, name, self.mask)

    def save_memberships(self, folder: FilePath, name: str = "membership") -> list[Path]:
        """Write ``membership-0.png`` and so on, from black for 0 to white for 1."""
        if not get_parameters(self.model).has_memberships:
            return self.save_masks(folder, name)
        check_output_directory(folder)
        memberships = self.memberships()
        return self._save_maps(folder, name, lambda cluster: memberships[..., cluster])

    def __repr__(self) -> str:
        return (
            f"Segmentation(k={self.nodata_label}, shape={tuple(self.labels.shape)}, "
            f"method={self.method!r}, space={self.space!r}, inertia={self.inertia:.6g})"
        )

    def _save_maps(
        self, directory: FilePath, name: str, get_map: Callable[[int], Array]
    ) -> list[Path]:
        """Write ``get_map(cluster)``, a mask or a membership map, for each cluster."""
        source, k = self._source, self.nodata_label
        check_output_directory(directory)
        Path(directory).mkdir(exist_ok=True)
        # Map number k exists only if an earlier segmentation had more clusters.
        *paths, stale_path = get_map_paths(directory, name, k + 1, source.map_suffix)
        for path in paths:
            source.check_band_path(path)
        for cluster, path in enumerate(paths):
            source.write_map(path, get_map(cluster), self.labels, k)
        if stale_path.exists():
            emit_warning(
                f"{stale_path} and any later maps are stale files from another segmentation"
            )
        return paths


def load_model(path: str | os.PathLike[str]) -> Model:
    """Read a model that `Model.save` wrote.

    Examples
    --------
    >>> xc.segment(np.array([[0, 9], [200, 250]], np.uint8), 2).model.save("model.json")
    >>> xc.load_model("model.json").apply(np.array([[255, 30]], np.uint8)).labels.tolist()
    [[1, 0]]
    """
    return Model(read_parameters(path))


@release_memory_on_error
def apply_model(model: Model, source: ImageSource) -> Segmentation:
    """Label `source` with `model`, after checking that they are compatible."""
    parameters = get_parameters(model)
    with source.use_device():
        pixel_prototype = source.pixel_prototype
        if should_expand_to_rgb(pixel_prototype, parameters.palette):
            source = source.expand_to_rgb()
        else:
            parameters.check_channel_count(pixel_prototype.shape[1])
        parameters.check_axis_count(len(source.shape))
        return create_segmentation(model, source, source.compute_cluster_stats(parameters))


def create_segmentation(model: Model, source: ImageSource, stats: ClusterStats) -> Segmentation:
    """Compute the labels and assemble the result. Call this inside ``source.use_device()``."""
    context = source.result_context
    return Segmentation(
        labels=source.compute_labels(get_parameters(model), stats),
        palette=context.transfer(model.palette.copy()),
        centers=context.transfer(model.centers),
        shares=context.transfer(stats.shares, context.widest_float),
        inertia=stats.inertia,
        model=model,
        _source=source.result_source,
    )


def get_parameters(model: Model) -> ModelParameters:
    """Return the fitted state of `model`."""
    return model._parameters  # noqa: SLF001


def get_source(segmentation: Segmentation) -> ImageSource:
    """Return the image that `segmentation` labels."""
    return segmentation._source  # noqa: SLF001
