"""Sixteen float32 lanes as a Numba value. LLVM maps them to whatever vectors the CPU has."""

import math
import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import njit, types
from numba.core import cgutils
from numba.core.typing.templates import AbstractTemplate, infer_global
from numba.extending import intrinsic, lower_builtin, models, register_model

LANES = 16
FLOAT, INT = ir.FloatType(), ir.IntType(32)
FLOATS, INTS = ir.VectorType(FLOAT, LANES), ir.VectorType(INT, LANES)

# Chebyshev's interpolant of degree 5 to exp on [-log(2) / 2, log(2) / 2], lowest power first.
_EXP_SERIES = (1.00000008, 1.00000001, 0.49998869, 0.166665052, 0.0419175456, 0.00836915396)

Kernel = Callable[..., Any]


def kernel(function: Kernel) -> Kernel:
    """Compile a helper that allocates nothing. Reference counts are off: threads would contend for them."""
    compiled: Kernel = njit(_nrt=False, error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True)(function)
    return compiled


class _LanesType(types.Type):  # type: ignore[misc]
    pass


Lanes = _LanesType("Lanes")
register_model(_LanesType)(lambda manager, kind: models.PrimitiveModel(manager, kind, FLOATS))


def primitive(result: Any) -> Callable[[Kernel], Kernel]:
    """Make a Numba function of `emit(builder, *arguments)`. Arrays arrive as pointers, reals as lanes."""

    def decorate(emit: Kernel) -> Kernel:
        def typer(_: Any, *kinds: Any) -> Any:
            def generate(context: Any, builder: Any, signature: Any, packed: Any) -> Any:
                values = cgutils.unpack_tuple(builder, packed[0])
                lowered = [_lower(context, builder, *pair) for pair in zip(signature.args[0], values, strict=True)]
                value = emit(builder, *lowered)
                if isinstance(result, types.BaseTuple):
                    return context.make_tuple(builder, result, value)
                return context.get_dummy_value() if result is types.void else value

            return result(types.StarArgTuple.from_types(kinds)), generate

        typer.__name__ = emit.__name__
        made: Kernel = intrinsic(typer)
        return made

    return decorate


def _lower(context: Any, builder: Any, kind: Any, value: Any) -> Any:
    if isinstance(kind, types.Array):
        return context.make_array(kind)(context, builder, value).data
    if isinstance(kind, types.Float):
        return repeat(builder, context.cast(builder, value, kind, types.float32))
    return context.cast(builder, value, kind, types.int64) if isinstance(kind, types.Integer) else value


def repeat(builder: Any, scalar: Any) -> Any:
    vector = builder.insert_element(ir.Constant(ir.VectorType(scalar.type, LANES), None), scalar, INT(0))
    return builder.shuffle_vector(vector, vector, ir.Constant(INTS, None))


def _call(builder: Any, name: str, result: Any, *args: Any) -> Any:
    kind = ir.FunctionType(result, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), args)


def _address(builder: Any, array: Any, index: Any) -> Any:
    return builder.bitcast(builder.gep(array, [index]), ir.VectorType(array.type.pointee, LANES).as_pointer())


@primitive(Lanes)
def load(builder: Any, array: Any, index: Any) -> Any:
    """From a contiguous float32 or int8 array."""
    value = builder.load(_address(builder, array, index), align=1)
    return value if value.type == FLOATS else builder.sitofp(value, FLOATS)


@primitive(types.void)
def store(builder: Any, array: Any, index: Any, value: Any) -> None:
    address = _address(builder, array, index)
    if address.type.pointee != FLOATS:
        value = builder.trunc(builder.fptosi(value, INTS), address.type.pointee)
    builder.store(value, address, align=1)


@primitive(Lanes)
def splat(builder: Any, value: Any) -> Any:
    return value


@primitive(Lanes)
def lane_numbers(builder: Any, first: Any) -> Any:
    return builder.fadd(first, ir.Constant(FLOATS, [float(lane) for lane in range(LANES)]))


def multiply_add(builder: Any, a: Any, b: Any, c: Any) -> Any:
    return _call(builder, "llvm.fmuladd.v16f32", FLOATS, a, b, c)


fma = primitive(Lanes)(multiply_add)


@primitive(Lanes)
def sqrt(builder: Any, x: Any) -> Any:
    return _call(builder, "llvm.sqrt.v16f32", FLOATS, x)


@primitive(Lanes)
def sin(builder: Any, x: Any) -> Any:
    return _call(builder, "llvm.sin.v16f32", FLOATS, x)


@primitive(Lanes)
def cos(builder: Any, x: Any) -> Any:
    return _call(builder, "llvm.cos.v16f32", FLOATS, x)


@primitive(Lanes)
def if_less(builder: Any, a: Any, b: Any, then: Any, otherwise: Any) -> Any:
    return builder.select(builder.fcmp_ordered("<", a, b), then, otherwise)


@primitive(Lanes)
def if_equal(builder: Any, a: Any, b: Any, then: Any, otherwise: Any) -> Any:
    return builder.select(builder.fcmp_ordered("==", a, b), then, otherwise)


