"""What the threads of an NVIDIA warp do together: shuffles, matrix loads and matrix products."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from treadle.backends.gpu.access import Location
from treadle.backends.gpu.c.memory import CMemory
from treadle.backends.gpu.c.types import WORD_BYTES, in_words, pack_of, word_of
from treadle.backends.gpu.indices import common_factor
from treadle.backends.gpu.writer import Writer, value_type
from treadle.ir.dtype import DType
from treadle.ir.index import Atom, Index, Symbol, combination, high, offset, stride, substitute, terms
from treadle.kernel.ir.expression import Space
from treadle.support.errors import verify
from treadle.targets.matrix_units import MatrixUnit
from treadle.targets.target import WARP

_ROWS, _ROW_BYTES = 8, 16
"""The size of the matrices that `ldmatrix` reads."""
_LANE_BITS = [Symbol(f"lane bit {place}", 0, 1) for place in range(5)]


def shuffled(writer: Writer, value: str, dtype: DType, mask: int) -> str:
    word = f"(u32){value}" if dtype.itemsize < WORD_BYTES else value
    return writer.let(value_type(dtype), f"__shfl_xor_sync(0xFFFFFFFF, {word}, {mask})")


class _Matrix(NamedTuple):
    """An 8-row matrix in shared memory, from which `ldmatrix` gives each lane of a warp one word."""

    row: Index
    """The address that lane i passes to the instruction, which is that of row i % 8."""
    is_transposed: bool


def _matrix(word: Sequence[Location], thread: Index) -> _Matrix | None:
    """The matrix from which `ldmatrix` would give every lane the elements `word`, if there is one.

    Lane i gets word i % 4 of row i // 4. Transposed, it gets the 16-bit elements of column i // 4 that lie in rows
    2 * (i % 4) and the next. So the addresses are written in the bits of the lane, and each bit's stride is tested.
    """
    warp, count = Symbol("warp number", 0, high(thread) // WARP), len(word)
    by_bits = combination([(warp.index, WARP), *((bit.index, 1 << place) for place, bit in enumerate(_LANE_BITS))])
    thread_symbol, _ = terms(thread)[0]
    start, *others = (substitute(each.base + each.step, {thread_symbol: by_bits}) for each in word)
    gaps = [each - start for each in others]
    steps = [stride(start, bit) for bit in _LANE_BITS]
    row_bits = [thread // (1 << place) % 2 for place in range(3)]

    def with_lane(bits: Sequence[Index]) -> Index:
        values: dict[Atom, Index] = {warp: thread // WARP}
        return substitute(start, values | dict(zip(_LANE_BITS, bits)))

    if gaps == [*range(1, count)] and steps[:2] == [count, 2 * count]:
        found = _Matrix(with_lane([0, 0, *row_bits]), False)
    elif count == 2 and isinstance(gaps[0], int) and steps[2:] == [1, 2, 4]:
        found = _Matrix(with_lane([*row_bits[1:], 0, 0, 0]) + row_bits[0] * gaps[0], True)
    else:
        return None
    length = _ROW_BYTES // word[0].storage.dtype.itemsize
    is_aligned = common_factor(found.row) % length == 0 and offset(found.row) % length == 0
    return found if is_aligned else None


def matrix_load(memory: CMemory, accesses: Sequence[Location], thread: Index) -> str | None:
    """An operand of a matrix unit from one `ldmatrix`, if its elements lie in memory as that instruction needs them."""
    storage = accesses[0].storage
    is_plain = all(each.storage is storage and not each.guards for each in accesses)
    if not is_plain or storage.space is not Space.LOCAL or storage.dtype.itemsize > 2:
        return None
    words = in_words(accesses, storage.dtype)
    matrices = [matrix for word in words if (matrix := _matrix(word, thread))]
    if len(matrices) != len(words) or len({each.is_transposed for each in matrices}) > 1:
        return None
    rows, lanes = [each.row for each in matrices], _ROWS
    while len(rows) > 1:  # Each eight lanes name the rows of the next matrix.
        rows = [even + (odd - even) * (thread // lanes % 2) for even, odd in zip(rows[::2], rows[1::2])]
        lanes *= 2
    pack, place = f"Pack<u32, {len(matrices)}>", memory.element(Location.of(storage, rows[0], ()))
    return memory.writer.read(pack, f"load_matrices<{pack}, {int(matrices[0].is_transposed)}>(&{place})")


def packed(writer: Writer, unit: MatrixUnit, values: Sequence[str]) -> str:
    """An operand of a matrix unit, from its elements."""
    if unit.mantissa:
        words = [writer.let("u32", f"tf32_from_f32({value})") for value in values]
    else:
        words = [word_of(word) for word in in_words(values, unit.dtypes[0])]
    return writer.let(f"Pack<u32, {len(words)}>", pack_of(words))


def _product_function(unit: MatrixUnit, name: str, result: str) -> str:
    """Defines a function that wraps the unit's instruction, d = a * b + c, in inline assembly."""
    per_word = WORD_BYTES // unit.dtypes[0].itemsize
    left_words, right_words = unit.left.elements // per_word, unit.right.elements // per_word
    registers = {"d": unit.sums.elements, "a": left_words, "b": right_words, "c": unit.sums.elements}
    numbers = itertools.count()

    def placeholders(pack: str) -> str:
        return "{" + ", ".join(f"%{next(numbers)}" for _ in range(registers[pack])) + "}"

    def operands(pack: str, constraint: str) -> str:
        return ", ".join(f'"{constraint}"({pack}.at[{each}])' for each in range(registers[pack]))

    sum_constraint = "f" if unit.sum_dtype.is_float else "r"
    return f"""#ifdef __CUDACC__
HELPER {result} {name}(Pack<u32, {left_words}> a, Pack<u32, {right_words}> b, {result} c) {{
  {result} d;
  asm volatile("{unit.instruction} {", ".join(map(placeholders, registers))};"
    : {operands("d", "=" + sum_constraint)}
    : {operands("a", "r")}, {operands("b", "r")}, {operands("c", sum_constraint)});
  return d;
}}
#endif"""


def multiplied(writer: Writer, unit: MatrixUnit, left: str, right: str, sums: Sequence[str]) -> str:
    """The name of the pack that holds this thread's part of left * right + sums."""
    verify(unit.instruction, f"the matrix unit {unit} has no instruction in CUDA")
    name, result = unit.instruction.replace(".", "_"), f"Pack<{value_type(unit.sum_dtype)}, {len(sums)}>"
    writer.helpers[_product_function(unit, name, result)] = None
    return writer.let(result, f"{name}({left}, {right}, {result}{pack_of(sums)})")
