"""Internal: runs the nodes of a graph on Treadle's lazy tensors."""

import functools
import operator
import re
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx
from torch.utils._pytree import tree_leaves

from treadle import Tensor, written_at
from treadle.torch.placing import ON_SIZES, value_of
from treadle.torch.registry import OPERATORS, Result
from treadle.torch.types import DTYPES, device_name

_FRAME = re.compile(r'File "(.+)", line (\d+), in (.+)')


def _frames(node: fx.Node) -> list[tuple[str, int, str]]:
    """The lines of Python that made a node: innermost first, and without PyTorch's own."""
    frames = [(path, int(line), name) for path, line, name in _FRAME.findall(node.stack_trace or "")]
    return [frame for frame in reversed(frames) if not frame[0].startswith(torch.__path__[0] + "/")]


def _as_traced(node: fx.Node, value: Any, fake: Any) -> Any:
    """An operator's result, with the dtype of PyTorch's `fake` one, and checked against its shape."""
    if isinstance(fake, list | tuple):
        return [_as_traced(node, each, its_fake) for each, its_fake in zip(value, fake, strict=True)]
    if not isinstance(fake, torch.Tensor) or value is None:
        return None
    fits = value.ndim == fake.ndim and all(a == b for a, b in zip(value.shape, fake.shape) if type(b) is int)
    assert fits, f"{node.target} gave the shape {value.shape}, where PyTorch gives {tuple(fake.shape)}"
    return value if value.dtype is DTYPES[fake.dtype] else value.cast(DTYPES[fake.dtype])


def _computed(node: fx.Node, values: dict[fx.Node, Any]) -> Any:
    args, kwargs = fx.map_arg((node.args, node.kwargs), values.__getitem__)
    if node.target is operator.getitem:
        return operator.getitem(*args)
    if node.target in ON_SIZES:
        return ON_SIZES[node.target](*args)
    first = next(each for each in tree_leaves(value_of(node)) if isinstance(each, torch.Tensor))
    result = Result(DTYPES[first.dtype], device_name(first.device))
    return _as_traced(node, OPERATORS[node.target](args, kwargs, result), value_of(node))


def interpret(nodes: Sequence[fx.Node], inputs: dict[fx.Node, Any]) -> dict[fx.Node, Tensor]:
    values = dict(inputs)
    for node in nodes:
        with written_at(functools.partial(_frames, node)):
            values[node] = _computed(node, values)
    return values
