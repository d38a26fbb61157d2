"""Load SIMD vectors from C-contiguous arrays, and store them. No alignment is required.

In an `@intrinsic` function, the parameters are Numba types, and the nested `emit_ir` receives their
LLVM values as `args`. Docstrings describe the call as a kernel sees it.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.errors import TypingError
from numba.extending import intrinsic

from xpcluster.kernels.jit.simd.vector import (
    FMA_FLAGS,
    WIDTH,
    SimdVector,
    as_vector_type,
    broadcast_scalar,
    shuffle_lanes,
)

#: The float32 lane count of one hardware register. A vector of `WIDTH` lanes spans four registers.
LANES_PER_REGISTER = WIDTH // 4
#: The number of partial sums that `add_product` keeps per row.
N_PARTIAL_SUMS = LANES_PER_REGISTER


@intrinsic
def load_row(_: Any, array: Any, row: Any) -> Any:
    """Return ``array[row]`` as a vector. `array` has the shape (n_rows, WIDTH)."""

    def emit_ir(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load(_emit_row_pointer(context, builder, array, *args), align=1)

    return SimdVector(array.dtype)(array, types.intp), emit_ir


@intrinsic
def store_row(_: Any, array: Any, row: Any, vector: Any) -> Any:
    """Set ``array[row] = vector``. `array` has the shape (n_rows, WIDTH)."""

    def emit_ir(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.store(args[2], _emit_row_pointer(context, builder, array, *args[:2]), align=1)

    return types.void(array, types.intp, SimdVector(array.dtype)), emit_ir


@intrinsic
def load(_: Any, array: Any, start: Any, like: Any) -> Any:
    """Load a vector from ``array.flat[start:]``, with zeros past the end of `array`.

    The result has the type of a vector `like`, or `WIDTH` lanes of the dtype of an array `like`.
    `start` must not exceed ``array.size``.
    """
    vector_type = as_vector_type(like)

    def emit_ir(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        pointer, n_remaining, is_in_bounds = _emit_bounds_check(
            context, builder, array, args[0], args[1], vector_type.width
        )
        buffer = cgutils.alloca_once(builder, pointer.type.pointee)
        with builder.if_then(builder.not_(is_in_bounds), likely=False):
            builder.store(ir.Constant(pointer.type.pointee, None), buffer)
            cgutils.raw_memcpy(builder, buffer, pointer, n_remaining, array.dtype.bitwidth // 8)
        loaded = builder.load(builder.select(is_in_bounds, pointer, buffer), align=1)
        return _emit_cast(context, builder, loaded, array.dtype, like.dtype)

    return vector_type(array, types.intp, like), emit_ir


@intrinsic
def load_unchecked(_: Any, array: Any, start: Any, like: Any) -> Any:
    """Load a vector of the type of the vector `like`, as `load` does, without a bounds check."""

    def emit_ir(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        loaded = builder.load(
            _emit_pointer(context, builder, array, args[0], args[1], like.width), align=1
        )
        return _emit_cast(context, builder, loaded, array.dtype, like.dtype)

    return like(array, types.intp, like), emit_ir


@intrinsic
def store(_: Any, array: Any, start: Any, vector: Any) -> Any:
    """Store `vector` in ``array.flat[start:]``, and discard the lanes past the end of `array`.

    The lanes are cast to the dtype of `array`. `start` must not exceed ``array.size``.
    """

    def emit_ir(context: Any, builder: Any, signature: Any, args: Any) -> None:
        pointer, n_remaining, is_in_bounds = _emit_bounds_check(
            context, builder, array, args[0], args[1], vector.width
        )
        converted = _emit_cast(context, builder, args[2], vector.dtype, array.dtype)
        buffer = cgutils.alloca_once(builder, converted.type)
        builder.store(converted, builder.select(is_in_bounds, pointer, buffer), align=1)
        with builder.if_then(builder.not_(is_in_bounds), likely=False):
            cgutils.raw_memcpy(builder, pointer, buffer, n_remaining, array.dtype.bitwidth // 8)

    return types.void(array, types.intp, vector), emit_ir


@intrinsic
def store_unchecked(_: Any, array: Any, start: Any, vector: Any) -> Any:
    """Store `vector` as `store` does, without a bounds check."""

    def emit_ir(context: Any, builder: Any, signature: Any, args: Any) -> None:
        converted = _emit_cast(context, builder, args[2], vector.dtype, array.dtype)
        builder.store(
            converted,
            _emit_pointer(context, builder, array, args[0], args[1], vector.width),
            align=1,
        )

    return types.void(array, types.intp, vector), emit_ir


@intrinsic
def prefetch(_: Any, array: Any, start: Any) -> Any:
    """Prefetch the cache line of ``array.flat[start]``."""

    def emit_ir(context: Any, builder: Any, signature: Any, args: Any) -> None:
        pointer = builder.bitcast(
            _emit_pointer(context, builder, array, args[0], args[1], 1), cgutils.voidptr_t
        )
        read_access, max_locality, data_cache = map(cgutils.int32_t, (0, 3, 1))
        function_type = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, *[cgutils.int32_t] * 3])
        function = cgutils.get_or_insert_function(builder.module, function_type, "llvm.prefetch.p0")
        builder.call(function, [pointer, read_access, max_locality, data_cache])

    return types.void(array, types.intp), emit_ir


@intrinsic
def add_product(_: Any, sums: Any, row: Any, left: Any, right: Any) -> Any:
    """Add lane i of ``left * right`` to ``sums[row, i % N_PARTIAL_SUMS]``.

    `sums` has the shape (n_rows, N_PARTIAL_SUMS), `left` has `WIDTH` lanes, and `right` is a
    vector or a scalar.
    """

    def emit_ir(context: Any, builder: Any, signature: Any, args: Any) -> None:
        start = builder.mul(args[1], args[1].type(N_PARTIAL_SUMS))
        pointer = _emit_pointer(context, builder, sums, args[0], start, N_PARTIAL_SUMS)
        factors = args[2], broadcast_scalar(context, builder, args[3], right, left)
        total = builder.load(pointer, align=1)
        for lane in range(0, WIDTH, N_PARTIAL_SUMS):
            a, b = (
                shuffle_lanes(builder, factor, range(lane, lane + N_PARTIAL_SUMS))
                for factor in factors
            )
            total = builder.fadd(total, builder.fmul(a, b, flags=FMA_FLAGS), flags=FMA_FLAGS)
        builder.store(total, pointer, align=1)

    return types.void(sums, types.intp, left, right), emit_ir


@intrinsic(prefer_literal=True)
def deinterleave(_: Any, data: Any, first_row: Any, out: Any, n_features: Any) -> Any:
    """Set ``out[:n_features] = data[first_row : first_row + WIDTH].T``.

    `data` has the shape (n_rows, n_features), and `n_features` must be an integer literal.
    """
    stride = n_features.literal_value

    def emit_ir(context: Any, builder: Any, signature: Any, args: Any) -> None:
        start = builder.mul(args[1], args[1].type(stride))
        source = _emit_pointer(context, builder, data, args[0], start, stride * WIDTH)
        rows = builder.load(source, align=1)
        for feature in range(stride):
            column = shuffle_lanes(builder, rows, range(feature, stride * WIDTH, stride))
            target = _emit_row_pointer(context, builder, out, args[2], start.type(feature))
            column = _emit_cast(context, builder, column, data.dtype, out.dtype)
            builder.store(column, target, align=1)

    return types.void(data, types.intp, out, n_features), emit_ir


@intrinsic
def transpose_four_columns(_: Any, data: Any, first_row: Any, out: Any, first_feature: Any) -> Any:
    """Set ``out[f] = data[first_row : first_row + WIDTH, f]`` for four consecutive features.

    f takes the values in ``range(first_feature, first_feature + 4)``.
    `data` has the shape (n_rows, n_features), and `out` has the shape (n_features, WIDTH).
    """

    def emit_ir(context: Any, builder: Any, signature: Any, args: Any) -> None:
        array, row, _, feature = args
        stride = builder.extract_value(context.make_array(data)(context, builder, array).shape, 1)
        base_index = builder.add(builder.mul(row, stride), feature)

        def load_rows(row_offsets: range) -> Any:
            """Concatenate the four features of each of `row_offsets`."""
            if len(row_offsets) == 1:
                start = builder.add(base_index, builder.mul(stride, stride.type(row_offsets[0])))
                return builder.load(_emit_pointer(context, builder, data, array, start, 4), align=1)
            halves = (
                load_rows(row_offsets[: len(row_offsets) // 2]),
                load_rows(row_offsets[len(row_offsets) // 2 :]),
            )
            return shuffle_lanes(builder, halves[0], range(4 * len(row_offsets)), halves[1])

        def unpack_lanes(a: Any, b: Any, run_length: int, half: int) -> Any:
            """Interleave the low (0) or high (1) `half` of each four lanes of `a` and `b`.

            The result takes `run_length` lanes (1 or 2) from `a` and `b` in turn. On x86, this is
            one unpack instruction.
            """
            pattern = (
                (0, LANES_PER_REGISTER, 1, LANES_PER_REGISTER + 1)
                if run_length == 1
                else (0, 1, LANES_PER_REGISTER, LANES_PER_REGISTER + 1)
            )
            indices = [
                group_start + 2 * half + offset
                for group_start in range(0, LANES_PER_REGISTER, 4)
                for offset in pattern
            ]
            return shuffle_lanes(builder, a, indices, b)

        for first_lane in range(0, WIDTH, LANES_PER_REGISTER):
            a, b, c, d = (
                _emit_cast(
                    context,
                    builder,
                    load_rows(range(first_lane + i, first_lane + LANES_PER_REGISTER, 4)),
                    data.dtype,
                    out.dtype,
                )
                for i in range(4)
            )
            for offset in range(4):
                interleaved_pairs = (
                    unpack_lanes(a, b, 1, offset // 2),
                    unpack_lanes(c, d, 1, offset // 2),
                )
                start = builder.mul(builder.add(feature, row.type(offset)), row.type(WIDTH))
                start = builder.add(start, row.type(first_lane))
                target = _emit_pointer(context, builder, out, args[2], start, LANES_PER_REGISTER)
                builder.store(unpack_lanes(*interleaved_pairs, 2, offset % 2), target, align=1)

    return types.void(data, types.intp, out, types.intp), emit_ir


def _emit_pointer(
    context: Any, builder: Any, array_type: Any, array: Any, start: Any, width: int
) -> Any:
    """Emit the address of ``array.flat[start]``, as a pointer to a vector of `width` lanes."""
    data = context.make_array(array_type)(context, builder, array).data
    llvm_type = ir.VectorType(context.get_data_type(array_type.dtype), width)
    return builder.bitcast(builder.gep(data, [start]), llvm_type.as_pointer())


def _emit_row_pointer(context: Any, builder: Any, array_type: Any, array: Any, row: Any) -> Any:
    return _emit_pointer(
        context, builder, array_type, array, builder.mul(row, row.type(WIDTH)), WIDTH
    )


def _emit_bounds_check(
    context: Any, builder: Any, array_type: Any, array: Any, start: Any, width: int
) -> tuple[Any, Any, Any]:
    """Emit the pointer to `start`, ``array.size - start``, and whether that is at least `width`."""
    n_remaining = builder.sub(context.make_array(array_type)(context, builder, array).nitems, start)
    is_in_bounds = builder.icmp_signed(">=", n_remaining, n_remaining.type(width))
    return (
        _emit_pointer(context, builder, array_type, array, start, width),
        n_remaining,
        is_in_bounds,
    )


def _emit_cast(context: Any, builder: Any, vector: Any, from_dtype: Any, to_dtype: Any) -> Any:
    """Emit a cast from an integer to a float, or from a float to a float or a signed integer."""
    if from_dtype == to_dtype:
        return vector
    is_supported = (from_dtype in types.integer_domain and to_dtype in types.real_domain) or (
        from_dtype in types.real_domain and to_dtype in types.real_domain | types.signed_domain
    )
    if not is_supported:
        raise TypingError(f"cannot cast a SIMD vector from {from_dtype} to {to_dtype}")
    llvm_type = context.get_value_type(SimdVector(to_dtype, vector.type.count))
    if isinstance(from_dtype, types.Integer):
        return (builder.sitofp if from_dtype.signed else builder.uitofp)(vector, llvm_type)
    if isinstance(to_dtype, types.Integer):
        return builder.fptosi(vector, llvm_type)
    return (builder.fpext if from_dtype.bitwidth < to_dtype.bitwidth else builder.fptrunc)(
        vector, llvm_type
    )
