"""Each SIMD operation against NumPy, and the binding of formulas to kernels.

The SIMD type depends on Numba and llvmlite internals, so these tests should fail first when an
upgrade breaks it. Each kernel covers a family of operations, to limit the compilation time.
"""

import numpy as np
import pytest
from numba.core.errors import TypingError
from numpy.testing import assert_array_equal

from xpcluster.formulas.metrics import squared_difference
from xpcluster.kernels.jit import simd
from xpcluster.kernels.jit.compiler import UNBOUND, In, Kernel, Out
from xpcluster.kernels.jit.simd import N_PARTIAL_SUMS, SHORT_WIDTH, WIDTH

#: A placeholder, which `Kernel.bind_formulas` replaces in the kernel `apply_term`.
term = UNBOUND

#: Not representable in binary, so results show whether a scalar operand was cast to
#: the vector's dtype.
SCALAR = 0.1
#: The initial value of outputs, which shows the elements that a kernel did not write.
UNWRITTEN = -77
#: `simd.exp` and `simd.pow` flush results below ``2 ** (minexp + FLUSH_MARGIN_BITS)`` to zero.
FLUSH_MARGIN_BITS = 16


@pytest.fixture(params=[np.float32, np.float64], scope="module")
def dtype(request):
    return request.param


def make_integers(shape, dtype, low=-100, high=100):
    """Return small integers, whose sums and products are exact in any order."""
    return np.random.default_rng(0).integers(low, high, shape).astype(dtype)


def pack_bits(mask):
    return sum(1 << int(lane) for lane in np.flatnonzero(mask))


@Kernel
def apply_elementwise(operands: In, out: Out, comparison_bits: Out) -> None:
    a, b = simd.load_row(operands, 0), simd.load_row(operands, 1)
    total = a
    total += b
    simd.store_row(out, 0, a + b)
    simd.store_row(out, 1, total)
    simd.store_row(out, 2, a - b)
    simd.store_row(out, 3, a * b)
    simd.store_row(out, 4, a / b)
    simd.store_row(out, 5, a * SCALAR)
    simd.store_row(out, 6, 3 - a)
    simd.store_row(out, 7, simd.minimum(a, b))
    simd.store_row(out, 8, simd.maximum(a, b))
    simd.store_row(out, 9, simd.where(a < b, a, SCALAR))
    simd.store_row(out, 10, simd.where(a > 0, 3, b))
    simd.store_row(out, 11, simd.abs(a))
    simd.store_row(out, 12, simd.sqrt(a))
    simd.store_row(out, 13, simd.full(operands, SCALAR))
    simd.store_row(out, 14, simd.get_lane_indices(a))
    comparison_bits[0] = simd.mask_to_bits(a < b)
    comparison_bits[1] = simd.mask_to_bits(a <= b)
    comparison_bits[2] = simd.mask_to_bits(a > b)
    comparison_bits[3] = simd.mask_to_bits(a == b)
    comparison_bits[4] = simd.mask_to_bits(a != b)


def run_elementwise(dtype):
    """Return random operands with ties, infinities and NaN, and the kernel's two outputs."""
    operands = np.random.default_rng(0).normal(size=(2, WIDTH)).astype(dtype)
    operands[:, :6] = [[1, np.nan, 2, np.inf, 0, -np.inf], [1, 2, np.nan, np.inf, 0, 3]]
    out, comparison_bits = np.full((15, WIDTH), UNWRITTEN, dtype), np.zeros(5, np.int64)
    apply_elementwise(operands, out, comparison_bits)
    return *operands, out, comparison_bits


def test_elementwise_operations_match_numpy_exactly(dtype):
    a, b, out, _ = run_elementwise(dtype)
    with np.errstate(invalid="ignore"):
        expected = {
            "add": a + b,
            "add in place": a + b,
            "subtract": a - b,
            "multiply": a * b,
            "divide": a / b,
            "float scalar on the right": a * dtype(SCALAR),
            "integer scalar on the left": 3 - a,
            # Unlike NumPy, `simd.minimum` and `simd.maximum` return `b` if `a` or `b` is NaN.
            "minimum": np.where(np.isnan(a), b, np.minimum(a, b)),
            "maximum": np.where(np.isnan(a), b, np.maximum(a, b)),
            "where with scalar if_false": np.where(a < b, a, dtype(SCALAR)),
            "where with scalar if_true": np.where(a > 0, 3, b),
            "abs": np.abs(a),
            "sqrt": np.sqrt(a),
            "full": np.full(WIDTH, SCALAR, dtype),
            "get_lane_indices": np.arange(WIDTH),
        }
    for actual, operation in zip(out, expected, strict=True):
        assert_array_equal(actual, expected[operation], err_msg=operation)


