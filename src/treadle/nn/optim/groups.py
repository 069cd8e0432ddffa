"""Internal: parameter groups. An optimiser trains its first group, and holds one of its own class for each other."""

# ruff: noqa: SLF001 (this file is a part of Optimizer)
from __future__ import annotations

import functools
import inspect
import itertools
from abc import ABCMeta
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from treadle import ArgumentError, Tensor

if TYPE_CHECKING:
    from treadle.nn.optim.base import Optimizer


class GroupParameters(list[Any]):
    """The parameters of one group among several, which may have nothing to train."""


def _parameters(kind: type) -> dict[str, inspect.Parameter]:
    """Those of the class's `__init__`, without `self`."""
    return dict([*inspect.signature(kind.__init__).parameters.items()][1:])  # type: ignore[misc]


class OptimizerType(ABCMeta):
    """Lets every optimiser take a list of groups as its `params`, though its `__init__` knows of only one."""

    def __call__(cls, *args: Any, **options: Any) -> Any:
        takes_params = next(iter(_parameters(cls)), None) == "params"
        if not takes_params or not (args or "params" in options):
            return super().__call__(*args, **options)
        params = args[0] if args else options.pop("params")
        if isinstance(params, Iterator):
            params = list(params)
        # A walk through the optimiser's state does not look into this, where `lr` may be a tensor.
        make_group = functools.partial(_optimizer_for, cls, args[1:], options)
        if not isinstance(params, list | tuple) or not any(isinstance(each, Mapping) for each in params):
            optimizer = super().__call__(params, *args[1:], **options)
            optimizer._make_group = make_group
            return optimizer
        first, *others = params
        optimizer = make_group(first)
        optimizer._make_group = make_group
        for group in others:
            optimizer.add_param_group(group)
        if not optimizer.params:
            raise ArgumentError(f"{cls.__name__} has nothing to train in any of its groups.")
        return optimizer


def _optimizer_for(kind: type, args: Sequence[Any], options: Mapping[str, Any], group: Mapping[str, Any]) -> Any:
    """`args` and `options` are those that followed `params`. The group's own take their places."""
    name, names = kind.__name__, _parameters(kind)
    if not isinstance(group, Mapping) or "params" not in group:
        raise ArgumentError(f"{name} needs each parameter group to be a dict with 'params', got {group!r:.60}.")
    unknown = [key for key in group if key not in (*names, "name")]
    if unknown and not any(each.kind is each.VAR_KEYWORD for each in names.values()):
        raise ArgumentError(f"{name} has no option {unknown[0]!r}. A group takes name, {', '.join(names)}.")
    options = {**options, **group}
    params, label = options.pop("params"), options.pop("name", None)
    positional = [*names][1 : 1 + len(args)]
    args = [options.pop(key, value) for key, value in itertools.zip_longest(positional, args)]
    own = GroupParameters([params] if isinstance(params, Tensor) else params)
    optimizer = type.__call__(kind, own, *args, **options)  # Past `OptimizerType`, since this is a single group.
    optimizer._group_name = label
    return optimizer


class ParameterGroup(Mapping[str, Any]):
    """The parameters and options of one group. Only `lr` can be assigned: a jitted step has the others as constants."""

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = optimizer

    def __iter__(self) -> Iterator[str]:
        optimizer = self._optimizer
        options = [name for name in _parameters(type(optimizer)) if hasattr(optimizer, name)]
        if optimizer._group_name is not None:
            options.append("name")
        return iter(dict.fromkeys(["params", "lr", *options]))

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __getitem__(self, key: str) -> Any:
        if key not in iter(self):
            raise KeyError(key)
        if key == "lr":
            return self._optimizer.lr.item()
        if key == "params":
            return self._optimizer._own_params
        return self._optimizer._group_name if key == "name" else getattr(self._optimizer, key)

    def __setitem__(self, key: str, value: Any) -> None:
        if key != "lr":
            raise ArgumentError(f"only 'lr' can be assigned in a parameter group, got {key!r}.")
        self._optimizer._assign_rate(value)

    def __repr__(self) -> str:
        return repr(dict(self))
