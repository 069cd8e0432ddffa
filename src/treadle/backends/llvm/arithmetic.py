"""The LLVM instructions for each legal op."""

from __future__ import annotations

import struct

import numpy as np

from treadle.backends.llvm.builder import IrBuilder, IrValue, integer
from treadle.ir.dtype import Constant, DType, dtypes
from treadle.ir.ops import Op
from treadle.targets.target import Target

_FLOAT_INSTRUCTIONS = {
    Op.ADD: "fadd", Op.SUB: "fsub", Op.MUL: "fmul", Op.DIV: "fdiv", Op.REM: "frem",
    Op.LT: "fcmp olt", Op.LE: "fcmp ole", Op.EQ: "fcmp oeq", Op.NE: "fcmp une",
}  # fmt: skip
_FLOAT_INTRINSICS = {
    Op.ABS: "fabs", Op.FLOOR: "floor", Op.TRUNC: "trunc", Op.ROUND: "rint", Op.SQRT: "sqrt", Op.LDEXP: "ldexp",
}  # fmt: skip
_INTEGER_INSTRUCTIONS = {
    Op.ADD: "add", Op.SUB: "sub", Op.MUL: "mul", Op.AND: "and", Op.OR: "or", Op.XOR: "xor", Op.SHL: "shl",
    Op.DIV: "{}div", Op.REM: "{}rem", Op.LT: "icmp {}lt", Op.LE: "icmp {}le", Op.EQ: "icmp eq", Op.NE: "icmp ne",
}  # fmt: skip
"""`{}` stands for the `s` or `u` of the operands' signedness."""


def element_type(dtype: DType) -> str:
    """The type in registers. 16-bit floats are only ever moved, as their bits."""
    if dtype.is_float and dtype.itemsize > 2:
        return "float" if dtype.itemsize == 4 else "double"
    return "i1" if dtype is dtypes.bool else f"i{dtype.bits}"


def literal(constant: Constant) -> IrValue:
    dtype, element = constant.dtype, element_type(constant.dtype)
    if element in ("float", "double"):
        return IrValue(f"0x{struct.pack('>d', constant.value).hex()}", element)
    bits = np.array(constant.value, dtype.numpy).view(f"i{dtype.itemsize}")
    return integer(int(bits), element)


def _zero(dtype: DType) -> IrValue:
    return literal(Constant.of(0, dtype))


def _sign(dtype: DType) -> str:
    return "s" if dtype.kind == "signed" else "u"


def _cast(builder: IrBuilder, value: IrValue, source: DType, result: DType) -> IrValue:
    element = element_type(result)
    if source is dtypes.float16:
        return builder.convert("fpext", builder.convert("bitcast", value, "half"), element)
    if result is dtypes.float16:
        return builder.convert("bitcast", builder.convert("fptrunc", value, "half"), element)
    if result is dtypes.bool:
        return builder.binary("fcmp une" if source.is_float else "icmp ne", value, _zero(source))
    grows = result.bits > source.bits or source is dtypes.bool
    if source.is_float and result.is_float:
        instruction = "fpext" if grows else "fptrunc"
    elif source.is_float:
        instruction = f"fpto{_sign(result)}i"
    elif result.is_float:
        instruction = f"{_sign(source)}itofp"
    elif grows:
        instruction = "sext" if source.kind == "signed" else "zext"
    else:
        instruction = "trunc"
    return builder.convert(instruction, value, element)


def _library_call(builder: IrBuilder, op: Op, operands: list[IrValue]) -> IrValue:
    """A function of C's maths library, lane by lane."""
    element, lanes = operands[0].element, max(operand.lanes for operand in operands)
    name = op.name.lower() + ("f" if element == "float" else "")
    builder.declarations[f"declare {element} @{name}({', '.join([element] * len(operands))}) nobuiltin"] = None
    if not lanes:
        return builder.call(name, *operands)
    result = IrValue("poison", element, lanes)
    for number in range(lanes):
        one = builder.call(name, *(builder.lane(operand, number) for operand in operands))
        result = builder.with_lane(result, number, one)
    return result