def test_comparisons_match_numpy_and_are_false_for_nan(dtype):
    a, b, _, comparison_bits = run_elementwise(dtype)
    expected = a < b, a <= b, a > b, a == b, (a < b) | (a > b)
    assert comparison_bits.view(np.uint64).tolist() == [pack_bits(mask) for mask in expected]


@Kernel
def apply_reductions(operands: In, out: Out, partial_sums: Out) -> None:
    a, b = simd.load_row(operands, 0), simd.load_row(operands, 1)
    out[0] = simd.reduce_sum(a)
    out[1] = simd.reduce_min(a)
    out[2] = simd.get_first_lane(a)
    out[3] = simd.dot(a, b)
    out[4] = simd.find_lowest_bit(simd.mask_to_bits(a == out[1]))
    simd.add_product(partial_sums, 0, a, b)
    simd.add_product(partial_sums, 2, a, 3)


def test_reductions_match_numpy_with_the_minimum_in_each_lane(dtype):
    for lane in range(WIDTH):
        a, b = operands = make_integers((2, WIDTH), dtype)
        a[[lane, -1]] = -200  # Below every other value. On the tie, the lower lane must win.
        actual = np.empty(5)
        apply_reductions(operands, actual, np.zeros((3, N_PARTIAL_SUMS), dtype))
        assert_array_equal(actual, [a.sum(), a.min(), a[0], a @ b, lane])


def test_add_product_accumulates_into_one_row_of_partial_sums(dtype):
    a, b = operands = make_integers((2, WIDTH), dtype)
    actual = np.ones((3, N_PARTIAL_SUMS), dtype)
    apply_reductions(operands, np.empty(5), actual)
    products = np.stack([a * b, np.zeros(WIDTH), a * 3])
    assert_array_equal(actual, 1 + products.reshape(3, -1, N_PARTIAL_SUMS).sum(axis=1))


@Kernel
def load_and_store(source: In, target: Out, start: int, vector: Out) -> None:
    """Copy ``source[start:]`` to ``target[start:]`` through `vector`, of shape (1, WIDTH)."""
    loaded = simd.load(source, start, vector)
    simd.store_row(vector, 0, loaded)
    simd.store(target, start, loaded)


@pytest.mark.parametrize("start", [0, 3])
def test_partial_load_pads_with_zeros_and_partial_store_stays_in_bounds(dtype, start):
    # The arrays are views of longer ones, so an access past their end changes the results.
    source = np.arange(1, 3 * WIDTH, dtype=dtype)
    for n_remaining in range(WIDTH + 2):
        size, n_copied = start + n_remaining, min(n_remaining, WIDTH)
        target, vector = np.full_like(source, UNWRITTEN), np.full((1, WIDTH), UNWRITTEN, dtype)
        load_and_store(source[:size], target[:size], start, vector)
        copied = source[start : start + n_copied]
        assert_array_equal(vector[0], np.pad(copied, (0, WIDTH - n_copied)))
        expected = np.full_like(source, UNWRITTEN)
        expected[start : start + n_copied] = copied
        assert_array_equal(target, expected)


@pytest.mark.parametrize(
    ("source_dtype", "vector_dtype", "target_dtype", "values"),
    [
        (np.uint8, np.float32, np.int32, [0, 127, 128, 255]),
        (np.int16, np.float64, np.float32, [-32768, -1, 0, 32767]),
        (np.float32, np.float64, np.int64, [-2.75, 0.1, 2.75, 1e10]),
        (np.float64, np.float32, np.float64, [-2.75, 0.1, 1 + 1e-12, 1e30]),
    ],
)
@pytest.mark.parametrize("size", [WIDTH - 3, WIDTH])
def test_load_and_store_cast_like_astype(source_dtype, vector_dtype, target_dtype, values, size):
    source = np.resize(np.array(values, source_dtype), size)
    target, vector = np.zeros(size, target_dtype), np.empty((1, WIDTH), vector_dtype)
    load_and_store(source, target, 0, vector)
    assert_array_equal(vector[0, :size], source.astype(vector_dtype))
    assert_array_equal(target, source.astype(vector_dtype).astype(target_dtype))


