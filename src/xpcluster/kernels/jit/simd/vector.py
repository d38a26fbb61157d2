"""The Numba type `SimdVector` and its arithmetic, lowered to LLVM vector instructions.

In an `@intrinsic` function, the parameters are Numba types. Its nested `emit_ir` function receives
the corresponding LLVM values as `args`. Docstrings describe the call as a kernel sees it.
"""

import operator
from collections.abc import Callable
from typing import Any, TypeAlias

from llvmlite import ir
from numba import types
from numba.core import cgutils, codegen, config
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

_CPU_FEATURES = config.CPU_FEATURES
if _CPU_FEATURES is None:
    _CPU_FEATURES = codegen.get_host_cpu_features()

#: The lane count of a vector: the number of float32 values in four registers. Operations on the
#: four registers are independent, which hides instruction latency.
WIDTH = 64 if "+avx512f" in _CPU_FEATURES else 32 if "+avx2" in _CPU_FEATURES else 16
#: The lane count of a short float32 vector: two registers, but at least 16 lanes. Short vectors let
#: a microkernel keep six accumulators and their operands in registers.
SHORT_WIDTH = max(WIDTH // 2, 16)

#: Allow fused multiply-add. No other fast-math flag is safe here.
FMA_FLAGS = ("contract",)

#: (builder, left, right) -> result, on LLVM values.
_BinaryEmitter: TypeAlias = Callable[[Any, Any, Any], Any]


class SimdVector(types.Type):  # type: ignore[misc]
    """The Numba type of `width` lanes of `dtype`. A vector of booleans is a mask."""

    def __init__(self, dtype: Any, width: int = WIDTH) -> None:
        self.dtype, self.width = dtype, width
        super().__init__(f"SimdVector({dtype}, {width})")


@register_model(SimdVector)
class _SimdVectorModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, vector_type: SimdVector) -> None:
        element_type = manager.lookup(vector_type.dtype).get_value_type()
        super().__init__(manager, vector_type, ir.VectorType(element_type, vector_type.width))


def as_vector_type(numba_type: Any) -> SimdVector:
    """Return a vector type unchanged, or the `WIDTH`-lane vector type of an array type's dtype."""
    return numba_type if isinstance(numba_type, SimdVector) else SimdVector(numba_type.dtype)


def call_llvm_intrinsic(builder: Any, name: str, *operands: Any) -> Any:
    """Emit a call of ``llvm.<name>``, whose operands and result have one float or vector type."""
    llvm_type = operands[0].type
    is_vector = isinstance(llvm_type, ir.VectorType)
    suffix = (llvm_type.element if is_vector else llvm_type).intrinsic_name
    suffix = f"v{llvm_type.count}{suffix}" if is_vector else suffix
    signature = ir.FunctionType(llvm_type, [llvm_type] * len(operands))
    function = cgutils.get_or_insert_function(builder.module, signature, f"llvm.{name}.{suffix}")
    return builder.call(function, operands)


def shuffle_lanes(builder: Any, vector: Any, indices: Any, second_vector: Any = None) -> Any:
    """Emit a selection of lanes, by `indices` into `vector` followed by `second_vector`."""
    mask = ir.Constant(ir.VectorType(ir.IntType(32), len(indices)), list(indices))
    return builder.shuffle_vector(vector, second_vector or vector, mask)


def broadcast_scalar(
    context: Any, builder: Any, value: Any, value_type: Any, vector_type: SimdVector
) -> Any:
    """Emit a vector with a scalar `value` in every lane. Return a vector `value` unchanged."""
    if isinstance(value_type, SimdVector):
        return value
    undefined = ir.Constant(context.get_value_type(vector_type), ir.Undefined)
    scalar = context.cast(builder, value, value_type, vector_type.dtype)
    vector = builder.insert_element(undefined, scalar, ir.IntType(32)(0))
    return shuffle_lanes(builder, vector, [0] * vector_type.width)


def _find_float_vector_type(*operand_types: Any) -> Any:
    """Return the float vector type among the operands, or None unless there is exactly one."""
    matches = {t for t in operand_types if isinstance(t, SimdVector) and t.dtype != types.boolean}
    return matches.pop() if len(matches) == 1 else None


