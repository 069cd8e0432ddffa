"""Reading GGUF files. `nn.state` gives the public names.

The gguf package's reader is not used, because it takes 12 seconds over a vocabulary of 150,000 tokens.
"""

import math
import mmap
import os
import struct
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, BinaryIO, Literal, NamedTuple, NoReturn

import numpy as np
from numpy.typing import NDArray

from treadle import ArgumentError, Device, DType, FileFormatError, Tensor, dtypes, from_file
from treadle.nn.quantized.blocks import Blocks
from treadle.nn.quantized.formats import FORMATS
from treadle.nn.quantized.weights import Dequantized

MAGIC, VERSIONS, DEFAULT_ALIGNMENT = b"GGUF", (2, 3), 32
NUMBER_CODES = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
"""The types of metadata that are numbers, as `struct` spells them."""
STRING, ARRAY = 8, 9
TENSOR_TYPES: dict[int, DType | str] = {
    0: dtypes.float32, 1: dtypes.float16, 30: dtypes.bfloat16, 28: dtypes.float64,
    24: dtypes.int8, 25: dtypes.int16, 26: dtypes.int32, 27: dtypes.int64,
    2: "q4_0", 3: "q4_1", 6: "q5_0", 7: "q5_1", 8: "q8_0", 10: "q2_k", 11: "q3_k", 12: "q4_k", 13: "q5_k", 14: "q6_k",
}  # fmt: skip
MOST_AXES = DEEPEST_ARRAY = 8
MOST_ELEMENTS = 1 << 48
"""No real file comes near these limits, so a header that passes one is damaged."""
MOST_THREADS = 8
"""A thread rearranges about 1 GB of blocks a second, so this many keep up with a fast disk."""


class Entry(NamedTuple):
    """A tensor, as the header describes it. `offset` counts from the start of the tensors' data."""

    shape: tuple[int, ...]
    type: DType | str
    offset: int

    @property
    def row_bytes(self) -> int:
        width = self.shape[-1] if self.shape else 1
        if isinstance(self.type, DType):
            return width * self.type.itemsize
        return width // FORMATS[self.type].size * FORMATS[self.type].block.itemsize

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape[:-1]) * self.row_bytes

    @property
    def end(self) -> int:
        return self.offset + self.nbytes


class Header:
    """Reads and checks all that comes before the tensors' data: `metadata`, `entries` and `data_start`."""

    def __init__(self, path: str, content: mmap.mmap) -> None:
        self._path, self._content, self._position = path, content, len(MAGIC)
        self._subject = "the header"
        """What is being read, for errors."""
        self.metadata: dict[str, Any] = {}
        self.entries: dict[str, Entry] = {}
        if (version := self._number("I")) not in VERSIONS:
            is_swapped = version >> 24 in VERSIONS
            self._refuse("is big-endian" if is_swapped else f"has version {version}, and only 2 and 3 are supported")
        tensor_count, key_count = self._count("tensors"), self._count("keys")
        for _ in range(key_count):
            key = self._new_name("key", self.metadata)
            self.metadata[key] = self._values(self._number("I"), 1)[0]
        for _ in range(tensor_count):
            name = self._new_name("tensor", self.entries)
            self.entries[name] = self._entry()
        alignment = self._alignment()
        self.data_start = (self._position + alignment - 1) // alignment * alignment
        self._require_room(alignment)

    def _refuse(self, fault: str) -> NoReturn:
        raise FileFormatError(f"cannot read {self._path}: {self._subject} {fault}.")

    def _take(self, size: int) -> bytes:
        start, end = self._position, self._position + size
        if end > len(self._content):
            self._refuse_truncated(start, end)
        self._position = end
        return self._content[start:end]

    def _refuse_truncated(self, start: int, end: int) -> NoReturn:
        self._refuse(
            f"needs bytes {start:,} to {end:,}, but the file has {len(self._content):,}, so it is truncated or damaged"
        )

    def _number(self, code: Literal["I", "Q"]) -> int:
        return int.from_bytes(self._take(struct.calcsize(code)), "little")

    def _count(self, things: str) -> int:
        count = self._number("Q")
        left = len(self._content) - self._position
        if count > left:
            self._refuse(f"lists {count:,} {things} with {left:,} bytes left, so the file is truncated or damaged")
        return count

    def _string(self) -> str:
        # Some vocabularies have tokens that are only a part of a character, and this keeps their bytes.
        return self._take(self._number("Q")).decode("utf-8", "surrogateescape")

    def _new_name(self, kind: str, known: dict[str, Any]) -> str:
        self._subject = f"the name of {kind} {len(known)}"
        name = self._string()
        self._subject = f"the {kind} {name!r:.200}"
        if name in known:
            self._refuse("comes twice")
        return name

    def _values(self, kind: int, count: int, depth: int = 0) -> list[Any]:
        if kind == STRING:
            return [self._string() for _ in range(count)]
        if kind == ARRAY:
            if depth == DEEPEST_ARRAY:
                self._refuse(f"has arrays that are nested more than {DEEPEST_ARRAY} deep")
            return [self._values(self._number("I"), self._count("items"), depth + 1) for _ in range(count)]
        if kind not in NUMBER_CODES:
            self._refuse(f"has the unknown type {kind}")
        layout = struct.Struct(f"<{count}{NUMBER_CODES[kind]}")
        return list(layout.unpack(self._take(layout.size)))

    def _entry(self) -> Entry:
        if (axes := self._number("I")) > MOST_AXES:
            self._refuse(f"has {axes:,} axes")
        shape = tuple(reversed([self._number("Q") for _ in range(axes)]))
        if math.prod(filter(None, shape)) > MOST_ELEMENTS:
            self._refuse(f"has the impossible shape {shape}")
        if (number := self._number("I")) not in TENSOR_TYPES:
            self._refuse(f"has the unsupported type {number}. The supported blocks are {', '.join(FORMATS)}")
        kind, width = TENSOR_TYPES[number], shape[-1] if shape else 1
        if isinstance(kind, str) and width % FORMATS[kind].size:
            self._refuse(f"has rows of {width}, which {kind}'s blocks of {FORMATS[kind].size} do not divide")
        return Entry(shape, kind, self._number("Q"))

    def _alignment(self) -> int:
        self._subject, alignment = "general.alignment", self.metadata.get("general.alignment", DEFAULT_ALIGNMENT)
        if type(alignment) is not int or alignment < 1:
            self._refuse(f"must be a positive integer, got {alignment!r:.60}")
        return alignment

    def _require_room(self, alignment: int) -> None:
        """Each tensor has bytes of its own in the file, so loading takes no more memory than the file's size."""
        previous, free = "", 0
        for name, entry in sorted(self.entries.items(), key=lambda item: (item[1].offset, item[1].end)):
            self._subject = f"the tensor {name!r:.200}"
            if self.data_start + entry.end > len(self._content):
                self._refuse_truncated(self.data_start + entry.offset, self.data_start + entry.end)
            if entry.offset < free:
                self._refuse(f"overlaps {previous!r:.200}")
            if entry.offset % alignment:
                self._refuse(f"has the offset {entry.offset:,}, which is not aligned")
            previous, free = name, entry.end


