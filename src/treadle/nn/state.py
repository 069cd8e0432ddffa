"""Finding a model's tensors, and keeping them in safetensors files."""

import json
import mmap
import os
import tempfile
import types
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from treadle.ir.dtype import ALL_DTYPES
from treadle.ir.graph import stored
from treadle.ir.ops import Op
from treadle.ir.sharding import is_distributed, is_group
from treadle.nn.parameters import place_of, places_above, untied
from treadle.runtime.world import joined
from treadle.support.errors import ArgumentError, FileFormatError
from treadle.support.memory import Array, Buffer, Memory, packed
from treadle.support.settings import settings
from treadle.tensor import random
from treadle.tensor.arguments import MAX_RANK
from treadle.tensor.device import Device
from treadle.tensor.jit import Jit
from treadle.tensor.tensor import Tensor

__all__ = [
    "get_parameters", "get_state_dict", "load_checkpoint", "load_state_dict", "random_state", "safe_load", "safe_save",
    "save_checkpoint",
]  # fmt: skip

_NOT_STATE = (type, types.ModuleType, types.FunctionType, types.MethodType, Jit)
_LENGTH_BYTES = 8
"""A safetensors file starts with the length of its JSON header, and the data follows that header."""
_FILE_DTYPES = {
    {"bool": "BOOL", "bfloat16": "BF16"}.get(dtype.name, f"{dtype.name[0].upper()}{dtype.bits}"): dtype
    for dtype in ALL_DTYPES
}


def _members(holder: Any) -> Iterable[tuple[object, object]]:
    if isinstance(holder, dict):
        return [*holder.items(), *_attributes(holder)]
    if isinstance(holder, Mapping):
        return holder.items()  # Its attributes are where it keeps those.
    if isinstance(holder, list | tuple):
        return [*zip(getattr(holder, "_fields", range(len(holder))), holder), *_attributes(holder)]
    return _attributes(holder)


def _attributes(holder: object) -> list[tuple[str, object]]:
    slots = [
        (name, getattr(holder, name, None))
        for base in type(holder).__mro__
        if "__slots__" in vars(base)
        for name, member in vars(base).items()
        if isinstance(member, types.MemberDescriptorType)
    ]
    return [*slots, *getattr(holder, "__dict__", {}).items()]


def _named_tensors(holder: object, path: str, ancestors: frozenset[int]) -> Iterator[tuple[str, Tensor]]:
    if isinstance(holder, Tensor):
        yield path.removesuffix("."), holder
    elif id(holder) not in ancestors and not isinstance(holder, _NOT_STATE):
        for name, member in _members(holder):
            yield from _named_tensors(member, f"{path}{name}.", ancestors | {id(holder)})


def get_state_dict(model: object, prefix: str = "") -> dict[str, Tensor]:
    """The tensors in `model`'s attributes, lists, tuples and dicts, by dotted names such as `layers.0.weight`."""
    named: dict[str, Tensor] = {}
    for name, tensor in _named_tensors(model, prefix, frozenset()):
        if named.setdefault(name, tensor) is not tensor:
            raise ArgumentError(f"two different tensors of the model have the name {name!r}. Rename one.")
    return named


def get_parameters(model: object) -> list[Tensor]:
    """The tensors of `get_state_dict`, frozen ones and running statistics too, each once and without views of them."""
    return untied(tensor for _, tensor in _named_tensors(model, "", frozenset()))


def load_state_dict(model: object, state_dict: Mapping[str, Tensor], strict: bool = True) -> None:
    """Gives each of `model`'s tensors the value and dtype of its entry. They stay on their devices, split as they are.

    Unless `strict` is false, the names must match exactly. If anything does not fit, nothing changes.
    """
    own = get_state_dict(model)
    _require_tensors("load_state_dict", state_dict)
    shared = [name for name in own if name in state_dict]
    loaded = {place_of(own[name]) for name in shared}  # A tied tensor needs only one of its names.
    covered = {name for name in own if not loaded.isdisjoint(places_above(own[name]))}
    faults = {
        "missing": [name for name in own if strict and place_of(own[name]) not in loaded and name not in covered],
        "unexpected": [name for name in state_dict if strict and name not in own],
        "wrong shape": [
            f"{name} (expected {own[name].shape}, got {state_dict[name].shape})"
            for name in shared
            if own[name].shape != state_dict[name].shape
        ],
    }
    if any(faults.values()):
        listed = "; ".join(f"{fault}: {', '.join(names)}" for fault, names in faults.items() if names)
        raise ArgumentError(f"the weights do not fit the model; {listed}.")
    # Every value is taken first, since the entries may be the model's own tensors under other names.
    values = [(own[name], _taken(state_dict[name], own[name])) for name in shared if name not in covered]
    places = {place_of(tensor) for tensor in own.values()}
    tied = {tensor._cell for tensor in own.values() if not places.isdisjoint(places_above(tensor))}
    for tensor, value in values:
        if tensor._view is not None and tensor._cell in tied:
            tensor.assign(value.cast(tensor.dtype))  # Replacing a view would part it from its base.
        else:
            tensor.replace(value)


