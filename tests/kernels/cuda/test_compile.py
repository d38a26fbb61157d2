"""Every launched kernel compiles without register spills; the largest for an older GPU too."""

import re

import numpy as np
import pytest

import xpcluster as xc
from tests.kernels.cuda import toolchain, workload
from xpcluster.arrays.context import get_context
from xpcluster.image.features import FeatureTransform
from xpcluster.kernels import select_primitives

ARCHITECTURES = ["sm_75", "sm_90"]
ROW_KERNELS = {
    "compute_cluster_costs",
    "find_nearest",
    "run_lloyd_step",
    "run_soft_step",
    "sample_rows",
    "score_rows",
    "sum_by_label",
    "sum_potentials",
    "update_potentials",
}
#: Validation launches this kernel for float input.
MAX_ABS_KERNEL = "_find_max_abs"
#: A float32 kernel may convert, move and add float64 values, which a reduction requires.
REDUCTION_OPCODES = {"add", "atom", "cvt", "ld", "mov", "st"}
#: `MAX_ABS_KERNEL` also compares one float64 value per thread.
COMPARISON_OPCODES = {"abs", "max", "min", "selp", "setp"}


def find_float64_opcodes(ptx, entry_name):
    """Return the opcodes of the instructions in a PTX entry that have a float64 operand."""
    body = ptx.split(f".entry {entry_name}(")[1].split(".entry ")[0]
    return set(re.findall(r"\s([a-z]\w*)[.\w]*\.f64\b", body))


def compile_and_check_kernels(emulator, *, allow_float64, architectures=("sm_90",)):
    """Compile the launched kernels with NVRTC, check their resource use, and return their names."""
    toolchain.require_tool(toolchain.has_nvrtc(), 'NVRTC: pip install ".[test-cuda]"')
    distinct_launches = list({(launch.source, launch.shared_bytes) for launch in emulator.launches})
    for architecture in architectures:
        ptx, log = toolchain.compile_for_gpu(
            [source for source, _ in distinct_launches], architecture
        )
        assert f".target {architecture}" in ptx
        for index, (source, dynamic_shared_bytes) in enumerate(distinct_launches):
            ptxas_report = log.split(f"entry function '{source.name}_{index}'")[1].split(
                "Compiling"
            )[0]
            assert set(re.findall(r"(\d+) bytes (?:spill|stack frame)", ptxas_report)) == {"0"}, (
                ptxas_report
            )
            static_shared_bytes = sum(map(int, re.findall(r"(\d+) bytes smem", ptxas_report)))
            assert static_shared_bytes + dynamic_shared_bytes <= 48 * 1024, ptxas_report
            extra_float64_opcodes = (
                find_float64_opcodes(ptx, f"{source.name}_{index}") - REDUCTION_OPCODES
            )
            if source.name == MAX_ABS_KERNEL:
                extra_float64_opcodes -= COMPARISON_OPCODES
            assert allow_float64 or not extra_float64_opcodes, source.name
    return {launch.source.name for launch in emulator.launches}


@pytest.mark.parametrize(
    ("storage_dtype", "compute_dtype"), [("u1", "f4"), ("u2", "f4"), ("i2", "f8"), ("f4", "f8")]
)
def test_row_kernels_compile_for_each_dtype(
    emulator, emulated_backend, storage_dtype, compute_dtype
):
    workload.run_row_primitives(emulated_backend, storage_dtype, compute_dtype)
    kernel_names = compile_and_check_kernels(emulator, allow_float64=compute_dtype == "f8")
    assert kernel_names - {MAX_ABS_KERNEL} == ROW_KERNELS


@pytest.mark.parametrize(
    ("dtype", "n_features", "k"), [("f4", 1, 1000), ("f4", 16, 40), ("f8", 16, 100)]
)
def test_row_kernels_compile_for_the_largest_shapes(
    emulator, emulated_backend, dtype, n_features, k
):
    workload.run_row_primitives(emulated_backend, dtype, dtype, n_features=n_features, k=k)
    assert compile_and_check_kernels(
        emulator, allow_float64=dtype == "f8", architectures=ARCHITECTURES
    ) == {
        *ROW_KERNELS,
        MAX_ABS_KERNEL,
    }


@pytest.mark.parametrize(
    ("dtype", "n_features", "k", "is_diagonal"),
    [("u1", 3, 8, False), ("f4", 8, 4, False), ("f4", 8, 40, False), ("f8", 16, 4, True)],
)
def test_mixture_kernels_compile(emulator, emulated_backend, dtype, n_features, k, is_diagonal):
    workload.run_mixture_primitives(
        emulated_backend, dtype, n_features=n_features, k=k, is_diagonal=is_diagonal
    )
    kernel_names = compile_and_check_kernels(
        emulator, allow_float64=True, architectures=ARCHITECTURES
    )
    assert kernel_names - {MAX_ABS_KERNEL} == {"run_soft_step", "score_rows"}


def test_feature_kernel_compiles(emulator, emulated_backend):
    for dtype in "u1", "f8":
        pixels, positions = emulated_backend(np.eye(4), dtype), emulated_backend(np.eye(4), "f4")
        FeatureTransform("raw", np.zeros(4), np.ones(4)).scale_and_append_positions(
            pixels, positions
        )
    assert compile_and_check_kernels(emulator, allow_float64=True) == {"assemble_features"}


def test_color_cell_kernels_compile(emulator, emulated_backend):
    for dtype in "u1", "f4":
        workload.run_color_cell_merge(emulated_backend, dtype)
    kernel_names = compile_and_check_kernels(emulator, allow_float64=True)
    assert kernel_names == {"_count_levels", "merge_cells", MAX_ABS_KERNEL}


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_tile_kernel_compiles_for_every_metric(emulator, emulated_backend, dtype):
    workload.run_pairwise_primitives(emulated_backend, dtype)
    assert "compute_tile" in compile_and_check_kernels(emulator, allow_float64=True)


@pytest.mark.parametrize("metric", ["euclidean", "manhattan", "chebyshev", "hamming", "jaccard"])
def test_unweighted_float32_distances_use_no_float64(emulator, emulated_backend, metric):
    xc.pdist(emulated_backend(np.eye(3), "f4"), metric=metric)
    kernel_names = compile_and_check_kernels(emulator, allow_float64=False)
    assert kernel_names == {"compute_tile", MAX_ABS_KERNEL}


def test_color_kernels_compile(emulator, emulated_backend):
    for label_dtype in "u1", "u2", "u4", "i4":
        workload.run_color_primitives(emulated_backend, label_dtype)
    pixels = emulated_backend(np.zeros((17_000_000, 1), "u1"))
    select_primitives(get_context(pixels)).count_colors(pixels, pixels[:, 0])  # 64-bit counters
    kernel_names = compile_and_check_kernels(emulator, allow_float64=False)
    assert kernel_names == {
        "_count_keys",
        "_count_nonzero",
        "_fill_table",
        "_list_colors",
        "_look_up_labels",
        "_look_up_pixels",
    }
