"""What the renderer asks of a language, and all that differs between CUDA C and OpenCL C."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from importlib import resources

from treadle.backends.gpu.access import CMemory, ThreadMemory
from treadle.backends.gpu.arithmetic import literal, operation
from treadle.backends.gpu.indices import CIndices
from treadle.backends.gpu.warps import shuffled
from treadle.backends.gpu.writer import Writer, stored_type, value_type, word_of
from treadle.ir.dtype import Constant, DType, dtypes
from treadle.kernel.ir.expression import Apply, Space, Storage
from treadle.kernel.ir.nest import Nest

SYMBOL = "treadle_kernel"


def _header(name: str) -> str:
    return resources.files(__package__).joinpath(name).read_text()


class Dialect(ABC):
    thread: str
    """The number of a thread in its block."""
    barrier: str
    always: str
    """The condition that always holds."""
    commit = wait = ""
    """The statements that group and await asynchronous copies, if the language has those."""

    @abstractmethod
    def memory(self, nest: Nest, names: Mapping[Storage, str]) -> ThreadMemory:
        """A new kernel's memory, with its own indices and writer."""

    @abstractmethod
    def literal(self, writer: Writer, constant: Constant) -> str: ...

    @abstractmethod
    def operation(self, writer: Writer, expr: Apply, operands: Sequence[str]) -> str:
        """The text with which to define the value of a legal op."""

    @abstractmethod
    def shuffled(self, writer: Writer, value: str, dtype: DType, mask: int) -> str: ...

    @abstractmethod
    def source(self, nest: Nest, memory: ThreadMemory) -> str:
        """The whole text, once the body has been written."""


class CDialect(Dialect):
    always = "1"
    prelude: str
    block: str
    blocks: str
    float_suffix: str
    """Ends the name of a maths function of float32."""
    maximum = ""
    """The function for the greater of two float32 values in which NaN wins, if that is one instruction."""

    def memory(self, nest: Nest, names: Mapping[Storage, str]) -> CMemory:
        return CMemory(CIndices(Writer(), self.block, self.blocks), self, names)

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


class _Cuda(CDialect):
    prelude = _header("cuda.h")
    thread, block, blocks, barrier = "threadIdx.x", "blockIdx.x", "gridDim.x", "__syncthreads();"
    commit, wait = "commit_copies();", "wait_for_copies<{}>();"
    float_suffix, maximum = "f", "greater"

    def bitcast(self, value: str, dtype: DType) -> str:
        return f"same_bits<{value_type(dtype)}>({value})"

    def _pack(self, storage: Storage, count: int) -> tuple[str, str, int]:
        """Narrow elements move as 32-bit words, so those that are only passed on are never taken apart."""
        size = storage.dtype.itemsize
        together = 4 // size if size < 4 <= size * count else 1
        pack = f"Pack<{'u32' if together > 1 else stored_type(storage.dtype)}, {count // together}>"
        return "ALIGNED" if storage.space is Space.GLOBAL else "true", pack, together

    def load(self, writer: Writer, storage: Storage, place: str, count: int, condition: str) -> list[str]:
        (is_aligned, pack, together), dtype = self._pack(storage, count), storage.dtype
        text = f"load<{is_aligned}, {pack}>({place})"
        name = writer.read(pack, f"{condition} ? {text} : {pack}{{}}" if condition else text)
        if together == 1:
            return [f"{name}.at[{each}]" for each in range(count)]
        parts = (divmod(each, together) for each in range(count))
        return [f"({stored_type(dtype)})({name}.at[{word}] >> {part * dtype.bits})" for word, part in parts]

    def store(self, storage: Storage, place: str, values: Sequence[str]) -> str:
        is_aligned, pack, together = self._pack(storage, len(values))
        if together > 1:
            values = [word_of(values[first : first + together]) for first in range(0, len(values), together)]
        return f"store<{is_aligned}>({place}, {pack}{{{{{', '.join(values)}}}}});"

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