@primitive(types.int64)
def beyond(builder: Any, value: Any, tolerance: Any) -> Any:
    """One bit a lane, set where the magnitude is above the tolerance."""
    mask = builder.fcmp_ordered(">", _call(builder, "llvm.fabs.v16f32", FLOATS, value), tolerance)
    return builder.zext(builder.bitcast(mask, ir.IntType(LANES)), ir.IntType(64))


@primitive(types.int64)
def lowest_bit(builder: Any, bits: Any) -> Any:
    return builder.cttz(bits, ir.IntType(1)(1))


def _fold(builder: Any, value: Any, combine: Kernel) -> Any:
    for distance in (8, 4, 2, 1):
        partner = ir.Constant(INTS, [lane ^ distance for lane in range(LANES)])
        value = combine(value, builder.shuffle_vector(value, value, partner))
    return builder.extract_element(value, INT(0))


@primitive(types.float32)
def total(builder: Any, value: Any) -> Any:
    return _fold(builder, value, builder.fadd)


@primitive(types.float32)
def largest(builder: Any, value: Any) -> Any:
    return _fold(builder, value, lambda a, b: builder.select(builder.fcmp_ordered(">", a, b), a, b))


@primitive(Lanes)
def exp(builder: Any, x: Any) -> Any:
    """exp(x) for x clamped to [-80, 80]. The relative error is below 1e-5, and below 1e-6 within [-10, 10]."""

    def constant(value: float) -> Any:
        return ir.Constant(FLOATS, [value] * LANES)

    for comparison, bound in ((">", constant(-80.0)), ("<", constant(80.0))):
        x = builder.select(builder.fcmp_ordered(comparison, x, bound), x, bound)
    # Adding 1.5 * 2^23 rounds x / log 2 to a whole number, which lands in the low bits.
    shifted = multiply_add(builder, x, constant(1.4426950408889634), constant(12582912.0))
    whole = builder.fsub(shifted, constant(12582912.0))
    rest = multiply_add(builder, whole, constant(-math.log(2)), x)
    series = constant(_EXP_SERIES[-1])
    for coefficient in _EXP_SERIES[-2::-1]:
        series = multiply_add(builder, series, rest, constant(coefficient))
    exponent = builder.shl(builder.bitcast(shifted, INTS), ir.Constant(INTS, [23] * LANES))
    return builder.bitcast(builder.add(builder.bitcast(series, INTS), exponent), FLOATS)


@primitive(types.UniTuple(Lanes, 2))
def _split(builder: Any, x: Any) -> Any:
    """A positive x as m 2^e, with m between the roots of 1/2 and of 2."""
    bits, root_half, places = builder.bitcast(x, INTS), *(ir.Constant(INTS, [n] * LANES) for n in (0x3F3504F3, 23))
    exponent = builder.ashr(builder.sub(bits, root_half), places)
    return builder.bitcast(builder.sub(bits, builder.shl(exponent, places)), FLOATS), builder.sitofp(exponent, FLOATS)


@kernel
def log(x: Any) -> Any:
    """By the series of artanh, to float32's precision."""
    mantissa, exponent = _split(x)
    s = (mantissa - 1.0) / (mantissa + 1.0)
    square = s * s
    series = fma(fma(fma(fma(square, 2 / 9, 2 / 7), square, 2 / 5), square, 2 / 3), square, 2.0)
    finite = if_less(x, math.inf, fma(exponent, math.log(2), series * s), x)
    return if_less(0.0, x, finite, if_equal(x, 0.0, -math.inf, math.nan))


def transposed(builder: Any, rows: list[Any]) -> list[Any]:
    halves = [ir.Constant(INTS, [half + lane // 2 + LANES * (lane % 2) for lane in range(LANES)]) for half in (0, 8)]
    for _ in range(4):
        rows = [builder.shuffle_vector(rows[i], rows[i + 8], half) for i in range(8) for half in halves]
    return rows


@primitive(types.void)
def transpose(builder: Any, source: Any, start: Any, stride: Any, target: Any, to: Any, target_stride: Any) -> None:
    """Copy a 16 x 16 tile, transposed."""

    def row(array: Any, first: Any, step: Any, number: int) -> Any:
        return _address(builder, array, builder.add(first, builder.mul(step, step.type(number))))

    rows = [builder.load(row(source, start, stride, number), align=1) for number in range(LANES)]
    for number, value in enumerate(transposed(builder, rows)):
        builder.store(value, row(target, to, target_stride, number), align=1)


class _Arithmetic(AbstractTemplate):  # type: ignore[misc]
    def generic(self, args: Any, _: Any) -> Any:
        return Lanes(*args) if Lanes in args else None


def _define(operation: Kernel, instruction: str) -> None:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        lowered = (_lower(context, builder, *pair) for pair in zip(signature.args, args, strict=True))
        return getattr(builder, instruction)(*lowered)

    infer_global(operation)(type(instruction, (_Arithmetic,), {}))
    for kinds in ((Lanes, Lanes), (Lanes, types.Float), (types.Float, Lanes)):
        lower_builtin(operation, *kinds)(generate)


_define(operator.add, "fadd")
_define(operator.sub, "fsub")
_define(operator.mul, "fmul")
_define(operator.truediv, "fdiv")
