"""The instructions of a CPU's matrix units."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from treadle.backends.llvm.access import VectorMemory
from treadle.backends.llvm.builder import IrBuilder, IrValue
from treadle.backends.llvm.indices import VectorPoint
from treadle.ir.dtype import DType
from treadle.ir.index import Index, Symbol, offset, stride
from treadle.kernel.ir.counts import power_above
from treadle.kernel.ir.expression import Dot, Load, Space, Storage
from treadle.kernel.ir.nest import Assign
from treadle.kernel.ir.stages import Axis, points
from treadle.targets.dot_units import TILE_REGISTERS, TILE_SIDE, WORD_BYTES, DotUnit

_ROW_BYTES = TILE_SIDE * WORD_BYTES
_CONFIGURATION = [1, *[0] * 15, *[_ROW_BYTES, 0] * TILE_REGISTERS, *[0] * 16, *[TILE_SIDE] * TILE_REGISTERS, *[0] * 8]
"""For `ldtilecfg`: palette 1, then the bytes in a row of each register, as 16 bits, and then the rows of each."""
TILE_SHAPES = f"@tiles = private constant [64 x i8] [{', '.join(f'i8 {each}' for each in _CONFIGURATION)}], align 64"
OPEN_TILES, CLOSE_TILES = "call void @llvm.x86.ldtilecfg(ptr @tiles)", "call void @llvm.x86.tilerelease()"


def _one_register(builder: IrBuilder, unit: DotUnit, left: IrValue, right: IrValue, sums: IrValue) -> IrValue:
    def fields(word: IrValue, dtype: DType) -> IrValue:
        lanes, element = unit.lanes * unit.fields, "bfloat" if dtype.is_float else f"i{dtype.bits}"
        return builder.emit(f"bitcast {word} to <{lanes} x {element}>", element, lanes, [word])

    named = {"left": fields(left, unit.left), "right": fields(right, unit.right), "sums": sums}
    for element, text in unit.template:
        lanes = 2 * unit.lanes if element == "i16" else unit.lanes
        named["last"] = builder.emit(text.format(**named), element, lanes, named.values())
    return named["last"]


def vector_dot(builder: IrBuilder, unit: DotUnit, operands: list[IrValue]) -> IrValue:
    """The unit's instruction on any number of lanes, a register's worth at a time."""
    lanes = max(each.lanes for each in operands)

    def part(value: IrValue, start: int) -> IrValue:
        if value.lanes in (0, unit.lanes):
            return builder.splat(value, unit.lanes)
        return builder.shuffle(value, None, [min(lane, lanes - 1) for lane in range(start, start + unit.lanes)])

    starts = range(0, lanes or 1, unit.lanes)
    parts = [_one_register(builder, unit, *(part(each, start) for each in operands)) for start in starts]
    parts += [parts[-1]] * (power_above(len(parts)) - len(parts))
    while len(parts) > 1:
        parts = builder.joined_in_pairs(parts)
    if lanes == parts[0].lanes:
        return parts[0]
    return builder.shuffle(parts[0], None, range(lanes)) if lanes else builder.lane(parts[0], 0)


def touches_tiles(assign: Assign) -> bool:
    return any(
        each.storage.space is Space.TILE or (isinstance(each.value, Load) and each.value.storage.space is Space.TILE)
        for each in assign.stores
    )


def assign_tiles(assign: Assign, memory: VectorMemory, counters: Mapping[Symbol, IrValue]) -> None:
    """Clears the sums, adds products to them, or stores them. The axes that an instruction covers are the last."""
    builder = memory.builder
    ((storage, address, value),) = assign.stores
    count = 3 if isinstance(value, Dot) else 2
    copies, covered = assign.tile[:-count], assign.tile[-count:]
    loaded: dict[Any, int] = {}

    def rows(buffer: Storage, place: Index, across: Axis) -> str:
        """The operands that say where a tile lies: its first row's address, and the bytes from row to row."""
        return f"{memory.pointer(buffer, place, point)}, i64 {(stride(place, across.symbol) or 0) * WORD_BYTES}"

    def register(sums: Index) -> int:
        return offset(point.fixed(sums)) // TILE_SIDE**2

    def operand(word: Any, across: Axis) -> int:
        """The tile register that holds a factor. Those come after the sums' registers."""
        if (key := (word, point.fixed(word.address))) not in loaded:
            loaded[key] = storage.size // TILE_SIDE**2 + len(loaded)
            source = rows(word.storage, word.address, across)
            builder.line(f"call void @llvm.x86.tileloadd64(i8 {loaded[key]}, {source})")
        return loaded[key]

    for copy in points(copies):
        point = VectorPoint(builder, counters, None, copy | {axis.symbol: 0 for axis in covered}, {})
        if isinstance(value, Dot):
            left, right = map(operand, value.operands[:2], covered)
            builder.line(f"call void @llvm.x86.{value.unit}(i8 {register(address)}, i8 {left}, i8 {right})")
        elif isinstance(value, Load):
            memory.versions[storage] += 1
            destination = rows(storage, address, covered[0])
            builder.line(f"call void @llvm.x86.tilestored64(i8 {register(value.address)}, {destination})")
        else:
            builder.line(f"call void @llvm.x86.tilezero(i8 {register(address)})")
