"""What the renderer asks of a language."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence

from treadle.backends.gpu.access import ThreadMemory
from treadle.backends.gpu.writer import Writer
from treadle.ir.dtype import Constant, DType
from treadle.kernel.ir.expression import Apply, Storage
from treadle.kernel.ir.nest import Nest

SYMBOL = "treadle_kernel"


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
    def shuffled(self, writer: Writer, value: str, dtype: DType, mask: int) -> str:
        """The name of the `value` of the thread whose number differs from this thread's in the bits of `mask`."""

    @abstractmethod
    def source(self, nest: Nest, memory: ThreadMemory) -> str:
        """The whole text, once the body has been written."""
