"""An image stored as Dask blocks, with a `PixelData` for each tile."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from xpcluster.arrays.context import HOST, Array, ArrayContext, get_context, to_numpy
from xpcluster.arrays.dispatch import select_compute_context
from xpcluster.arrays.lazy import is_lazy, resolve_chunk_sizes
from xpcluster.arrays.validation import as_numeric_array
from xpcluster.blockwise.collection import (
    BlockCollection,
    BlockIndex,
    create_windowed_array,
    da,
    get_block_slices,
    get_chunk_edges,
)
from xpcluster.image.files.image_file import ImageFile, TiffTags, wrap_raw_array
from xpcluster.image.masks import as_mask_array
from xpcluster.image.nodata import Nodata
from xpcluster.image.pixel_data import (
    PixelData,
    ReadOptions,
    as_pixel_data,
    get_input_paths,
    move_channels_last,
    select_pixel_array,
)


class Layers(NamedTuple):
    """The per-pixel arrays of an image or a tile."""

    #: With the channels last.
    pixels: Array
    alpha: Array | None
    mask: Array | None


@dataclass(frozen=True)
class TileOptions:
    """The settings that all tiles of an image share."""

    #: The caller's `nodata` argument.
    nodata: Nodata
    #: The value of the file's nodata tag.
    file_nodata: float | None
    #: The longest side of the entire image, in pixels.
    longest_side: int
    device: str | None
    expands_to_rgb: bool = False


@dataclass(frozen=True, eq=False)
class Tile:
    """One block of an image, optionally with a margin from the neighboring blocks."""

    layers: Layers
    #: The image coordinates of the first pixel of `layers`.
    origin: tuple[int, ...]
    #: The slices of `layers` that exclude the margin.
    interior: tuple[slice, ...]
    options: TileOptions

    @property
    def context(self) -> ArrayContext:
        return select_compute_context(get_context(self.layers.pixels), self.options.device)

    @cached_property
    def pixel_data(self) -> PixelData:
        layers, options = self.layers, self.options
        file = wrap_raw_array(layers.pixels, layers.alpha, options.file_nodata)
        pixel_data = as_pixel_data(file, layers.mask, ReadOptions(options.nodata, -1))
        pixel_data = replace(pixel_data, origin=self.origin, longest_side=options.longest_side)
        return pixel_data.expand_to_rgb() if options.expands_to_rgb else pixel_data

    def crop_margin(self) -> "Tile":
        """Return the tile without its margin."""
        layers = Layers(*(None if layer is None else layer[self.interior] for layer in self.layers))
        if layers.pixels.shape == self.layers.pixels.shape:
            return self
        origin = tuple(
            offset + axis_slice.start
            for offset, axis_slice in zip(self.origin, self.interior, strict=True)
        )
        interior = tuple(slice(0, length) for length in layers.pixels.shape[:-1])
        return Tile(layers, origin, interior, self.options)


@dataclass(frozen=True, eq=False)
class TiledImage:
    #: Dask arrays. Here the alpha and the mask have a last axis of length 1.
    layers: Layers
    channel_axis: int | None
    georeferencing: TiffTags
    input_paths: tuple[Path, ...]
    options: TileOptions
    #: Loads the entire image. None if the input is a Dask array.
    load_pixel_data: Callable[[], PixelData] | None
    #: `HOST`, unless the image is a CPU array of another library.
    result_context: ArrayContext

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.layers.pixels.shape[:-1])

    @property
    def nodata(self) -> float | None:
        """The scalar nodata value in effect."""
        nodata = self.options.nodata
        if isinstance(nodata, str):
            return self.options.file_nodata
        return None if isinstance(nodata, tuple) else nodata

    @property
    def pixel_prototype(self) -> Array:
        """A (1, channels) host array of zeros, in the image's dtype."""
        n_channels = 3 if self.options.expands_to_rgb else self.layers.pixels.shape[-1]
        return np.zeros((1, n_channels), self.layers.pixels.dtype.newbyteorder("="))

    def expand_to_rgb(self) -> "TiledImage":
        """Return this gray image with its channel repeated three times."""
        return replace(
            self,
            channel_axis=-1 if self.channel_axis is None else self.channel_axis,
            options=replace(self.options, expands_to_rgb=True),
            load_pixel_data=self.load_pixel_data and partial(_load_as_rgb, self.load_pixel_data),
        )

    def split_tiles(self, margin: int = 0) -> BlockCollection:
        """Return the collection of `Tile` objects, each with `margin` pixels of its neighbors."""
        return self._split_tiles_with_chunks(margin)[0]

    def map_tiles(
        self, task: Callable[[Tile], Array], margin: int, dtype: Any, *trailing_shape: int
    ) -> Array:
        """Return a (*shape, *trailing_shape) array of the results of `task`, without margins."""
        tiles, chunks = self._split_tiles_with_chunks(margin)
        meta_shape = *(0 for _ in chunks), *trailing_shape
        meta = np.zeros_like(self.layers.pixels._meta, dtype, shape=meta_shape)

        def compute_interior(tile: Tile) -> list[Array]:
            values = get_context(tile.layers.pixels).transfer(task(tile)[*tile.interior, ...])
            return [values.astype(dtype, copy=False)]

        return tiles.build_arrays(compute_interior, chunks, meta)[0]

    def _split_tiles_with_chunks(
        self, margin: int
    ) -> tuple[BlockCollection, tuple[tuple[int, ...], ...]]:
        margins = [min(margin, length) for length in self.shape]
        chunks = tuple(
            da.overlap.ensure_minimum_chunksize(max(axis_margin, 1), chunk_sizes)
            for axis_margin, chunk_sizes in zip(margins, self.layers.pixels.chunks, strict=False)
        )
        overlap_depths = {
            axis: axis_margin * (len(chunks[axis]) > 1) for axis, axis_margin in enumerate(margins)
        }
        arrays = [layer.rechunk((*chunks, -1)) for layer in self.layers if layer is not None]
        if any(overlap_depths.values()):
            arrays = [
                da.overlap.overlap(x, overlap_depths, "none", allow_rechunk=False) for x in arrays
            ]
        has_alpha_and_mask = self.layers.alpha is not None, self.layers.mask is not None
        load_tile = partial(
            _load_tile, get_chunk_edges(chunks), margins, has_alpha_and_mask, self.options
        )
        is_local = self.load_pixel_data is not None
        return BlockCollection(tuple(arrays), load_tile, is_local, self.options.device), chunks