def _read_header(file: BinaryIO) -> Header:
    if file.read(len(MAGIC)) != MAGIC:
        raise FileFormatError(f"{file.name} is not a GGUF file: it does not start with the letters GGUF.")
    with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        return Header(file.name, content)


class GGUFFile:
    """A GGUF file, of which only the header has been read: its `.metadata`, and its tensors' `.shapes` by name."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        with open(path, "rb") as file:
            header = _read_header(file)
        self._path, self._entries, self._data_start = path, header.entries, header.data_start
        self.metadata = header.metadata
        self.shapes = {name: entry.shape for name, entry in header.entries.items()}

    def tensor(self, name: str) -> Tensor:
        """A copy of one tensor."""
        if name not in self._entries:
            raise ArgumentError(f"{os.fspath(self._path)} has no tensor {name!r}.")
        return self._copy(name, None, Device.DEFAULT)

    def tensors(self, row_orders: Mapping[str, NDArray[np.integer]] | None = None) -> dict[str, Tensor]:
        """Copies of all the tensors. One that `row_orders` names is read as `tensor[order]`, with no second copy."""
        orders = row_orders or {}
        for name, order in orders.items():
            if not self._is_row_order(name, order):
                raise ArgumentError(f"row_orders must list each row of a tensor once, and does not for {name!r}.")
        as_stored = {
            name: (self._data_start + entry.offset, entry.type, entry.shape)
            for name, entry in self._entries.items()
            if isinstance(entry.type, DType) and name not in orders
        }
        with open(self._path, "rb") as file:
            tensors = from_file(file, as_stored)
        # A tensor is mapped only while it is copied. The largest go first, so the last ones add little to the peak.
        others = sorted(self._entries.keys() - as_stored.keys(), key=lambda name: -self._entries[name].nbytes)
        device = Device.DEFAULT  # Each thread has its own.
        with ThreadPoolExecutor(min(os.cpu_count() or 1, MOST_THREADS)) as pool:
            tensors.update(zip(others, pool.map(lambda name: self._copy(name, orders.get(name), device), others)))
        return {name: tensors[name] for name in self._entries}

    def _is_row_order(self, name: str, order: NDArray[np.integer]) -> bool:
        if not (entry := self._entries.get(name)):
            return False
        axes = entry.shape if isinstance(entry.type, DType) else entry.shape[:-1]  # Blocks cannot be taken apart.
        return bool(axes) and np.array_equal(np.sort(order), np.arange(axes[0]))

    def _copy(self, name: str, order: NDArray[np.integer] | None, device: str) -> Tensor:
        entry = self._entries[name]
        start, rows = self._data_start + entry.offset, slice(None) if order is None else order
        if isinstance(entry.type, DType):
            return Tensor(np.memmap(self._path, entry.type.numpy, "r", start, entry.shape)[rows], device, entry.type)
        data = np.memmap(self._path, np.uint8, "r", start, (*entry.shape[:-1], entry.row_bytes))
        return Dequantized.of(Blocks(entry.type, data[rows], device))


def gguf_load(path: str | os.PathLike[str]) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """The metadata of a GGUF file, and its tensors with shapes in PyTorch's order. Later changes to it reach neither.

    A quantised tensor is an `nn.Dequantized`: a lazy float32 value over its blocks.
    """
    file = GGUFFile(path)
    return file.metadata, file.tensors()
