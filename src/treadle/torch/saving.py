"""Internal: which values a forward pass saves for the backward pass.

PyTorch's minimum cut decides, as it does for Inductor. It never computes a product again, so it is told to for
attention that was written out, whose scores Treadle computes a tile at a time in each kernel that reads them.
"""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx
from torch._functorch._aot_autograd.descriptors import InputMutationAOTOutput
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch.fx.experimental.symbolic_shapes import optimization_hint
from torch.utils.checkpoint import CheckpointPolicy

from treadle.torch.placing import Place, is_view, places_of, value_of
from treadle.torch.seeds import is_seed

aten = torch.ops.aten

# Within these limits, Treadle computes a product again in each kernel that reads it. docs/fusion.md has the rule.
FEWEST_WIDE_BYTES = 8 << 20
LEAST_WIDENING = 4
MOST_TERMS = 256

_PRODUCTS = (aten.mm.default, aten.addmm.default, aten.bmm.default, aten.baddbmm.default, aten.convolution.default)


def _elements(node: fx.Node) -> int:
    return optimization_hint(value.numel()) if isinstance(value := value_of(node), torch.Tensor) else 0


def _is_wide_product(node: fx.Node) -> bool:
    if node.target not in (aten.bmm.default, aten.baddbmm.default):
        return False
    left, right = node.args[-2:]
    assert isinstance(left, fx.Node) and isinstance(right, fx.Node)
    is_large = _elements(node) * value_of(node).element_size() > FEWEST_WIDE_BYTES
    is_wide = _elements(node) >= LEAST_WIDENING * (_elements(left) + _elements(right))
    return is_large and is_wide and optimization_hint(value_of(left).shape[-1]) <= MOST_TERMS


def _as_wide_as(product: fx.Node, places: dict[fx.Node, Place]) -> set[fx.Node]:
    """The product, and the values of its size that are joined to it elementwise: masks, weights and dropout."""

    def is_wide(node: fx.Node) -> bool:
        if places.get(node, Place.PYTORCH) is Place.PYTORCH or node.target in (operator.getitem, *_PRODUCTS):
            return False
        return _elements(node) == _elements(product)

    found, waiting = {product}, [product]
    while waiting:
        node = waiting.pop()
        for each in (*node.users, *node.all_input_nodes):
            if each not in found and is_wide(each):
                found.add(each)
                waiting.append(each)
    return found


def _is_forward(node: fx.Node) -> bool:
    return bool(node.meta.get("partitioner_tag") != "is_backward")


def _written_inputs(joint: fx.Graph) -> set[str]:
    """The names of the inputs that get new values once the forward graph has run."""
    results = joint.output_node().meta["desc"]
    written = [each.mutated_input for each in results if isinstance(each, InputMutationAOTOutput)]
    return {node.name for node in joint.find_nodes(op="placeholder") if node.meta.get("desc") in written}


def _base(node: fx.Node) -> fx.Node:
    while is_view(node.target) or node.target is operator.getitem:
        node = node.all_input_nodes[0]
    return node


def _save_copies(forward: fx.GraphModule, written: set[str], first_saved: int) -> None:
    """The minimum cut takes an input as free to save, even if it will be overwritten before the backward pass."""
    output = forward.graph.output_node()
    results: list[Any] = list(output.args[0])
    for at, node in enumerate(results[first_saved:], first_saved):
        if isinstance(fake := value_of(node), torch.Tensor) and _base(node).name in written:
            with forward.graph.inserting_before(output):
                results[at] = forward.graph.call_function(aten.clone.default, (node,))
            results[at].meta["val"] = fake.clone()
    output.args = (tuple(results),)
    forward.recompile()


def partition(joint: fx.GraphModule, inputs: Sequence[Any], **options: Any) -> Any:
    """The forward graph and the backward one."""
    places = places_of(joint.graph)
    for node in places:
        if is_seed(node):
            node.meta["recompute"] = CheckpointPolicy.MUST_SAVE
        elif _is_wide_product(node) and _is_forward(node):
            for wide in filter(_is_forward, _as_wide_as(node, places)):
                wide.meta.setdefault("recompute", CheckpointPolicy.MUST_RECOMPUTE)
    written = _written_inputs(joint.graph)
    forward, backward = min_cut_rematerialization_partition(joint, inputs, **options)
    if written:
        _save_copies(forward, written, options["num_fwd_outputs"])
    return forward, backward
