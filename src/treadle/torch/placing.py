"""Internal: whether Treadle or PyTorch runs each node of a graph."""

import enum
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import fx
from torch._ops import OpOverload
from torch.utils._pytree import tree_leaves

from treadle.torch import operators  # noqa: F401 (it fills the table)
from treadle.torch.operators.complex import TAKING_COMPLEX
from treadle.torch.registry import OPERATORS, overloads
from treadle.torch.seeds import is_seed
from treadle.torch.types import DEVICE_TYPES, DTYPES

aten = torch.ops.aten


class Place(enum.Enum):
    TREADLE = enum.auto()
    PYTORCH = enum.auto()
    BOTH = enum.auto()
    """Views and arithmetic on sizes compute nothing, so each side that needs one makes its own. A result that is a
    view is therefore PyTorch's own view, with its strides and aliasing."""


ON_SIZES: dict[Any, Callable[..., Any]] = {
    operator.add: operator.add,
    operator.sub: operator.sub,
    operator.mul: operator.mul,
    operator.floordiv: operator.floordiv,
    operator.mod: operator.mod,
    operator.neg: operator.neg,
    operator.pow: operator.pow,
    torch.sym_max: max,
    torch.sym_min: min,
    torch.sym_sum: sum,
    aten.sym_size.int: lambda x, dim: x.shape[dim],
    aten.sym_numel.default: lambda x: x.numel(),
}
"""The arithmetic on sizes that a graph may hold, and what does the same for Treadle's sizes."""
WITHOUT_EFFECT = {
    *overloads("_assert_tensor_metadata"), *overloads("sym_constrain_range"), *overloads("sym_constrain_range_for_size")
}  # fmt: skip
"""These tell the tracer something, and it has checked that already."""
_BOOKKEEPING = {
    overload
    for name in (
        "_local_scalar_dense", "_assert_scalar", "_assert_async.*", "_linalg_check_errors", "sym_stride.int",
        "sym_storage_offset", "sym_is_contiguous", "copy_", "prims::_make_token", "prims::_sink_tokens",
    )
    for overload in overloads(name)
}  # fmt: skip
"""These read one number, raise an error or write a result back, so leaving them to PyTorch is no fallback."""


def value_of(node: fx.Node) -> Any:
    """Its fake tensor or symbolic number, or a sequence of those."""
    return node.meta.get("val")


def is_view(target: Any) -> bool:
    return isinstance(target, OpOverload) and (target.is_view or target is aten._unsafe_view.default)


def _is_integer(value: Any) -> bool:
    return isinstance(value, int | torch.SymInt) and not isinstance(value, bool)


def _obstacle(node: fx.Node) -> str | None:
    """None if Treadle can run an operator, and otherwise the words, if any, that follow its name in a warning."""
    if (entry := OPERATORS.get(node.target)) is None:
        return ""
    for value in tree_leaves([value_of(each) for each in (*node.all_input_nodes, node)]):
        if not isinstance(value, torch.Tensor):
            continue
        if value.layout != torch.strided or value.is_nested:
            return f" for the layout {'nested' if value.is_nested else value.layout}"
        if value.dtype not in DTYPES or (value.is_complex() and node.target not in TAKING_COMPLEX):
            return f" for {value.dtype}"
        if value.device.type not in DEVICE_TYPES:
            return f" on the device {value.device.type}"
    if node.target not in TAKING_COMPLEX and complex in map(type, tree_leaves((node.args, node.kwargs))):
        return " for a complex number"
    if not entry.accepts(*fx.map_arg((node.args, node.kwargs), value_of)):
        return " with these arguments"
    return None


def _place(node: fx.Node, places: dict[fx.Node, Place]) -> Place:
    if node.op != "call_function":
        return Place.PYTORCH
    if node.target is operator.getitem:
        return places[node.all_input_nodes[0]]
    if node.target in ON_SIZES:
        for value in map(value_of, (*node.all_input_nodes, node)):
            if not (_is_integer(value) or (isinstance(value, torch.Tensor) and value.dtype in DTYPES)):
                return Place.PYTORCH
        return Place.BOTH
    if is_seed(node) or _obstacle(node) is not None:
        return Place.PYTORCH
    return Place.BOTH if is_view(node.target) else Place.TREADLE


def places_of(graph: fx.Graph) -> dict[fx.Node, Place]:
    """Where each node that has an effect or a result runs, in the graph's order."""
    places: dict[fx.Node, Place] = {}
    for node in graph.nodes:
        if node.target not in WITHOUT_EFFECT:
            places[node] = _place(node, places)
    return places


def _called_by(node: fx.Node) -> Any:
    """AOTAutograd wraps an operator that has effects or writes to its arguments."""
    wrappers = torch.ops.higher_order
    if node.target is wrappers.with_effects:
        return node.args[1]
    if node.target in (wrappers.auto_functionalized, wrappers.auto_functionalized_v2):
        return node.args[0]
    return node.target


def lacking(graph: fx.Graph) -> list[str]:
    """The operators that PyTorch must compute, each named once."""
    names = []
    for node, place in places_of(graph).items():
        target = _called_by(node)
        if place is not Place.PYTORCH or not isinstance(target, torch._ops.OperatorBase):
            continue
        if not (is_view(target) or is_seed(node) or target in _BOOKKEEPING or target in ON_SIZES):
            names.append(f"{target}{_obstacle(node) or ''}")
    return list(dict.fromkeys(names))
