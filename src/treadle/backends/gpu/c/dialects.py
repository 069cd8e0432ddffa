"""All that differs between CUDA C and OpenCL C."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from importlib import resources
from typing import NamedTuple

from treadle.backends.gpu.access import ThreadMemory
from treadle.backends.gpu.c.arithmetic import literal, operation
from treadle.backends.gpu.c.indices import CIndices
from treadle.backends.gpu.c.memory import CMemory
from treadle.backends.gpu.c.types import WORD_BYTES, CWriter, in_words, pack_of, word_of
from treadle.backends.gpu.c.warps import shuffled
from treadle.backends.gpu.dialect import SYMBOL, Dialect
from treadle.backends.gpu.writer import Writer, stored_type, value_type
from treadle.ir.dtype import Constant, DType, dtypes
from treadle.kernel.ir.expression import Apply, Space, Storage
from treadle.kernel.ir.nest import Nest


def _header(name: str) -> str:
    return resources.files(__package__).joinpath(name).read_text()


class CDialect(Dialect):
    always = "1"
    prelude: str
    block: str
    """The number of a block in the grid."""
    blocks: str
    """How many blocks the grid has."""
    float_suffix: str
    """Ends the name of a maths function of float32."""
    maximum = ""
    """The function for the greater of two float32 values in which NaN wins, if that is one instruction."""

    def memory(self, nest: Nest, names: Mapping[Storage, str]) -> CMemory:
        return CMemory(CIndices(CWriter(), self.block, self.blocks), self, names)

    def literal(self, writer: Writer, constant: Constant) -> str:
        return literal(constant, self)

    def operation(self, writer: Writer, expr: Apply, operands: Sequence[str]) -> str:
        return operation(expr.op, expr.operands[0].dtype, expr.dtype, operands, self)

    def shuffled(self, writer: Writer, value: str, dtype: DType, mask: int) -> str:
        return shuffled(writer, value, dtype, mask)

    def source(self, nest: Nest, memory: ThreadMemory) -> str:
        assert isinstance(memory, CMemory)
        definitions = self.kernel(nest, memory.names, memory.widest, memory.writer.lines)
        return "\n".join([self.prelude, *memory.writer.helpers, *definitions, ""])

    @abstractmethod
    def bitcast(self, value: str, dtype: DType) -> str: ...

    @abstractmethod
    def load(self, writer: Writer, storage: Storage, place: str, count: int, condition: str) -> list[str]:
        """Reads `count` elements at once, or gives zeros where `condition` fails."""

    @abstractmethod
    def store(self, storage: Storage, place: str, values: Sequence[str]) -> str:
        """The statement that writes `values` at once."""

    @abstractmethod
    def kernel(
        self, nest: Nest, names: Mapping[Storage, str], widest: Mapping[Storage, int], body: list[str]
    ) -> list[str]:
        """The definitions around `body`. `widest` has the bytes of the widest access to each buffer."""


class _Pack(NamedTuple):
    """The struct in which CUDA moves several elements with one access."""

    kind: str
    has_words: bool
    """Narrow elements move as 32-bit words, so those that are only passed on are never taken apart."""
    is_aligned: str
    """A condition in C. Shared memory is always aligned, and a kernel has a version for tensors that are not."""

    @staticmethod
    def of(storage: Storage, count: int) -> _Pack:
        itemsize, is_aligned = storage.dtype.itemsize, "ALIGNED" if storage.space is Space.GLOBAL else "true"
        if itemsize < WORD_BYTES <= itemsize * count:
            return _Pack(f"Pack<u32, {itemsize * count // WORD_BYTES}>", True, is_aligned)
        return _Pack(f"Pack<{stored_type(storage.dtype)}, {count}>", False, is_aligned)


class _Cuda(CDialect):
    prelude = _header("cuda.h")
    thread, block, blocks, barrier = "threadIdx.x", "blockIdx.x", "gridDim.x", "__syncthreads();"
    commit, wait = "commit_copies();", "wait_for_copies<{}>();"
    float_suffix, maximum = "f", "greater"

    def bitcast(self, value: str, dtype: DType) -> str:
        return f"same_bits<{value_type(dtype)}>({value})"

    def load(self, writer: Writer, storage: Storage, place: str, count: int, condition: str) -> list[str]:
        pack, dtype = _Pack.of(storage, count), storage.dtype
        text = f"load<{pack.is_aligned}, {pack.kind}>({place})"
        name = writer.read(pack.kind, f"{condition} ? {text} : {pack.kind}{{}}" if condition else text)
        if not pack.has_words:
            return [f"{name}.at[{each}]" for each in range(count)]
        parts = (divmod(each, WORD_BYTES // dtype.itemsize) for each in range(count))
        return [f"({stored_type(dtype)})({name}.at[{word}] >> {part * dtype.bits})" for word, part in parts]

    def store(self, storage: Storage, place: str, values: Sequence[str]) -> str:
        pack = _Pack.of(storage, len(values))
        if pack.has_words:
            values = [word_of(word) for word in in_words(values, storage.dtype)]
        return f"store<{pack.is_aligned}>({place}, {pack.kind}{pack_of(values)});"

    def kernel(
        self, nest: Nest, names: Mapping[Storage, str], widest: Mapping[Storage, int], body: list[str]
    ) -> list[str]:
        kinds = {names[each]: f"{stored_type(each.dtype)}*" for each in nest.buffers}
        kinds |= {f"variable{number}": "i64" for number in range(len(nest.variables))}
        parameters, arguments = ", ".join(f"{kind} {name}" for name, kind in kinds.items()), ", ".join(kinds)
        shared = [
            f"  {stored_type(each.dtype)}* {names[each]} = ({stored_type(each.dtype)}*)((u8*)scratch + {start});"
            for each, start in nest.scratch_offsets.items()
        ]
        # A tensor may start at any element, and a wide access that is not aligned faults.
        excess = " | ".join(f"(u64){names[each]} % {widest[each]}" for each in nest.buffers if each in widest)
        unaligned = f"if ({excess}) tasks<false>({arguments}); else " if excess else ""
        return [
            f"template <bool ALIGNED> HELPER void tasks({parameters}) {{",
            *shared,
            *body,
            "}",
            f'extern "C" __global__ void __launch_bounds__({nest.block_size}) {SYMBOL}({parameters}) {{',
            f"  {unaligned}tasks<true>({arguments});",
            "}",
        ]


class _OpenCl(CDialect):
    prelude = _header("opencl.h")
    thread, block, blocks = "get_local_id(0)", "get_group_id(0)", "get_num_groups(0)"
    barrier = "barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE);"
    float_suffix = ""

    def _built_in(self, dtype: DType) -> str:
        kind = stored_type(dtype)
        if kind.startswith("f"):
            return "float" if dtype is dtypes.float32 else "double"
        name = {1: "char", 2: "short", 4: "int", 8: "long"}[dtype.itemsize]
        return f"u{name}" if kind.startswith("u") else name

    def bitcast(self, value: str, dtype: DType) -> str:
        return f"as_{self._built_in(dtype)}({value})"

    def load(self, writer: Writer, storage: Storage, place: str, count: int, condition: str) -> list[str]:
        """`vload` and `vstore` need only the alignment of an element."""
        vector, text = f"{self._built_in(storage.dtype)}{count}", f"vload{count}(0, {place})"
        name = writer.read(vector, f"{condition} ? {text} : ({vector})(0)" if condition else text)
        return [f"{name}.s{each:x}" for each in range(count)]

    def store(self, storage: Storage, place: str, values: Sequence[str]) -> str:
        return f"vstore{len(values)}(({self._built_in(storage.dtype)}{len(values)})({', '.join(values)}), 0, {place});"

    def kernel(
        self, nest: Nest, names: Mapping[Storage, str], widest: Mapping[Storage, int], body: list[str]
    ) -> list[str]:
        parameters, lines = [], []
        for number, each in enumerate(nest.buffers):
            pointer = f"__global {stored_type(each.dtype)}*"
            parameters.append(f"__global char* base{number}, long offset{number}")
            lines.append(f"  {pointer} {names[each]} = ({pointer})(base{number} + offset{number});")
        parameters += [f"long variable{number}" for number in range(len(nest.variables))]
        for each in nest.scratch_offsets:
            lines.append(f"  __local {stored_type(each.dtype)} {names[each]}[{max(each.size, 1)}];")
        size = f"__attribute__((reqd_work_group_size({nest.block_size}, 1, 1)))"
        return [f"__kernel {size} void {SYMBOL}({', '.join(parameters)}) {{", *lines, *body, "}"]


CUDA: CDialect = _Cuda()
OPENCL: CDialect = _OpenCl()
