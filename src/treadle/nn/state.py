"""Finding a model's tensors, and keeping them in safetensors files."""

import os
import types
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from treadle import ArgumentError, Tensor, jit, random_state
from treadle.nn.files import require_tensors, safe_load, safe_save
from treadle.nn.parameters import untied

__all__ = [
    "get_parameters", "get_state_dict", "load_checkpoint", "load_state_dict", "random_state", "safe_load", "safe_save",
    "save_checkpoint",
]  # fmt: skip

_NOT_STATE = (type, types.ModuleType, types.FunctionType, types.MethodType, jit)


def _members(holder: Any) -> Iterable[tuple[object, object]]:
    if isinstance(holder, dict):
        return [*holder.items(), *_attributes(holder)]
    if isinstance(holder, Mapping):
        return holder.items()  # A mapping's attributes are only where it keeps its items.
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
    require_tensors("load_state_dict", state_dict)
    given = [name for name in own if name in state_dict]
    loaded = {own[name].ancestry[0] for name in given}  # A tied tensor needs only one of its names.
    faults = {
        "missing": [name for name in own if strict and loaded.isdisjoint(own[name].ancestry)],
        "unexpected": [name for name in state_dict if strict and name not in own],
        "wrong shape": [
            f"{name} (expected {own[name].shape}, got {state_dict[name].shape})"
            for name in given
            if own[name].shape != state_dict[name].shape
        ],
    }
    if any(faults.values()):
        listed = "; ".join(f"{fault}: {', '.join(names)}" for fault, names in faults.items() if names)
        raise ArgumentError(f"the weights do not fit the model; {listed}.")
    names = [name for name in given if loaded.isdisjoint(own[name].ancestry[1:])]  # A view follows its base.
    # Every value is taken first, since the entries may be the model's own tensors under other names.
    values = [(own[name], _taken(state_dict[name], own[name])) for name in names]
    keys = {tensor.ancestry[0] for tensor in own.values()}
    tied = {tensor.ancestry[-1] for tensor in own.values() if not keys.isdisjoint(tensor.ancestry[1:])}
    for tensor, value in values:
        if not tied.isdisjoint(tensor.ancestry[1:]):
            tensor.assign(value.cast(tensor.dtype))  # Replacing a view would part it from its base.
        else:
            tensor.replace(value)


def _taken(entry: Tensor, like: Tensor) -> Tensor:
    """The value of `entry`, placed as `like` is. It is computed at once if another library could change it."""
    value = entry.shard_like(like)
    return value.realize() if entry.is_shared else value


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
