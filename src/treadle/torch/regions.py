"""Internal: a part of a graph as one jitted function, with PyTorch's tensors going in and coming out."""

import functools
from collections.abc import Callable, Container, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx

from treadle import Context, Device, OutOfRangeError, Tensor, jit, linalg
from treadle.torch.crossing import Layout, ResultLayout, carrier, integer_in, lay_out, shared
from treadle.torch.errors import BadIndexError
from treadle.torch.interpreting import interpret
from treadle.torch.placing import value_of
from treadle.torch.weights import weight_for

Forms = tuple[Any, ...]
"""For each input, what its trace takes for granted: a tensor's layout, unless that is contiguous, or a plain value."""


def _is_symbolic(value: Any) -> bool:
    if isinstance(value, torch.Tensor):
        return any(map(_is_symbolic, (*value.shape, *value.stride())))
    return isinstance(value, torch.SymInt) and not value.node.expr.is_number


@functools.cache
def _on_pytorchs_threads(count: int) -> Context:
    return Context(THREADS=count, OPENMP=1)


class _Input(NamedTuple):
    node: fx.Node
    varies: bool
    """Whether it is an integer that changes between calls, or a tensor whose sizes or strides do."""
    is_weight: bool
    is_in_a_shape: bool
    """Whether it is an integer that the shape of another input gives, so that it need not be passed."""


def _inputs(nodes: Sequence[fx.Node], weights: Container[fx.Node]) -> list[_Input]:
    fakes = [value_of(node) for node in nodes]
    in_shapes = {size.node.expr for fake in fakes for size in getattr(fake, "shape", ()) if _is_symbolic(size)}
    inputs = []
    for node, fake in zip(nodes, fakes):
        varies = _is_symbolic(fake)
        is_in_a_shape = isinstance(fake, torch.SymInt) and fake.node.expr in in_shapes
        inputs.append(_Input(node, varies, node in weights and not varies, is_in_a_shape))
    return inputs


class Region:
    def __init__(
        self, nodes: Sequence[fx.Node], inputs: Sequence[fx.Node], outputs: Sequence[fx.Node],
        weights: Container[fx.Node],
    ) -> None:  # fmt: skip
        self._nodes, self._inputs, self._outputs = nodes, _inputs(inputs, weights), outputs
        self._is_dynamic = any(each.varies for each in self._inputs)
        self._layouts = [ResultLayout.of(value_of(node)) for node in outputs]
        self._jitted: dict[Forms, Callable[..., Any]] = {}

    def __call__(self, given: Sequence[Any]) -> list[torch.Tensor]:
        forms: list[Any] = []
        arguments: list[Tensor] = []
        lent: list[torch.Tensor] = []  # The arguments only borrow this memory, some of which may be a new copy.
        device = Device.DEFAULT
        for value, (_, varies, is_weight, is_in_a_shape) in zip(given, self._inputs):
            form = None
            if isinstance(value, torch.Tensor):
                stored, form, numbers = lay_out(value, varies)
                lent.append(stored)
                arguments.append(weight_for(stored, device) if is_weight else shared(stored, device))
                arguments += map(carrier, numbers)
            elif isinstance(value, float):
                arguments.append(Tensor(value, "CPU", "float64"))
            elif not varies:
                form = value
            elif not is_in_a_shape:
                arguments.append(carrier(value))
            forms.append(form)
        key = tuple(forms)
        if (function := self._jitted.get(key)) is None:
            function = self._jitted[key] = jit(functools.partial(self._trace, key), dynamic=self._is_dynamic)
        try:
            with _on_pytorchs_threads(torch.get_num_threads()):
                results = function(*arguments)
        except OutOfRangeError as error:
            raise BadIndexError(*error.args) from None
        except linalg.LinAlgError as error:
            raise torch.linalg.LinAlgError(*error.args) from None
        return [layout.to_pytorch(result) for layout, result in zip(self._layouts, results)]

    def _trace(self, forms: Forms, *arguments: Tensor) -> list[Tensor]:
        values = interpret(self._nodes, self._input_values(forms, iter(arguments)))
        return [layout.stored(values[node]) for layout, node in zip(self._layouts, self._outputs)]

    def _input_values(self, forms: Forms, arguments: Iterator[Tensor]) -> dict[fx.Node, Any]:
        """The inverse of what `__call__` does to the inputs, inside the trace."""
        values: dict[fx.Node, Any] = {}
        sizes: dict[Any, Any] = {}

        def equate(size: Any, expected: Any) -> None:
            """Comparing a size with PyTorch's tells the trace which sizes are constant, and which are one size."""
            wanted = sizes.setdefault(expected.node.expr, size) if _is_symbolic(expected) else int(expected)
            assert size == wanted, f"PyTorch traced a size of {wanted}, and passed {size}"

        for form, (node, varies, _, is_in_a_shape) in zip(forms, self._inputs):
            if isinstance(fake := value_of(node), torch.Tensor):
                stored = next(arguments)
                values[node] = form.view(stored, arguments) if isinstance(form, Layout) else stored
                for size, expected in zip(values[node].shape, fake.shape):
                    equate(size, expected)
            elif isinstance(fake, float | torch.SymFloat):
                values[node] = next(arguments)
            elif not varies:
                values[node] = form
            elif not is_in_a_shape:
                values[node] = integer_in(next(arguments))
        return values | {each.node: sizes[value_of(each.node).node.expr] for each in self._inputs if each.is_in_a_shape}