def _taken(entry: Tensor, like: Tensor) -> Tensor:
    """The value of `entry`, placed as `like` is. It is computed at once if another library could change it."""
    value, buffer = like._beside(entry.to(like.device), None), entry._cell.node.result
    if is_group(value._device):
        value._cell.keep()
    return value.realize() if buffer is not None and buffer.sharer else value


def _require_tensors(caller: str, tensors: Mapping[str, Tensor]) -> None:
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
        name: Tensor._of(stored(Buffer(memory), tuple(entry["shape"]), _FILE_DTYPES[entry["dtype"]], Device.DEFAULT))
        for (name, entry), memory in zip(entries.items(), memories)
    }


def safe_save(
    tensors: Mapping[str, Tensor], path: str | os.PathLike[str], metadata: dict[str, str] | None = None
) -> None:
    """Writes a safetensors file. An existing file is replaced only once the new one is whole.

    If any tensor is distributed, every rank must call this. Rank 0 writes, and all return once it has.
    """
    _require_tensors("safe_save", tensors)
    # A constant, such as the optimiser's state for a frozen weight, is read through a clone so that it stays lazy.
    arrays = {name: (each.clone() if each._node.op is Op.CONSTANT else each).numpy() for name, each in tensors.items()}
    if not any(is_distributed(each._device) for each in tensors.values()):
        _write(arrays, path, metadata)
        return
    world, seconds = joined(), settings().TIMEOUT
    world.agree(len(arrays), seconds)
    if world.rank == 0:
        _write(arrays, path, metadata)
    world.agree(len(arrays), seconds)


def _write(arrays: dict[str, Array], path: str | os.PathLike[str], metadata: dict[str, str] | None) -> None:
    import safetensors.numpy

    target = Path(path).resolve()
    if not target.parent.is_dir():
        raise FileNotFoundError(f"cannot save {path}: there is no folder {target.parent}.")
    with tempfile.TemporaryDirectory(dir=target.parent, prefix=".saving-") as folder:
        partial = Path(folder, target.name)
        partial.touch()
        mode = (target if target.exists() else partial).stat().st_mode
        safetensors.numpy.save_file(arrays, partial, metadata)
        with partial.open("r+b") as file:
            os.fsync(file)
        partial.chmod(mode)  # The library makes its files private, whatever the umask.
        partial.replace(target)


def random_state() -> Tensor:
    """The seed and the number of draws so far, as a tensor that follows them. Loading it rewinds the random numbers."""
    state = Tensor._of(random.seed_and_draws._node)
    state._cell = random.seed_and_draws._cell
    return state


def _checkpoint_tensors(holders: Mapping[str, object]) -> dict[str, Tensor]:
    for name, holder in holders.items():
        if name == "random_state":
            raise ArgumentError("a checkpoint keeps the name random_state for itself. Choose another.")
        if not get_state_dict(holder):
            raise ArgumentError(f"a checkpoint keeps only tensors, and {name} ({type(holder).__name__}) holds none.")
    return get_state_dict({**holders, "random_state": random_state()})


def save_checkpoint(path: str | os.PathLike[str], **holders: object) -> None:
    """Saves what training needs to resume exactly: `save_checkpoint(path, model=model, optimizer=optimizer)`.

    One file, replaced atomically, takes the random state and each tensor once, under the first of its names.
    """
    first: dict[int, tuple[str, Tensor]] = {}
    for name, tensor in _checkpoint_tensors(holders).items():
        first.setdefault(id(tensor), (name, tensor))
    safe_save(dict(first.values()), path)


def load_checkpoint(path: str | os.PathLike[str], **holders: object) -> None:
    """Restores what `save_checkpoint` saved under the same keywords. If anything does not fit, nothing changes."""
    load_state_dict(_checkpoint_tensors(holders), safe_load(path))
