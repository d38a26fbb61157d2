"""Elementwise math functions of SIMD vectors.

`pow`, `exp` and `log` use polynomials, because LLVM would call the scalar function once per lane.
"""

import math
from typing import Any

import numpy as np
from llvmlite import ir
from numba.extending import intrinsic

from xpcluster.kernels.jit.simd.vector import FMA_FLAGS, broadcast_scalar, call_llvm_intrinsic


@intrinsic
def abs(_: Any, vector: Any) -> Any:
    """Return the absolute value of each lane, or of a float scalar."""
    return vector(vector), lambda _, builder, __, args: call_llvm_intrinsic(builder, "fabs", *args)


@intrinsic
def sqrt(_: Any, vector: Any) -> Any:
    """Return the square root of each lane, or of a float scalar."""
    return vector(vector), lambda _, builder, __, args: call_llvm_intrinsic(builder, "sqrt", *args)


@intrinsic
def pow(_: Any, base: Any, exponent: Any) -> Any:
    """Return ``base ** exponent``, or 0 where `base` is 0. `base` must not be negative.

    Results below 2**16 times the smallest normal number are flushed to 0.
    """

    def emit_ir(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        emitter = _MathEmitter(builder, args[0].type, np.finfo(base.dtype.name))
        exponents = broadcast_scalar(context, builder, args[1], signature.args[1], base)
        power = emitter.emit_exp2(builder.fmul(emitter.emit_log2(args[0]), exponents))
        zeros = emitter.splat_float(0)
        return builder.select(builder.fcmp_ordered(">", args[0], zeros), power, zeros)

    return base(base, exponent), emit_ir


@intrinsic
def exp(_: Any, vector: Any) -> Any:
    """Return the exponential of each lane. Results near underflow are flushed to 0, as in `pow`."""

    def emit_ir(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        emitter = _MathEmitter(builder, args[0].type, np.finfo(vector.dtype.name))
        return emitter.emit_exp2(builder.fmul(args[0], emitter.splat_float(math.log2(math.e))))

    return vector(vector), emit_ir


@intrinsic
def log(_: Any, vector: Any) -> Any:
    """Return the natural logarithm of each lane, which must be a positive normal number."""

    def emit_ir(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        emitter = _MathEmitter(builder, args[0].type, np.finfo(vector.dtype.name))
        return builder.fmul(emitter.emit_log2(args[0]), emitter.splat_float(math.log(2)))

    return vector(vector), emit_ir


class _MathEmitter:
    """Emit `log2` and `exp2` as Taylor series, truncated at the precision of the float type."""

    def __init__(self, builder: Any, float_type: Any, finfo: Any) -> None:
        self._builder, self._float_type, self._finfo = builder, float_type, finfo
        self._int_type = ir.VectorType(ir.IntType(finfo.bits), float_type.count)

    def splat_float(self, value: float) -> Any:
        return ir.Constant(self._float_type, [float(value)] * self._float_type.count)

    def emit_log2(self, x: Any) -> Any:
        # x = 2**e * f with f within a factor of sqrt(2) of 1, and log(f) = 2 atanh((f-1) / (f+1)).
        builder, shift = self._builder, self._splat_int(self._finfo.nmant)
        bits = builder.bitcast(x, self._int_type)
        sqrt_half_bits = builder.bitcast(self.splat_float(math.sqrt(0.5)), self._int_type)
        e = builder.ashr(builder.sub(bits, sqrt_half_bits), shift)
        f = builder.bitcast(builder.sub(bits, builder.shl(e, shift)), self._float_type)
        z = builder.fdiv(builder.fsub(f, self.splat_float(1)), builder.fadd(f, self.splat_float(1)))
        n_terms = 5 if self._finfo.bits == 32 else 10
        coefficients = [2 / math.log(2) / (2 * i + 1) for i in range(n_terms)]
        series = self._emit_polynomial(builder.fmul(z, z), coefficients)
        log2_f = builder.fmul(z, series, flags=FMA_FLAGS)
        return builder.fadd(builder.sitofp(e, self._float_type), log2_f, flags=FMA_FLAGS)

    def emit_exp2(self, x: Any) -> Any:
        # Adding 1.5 * 2**nmant rounds x to an integer, which the low mantissa bits then hold.
        builder, finfo = self._builder, self._finfo
        rounding_bias = self.splat_float(1.5 * 2.0**finfo.nmant)
        biased = builder.fadd(x, rounding_bias)
        remainder = builder.fsub(x, builder.fsub(biased, rounding_bias))
        n_terms = 8 if finfo.bits == 32 else 14
        coefficients = [math.log(2) ** i / math.factorial(i) for i in range(n_terms)]
        mantissa_bits = builder.bitcast(
            self._emit_polynomial(remainder, coefficients), self._int_type
        )
        exponent_bits = builder.shl(
            builder.bitcast(biased, self._int_type), self._splat_int(finfo.nmant)
        )
        power = builder.bitcast(builder.add(mantissa_bits, exponent_bits), self._float_type)
        # Also flush tiny normal results to 0: later products could be subnormal, which is slow.
        is_above_flush_threshold = builder.fcmp_ordered(">", x, self.splat_float(finfo.minexp + 16))
        is_finite = builder.fcmp_ordered("<", x, self.splat_float(finfo.maxexp))
        power = builder.select(is_above_flush_threshold, power, self.splat_float(0))
        return builder.select(is_finite, power, self.splat_float(math.inf))

    def _splat_int(self, value: int) -> Any:
        return ir.Constant(self._int_type, [int(value)] * self._float_type.count)

    def _emit_polynomial(self, x: Any, coefficients: list[float]) -> Any:
        """Emit Horner's method. `coefficients` starts with the constant term."""
        builder, value = self._builder, self.splat_float(coefficients[-1])
        for coefficient in reversed(coefficients[:-1]):
            product = builder.fmul(value, x, flags=FMA_FLAGS)
            value = builder.fadd(product, self.splat_float(coefficient), flags=FMA_FLAGS)
        return value
