"""Internal: the function that Dynamo calls, which has AOTAutograd make graphs of ATen operators and compiles those."""

import warnings
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch import fx
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func
from torch._guards import TracingContext

from treadle import ArgumentError
from treadle.torch.decompositions import decompositions
from treadle.torch.errors import FallbackWarning, UnsupportedError
from treadle.torch.placing import lacking
from treadle.torch.saving import partition
from treadle.torch.splitting import split

_warned: set[str] = set()


def backend(
    module: fx.GraphModule, example_inputs: Sequence[Any], options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Any:  # fmt: skip
    """What `backend="treadle"` names. With `options={"fallback": False}`, an operator that Treadle lacks is an error.

    `mode` chooses among Inductor's strategies, so it changes nothing here.
    """
    options = dict(options or {})
    may_fall_back = options.pop("fallback", True)
    if options:
        raise ArgumentError(
            f'the only option of the treadle back end is "fallback", got {", ".join(map(repr, options))}.'
        )
    if not isinstance(may_fall_back, bool):
        raise ArgumentError(f'the option "fallback" must be True or False, got {may_fall_back!r:.60}.')

    if any(map(_replaces_an_inputs_memory, module.graph.nodes)):
        # AOTAutograd takes this only if writes stay in the graph, and then some gradients come out wrong.
        _report(["assignment to an input's `.data`"], may_fall_back)
        return module.forward

    def compiled(graph: fx.GraphModule, weights: Collection[int]) -> Any:
        _report(lacking(graph.graph), may_fall_back)
        return make_boxed_func(split(graph, weights).forward)

    return aot_autograd(
        fw_compiler=lambda graph, _: compiled(graph, ()),
        inference_compiler=lambda graph, _: compiled(graph, _weights()),
        decompositions=decompositions(),
        partition_fn=partition,
    )(module, example_inputs)


def _replaces_an_inputs_memory(node: fx.Node) -> bool:
    # PyTorch 2.13 records `x.data = y` as the first, and later releases as the second.
    is_assignment = node.target in (torch.Tensor.set_, "set_") or str(node.target) == "aten.shallow_copy_data_"
    return is_assignment and node.all_input_nodes[0].op == "placeholder"


def _weights() -> set[int]:
    """The places of the parameters and buffers among the inputs, without those that the graph writes."""
    context = TracingContext.try_get()
    if context is None or (metadata := context.fw_metadata) is None:
        return set()
    return {place for place in metadata.static_input_indices if not metadata.input_info[place].mutates_data}


def _report(names: Sequence[str], may_fall_back: bool) -> None:
    """Refuses what Treadle lacks, or warns of each such thing once in a process."""
    if names and not may_fall_back:
        raise UnsupportedError(f'Treadle lacks {", ".join(names)}. With options={{"fallback": True}}, PyTorch runs it.')
    if new := [name for name in names if name not in _warned]:
        _warned.update(new)
        warnings.warn(f"Treadle lacks {', '.join(new)}, which will run in PyTorch.", FallbackWarning, stacklevel=1)
