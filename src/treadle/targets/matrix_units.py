"""Matrix instructions as data. The threads of a warp compute sums[m, n] += left[m, k] * right[k, n] together."""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from treadle.ir.dtype import DType, dtypes
from treadle.ir.index import Index, combination

Bit: TypeAlias = tuple[str, int]
"""A dimension, m, n or k, and the number of a bit of the coordinate along it. With "-", threads hold copies."""


class Layout(NamedTuple):
    """Where a warp holds the elements of a matrix.

    Each bit of a thread's lane, and each bit of a register's number, is one bit of an element's coordinates. The lowest
    come first. In "n1 n2 m0 m1 m2 | n0 m3", register r of lane i has n = i % 4 * 2 + r % 2 and m = i // 4 + r // 2 * 8.
    """

    lanes: tuple[Bit, ...]
    registers: tuple[Bit, ...]

    @staticmethod
    def of(text: str) -> Layout:
        def bits(part: str) -> tuple[Bit, ...]:
            return tuple((word[0], int(word[1:] or 0)) for word in part.split())

        lanes, registers = text.split("|")
        return Layout(bits(lanes), bits(registers))

    @property
    def elements(self) -> int:
        """How many elements each thread holds."""
        return 1 << len(self.registers)

    def bits(self, lane: Index, register: int) -> dict[Bit, Index]:
        """Each bit of the coordinates of the element that `lane` holds in `register`."""
        of_lane = {bit: lane // (1 << place) % 2 for place, bit in enumerate(self.lanes)}
        return of_lane | {bit: register // (1 << place) % 2 for place, bit in enumerate(self.registers)}

    def coordinate(self, dimension: str, lane: Index, register: int) -> Index:
        bits = self.bits(lane, register).items()
        return combination((value, 1 << number) for (along, number), value in bits if along == dimension)


class Piece(NamedTuple):
    """`width` neighbouring bits of a coordinate, from bit `low` on, which become one axis."""

    dimension: str
    low: int
    width: int


def pieces_of(bits: tuple[Bit, ...]) -> list[Piece]:
    """The runs of neighbouring bits of one coordinate in `bits`, the slowest first."""
    runs: list[Piece] = []
    for dimension, number in bits:
        if runs and (dimension, number) == (runs[-1].dimension, runs[-1].low + runs[-1].width):
            runs[-1] = runs[-1]._replace(width=runs[-1].width + 1)
        else:
            runs.append(Piece(dimension, number, 1))
    return runs[::-1]


@dataclass(frozen=True)
class MatrixUnit:
    """An instruction that multiplies operands of these `dtypes`, cut to `mantissa` bits if given."""

    name: str
    dtypes: tuple[DType, DType]
    left: Layout
    right: Layout
    sums: Layout
    instruction: str = ""
    mantissa: int | None = None

    def __repr__(self) -> str:
        return self.name

    @property
    def sum_dtype(self) -> DType:
        return dtypes.float32 if self.dtypes[0].is_float else dtypes.int32

    def size(self, dimension: str) -> int:
        layout = self.left if dimension == "k" else self.sums
        return 1 << [along for along, _ in layout.lanes + layout.registers].count(dimension)


class UnitUse(NamedTuple):
    """A stage's use of a matrix unit. `pieces` names the axes that the instruction covers."""

    unit: MatrixUnit
    pieces: tuple[tuple[str, Piece], ...]
    is_swapped: bool
    """The product's second factor is the unit's left operand."""

    @property
    def names(self) -> set[str]:
        return {name for name, _ in self.pieces}

    @property
    def layouts(self) -> tuple[Layout, Layout]:
        """Those of the product's first and second factor."""
        return (self.unit.right, self.unit.left) if self.is_swapped else (self.unit.left, self.unit.right)

    def counters(self, layout: Layout, lane: Any, register: Any) -> dict[str, Any]:
        """The covered axes' counters at the element that `lane` holds in `register`. Those are indices or arrays."""
        bits = layout.bits(lane, register)
        return {
            name: sum(bits.get((dimension, low + bit), 0) * (1 << bit) for bit in range(width))
            for name, (dimension, low, width) in self.pieces
        }


_PTX_TYPES = {
    dtypes.float16: "f16",
    dtypes.bfloat16: "bf16",
    dtypes.float32: "tf32",
    dtypes.int8: "s8",
    dtypes.uint8: "u8",
}
_PTX_LAYOUTS = {
    1: ("k2 k3 m0 m1 m2 | k0 k1 m3 k4", "k2 k3 n0 n1 n2 | k0 k1 k4"),
    2: ("k1 k2 m0 m1 m2 | k0 m3 k3", "k1 k2 n0 n1 n2 | k0 k3"),
    4: ("k0 k1 m0 m1 m2 | m3 k2", "k0 k1 n0 n1 n2 | k2"),
}
"""Of the left and the right operand, by the bytes of an element.

From "Matrix Fragments for mma.m16n8k32", "k16" and "k8" in the PTX manual.
"""


def _nvidia(first: DType, second: DType, mantissa: int | None = None) -> MatrixUnit:
    depth, kinds = 32 // first.itemsize, [_PTX_TYPES[first], _PTX_TYPES[second]]
    total = "f32" if first.is_float else "s32"
    instruction = f"mma.sync.aligned.m16n8k{depth}.row.col.{total}.{kinds[0]}.{kinds[1]}.{total}"
    left, right = map(Layout.of, _PTX_LAYOUTS[first.itemsize])
    sums = Layout.of("n1 n2 m0 m1 m2 | n0 m3")
    name = f"mma_16x8x{depth}_{'_'.join(dict.fromkeys(kinds))}"
    return MatrixUnit(name, (first, second), left, right, sums, instruction, mantissa)


def _apple(dtype: DType) -> MatrixUnit:
    def layout(row: str, column: str) -> Layout:
        return Layout.of(f"{column}1 {row}0 {row}1 {column}2 {row}2 | {column}0")

    left, right, sums = layout("m", "k"), layout("k", "n"), layout("m", "n")
    return MatrixUnit(f"simdgroup_8x8x8_{dtype}", (dtype, dtype), left, right, sums)


def _amd(dtype: DType) -> MatrixUnit:
    """RDNA 3 with 32 threads to a wave. Both halves of the wave hold the operands."""
    left, right = (Layout.of(f"{each}0 {each}1 {each}2 {each}3 - | k0 k1 k2 k3") for each in "mn")
    return MatrixUnit(f"wmma_16x16x16_{dtype}", (dtype, dtype), left, right, Layout.of("n0 n1 n2 n3 m0 | m1 m2 m3"))


NVIDIA_FLOATS = tuple(_nvidia(dtype, dtype) for dtype in (dtypes.float16, dtypes.bfloat16))
NVIDIA_INTEGERS = tuple(itertools.starmap(_nvidia, itertools.product((dtypes.int8, dtypes.uint8), repeat=2)))
NVIDIA = NVIDIA_FLOATS + NVIDIA_INTEGERS
TF32 = _nvidia(dtypes.float32, dtypes.float32, mantissa=10)
APPLE = tuple(map(_apple, (dtypes.float16, dtypes.bfloat16, dtypes.float32)))
AMD = tuple(map(_amd, (dtypes.float16, dtypes.bfloat16)))
