"""Reading and writing safetensors files. `nn.state` gives the public names."""

import json
import mmap
import os
import re
from collections.abc import Callable, Mapping

import numpy as np

from treadle.ir.dtype import ALL_DTYPES
from treadle.ir.ops import Op
from treadle.ir.sharding import is_distributed
from treadle.lazy.value import Value
from treadle.runtime.distributed.world import joined
from treadle.support.errors import ArgumentError, FileFormatError
from treadle.support.memory import Array, Buffer, Memory, packed
from treadle.support.replacing import replacing
from treadle.support.settings import settings
from treadle.tensor.arguments import MAX_RANK
from treadle.tensor.device import Device
from treadle.tensor.tensor import Tensor

_LENGTH_BYTES = 8
"""A safetensors file starts with the length of its JSON header, and the data follows that header."""
_FILE_DTYPES = {
    {"bool": "BOOL", "bfloat16": "BF16"}.get(dtype.name, f"{dtype.name[0].upper()}{dtype.bits}"): dtype
    for dtype in ALL_DTYPES
}


def require_tensors(caller: str, tensors: Mapping[str, Tensor]) -> None:
    """Internal: raises unless `tensors` is a state dict."""
    if not isinstance(tensors, Mapping):
        raise ArgumentError(f"{caller} needs a dict of tensors, as get_state_dict gives, got {type(tensors).__name__}.")
    for name, value in tensors.items():
        if not isinstance(name, str) or name == "__metadata__" or not isinstance(value, Tensor):
            kind = f"{type(value).__module__}.{type(value).__name__}".removeprefix("builtins.")
            is_foreign = hasattr(value, "__dlpack__") and not isinstance(value, Tensor)
            remedy = " Convert each with treadle.from_dlpack(value)." if is_foreign else ""
            raise ArgumentError(f"{caller} needs Treadle tensors by name, got {kind} under {name!r}.{remedy}")


def safe_load(path: str | os.PathLike[str]) -> dict[str, Tensor]:
    """The tensors of a safetensors file, in their stored dtypes. Later changes to the file do not reach them."""
    return read_tensors(path, packed)


def read_tensors(path: str | os.PathLike[str], place: Callable[[list[Array]], list[Memory]]) -> dict[str, Tensor]:
    """Internal: `place` gives each tensor its memory, from its bytes in the mapped file."""
    import safetensors

    with open(path, "rb") as file:
        try:
            # The library checks every size and offset. Its arrays would be a second copy, so the file is mapped.
            safetensors.safe_open(path, "numpy")
        except safetensors.SafetensorError as error:
            raise FileFormatError(f"{path} is truncated or is not a safetensors file ({error}).") from None
        content = np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY), np.uint8)
    header, data = np.split(content[_LENGTH_BYTES:], [int.from_bytes(content[:_LENGTH_BYTES].tobytes(), "little")])
    entries = json.loads(header.tobytes())
    entries.pop("__metadata__", None)
    for name, entry in entries.items():
        if entry["dtype"] not in _FILE_DTYPES:
            raise FileFormatError(f"{name} in {path} has the unsupported dtype {entry['dtype']}.")
        if len(entry["shape"]) > MAX_RANK:
            raise FileFormatError(f"{name} in {path} has {len(entry['shape']):,} axes; the limit is {MAX_RANK}.")
    # Copied as bytes, because NumPy knows bfloat16 only after an import that takes half a second.
    memories = place([data[slice(*entry["data_offsets"])] for entry in entries.values()])
    return {
        name: Tensor._of(
            Value.stored(Buffer(memory), tuple(entry["shape"]), _FILE_DTYPES[entry["dtype"]], Device.DEFAULT)
        )
        for (name, entry), memory in zip(entries.items(), memories)
    }


def safe_save(
    tensors: Mapping[str, Tensor], path: str | os.PathLike[str], metadata: dict[str, str] | None = None
) -> None:
    """Writes a safetensors file. An existing file is replaced only once the new one is whole.

    If any tensor is distributed, every rank must call this. Rank 0 writes, and all return once it has.
    """
    require_tensors("safe_save", tensors)
    # A constant, such as the optimiser's state for a frozen weight, is read through a clone so that it stays lazy.
    arrays = {name: (each.clone() if each._value.op is Op.CONSTANT else each).numpy() for name, each in tensors.items()}
    if not any(is_distributed(each._device) for each in tensors.values()):
        _write(arrays, path, metadata)
        return
    world, seconds = joined(), settings().TIMEOUT
    world.agree(len(arrays), seconds)
    failure = None
    if world.rank == 0:
        try:
            _write(arrays, path, metadata)
        except OSError as error:
            failure = error
    world.agree(len(arrays), seconds)
    # Every rank raises, so that they stay in step if the program handles the error.
    if failure := world.gathered(failure)[0]:
        raise failure


def _write(arrays: dict[str, Array], path: str | os.PathLike[str], metadata: dict[str, str] | None) -> None:
    import safetensors.numpy

    with replacing(path) as partial:
        try:
            safetensors.numpy.save_file(arrays, partial, metadata)
        except safetensors.SafetensorError as error:
            # The library gives the system's error number only in its text, whose form depends on its version.
            if found := re.search(r"(?:os error|code:) (\d+)", str(error)):
                raise OSError(int(found[1]), os.strerror(int(found[1]))) from None
            raise