def _broadcast_operands(context: Any, builder: Any, operand_types: Any, operands: Any) -> list[Any]:
    vector_type = _find_float_vector_type(*operand_types)
    return [
        broadcast_scalar(context, builder, *typed_operand, vector_type)
        for typed_operand in zip(operands, operand_types, strict=True)
    ]


def _register_binary(function: Any, emit_ir: _BinaryEmitter, returns_mask: bool = False) -> None:
    """Overload `function` for two vectors, and for a vector and a scalar in either order."""

    def infer_type(left: Any, right: Any) -> Any:
        vector_type = _find_float_vector_type(left, right)
        if vector_type and returns_mask:
            return SimdVector(types.boolean, vector_type.width)
        return vector_type

    def lower_call(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return emit_ir(builder, *_broadcast_operands(context, builder, signature.args, args))

    type_callable(function)(lambda _: infer_type)
    for overload in (
        (SimdVector, SimdVector),
        (SimdVector, types.Number),
        (types.Number, SimdVector),
    ):
        lower_builtin(function, *overload)(lower_call)


def _make_arithmetic_emitter(instruction: Callable[..., Any]) -> _BinaryEmitter:
    return lambda builder, a, b: instruction(builder, a, b, flags=FMA_FLAGS)


def _make_comparison_emitter(symbol: str) -> _BinaryEmitter:
    """Comparisons are ordered: all of them, including ``!=``, are false if an operand is NaN."""
    return lambda builder, a, b: builder.fcmp_ordered(symbol, a, b)


def _make_select_emitter(symbol: str) -> _BinaryEmitter:
    return lambda builder, a, b: builder.select(builder.fcmp_ordered(symbol, a, b), a, b)


# `divide`, `minimum` and `maximum` are stubs for kernels, which `_register_binary` implements.
def divide(left: Any, right: Any) -> Any:
    """Return ``left / right``."""


def minimum(left: Any, right: Any) -> Any:
    """Return the minimum in each lane, or `right` where either operand is NaN."""


def maximum(left: Any, right: Any) -> Any:
    """Return the maximum in each lane, or `right` where either operand is NaN."""


_register_binary(operator.add, _make_arithmetic_emitter(ir.IRBuilder.fadd))
_register_binary(operator.iadd, _make_arithmetic_emitter(ir.IRBuilder.fadd))
_register_binary(operator.sub, _make_arithmetic_emitter(ir.IRBuilder.fsub))
_register_binary(operator.mul, _make_arithmetic_emitter(ir.IRBuilder.fmul))
_register_binary(operator.truediv, _make_arithmetic_emitter(ir.IRBuilder.fdiv))
_register_binary(divide, _make_arithmetic_emitter(ir.IRBuilder.fdiv))
_register_binary(operator.lt, _make_comparison_emitter("<"), returns_mask=True)
_register_binary(operator.le, _make_comparison_emitter("<="), returns_mask=True)
_register_binary(operator.gt, _make_comparison_emitter(">"), returns_mask=True)
_register_binary(operator.eq, _make_comparison_emitter("=="), returns_mask=True)
_register_binary(operator.ne, _make_comparison_emitter("!="), returns_mask=True)
_register_binary(minimum, _make_select_emitter("<"))
_register_binary(maximum, _make_select_emitter(">"))


@intrinsic
def where(_: Any, mask: Any, if_true: Any, if_false: Any) -> Any:
    """Select lanes from `if_true` or `if_false` by `mask`. One of the two may be a scalar."""

    def emit_ir(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        operands = _broadcast_operands(context, builder, signature.args[1:], args[1:])
        return builder.select(args[0], *operands)

    return _find_float_vector_type(if_true, if_false)(mask, if_true, if_false), emit_ir


@intrinsic
def full(_: Any, like: Any, value: Any) -> Any:
    """Return a vector filled with `value`.

    The result has the type of a vector `like`, or `WIDTH` lanes of the dtype of an array `like`.
    """

    def emit_ir(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return broadcast_scalar(context, builder, args[1], signature.args[1], signature.return_type)

    return as_vector_type(like)(like, value), emit_ir


@intrinsic
def make_short_zero_vector(_: Any, array: Any) -> Any:
    """Return zeros of `array.dtype`: `SHORT_WIDTH` float32 lanes, or half as many float64 lanes."""
    return SimdVector(array.dtype, SHORT_WIDTH * 32 // array.dtype.bitwidth)(array), _emit_zeros


@intrinsic
def make_zeros_with_width(_: Any, vector: Any, array: Any) -> Any:
    """Return zeros with the width of `vector` and the dtype of `array`."""
    return SimdVector(array.dtype, vector.width)(vector, array), _emit_zeros


def _emit_zeros(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    return ir.Constant(context.get_value_type(signature.return_type), None)


@intrinsic
def get_width(_: Any, vector: Any) -> Any:
    """Return the number of lanes, as a compile-time constant."""
    return types.intp(vector), lambda context, *_: context.get_constant(types.intp, vector.width)


@intrinsic
def get_lane_indices(_: Any, like: Any) -> Any:
    """Return the vector (0, 1, 2, ...). As in `full`, `like` determines the vector's type."""

    def emit_ir(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        llvm_type = context.get_value_type(signature.return_type)
        return ir.Constant(llvm_type, list(range(llvm_type.count)))

    return as_vector_type(like)(like), emit_ir


def _emit_tree_reduction(builder: Any, vector: Any, combine: _BinaryEmitter) -> Any:
    while half := vector.type.count // 2:
        low, high = range(half), range(half, 2 * half)
        vector = combine(
            builder, shuffle_lanes(builder, vector, low), shuffle_lanes(builder, vector, high)
        )
    return builder.extract_element(vector, ir.IntType(32)(0))


def _define_reduction(vector_type: Any, combine: _BinaryEmitter) -> Any:
    """Return the signature and code generator of an intrinsic that reduces to a float64."""

    def emit_ir(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        scalar = _emit_tree_reduction(builder, args[0], combine)
        return context.cast(builder, scalar, vector_type.dtype, types.float64)

    return types.float64(vector_type), emit_ir


@intrinsic
def dot(_: Any, left: Any, right: Any) -> Any:
    """Return ``reduce_sum(left * right)``, in fewer instructions by fused multiply-add."""

    def emit_ir(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        lanes_per_quarter, sums = left.width // 4, None
        for start in range(0, left.width, lanes_per_quarter):
            a, b = (
                shuffle_lanes(builder, vector, range(start, start + lanes_per_quarter))
                for vector in args
            )
            product = builder.fmul(a, b, flags=FMA_FLAGS)
            sums = product if sums is None else builder.fadd(sums, product, flags=FMA_FLAGS)
        scalar = _emit_tree_reduction(builder, sums, lambda builder, a, b: builder.fadd(a, b))
        return context.cast(builder, scalar, left.dtype, types.float64)

    return types.float64(left, left), emit_ir


@intrinsic
def reduce_sum(_: Any, vector: Any) -> Any:
    """Return the pairwise sum of the lanes, computed in their dtype and converted to float64."""
    return _define_reduction(vector, lambda builder, a, b: builder.fadd(a, b))


@intrinsic
def reduce_min(_: Any, vector: Any) -> Any:
    """Return the minimum of the lanes, as a float64."""
    return _define_reduction(vector, _make_select_emitter("<"))


@intrinsic
def get_first_lane(_: Any, vector: Any) -> Any:
    """Return lane 0, as a float64."""
    return _define_reduction(vector, lambda builder, a, b: a)


@intrinsic
def mask_to_bits(_: Any, mask: Any) -> Any:
    """Return an int64 whose bit i is lane i of `mask`."""

    def emit_ir(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.zext(builder.bitcast(args[0], ir.IntType(mask.width)), ir.IntType(64))

    return types.int64(mask), emit_ir


@intrinsic
def find_lowest_bit(_: Any, bits: Any) -> Any:
    """Return the index of the lowest set bit of the int64 `bits`, which must not be 0."""

    def emit_ir(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.cttz(args[0], ir.IntType(1)(1))

    return types.int64(types.int64), emit_ir
