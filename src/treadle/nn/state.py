"""Finding a model's tensors, keeping them in safetensors files, and reading GGUF files."""

import os
from collections.abc import Mapping

from treadle import ArgumentError, Tensor, random_state
from treadle.nn.files import require_tensors, safe_load, safe_save
from treadle.nn.gguf import GGUFFile, gguf_load
from treadle.nn.members import named_tensors
from treadle.nn.parameters import untied
from treadle.nn.quantized.weights import Dequantized

__all__ = [
    "GGUFFile", "get_parameters", "get_state_dict", "gguf_load", "load_checkpoint", "load_state_dict", "random_state",
    "safe_load", "safe_save", "save_checkpoint",
]  # fmt: skip


def get_state_dict(model: object, prefix: str = "") -> dict[str, Tensor]:
    """The tensors in `model`'s attributes, lists, tuples and dicts, by dotted names such as `layers.0.weight`."""
    named: dict[str, Tensor] = {}
    for name, tensor in named_tensors(model, prefix):
        if named.setdefault(name, tensor) is not tensor:
            raise ArgumentError(f"two different tensors of the model have the name {name!r}. Rename one.")
    return named


def get_parameters(model: object) -> list[Tensor]:
    """The tensors of `get_state_dict`, frozen ones and running statistics too, each once and without views of them."""
    return untied(tensor for _, tensor in named_tensors(model))


def load_state_dict(model: object, state_dict: Mapping[str, Tensor], strict: bool = True) -> None:
    """Gives each of `model`'s tensors the value and dtype of its entry. They stay on their devices, split as they are.

    Unless `strict` is false, the names must match exactly. If anything does not fit, nothing changes.
    """
    own = get_state_dict(model)
    require_tensors("load_state_dict", state_dict)
    given = [name for name in own if name in state_dict]
    loaded = {own[name].ancestry[0] for name in given}  # A tied tensor needs only one of its names.
    missing = [name for name in own if loaded.isdisjoint(own[name].ancestry)]
    unexpected = [name for name in state_dict if name not in own]
    _require_fit(own, state_dict, {"missing": missing, "unexpected": unexpected} if strict else {})
    names = [name for name in given if loaded.isdisjoint(own[name].ancestry[1:])]  # A view follows its base.
    # Every value is taken first, since the entries may be the model's own tensors under other names.
    values = {name: _taken(state_dict[name], own[name]) for name in names}
    keys = {tensor.ancestry[0] for tensor in own.values()}
    # The bases under which one of the model's tensors is a view of another.
    tied = {tensor.ancestry[-1] for tensor in own.values() if not keys.isdisjoint(tensor.ancestry[1:])}
    for name, value in values.items():
        tensor = own[name]
        if not tied.isdisjoint(tensor.ancestry[1:]):
            tensor.assign(value.cast(tensor.dtype))  # Replacing a view would part it from its base.
        elif isinstance(state_dict[name], Dequantized):
            # A value that follows stored floats of its own dtype is stored in their place, so those go first.
            tensor.replace(value.half()).replace(value)
        else:
            tensor.replace(value)


def _require_fit(own: Mapping[str, Tensor], entries: Mapping[str, Tensor], misnamed: dict[str, list[str]]) -> None:
    """Raises one error that lists every fault. `misnamed` has those that are known already, by kind."""
    given = [name for name in own if name in entries]
    faults = misnamed | {
        "read-only floats of a quantised weight": [name for name in given if isinstance(own[name], Dequantized)],
        "wrong shape": [
            f"{name} (expected {own[name].shape}, got {entries[name].shape})"
            for name in given
            if own[name].shape != entries[name].shape
        ],
    }
    if any(faults.values()):
        listed = "; ".join(f"{fault}: {', '.join(names)}" for fault, names in faults.items() if names)
        raise ArgumentError(f"the weights do not fit the model; {listed}.{_quantising_advice(own, entries)}")


def _quantising_advice(own: Mapping[str, Tensor], entries: Mapping[str, Tensor]) -> str:
    """What to do if one side has a weight's floats and the other has its blocks, which the names alone do not say."""
    for name in entries:
        if name not in own and f"{name}.codes" in own:
            return (
                f" The model's {name} is quantised, and takes only the fields of its blocks. Load before nn.quantize, "
                "or assign a quantised tensor to the layer's weight."
            )
    for name in own:
        if name not in entries and f"{name}.codes" in entries:
            return f" {name} was saved quantised, so call nn.quantize with the same format before loading."
    return ""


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