@pytest.mark.parametrize(
    ("source_dtype", "vector_dtype", "target_dtype", "message"),
    [
        (np.int16, np.int32, np.int32, "from int16 to int32"),
        (np.float32, np.float32, np.uint8, "from float32 to uint8"),
    ],
)
def test_unsupported_cast_raises_typing_error(source_dtype, vector_dtype, target_dtype, message):
    source, target = np.zeros(WIDTH, source_dtype), np.zeros(WIDTH, target_dtype)
    with pytest.raises(TypingError, match=f"cannot cast a SIMD vector {message}"):
        load_and_store(source, target, 0, np.empty((1, WIDTH), vector_dtype))


@Kernel
def copy_short_vectors(source: In, out: Out, other_dtype_array: In, widths: Out) -> None:
    zeros = simd.make_short_zero_vector(source)
    other_dtype_zeros = simd.make_zeros_with_width(zeros, other_dtype_array)
    simd.prefetch(source, 1)
    simd.store_unchecked(out[0], 2, zeros)
    simd.store_unchecked(out[1], 2, other_dtype_zeros)
    simd.store_unchecked(out[2], 2, simd.load_unchecked(source, 1, zeros))
    simd.store_unchecked(out[3], 2, simd.load_unchecked(source, 1, other_dtype_zeros))
    widths[0], widths[1] = simd.get_width(zeros), simd.get_width(other_dtype_zeros)
    widths[2] = simd.get_width(simd.full(source, 0))


def test_short_vectors_have_expected_width_and_support_unaligned_access(dtype):
    other_dtype = np.float64 if dtype is np.float32 else np.float32
    width = SHORT_WIDTH if dtype is np.float32 else SHORT_WIDTH // 2
    source = np.random.default_rng(0).normal(size=width + 1).astype(dtype)
    actual, widths = np.full((4, width + 4), UNWRITTEN, dtype), np.zeros(3, np.int64)
    copy_short_vectors(source, actual, np.empty(0, other_dtype), widths)
    assert widths.tolist() == [width, width, WIDTH]
    expected = np.full_like(actual, UNWRITTEN)
    expected[:, 2:-2] = np.zeros(width), np.zeros(width), source[1:], source[1:].astype(other_dtype)
    assert_array_equal(actual, expected)


@Kernel
def transpose_rows(three_column_rows: In, seven_column_rows: In, first_row: int, out: Out) -> None:
    simd.deinterleave(three_column_rows, first_row, out[0], 3)
    simd.transpose_four_columns(seven_column_rows, first_row, out[1], 2)


@pytest.mark.parametrize("is_uint8", [False, True])
def test_deinterleave_and_transpose_four_columns_match_numpy_transpose(dtype, is_uint8):
    first_row = 5
    data = make_integers((first_row + WIDTH, 7), np.uint8 if is_uint8 else dtype, low=0, high=256)
    actual, expected = np.full((2, 2, 7, WIDTH), UNWRITTEN, dtype)
    transpose_rows(data[:, :3].copy(), data, first_row, actual)
    expected[0, :3], expected[1, 2:6] = data[first_row:, :3].T, data[first_row:, 2:6].T
    assert_array_equal(actual, expected)


@Kernel
def apply_math_functions(x: In, exponent: float, exps: Out, logs: Out, powers: Out) -> None:
    for start in range(0, x.size, WIDTH):
        vector = simd.load(x, start, x)
        simd.store(exps, start, simd.exp(vector))
        simd.store(logs, start, simd.log(vector))
        simd.store(powers, start, simd.pow(vector, exponent))


def run_math_functions(x, exponent=1.0):
    exps, logs, powers = np.empty((3, x.size), x.dtype)
    apply_math_functions(x, exponent, exps, logs, powers)
    return {"exp": exps, "log": logs, "pow": powers}


def compute_ulp_errors(actual, expected):
    """Return the errors in ulp of `actual`, against `expected` in `np.longdouble`."""
    return np.abs(actual - expected) / np.spacing(np.abs(expected).astype(actual.dtype))


