"""``xpcluster segment`` on a gigapixel TIFF, and k-means on a Dask cluster of two processes."""

import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

import xpcluster as xc
from benchmarks.measure import measure_median_seconds
from benchmarks.suites import Suite, Target, load_photo
from xpcluster.arrays.settings import get_thread_count

IMAGE_SIZE, TILE_SIZE = 50_176, 512
#: Runs the CLI, and prints the process's peak memory in kB at exit.
_CLI_SCRIPT = """
import atexit, sys, xpcluster.cli
atexit.register(lambda: print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]))
xpcluster.cli.main()
"""


def _write_repeated_image(path, image, compression):
    """Write a square TIFF of `IMAGE_SIZE` pixels a side that repeats the full tiles of `image`."""
    import tifffile

    def get_tile(tile_row, tile_column):
        top = tile_row % (image.shape[0] // TILE_SIZE) * TILE_SIZE
        left = tile_column % (image.shape[1] // TILE_SIZE) * TILE_SIZE
        return image[top : top + TILE_SIZE, left : left + TILE_SIZE]

    tiles_per_axis = IMAGE_SIZE // TILE_SIZE
    tifffile.imwrite(
        path,
        (get_tile(*index) for index in np.ndindex(tiles_per_axis, tiles_per_axis)),
        shape=(IMAGE_SIZE, IMAGE_SIZE, *image.shape[2:]),
        dtype="u1",
        tile=(TILE_SIZE, TILE_SIZE),
        compression=compression,
        maxworkers=get_thread_count(),
        buffersize=2**25,
        bigtiff=True,
    )


def _decode_tiles(path):
    import tifffile

    with tifffile.TiffFile(path) as tiff, ThreadPoolExecutor(get_thread_count()) as executor:
        page, content = tiff.pages[0], np.memmap(path, mode="r")

        def decode_tile(index):
            start = page.dataoffsets[index]
            page.decode(content[start : start + page.databytecounts[index]].tobytes(), index)

        list(executor.map(decode_tile, range(len(page.dataoffsets))))


def _evaluate_gigapixel_targets(_):
    """Compare the CLI with the I/O alone: two decoding passes and one write, on all cores."""
    image = load_photo("dandelion")
    labels = xc.segment(image, 8).labels
    for compression in "zlib", "jpeg":
        with tempfile.TemporaryDirectory() as directory:
            input_path, output_path = Path(directory, "in.tif"), Path(directory, "out.tif")
            _write_repeated_image(input_path, image, compression)
            command = [sys.executable, "-c", _CLI_SCRIPT, "segment", input_path]
            command += ["-k", "8", "--labels", output_path]
            start = time.perf_counter()
            process = subprocess.run(command, check=True, capture_output=True)
            io_start = time.perf_counter()
            _decode_tiles(input_path)
            _decode_tiles(input_path)
            _write_repeated_image(output_path, labels, "zlib")
            seconds, io_seconds = io_start - start, time.perf_counter() - io_start
        description = (
            f"2.5 GP, {compression} tiles: {seconds:.1f} s, relative to {io_seconds:.1f} s of I/O"
        )
        yield Target(description, seconds / io_seconds, max_value=2)
        peak_kilobytes = int(process.stdout.split()[-1])
        yield Target(f"{compression}: peak MB", peak_kilobytes * 1024 / 1e6, max_value=1000)


def _evaluate_cluster_targets(_):
    import dask.array as da
    from dask_ml.cluster import KMeans
    from distributed import Client, LocalCluster

    options = {"n_workers": 2, "threads_per_worker": 1, "dashboard_address": None}
    with LocalCluster(host="127.0.0.1", **options) as cluster, Client(cluster):
        X = da.random.default_rng(0).normal(size=(20_000_000, 3), chunks=(2_500_000, 3)).persist()
        init = X[:16].compute()
        # Warm up the workers.
        xc.kmeans(X, 16, init=init, max_iter=1)
        KMeans(16, init=init, max_iter=1).fit(X)
        seconds = measure_median_seconds(xc.kmeans, X, 16, init=init, max_iter=10, tol=0)
        peer_seconds = measure_median_seconds(KMeans(16, init=init, max_iter=10, tol=0).fit, X)
    description = f"20M x 3, 10 iterations: {seconds:.2f} s, speedup over dask-ml"
    yield Target(description, peer_seconds / seconds, min_value=5)


SUITES = {
    "gigapixel": Suite([], _evaluate_gigapixel_targets),
    "cluster": Suite([], _evaluate_cluster_targets),
}
