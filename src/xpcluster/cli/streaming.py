"""Deciding which inputs of ``xpcluster segment`` are streamed, and connecting to Dask."""

import sys
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from xpcluster.arrays.lazy import has_dask
from xpcluster.cli.outputs import OutputPaths
from xpcluster.cli.terminal import print_note
from xpcluster.extras import require_extra
from xpcluster.image.colors import can_count_colors
from xpcluster.image.files.image_file import ImageFile, NotStreamableError
from xpcluster.image.files.read import get_uncompressed_bytes, read_image
from xpcluster.image.memory_source import MemorySource
from xpcluster.image.output.formats import is_array_format
from xpcluster.image.pixel_data import ReadOptions, as_pixel_data
from xpcluster.image.source import ImageSource
from xpcluster.image.source_factory import create_source

#: By default, an image whose pixels take more bytes than this is streamed.
_MAX_IN_MEMORY_BYTES = 2**27
_CONNECT_TIMEOUT_SECONDS = 10


class SourceOpener(NamedTuple):
    """Opens each input file as an in-memory or a tiled source."""

    mask: ImageFile | None
    read_options: ReadOptions
    device: str
    min_size: int
    spatial: float
    #: --stream or --no-stream. If None, a large image is streamed where possible.
    stream: bool | None

    def open_source(
        self, path: Path, outputs: OutputPaths, *, for_shared_palette: bool = False
    ) -> ImageSource:
        """Open `path`. Without --stream, an image that cannot be streamed is read into memory."""
        file = read_image(path, lazy=True) if self.stream else None
        if self.stream is None and self._should_stream(path, outputs):
            with suppress(NotStreamableError):
                file = read_image(path, lazy=True)
        source = create_source(
            file or read_image(path),
            self.mask,
            self.read_options,
            self.device,
            is_spatial=bool(self.spatial),
            needs_whole_image=self.min_size > 1,
            shows_progress=sys.stderr.isatty(),
        )
        if (
            source.is_tiled
            and for_shared_palette
            and not self.stream
            and (self.spatial or not can_count_colors(source.pixel_prototype))
        ):
            pixel_data = as_pixel_data(read_image(path), self.mask, self.read_options)
            return MemorySource(pixel_data, self.device)
        return source

    def _should_stream(self, path: Path, outputs: OutputPaths) -> bool:
        output_paths = filter(None, (outputs.image, outputs.labels))
        can_stream = self.min_size <= 1 and all(map(is_array_format, output_paths))
        return can_stream and get_uncompressed_bytes(path) > _MAX_IN_MEMORY_BYTES and has_dask()


def connect_to_scheduler(address: str) -> Any:
    """Return a ``distributed.Client`` for the Dask scheduler at `address`."""
    with require_extra("dask"):
        from distributed import Client
    client = Client(address, timeout=_CONNECT_TIMEOUT_SECONDS)
    if not client.nthreads():
        print_note(f"note: waiting for a worker to join {address}")
    return client