def test_log_error_is_at_most_5_ulp(dtype):
    finfo, rng = np.finfo(dtype), np.random.default_rng(0)
    log2_values = [rng.uniform(finfo.minexp, finfo.maxexp - 1, 50_000), rng.uniform(-1, 1, 50_000)]
    near_one = 1 + finfo.eps * np.arange(-100, 100)
    x = np.r_[np.exp2(np.concatenate(log2_values)), near_one, finfo.tiny, finfo.max].astype(dtype)
    errors = compute_ulp_errors(run_math_functions(x)["log"], np.log(x.astype(np.longdouble)))
    assert errors.max() <= 5


def test_exp_error_in_ulp_is_linear_in_the_argument(dtype):
    """The rounding error of ``x * log2(e)`` becomes a relative error of the result."""
    finfo, rng = np.finfo(dtype), np.random.default_rng(0)
    log2_values = [
        rng.uniform(finfo.minexp + FLUSH_MARGIN_BITS + 1, finfo.maxexp - 1, 50_000),
        rng.normal(size=50_000),
    ]
    x = (np.concatenate(log2_values) * np.log(2)).astype(dtype)
    errors = compute_ulp_errors(run_math_functions(x)["exp"], np.exp(x.astype(np.longdouble)))
    assert (errors / (1 + np.abs(x))).max() <= 2


@pytest.mark.parametrize("exponent", [-2.0, 0.0, 1 / 3, 0.5, 1.0, 1.5, 3.0, 10.0])
def test_pow_error_in_ulp_is_linear_in_the_log_of_the_result(dtype, exponent):
    """The rounding error of ``exponent * log2(x)`` becomes a relative error of the result."""
    rng, max_log2 = (
        np.random.default_rng(0),
        -(np.finfo(dtype).minexp + FLUSH_MARGIN_BITS + 1) / max(abs(exponent), 1),
    )
    x = np.exp2(np.r_[rng.uniform(-max_log2, max_log2, 50_000), rng.normal(size=50_000)]).astype(
        dtype
    )
    expected = x.astype(np.longdouble) ** np.longdouble(dtype(exponent))
    errors = compute_ulp_errors(run_math_functions(x, exponent)["pow"], expected)
    assert (errors / (1 + np.abs(np.log(expected)))).max() <= 4


def test_exp_flushes_to_zero_near_underflow_and_overflows_to_infinity(dtype):
    finfo = np.finfo(dtype)
    log2_values = [
        -np.inf,
        finfo.minexp + FLUSH_MARGIN_BITS - 0.1,
        0,
        finfo.maxexp + 0.1,
        np.inf,
        finfo.minexp + FLUSH_MARGIN_BITS + 0.1,
    ]
    actual = run_math_functions((np.array(log2_values) * np.log(2)).astype(dtype))["exp"]
    assert_array_equal(actual[:-1], [0, 0, 1, np.inf, np.inf])
    assert actual[-1] > 0


def test_pow_is_exact_for_zero_and_one_and_saturates_for_extreme_bases(dtype):
    finfo = np.finfo(dtype)
    x = np.array([0, 1, 2, finfo.tiny, finfo.max], dtype)
    assert_array_equal(run_math_functions(x, exponent=2.0)["pow"], [0, 1, 4, 0, np.inf])


@Kernel
def apply_term(operands: In, out: Out) -> None:
    simd.store_row(out, 0, term(simd.load_row(operands, 0), simd.load_row(operands, 1)))


def test_bind_formulas_replaces_the_global_only_in_the_kernel():
    a, b = operands = make_integers((2, WIDTH), np.float32)
    kernel, actual = apply_term.bind_formulas(term=squared_difference), np.empty_like(operands[:1])
    kernel(operands, actual)
    assert_array_equal(actual[0], (a - b) ** 2)
    assert apply_term.bind_formulas(term=squared_difference) is kernel
    assert term is UNBOUND


@pytest.mark.parametrize("keyword", ["undefined_name", "WIDTH"])
def test_bind_formulas_rejects_a_keyword_that_is_not_an_unbound_global(keyword):
    with pytest.raises(TypeError, match=f"{keyword} is not an UNBOUND global .*test_simd"):
        apply_term.bind_formulas(**{keyword: squared_difference})
