"""What the threads of an NVIDIA warp do together: shuffles, matrix loads and matrix products."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple, TypeVar

from treadle.backends.gpu.access import CMemory, Location
from treadle.backends.gpu.indices import unit_of
from treadle.backends.gpu.writer import Writer, value_type, word_of
from treadle.ir.dtype import DType
from treadle.ir.index import Atom, Index, Symbol, combination, high, offset, stride, substitute, terms
from treadle.kernel.ir.expression import Space
from treadle.support.errors import verify
from treadle.targets.matrix_units import MatrixUnit
from treadle.targets.target import WARP

_ROWS, _ROW_BYTES = 8, 16
"""The size of the matrices that `ldmatrix` reads."""
_LANE_BITS = [Symbol(f"lane bit {place}", 0, 1) for place in range(5)]
_T = TypeVar("_T")


def shuffled(writer: Writer, value: str, dtype: DType, mask: int) -> str:
    word = f"(u32){value}" if dtype.itemsize < 4 else value
    return writer.let(value_type(dtype), f"__shfl_xor_sync(0xFFFFFFFF, {word}, {mask})")


class _Matrix(NamedTuple):
    """A register of each lane, as a matrix in shared memory. Lane i would name the address of row i % 8."""

    row: Index
    is_transposed: bool


def _matrix(word: Sequence[Location], thread: Index) -> _Matrix | None:
    """Lane i gets word i % 4 of row i // 4; or, transposed, the 16-bit elements 2 * (i % 4) and on of that column."""
    warp, count = Symbol("warp number", 0, high(thread) // WARP), len(word)
    by_bits = combination([(warp.index, WARP), *((bit.index, 1 << place) for place, bit in enumerate(_LANE_BITS))])
    start, *others = (substitute(each.base + each.step, {terms(thread)[0][0]: by_bits}) for each in word)
    gaps = [each - start for each in others]
    steps, row_bits = [stride(start, bit) for bit in _LANE_BITS], [thread // (1 << place) % 2 for place in range(3)]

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
    return found if unit_of(found.row) % length == offset(found.row) % length == 0 else None


def _in_words(elements: Sequence[_T], dtype: DType) -> list[Sequence[_T]]:
    count = 4 // dtype.itemsize
    return [elements[first : first + count] for first in range(0, len(elements), count)]


def matrix_load(memory: CMemory, accesses: Sequence[Location], thread: Index) -> str | None:
    """An operand of a matrix unit from one `ldmatrix`, if its elements lie in memory as that instruction needs them."""
    storage = accesses[0].storage
    is_plain = all(each.storage is storage and not each.guards for each in accesses)
    if not is_plain or storage.space is not Space.LOCAL or storage.dtype.itemsize > 2:
        return None
    words = _in_words(accesses, storage.dtype)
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
        words = [word_of(word) for word in _in_words(values, unit.dtypes[0])]
    return writer.let(f"Pack<u32, {len(words)}>", f"{{{{{', '.join(words)}}}}}")


def multiplied(writer: Writer, unit: MatrixUnit, left: str, right: str, sums: Sequence[str]) -> str:
    """The name of the pack that holds this thread's part of left * right + sums."""
    verify(unit.instruction, f"the matrix unit {unit} has no instruction in CUDA")
    name, result = unit.instruction.replace(".", "_"), f"Pack<{value_type(unit.sum_dtype)}, {len(sums)}>"
    held = "f" if unit.sum_dtype.is_float else "r"
    words = [layout.elements * unit.dtypes[0].itemsize // 4 for layout in (unit.left, unit.right)]
    counts = {"d": len(sums), "a": words[0], "b": words[1], "c": len(sums)}
    numbers = iter(range(sum(counts.values())))
    slots = ", ".join("{" + ", ".join(f"%{next(numbers)}" for _ in range(count)) + "}" for count in counts.values())
    outputs, *inputs = (
        ", ".join(f'"{constraint}"({pack}.at[{each}])' for each in range(count))
        for constraint, (pack, count) in zip((f"={held}", "r", "r", held), counts.items())
    )
    definition = f"""#ifdef __CUDACC__
HELPER {result} {name}(Pack<u32, {words[0]}> a, Pack<u32, {words[1]}> b, {result} c) {{
  {result} d;
  asm volatile("{unit.instruction} {slots};"
    : {outputs}
    : {", ".join(inputs)});
  return d;
}}
#endif"""
    writer.helpers[definition] = None
    return writer.let(result, f"{name}({left}, {right}, {result}{{{{{', '.join(sums)}}}}})")
