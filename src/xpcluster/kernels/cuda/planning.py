"""Launch plans for the kernels that compute distances from rows to centers in shared memory."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from xpcluster.arrays.context import Array
from xpcluster.formulas.metrics import Formula
from xpcluster.kernels.contracts import RowBlock
from xpcluster.kernels.cuda.compiler import THREADS_PER_BLOCK, launch_kernel
from xpcluster.kernels.cuda.reduction import count_tree_nodes

#: The feature count is a compile-time constant, so that a row stays in registers.
MAX_FEATURES = 16
#: CUDA's default limit per thread block, minus the space for `is_last_to_finish` in `reduce_grid`.
_MAX_SHARED_BYTES = 48 * 1024 - 16
#: The number of thread blocks that saturates a GPU.
_TARGET_GRID_SIZE = 1024
#: Bounds the rounding error too: a thread block sums its rows in their own float dtype.
_MAX_ROWS_PER_THREAD = 64


class KernelSpec(NamedTuple):
    """The compile-time parameters of a kernel."""

    #: `np.float32` or `np.float64`.
    float_type: Any
    n_features: int
    #: The number of copies of each sum in shared memory: a power of two, up to `THREADS_PER_BLOCK`.
    n_copies: int
    #: The per-feature term of a distance.
    term: Formula


class LaunchPlan(NamedTuple):
    """The inputs of a launch whose parameters and `n_sums` sums fit in shared memory."""

    block: RowBlock
    #: One row per center: its coordinates, and for a mixture its other parameters.
    parameters: Array
    spec: KernelSpec
    #: The number of sums over the rows that the kernel accumulates; 0 for a per-row kernel.
    n_sums: int
    shared_bytes: int

    def run_kernel(self, kernel: Any, *args: Any, rows_per_block: int = 0) -> None:
        """Launch ``kernel(data, weights, parameters, k, *args, n_rows, rows_per_block)``.

        If `n_sums` is positive, `parameters` must be a host array, because the zeroed counters of
        `reduce_grid` are appended to it before the upload.
        """
        block, context, parameters = self.block, self.block.context, self.parameters
        n_rows, k = block.data.shape[0], np.int32(parameters.shape[0])
        rows_per_block = rows_per_block or choose_rows_per_block(n_rows)
        if self.n_sums:
            counters = np.zeros(count_tree_nodes(-(-n_rows // rows_per_block)))
            parameters = np.concatenate([parameters.ravel(), counters], dtype=self.spec.float_type)
        weights = block.weights
        if weights is None:  # An empty array avoids compiling an unweighted variant of each kernel.
            weights = context.xp.empty(0, dtype=block.dtype, device=context.device)
        args = block.data, weights, context.transfer(parameters, block.dtype), k, *args
        launch_kernel(kernel, context, n_rows, rows_per_block, args, self.shared_bytes)

    def compute_block_sums(self, kernel: Any, args: Sequence[Any], rows_per_block: int) -> Array:
        """Launch `kernel` with an (n_blocks, n_sums) float64 output after `args`, and return it."""
        context = self.block.context
        shape = -(-self.block.data.shape[0] // rows_per_block), self.n_sums
        block_sums = context.xp.empty(shape, dtype=context.widest_float, device=context.device)
        self.run_kernel(kernel, *args, block_sums, rows_per_block=rows_per_block)
        return block_sums

    def compute_sums(self, kernel: Any, *args: Any) -> Array:
        """Return the (n_sums,) sums of a kernel that ends with `reduce_grid`, on the device."""
        rows_per_block = choose_rows_per_block(self.block.data.shape[0])
        return self.compute_block_sums(kernel, args, rows_per_block)[0, :]


def plan_launch(
    block: RowBlock,
    parameters: Array,
    n_sums: int = 0,
    *,
    max_copies: int = THREADS_PER_BLOCK,
    n_static_floats: int = 0,
    n_dynamic_floats: int = 0,
) -> LaunchPlan | None:
    """Return the plan, or None if `block` is empty or registers or shared memory are insufficient.

    `n_static_floats` and `n_dynamic_floats` are the static and dynamic shared memory that the
    kernel needs in addition to `parameters` and the sums. `max_copies` caps `KernelSpec.n_copies`.
    """
    n_rows, n_features = block.data.shape
    float_type = block.host_dtype
    itemsize = np.dtype(float_type).itemsize
    n_dynamic_floats += parameters.shape[0] * parameters.shape[1]
    n_available_floats = _MAX_SHARED_BYTES // itemsize - n_static_floats - n_dynamic_floats
    if not n_rows or n_features > MAX_FEATURES or n_available_floats < n_sums:
        return None
    n_copies = min(max_copies, floor_to_power_of_two(n_available_floats // n_sums)) if n_sums else 1
    spec = KernelSpec(float_type, n_features, n_copies, block.term)
    return LaunchPlan(
        block, parameters, spec, n_sums, (n_dynamic_floats + n_sums * n_copies) * itemsize
    )


def floor_to_power_of_two(value: int) -> int:
    """Return the largest power of two that does not exceed the positive `value`."""
    return 1 << (value.bit_length() - 1)


def choose_rows_per_block(n_rows: int) -> int:
    """Return the rows per thread block, from `n_rows` alone: all GPUs sum in the same order."""
    rows_per_thread = -(-n_rows // (_TARGET_GRID_SIZE * THREADS_PER_BLOCK))
    return THREADS_PER_BLOCK * min(-(-rows_per_thread // 4) * 4, _MAX_ROWS_PER_THREAD)
