"""SIMD vectors for Numba.

A vector has `WIDTH` float lanes, or fewer if it is a short vector: see `make_short_zero_vector`.
Vectors support ``+ - * /`` and ``< <= > == !=``, with each other and with scalars. A scalar is cast
to the vector's dtype. This package is also the namespace `xp` for `xpcluster.formulas` in kernels.
Unlike a loop that relies on auto-vectorization, explicit vectors are equally fast for any number of
features, so no kernel is compiled per shape.
"""

from xpcluster.kernels.jit.simd.functions import abs, exp, log, pow, sqrt
from xpcluster.kernels.jit.simd.memory import (
    N_PARTIAL_SUMS,
    add_product,
    deinterleave,
    load,
    load_row,
    load_unchecked,
    prefetch,
    store,
    store_row,
    store_unchecked,
    transpose_four_columns,
)
from xpcluster.kernels.jit.simd.vector import (
    SHORT_WIDTH,
    WIDTH,
    divide,
    dot,
    find_lowest_bit,
    full,
    get_first_lane,
    get_lane_indices,
    get_width,
    make_short_zero_vector,
    make_zeros_with_width,
    mask_to_bits,
    maximum,
    minimum,
    reduce_min,
    reduce_sum,
    where,
)

__all__ = [
    "N_PARTIAL_SUMS",
    "SHORT_WIDTH",
    "WIDTH",
    "abs",
    "add_product",
    "deinterleave",
    "divide",
    "dot",
    "exp",
    "find_lowest_bit",
    "full",
    "get_first_lane",
    "get_lane_indices",
    "get_width",
    "load",
    "load_row",
    "load_unchecked",
    "log",
    "make_short_zero_vector",
    "make_zeros_with_width",
    "mask_to_bits",
    "maximum",
    "minimum",
    "pow",
    "prefetch",
    "reduce_min",
    "reduce_sum",
    "sqrt",
    "store",
    "store_row",
    "store_unchecked",
    "transpose_four_columns",
    "where",
]
