"""Assembly of the pixels' feature matrix from colors and positions, in one launch."""

from functools import cache
from typing import Any

import numpy as np
from cupyx import jit

from xpcluster.arrays.context import Array, get_context, get_numpy_dtype
from xpcluster.formulas.features import standard_score
from xpcluster.kernels.contracts import FeatureInputs
from xpcluster.kernels.cuda.compiler import (
    THREADS_PER_BLOCK,
    compile_for_cuda,
    get_block_range,
    launch_kernel,
    rawkernel,
)

_ROWS_PER_BLOCK = 8 * THREADS_PER_BLOCK

_compute_standard_score = compile_for_cuda(standard_score)


def assemble_features(inputs: FeatureInputs) -> Array:
    colors, standardization, positions, position_weight, dtype = inputs
    context, float_type = get_context(colors), get_numpy_dtype(dtype).type
    xp, device, (n_rows, n_features) = context.xp, context.device, inputs.result_shape
    out = xp.empty((n_rows, n_features), dtype=dtype, device=device)
    empty = xp.empty(0, dtype=context.widest_float, device=device)
    args = (
        colors,
        np.uint32(colors.shape[1]),
        empty if standardization is None else context.transfer(standardization, empty.dtype),
        empty if positions is None else positions,
        float_type(position_weight),
        np.uint32(n_features),
        out,
    )
    launch_kernel(
        _build_feature_kernel(np.dtype(float_type)), context, n_rows, _ROWS_PER_BLOCK, args
    )
    return out


@cache
def _build_feature_kernel(dtype: Any) -> Any:
    float_type, max_value = dtype.type, np.float64(np.finfo(dtype).max)

    @rawkernel
    def assemble_features(
        colors: Any,
        n_channels: Any,
        standardization: Any,
        positions: Any,
        position_weight: Any,
        n_features: Any,
        out: Any,
        n_rows: Any,
        rows_per_block: Any,
    ) -> None:
        """Write the features to `out`. Threads iterate over elements, not rows, to coalesce writes.

        `standardization` holds the offsets and then the scales, or is empty to keep the colors.
        """
        start, stop = get_block_range(n_rows, rows_per_block)
        n_values = np.uint32(stop - start) * n_features
        for value_offset in range(jit.threadIdx.x, n_values, np.uint32(THREADS_PER_BLOCK)):
            row, column = start + value_offset // n_features, value_offset % n_features
            if column >= n_channels:
                position = positions[row * (n_features - n_channels) + (column - n_channels)]
                value = float_type(position) * position_weight
            elif standardization.size > 0:
                color = np.float64(colors[row * n_channels + column])
                offset, scale = standardization[column], standardization[n_channels + column]
                value = float_type(_compute_standard_score(color, offset, scale, max_value))
            else:
                value = float_type(colors[row * n_channels + column])
            out[start * n_features + value_offset] = value

    return assemble_features
