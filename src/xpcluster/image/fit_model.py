"""Fitting one model to several images."""

import os
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from xpcluster.arrays.context import HOST, Array
from xpcluster.arrays.dispatch import use_compute_context
from xpcluster.arrays.out_of_memory import release_memory_on_error
from xpcluster.exceptions import ParameterTypeError
from xpcluster.image.colors import Colors, merge_colors, should_expand_to_rgb
from xpcluster.image.fitting import SegmentOptions, fit_colors
from xpcluster.image.model import Model
from xpcluster.image.pixel_data import check_read_options
from xpcluster.image.source import ImageSource
from xpcluster.image.source_factory import create_source
from xpcluster.image.spaces import check_space_supported

#: The images' color histograms are merged whenever more than this many rows have accumulated.
_MAX_UNMERGED_COLORS = 2**22


@release_memory_on_error
def fit_model(images: Iterable[Any], k: int, **options: Any) -> Model:
    """Fit one palette to all pixels of several images, without keeping the images.

    Parameters
    ----------
    images : iterable
        Images of any type that `segment` accepts, all with the same channels and dtype.
    k : int
    **options
        The keyword arguments of `segment`, except for ``mask``.

    Returns
    -------
    Model
        Its ``apply`` labels each image.

    Examples
    --------
    >>> model = xc.fit_model([np.array([[0, 2]], np.uint8), np.array([[200]], np.uint8)], 2)
    >>> model.palette.tolist()
    [[1], [200]]
    """
    if isinstance(images, str | os.PathLike) or hasattr(images, "shape"):
        raise ParameterTypeError(
            "images",
            f"must be a list of images, got {type(images).__name__}; for one image, use segment",
        )
    if "mask" in options:
        raise TypeError("fit_model takes no mask: pass masked arrays, or use nodata")
    read_options = check_read_options(
        options.pop("nodata", "auto"), options.pop("channel_axis", "auto")
    )
    device = options.pop("device", None)
    segment_options = SegmentOptions(
        k=k,
        read_options=read_options,
        method=options.pop("method", "kmeans"),
        space=options.pop("space", "raw"),
        scale=options.pop("scale", None),
        spatial=options.pop("spatial", 0.0),
        smooth=options.pop("smooth", None),
        min_size=options.pop("min_size", None),
        rng=options.pop("rng", 0),
        progress=options.pop("progress", False),
        method_options=options,
    )
    accumulator = ColorAccumulator(segment_options, device)
    for index, image in enumerate(images):
        try:
            accumulator.add_image(
                create_source(
                    image,
                    None,
                    read_options,
                    device,
                    is_spatial=bool(segment_options.spatial),
                    tiling_requires_histogram=True,
                )
            )
        except ValueError as error:
            error.add_note(f"This is images[{index}].")
            raise
    return accumulator.fit_model()


class ColorAccumulator:
    """Collects the colors of several images on the host, and fits one model to them."""

    def __init__(self, options: SegmentOptions, device: str | None) -> None:
        self._options, self._device = options, device
        # One item per image, until histograms are merged.
        self._color_sets: list[Colors] = []
        # The fit runs in this array's context: the last in-memory image's, or the host if None.
        self._context_array: Array = None

    @release_memory_on_error
    def add_image(self, source: ImageSource) -> None:
        """Add the colors of `source`. After an exception, the accumulator remains usable."""
        with source.use_device():
            if (colors := source.count_colors(self._options)) is None:
                return
            self._add_colors(colors)
            if not source.is_tiled:  # A new array, because a view would keep the image alive.
                self._context_array = source.result_context.xp.zeros_like(source.pixel_prototype)

    @release_memory_on_error
    def fit_model(self) -> Model:
        """Return the model of all colors added so far."""
        if not self._color_sets:
            raise ValueError("no image could be used, or none has a valid pixel to fit")
        with use_compute_context(self._context_array, self._device) as context:
            colors = merge_colors(self._color_sets).transfer(context)
            return Model(fit_colors(colors, self._options).parameters)

    def _add_colors(self, colors: Colors) -> None:
        check_space_supported(colors.values, self._options.space)
        colors = colors.transfer(HOST)
        if self._color_sets and should_expand_to_rgb(colors.values, self._color_sets[0].values):
            colors = _expand_to_rgb(colors)
        elif self._color_sets and should_expand_to_rgb(self._color_sets[0].values, colors.values):
            self._color_sets = list(map(_expand_to_rgb, self._color_sets))
        if self._color_sets and _describe_format(colors) != _describe_format(self._color_sets[0]):
            raise ValueError(
                "images that share a model must have the same channels and dtype, but this has "
                f"{_describe_format(colors)}, "
                f"and the first {_describe_format(self._color_sets[0])}"
            )
        self._color_sets.append(colors)
        mergeable = [item for item in self._color_sets if item.keys_if_8_bit is not None]
        if sum(len(item.values) for item in mergeable[1:]) > _MAX_UNMERGED_COLORS:
            unmergeable = [item for item in self._color_sets if item.keys_if_8_bit is None]
            self._color_sets = [merge_colors(mergeable), *unmergeable]


def _describe_format(colors: Colors) -> str:
    axes = "" if colors.positions is None else f" along {colors.positions.shape[1]} axes"
    return f"{colors.values.shape[1]} x {colors.values.dtype}{axes}"


def _expand_to_rgb(gray_colors: Colors) -> Colors:
    return replace(gray_colors, values=gray_colors.values.repeat(3, axis=1), keys=None)
