"""A CPU's matrix units, as data.

Each is a sum of products of words. A word is 32 bits that hold two or four narrow values, its fields, and the product
of two words is the dot product of their fields. A vector unit adds one such product to each lane of a register. A tile
unit does a whole matrix product of words.
"""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from typing import NamedTuple

from treadle.ir.dtype import DType, dtypes
from treadle.ir.ranges import Range

WORD_BYTES = 4
TILE_SIDE = 16
"""A tile register holds this many rows of this many words."""
TILE_REGISTERS = 8


@dataclass(frozen=True, repr=False)
class DotUnit:
    """An instruction on words whose fields are of the types `left` and `right`. A CPU with `feature` has it."""

    name: str
    left: DType
    right: DType
    feature: str
    lanes: int
    template: tuple[tuple[str, str], ...] = ()
    """Lines of LLVM IR, each after the element type of its result, which the next line calls `last`.

    A tile unit has none: its instruction is its name.
    """
    greatest_pair: int | None = None
    """The instruction saturates where two neighbouring products add up to more."""

    def __repr__(self) -> str:
        return self.name

    @property
    def fields(self) -> int:
        return WORD_BYTES // self.left.itemsize

    @property
    def is_tiled(self) -> bool:
        return not self.template

    @property
    def sums(self) -> DType:
        return dtypes.float32 if self.left.is_float else dtypes.int32

    def takes(self, left: Range, right: Range) -> bool:
        """Whether the unit's sums are exact for integers in these ranges."""
        if self.left.is_float or not (left.fits(self.left) and right.fits(self.right)):
            return False
        return self.greatest_pair is None or 2 * left.magnitude * right.magnitude <= self.greatest_pair


class TileUse(NamedTuple):
    """A stage's use of a tile unit, with the names of the three axes that its instruction covers."""

    unit: DotUnit
    rows: str
    words: str
    columns: str

    @property
    def names(self) -> tuple[str, ...]:
        return self.rows, self.words, self.columns


def _call(lanes: int, intrinsic: str, operands: str) -> tuple[str, str]:
    return "i32", f"call <{lanes} x i32> @llvm.{intrinsic}({operands})"


def _x86(feature: str, lanes: int, words: str, pairs: str = "") -> list[DotUnit]:
    """The units of an x86 without VNNI. `words` and `pairs` are the intrinsics of vpmaddwd and vpmaddubsw."""
    adding = ("i32", f"add <{lanes} x i32> {{sums.name}}, {{last.name}}")
    halves = (_call(lanes, words, "{left}, {right}"), adding)
    units = [DotUnit("vpmaddwd", dtypes.int16, dtypes.int16, feature, lanes, halves)]
    if pairs:
        paired = ("i16", f"call <{2 * lanes} x i16> @llvm.{pairs}({{left}}, {{right}})")
        quarters = (paired, _call(lanes, words, f"{{last}}, <{2 * lanes} x i16> splat (i16 1)"), adding)
        units.insert(0, DotUnit("vpmaddubsw", dtypes.uint8, dtypes.int8, feature, lanes, quarters, (1 << 15) - 1))
    return units


def _accumulating(name: str, left: DType, right: DType, feature: str, lanes: int, intrinsic: str) -> DotUnit:
    return DotUnit(name, left, right, feature, lanes, (_call(lanes, intrinsic, "{sums}, {left}, {right}"),))


def _vnni(feature: str, lanes: int) -> list[DotUnit]:
    kinds = {"vpdpbusd": (dtypes.uint8, dtypes.int8), "vpdpwssd": (dtypes.int16, dtypes.int16)}
    return [_accumulating(name, *kinds[name], feature, lanes, f"x86.avx512.{name}.{32 * lanes}") for name in kinds]


def _bfloat16_pairs() -> DotUnit:
    call = "call <16 x float> @llvm.x86.avx512bf16.dpbf16ps.512({sums}, {left}, {right})"
    return DotUnit("vdpbf16ps", dtypes.bfloat16, dtypes.bfloat16, "avx512bf16", 16, (("float", call),))


_BYTES = {"s": dtypes.int8, "u": dtypes.uint8}
DOT_UNITS = (
    DotUnit("tdpbf16ps", dtypes.bfloat16, dtypes.bfloat16, "amx-bf16", TILE_SIDE),
    *(DotUnit(f"tdpb{a}{b}d", _BYTES[a], _BYTES[b], "amx-int8", TILE_SIDE) for a, b in itertools.product("su", "su")),
    _bfloat16_pairs(),
    *_vnni("avx512vnni", 16),
    *_x86("avx512bw", 16, "x86.avx512.pmaddw.d.512", "x86.avx512.pmaddubs.w.512"),
    *_vnni("avxvnni", 8),
    *_x86("avx2", 8, "x86.avx2.pmadd.wd", "x86.avx2.pmadd.ub.sw"),
    *_x86("sse2", 4, "x86.sse2.pmadd.wd"),
    _accumulating("sdot", dtypes.int8, dtypes.int8, "dotprod", 4, "aarch64.neon.sdot.v4i32.v16i8"),
    _accumulating("udot", dtypes.uint8, dtypes.uint8, "dotprod", 4, "aarch64.neon.udot.v4i32.v16i8"),
)
"""Of those for one width of vector, the fastest come first."""


def dot_units(features: set[str], vector_bytes: int) -> tuple[DotUnit, ...]:
    return tuple(unit for unit in DOT_UNITS if unit.feature in features and unit.lanes * WORD_BYTES == vector_bytes)