def as_tiled_image(
    file: ImageFile, mask: Any, read_options: ReadOptions, device: str | None
) -> TiledImage:
    """Split a Dask array, or a host array that is too large to process at once, into tiles."""
    image, channel_axis = select_pixel_array(file, read_options)
    is_local = not is_lazy(image)
    load_pixel_data = partial(as_pixel_data, file, mask, read_options) if is_local else None
    result_context, image = (
        get_context(image),
        image if get_context(image) is HOST else to_numpy(image),
    )
    as_numeric_array(np.empty(0, image.dtype), "image")  # Rejects an unsupported dtype.
    pixels, channel_axis = move_channels_last(_as_dask_array(image), channel_axis)
    alpha = file.alpha
    if np.ma.isMaskedArray(image):  # The Dask blocks are plain arrays, without the mask.
        alpha = ~move_channels_last(np.ma.getmaskarray(image), channel_axis)[0].any(axis=-1)
    shape, input_paths = tuple(pixels.shape[:-1]), get_input_paths(file, mask)
    if mask is not None:
        mask = as_mask_array(resolve_chunk_sizes(mask), shape)
        if not is_local and not is_lazy(mask):  # Sends each worker only the blocks it needs.
            mask = da.from_array(to_numpy(mask), pixels.chunks[:-1], name=False)
    alpha, mask = (
        None if layer is None else _as_dask_array(layer)[..., None] for layer in (alpha, mask)
    )
    options = TileOptions(read_options.nodata, file.nodata, max(shape), device)
    layers = Layers(pixels, alpha, mask)
    return TiledImage(
        layers,
        channel_axis,
        file.georeferencing,
        input_paths,
        options,
        load_pixel_data,
        result_context,
    )


def _as_dask_array(array: Array) -> Array:
    if is_lazy(array):
        return resolve_chunk_sizes(array)
    array = array if isinstance(array, np.ndarray) else to_numpy(array)
    return create_windowed_array(array.__getitem__, array.shape, array.dtype)


def _load_as_rgb(load_pixel_data: Callable[[], PixelData]) -> PixelData:
    return load_pixel_data().expand_to_rgb()


def _load_tile(
    chunk_edges: list[list[int]],
    margins: list[int],
    has_alpha_and_mask: tuple[bool, bool],
    options: TileOptions,
    block_index: BlockIndex,
    pixels: Array,
    *optional_blocks: Array,
) -> Tile:
    """Return one block's `Tile`. `optional_blocks` holds its alpha and mask, where present."""
    blocks = iter(optional_blocks)
    alpha, mask = (next(blocks)[..., 0] if has_layer else None for has_layer in has_alpha_and_mask)
    origin, interior = [], []
    for margin, axis_slice in zip(margins, get_block_slices(chunk_edges, block_index), strict=True):
        leading_margin = min(margin, axis_slice.start)
        origin.append(axis_slice.start - leading_margin)
        interior.append(slice(leading_margin, leading_margin + axis_slice.stop - axis_slice.start))
    return Tile(Layers(pixels, alpha, mask), tuple(origin), tuple(interior), options)
