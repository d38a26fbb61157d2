"""GPU-specific failure modes: data races, 32-bit offset overflow, and resource limits."""

from functools import partial

import numpy as np
import pytest

import xpcluster as xc
from tests.kernels.cuda import workload
from tests.kernels.cuda.emulator import KernelFault
from tests.support.reference import (
    assert_close,
    assert_equal,
    compute_squared_distances,
    create_rng,
)
from xpcluster.dataset.factory import prepare_dataset

xp = pytest.importorskip("array_api_strict")


WORKLOADS = {
    # Each thread block processes several tiles of rows. With k=100, shared memory cannot hold a
    # copy of the sums for each thread, so threads share copies.
    "rows": partial(workload.run_row_primitives, n_rows=3000, k=100),
    "mixture": partial(workload.run_mixture_primitives, n_rows=3000),
    "colors": workload.run_color_primitives,
    "cells": workload.run_color_cell_merge,
}


def compute_result_bytes(backend, workload_name):
    return [result.tobytes() for result in WORKLOADS[workload_name](backend)]


@pytest.fixture
def small_grid(monkeypatch, emulator):
    monkeypatch.setattr("xpcluster.kernels.cuda.planning._TARGET_GRID_SIZE", 4)


@pytest.mark.parametrize("workload_name", WORKLOADS)
def test_results_are_bit_identical_for_reversed_thread_and_block_order(
    emulator, emulated_backend, small_grid, workload_name
):
    expected = compute_result_bytes(emulated_backend, workload_name)
    emulator.is_reversed = True
    assert compute_result_bytes(emulated_backend, workload_name) == expected


@pytest.mark.parametrize(
    ("workload_name", "kernel_name", "barrier_index"),
    [
        ("rows", "find_nearest", 0),  # load_parameters
        ("rows", "run_lloyd_step", 1),  # clear_sums
        ("rows", "sum_potentials", 2),  # store_block_sums
        ("rows", "sum_by_label", 5),  # reduce_grid
        ("mixture", "run_soft_step", 6),  # between computing and summing the scores
        ("mixture", "run_soft_step", 7),  # between two tiles
        ("colors", "_count_keys", 0),
        ("colors", "_count_keys", 1),
        ("colors", "_list_colors", 0),
    ],
)
def test_emulator_detects_a_removed_barrier(
    emulator, emulated_backend, small_grid, workload_name, kernel_name, barrier_index
):
    def remove_barrier(source):
        if source.name != kernel_name:
            return source
        code_between_barriers = source.code.split("__syncthreads();")
        code_between_barriers[barrier_index : barrier_index + 2] = [
            code_between_barriers[barrier_index] + code_between_barriers[barrier_index + 1]
        ]
        return source._replace(code="__syncthreads();".join(code_between_barriers))

    def run_workload(is_reversed):
        emulator.is_reversed = is_reversed
        try:
            with np.errstate(all="ignore"):
                return compute_result_bytes(emulated_backend, workload_name)
        except KernelFault as fault:
            return fault

    expected = compute_result_bytes(emulated_backend, workload_name)
    emulator.transform_source = remove_barrier
    assert run_workload(is_reversed=False) != expected or run_workload(is_reversed=True) != expected


@pytest.mark.parametrize("n_blocks", [1, 2, 32, 33, 64, 100, 1025])
def test_grid_reduction_is_independent_of_block_order(emulator, emulated_backend, n_blocks):
    """The reduction tree has two levels above 32 thread blocks, and three above 1,024."""
    from xpcluster.kernels.cuda import lloyd, planning

    def permute_blocks(source):
        # 37 is coprime to each `n_blocks`, so this is a permutation.
        block_index = "((blockIdx.x * 37 + 11) % gridDim.x)"
        assert "blockIdx.x" in source.code
        return source._replace(code=source.code.replace("blockIdx.x", block_index))

    # The 4 * k sums outnumber the threads of a thread block, so some threads reduce several sums.
    k, rows_per_block, rng = 40, 3, create_rng(0)
    X = rng.normal(size=(n_blocks * rows_per_block - 1, 3))
    labels = rng.integers(k, size=len(X), dtype=np.int32)
    plan = planning.plan_launch(prepare_dataset(emulated_backend(X)).block, np.zeros((k, 3)), 4 * k)

    def compute_sums():
        kernel, args = lloyd._build_sum_kernel(plan.spec), [emulated_backend(labels)]
        return xc.to_numpy(plan.compute_block_sums(kernel, args, rows_per_block))[0].reshape(k, 4)

    sums = compute_sums()
    assert emulator.launches[-1].n_blocks == n_blocks
    assert_close(sums, np.eye(k)[labels].T @ np.c_[X, np.ones(len(X))], atol=1e-12)
    emulator.transform_source = permute_blocks
    for is_reversed in False, True:
        emulator.is_reversed = is_reversed
        assert_equal(compute_sums(), sums)


def test_offsets_beyond_32_bits_do_not_overflow(emulator, emulated_backend, monkeypatch):
    """Only the last thread block runs, so the OS commits only the last pages of the arrays."""
    n_rows = 2**31 + 77
    try:
        X = np.zeros((n_rows, 3), np.uint8)
        np.zeros(n_rows, np.float32)
    except MemoryError:
        pytest.skip("the address space is too small")
    X[-1] = 9, 9, 7
    monkeypatch.setattr(xp, "empty", xp.zeros)
    emulator.runs_last_block_only = True
    dataset = prepare_dataset(xp.asarray(X, device=emulated_backend([0]).device))
    labels, distances = dataset.find_nearest(np.float32([[0, 0, 0], [9, 9, 9]]))
    assert_equal(labels[-2:], [0, 1])
    assert_equal(distances[-2:], [0, 4])


def test_float32_sums_of_large_values_do_not_overflow(emulated_backend, small_grid):
    """Sum the largest values that are not promoted to float64, with the most rows per thread."""
    X = (create_rng(0).choice([-1, 1], (40_000, 16)) * 0.99 * 2.0**40).astype("f4")
    dataset = prepare_dataset(emulated_backend(X))
    assert dataset.dtype == xp.float32
    stats = dataset.create_assignment(1).update(dataset.take_rows([0]))
    assert stats.objective == pytest.approx(compute_squared_distances(X, X[:1]).sum(), rel=1e-5)
    assert_close(stats.means[0, :], X.mean(axis=0, dtype=float), atol=2.0**40 * 1e-5)


@pytest.mark.parametrize(("n_features", "k"), [(17, 3), (3, 5000)])
def test_shapes_beyond_kernel_limits_use_portable_primitives(
    emulator, emulated_backend, n_features, k
):
    X = create_rng(0).normal(size=(5100, n_features)).astype("f4")
    fit = xc.kmeans(emulated_backend(X), k, init=X[:k], max_iter=1)
    assert {launch.source.name for launch in emulator.launches} == {"_find_max_abs"}
    assert_equal(fit.labels, xc.kmeans(X, k, init=X[:k], max_iter=1).labels)
