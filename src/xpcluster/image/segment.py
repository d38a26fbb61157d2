"""Color segmentation."""

from functools import partial
from typing import Any, Literal

from xpcluster.arrays.options import Seed
from xpcluster.arrays.out_of_memory import release_memory_on_error
from xpcluster.image.fitting import SegmentOptions, update_palette
from xpcluster.image.model import Model, Segmentation, create_segmentation
from xpcluster.image.nodata import Nodata
from xpcluster.image.pixel_data import check_read_options
from xpcluster.image.source import ImageSource
from xpcluster.image.source_factory import create_source
from xpcluster.progress import ProgressCallback


@release_memory_on_error
def segment(
    image: Any,
    k: int,
    *,
    method: str = "kmeans",
    space: str = "raw",
    mask: Any = None,
    nodata: Nodata = "auto",
    scale: str | None = None,
    spatial: float = 0.0,
    smooth: int | None = None,
    min_size: int | None = None,
    channel_axis: int | Literal["auto"] | None = "auto",
    device: str | None = None,
    rng: Seed = 0,
    progress: bool | ProgressCallback = False,
    **method_options: Any,
) -> Segmentation:
    """Cluster an image's pixels by color. All pixels are used, without sampling.

    Parameters
    ----------
    image : path, PIL.Image.Image or array_like
        An array is (H, W), (H, W, C) or (D, H, W, C), and all of its channels are data.
        The alpha of a file or a Pillow image weights its pixels. NaN pixels are excluded.
        A Dask array is processed tile by tile, and its labels are lazy.
    k : int
        If the image has fewer distinct colors, there is one cluster per color, and a warning.
    method : {"kmeans", "fuzzy", "gmm"}
    space : {"raw", "lab", "ab", "lightness", "oklab"}
        The color space of the distances. All but ``"raw"`` interpret the pixels as sRGB.
    mask : array_like or path, optional
        Booleans (True includes a pixel), weights from 0 to 1, or an image (white includes a pixel).
    nodata : "auto", None, number or tuple
        A number excludes pixels with that value in any band. A tuple excludes pixels of that color.
        ``"auto"`` takes the number from the file's tag.
    scale : {"standard"}, optional
        Gives every feature of `space` the same standard deviation.
    spatial : float
        The weight of pixel positions. At 1, the image's longest side has the same length as the
        standard deviation of the colors.
    smooth : int, optional
        The width of the label smoothing window, which must be odd. Each pixel gets the most
        frequent label in its window, or the one with the highest mean membership.
    min_size : int, optional
        Regions of fewer pixels are merged into their largest neighbor.
    channel_axis : int, None or "auto"
        By default a 2-D array is grayscale, and otherwise the last axis holds the channels.
        None reads a 3-D array as a grayscale volume.
    device : {"cpu", "cuda", "cuda:N"}, optional
        The compute device; by default, the image's. Results use the image's array library.
    rng, progress
        As for `kmeans`.
    **method_options
        Passed to `kmeans`, `fuzzy_cmeans` or `gaussian_mixture`, such as ``m`` or ``covariance``.

    Returns
    -------
    Segmentation

    Examples
    --------
    >>> seg = xc.segment(np.array([[250, 10], [20, 240]], np.uint8), 2)
    >>> seg.labels.tolist(), seg.palette.tolist()
    ([[1, 0], [0, 1]], [[15], [245]])
    """
    read_options = check_read_options(nodata, channel_axis)
    options = SegmentOptions(
        k=k,
        read_options=read_options,
        method=method,
        space=space,
        scale=scale,
        spatial=spatial,
        smooth=smooth,
        min_size=min_size,
        rng=rng,
        progress=progress,
        method_options=method_options,
    )
    source = create_source(
        image,
        mask,
        read_options,
        device,
        is_spatial=bool(spatial),
        needs_whole_image=(min_size or 1) > 1,
        tiling_requires_histogram=not options.metric_spec.supports_dask,
    )
    return segment_source(source, options)


@release_memory_on_error
def segment_source(source: ImageSource, options: SegmentOptions) -> Segmentation:
    """Fit a model to `source` and label it."""
    with source.use_device():
        parameters, assignment = source.fit(options)
        compute_stats = partial(
            source.compute_cluster_stats, assignment=assignment, progress=options.progress
        )
        if assignment is None or parameters.has_postprocessing:
            # The fitted palette is not yet the mean color of the final labels.
            parameters, stats = update_palette(parameters, compute_stats)
        else:
            stats = compute_stats(parameters)
        return create_segmentation(Model(parameters), source, stats)
