"""A kernel as a WGSL module.

Binding 0 has its parameters, in words: for each buffer the bytes from the start of its binding to the tensor, and then
both halves of each variable, and last a zero. The buffers' bindings follow.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from importlib import resources

from treadle.backends.gpu.access import ThreadMemory
from treadle.backends.gpu.dialect import SYMBOL, Dialect
from treadle.backends.gpu.wgsl.arithmetic import bitcast, literal, operation
from treadle.backends.gpu.wgsl.memory import WgslMemory, word_count, word_type
from treadle.backends.gpu.wgsl.types import converted
from treadle.backends.gpu.writer import Writer, value_type
from treadle.ir.dtype import Constant, DType
from treadle.ir.ops import Op
from treadle.kernel.ir.counts import pieces
from treadle.kernel.ir.expression import Apply, Const, Storage
from treadle.kernel.ir.nest import Nest, written_in

_ENTRY = f"""fn {SYMBOL}(
  @builtin(local_invocation_index) thread_number: u32, @builtin(workgroup_id) block: vec3<u32>,
  @builtin(num_workgroups) blocks: vec3<u32>,
) {{"""


def parameter_words(buffers: int, variables: int) -> int:
    """The words of binding 0, rounded up, since a uniform array has whole vectors of four."""
    return pieces(buffers + 2 * variables + 1, 4) * 4


def _parameter(number: int) -> str:
    return f"parameters[{number // 4}][{number % 4}]"


def _declarations(nest: Nest, memory: WgslMemory) -> Iterator[str]:
    """The parameters, the buffers and the shared memory."""

    def word(storage: Storage) -> str:
        return "atomic<u32>" if storage in memory.atomic else word_type(storage)

    names, vectors = memory.names, parameter_words(len(nest.buffers), len(nest.variables)) // 4
    yield f"@group(0) @binding(0) var<uniform> parameters: array<vec4<u32>, {vectors}>;"
    for binding, each in enumerate(nest.buffers, 1):
        # A block may hold several tensors, and cannot be bound for reading alone and for writing at once.
        yield f"@group(0) @binding({binding}) var<storage, read_write> {names[each]}: array<{word(each)}>;"
    for each in nest.scratch_offsets:
        yield f"var<workgroup> {names[each]}: array<{word(each)}, {word_count(each)}>;"


def _unpacking(nest: Nest, names: Mapping[Storage, str]) -> Iterator[str]:
    """The statements that give the parameters their names."""
    buffers, variables = len(nest.buffers), len(nest.variables)
    yield f"  hidden_zero = {_parameter(parameter_words(buffers, variables) - 1)};"
    for number, each in enumerate(nest.buffers):
        yield f"  let {names[each]}_start = {_parameter(number)} / {each.dtype.itemsize}u;"
    for number in range(variables):
        low, high = (f"u64({_parameter(buffers + 2 * number + half)})" for half in range(2))
        yield f"  let variable{number} = i64({low} | ({high} << 32u));"


class _Wgsl(Dialect):
    thread, always = "i32(thread_number)", "true"
    barrier = "storageBarrier(); workgroupBarrier();"
    prelude = resources.files(__package__).joinpath("prelude.wgsl").read_text()

    def memory(self, nest: Nest, names: Mapping[Storage, str]) -> WgslMemory:
        return WgslMemory(names, frozenset(written_in(nest.body)))

    def literal(self, writer: Writer, constant: Constant) -> str:
        """A name, since WGSL evaluates arithmetic on bare literals as it compiles, and refuses an overflow there."""
        return writer.let(value_type(constant.dtype), literal(constant))

    def operation(self, writer: Writer, expr: Apply, operands: Sequence[str]) -> str:
        if expr.op is Op.FMA and any(isinstance(each, Const) for each in expr.operands[:2]):
            # Range reduction subtracts a constant in two parts. A compiler that saw both would add them up first.
            operands = [*operands[:2], f"hidden({operands[2]})"]
        return operation(expr.op, expr.operands[0].dtype, expr.dtype, operands)

    def shuffled(self, writer: Writer, value: str, dtype: DType, mask: int) -> str:
        kind = value_type(dtype)
        if dtype.itemsize < 8:
            received = f"subgroupShuffleXor({bitcast(value, kind, 'u32')}, {mask}u)"
            return writer.read(kind, bitcast(received, "u32", kind))
        word = converted(value, kind, "u64")
        low, high = (f"u64(subgroupShuffleXor(u32({word} >> {bit}u), {mask}u))" for bit in (0, 32))
        return writer.read(kind, converted(f"({low} | ({high} << 32u))", "u64", kind))

    def source(self, nest: Nest, memory: ThreadMemory) -> str:
        assert isinstance(memory, WgslMemory)
        body = [*_unpacking(nest, memory.names), *memory.writer.lines]
        entry = [f"@compute @workgroup_size({nest.block_size})", _ENTRY, *body, "}", ""]
        return "\n".join([self.prelude, *memory.writer.helpers, *_declarations(nest, memory), *entry])


WGSL: Dialect = _Wgsl()
