"""The constant bytes of an export: its packed weights, and the first values of its state.

They are a label, and then each distinct block at a multiple of 64 bytes. The label is `MAGIC` and a digest of the
blocks, which the library holds too.
"""

from __future__ import annotations

import hashlib
from typing import BinaryIO

from treadle.support.buffers import Buffer
from treadle.support.memory import ALIGNMENT, Array, aligned

MAGIC = b"treadle weights\n"
MOST_INSIDE = 256 << 10
"""More bytes than this go in a file of their own."""


class Weights:
    def __init__(self) -> None:
        self.nbytes = ALIGNMENT
        self._offsets: dict[Buffer, int] = {}
        self._blocks: dict[bytes, tuple[int, Array]] = {}
        """Each block's offset and bytes, by their digest."""

    def offset(self, buffer: Buffer) -> int:
        """Where a buffer's bytes lie. They are added, unless equal ones are there."""
        if buffer not in self._offsets:
            content = buffer.memory.bytes
            digest = hashlib.sha256(content.data).digest()
            if digest not in self._blocks:
                self._blocks[digest] = self.nbytes, content
                self.nbytes += aligned(len(content))
            self._offsets[buffer], _ = self._blocks[digest]
        return self._offsets[buffer]

    @property
    def are_inside(self) -> bool:
        return self.nbytes <= MOST_INSIDE

    @property
    def label(self) -> bytes:
        return MAGIC + hashlib.sha256(b"".join(self._blocks)).digest()

    def write(self, file: BinaryIO) -> None:
        file.write(self.label.ljust(ALIGNMENT, b"\0"))
        for _, content in self._blocks.values():
            file.write(content.data)
            file.write(bytes(-len(content) % ALIGNMENT))