def _remainder(builder: IrBuilder, dividend: IrValue, divisor: IrValue) -> IrValue:
    """One fused multiply-add is exact if a float can hold the whole quotient. `frem` calls C for each lane."""
    dtype = dtypes.float32 if dividend.element == "float" else dtypes.float64
    dividend, divisor = builder.alike(dividend, divisor)
    size, step = builder.call("llvm.fabs", dividend), builder.call("llvm.fabs", divisor)
    quotient = builder.call("llvm.trunc", builder.binary("fdiv", size, step))
    rest = builder.call("llvm.fma", builder.binary("fsub", _zero(dtype), quotient), step, size)
    # The division may have rounded up to a whole number.
    rest = builder.select(builder.binary("fcmp olt", rest, _zero(dtype)), builder.binary("fadd", rest, step), rest)
    is_held = builder.binary("fcmp olt", quotient, literal(Constant.of(2 / np.finfo(dtype.numpy).eps, dtype)))
    is_exact = builder.binary("and", is_held, builder.binary("fcmp ord", rest, rest))
    signed = builder.call("llvm.copysign", rest, dividend)
    return builder.or_else(is_exact, signed, f"frem {dividend}, {divisor.name}", (dividend, divisor))


def _float_op(builder: IrBuilder, op: Op, operands: list[IrValue], target: Target) -> IrValue:
    first = operands[0]
    if op is Op.REM and target.has_fma:
        return _remainder(builder, *operands)
    if op in _FLOAT_INSTRUCTIONS:
        return builder.binary(_FLOAT_INSTRUCTIONS[op], *operands)
    if op in _FLOAT_INTRINSICS:
        return builder.call(f"llvm.{_FLOAT_INTRINSICS[op]}", *operands)
    match op:
        case Op.NEG:
            return builder.emit(f"fneg {first}", first.element, first.lanes, operands)
        case Op.FMA if target.has_fma:
            return builder.call("llvm.fma", *operands)
        case Op.FMA:
            return builder.binary("fadd", builder.binary("fmul", first, operands[1]), operands[2])
        case Op.MAX | Op.MIN:
            # The first select is one instruction on x86, and keeps a NaN on the left: an accumulator's place.
            second = operands[1]
            is_better = builder.binary("fcmp ogt" if op is Op.MAX else "fcmp olt", second, first)
            is_nan = builder.binary("fcmp uno", second, second)
            # Choosing `second` itself would make LLVM join the two conditions, which takes more instructions.
            # With all its bits set, the NaN is merged in by an `or`, which is quicker than a blend.
            nan = IrValue("0xFFFFFFFFE0000000" if first.element == "float" else "0xFFFFFFFFFFFFFFFF", first.element)
            return builder.select(is_nan, nan, builder.select(is_better, second, first))
    return _library_call(builder, op, operands)


def _integer_op(builder: IrBuilder, op: Op, dtype: DType, operands: list[IrValue]) -> IrValue:
    first, is_signed = operands[0], dtype.kind == "signed"
    match op:
        case Op.NEG:
            return builder.binary("sub", _zero(dtype), first)
        case Op.ABS:
            return builder.call("llvm.smax", first, builder.binary("sub", _zero(dtype), first)) if is_signed else first
        case Op.MAX | Op.MIN:
            return builder.call(f"llvm.{_sign(dtype)}{op.name.lower()}", *operands)
        case Op.SHR:
            return builder.binary("ashr" if is_signed else "lshr", *operands)
    return builder.binary(_INTEGER_INSTRUCTIONS[op].format(_sign(dtype)), *operands)


def apply_op(
    builder: IrBuilder, op: Op, source: DType, result: DType, operands: list[IrValue], target: Target
) -> IrValue:
    """`op` on operands, of which the first has the dtype `source`."""
    match op:
        case Op.WHERE:
            return builder.select(*operands)
        case Op.BITCAST if dtypes.bool not in (source, result):
            return builder.convert("bitcast", operands[0], element_type(result))
        case Op.CAST | Op.BITCAST:
            return _cast(builder, operands[0], source, result)
    return _float_op(builder, op, operands, target) if source.is_float else _integer_op(builder, op, source, operands)


def across_lanes(builder: IrBuilder, combine: Op, dtype: DType, value: IrValue, target: Target) -> IrValue:
    def combined(first: IrValue, second: IrValue) -> IrValue:
        return apply_op(builder, combine, dtype, dtype, [first, second], target)

    while value.lanes % 2 == 0:
        half = value.lanes // 2
        value = combined(builder.shuffle(value, None, range(half)), builder.shuffle(value, None, range(half, 2 * half)))
    total = builder.lane(value, 0)
    for number in range(1, value.lanes):
        total = combined(total, builder.lane(value, number))
    return total
