"""Internal: a part of a graph as one jitted function, with PyTorch's tensors going in and coming out."""

import functools
from collections.abc import Callable, Container, Iterator, Sequence
from typing import Any

import torch
from torch import fx

from treadle import Context, Device, OutOfRangeError, Tensor, jit, linalg
from treadle.torch.crossing import Layout, Placement, carrier, integer_in, lay_out, shared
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


class Region:
    def __init__(
        self, nodes: Sequence[fx.Node], inputs: Sequence[fx.Node], outputs: Sequence[fx.Node],
        weights: Container[fx.Node],
    ) -> None:  # fmt: skip
        self._nodes, self._inputs, self._outputs = nodes, inputs, outputs
        fakes = [value_of(node) for node in inputs]
        self._is_dynamic = any(map(_is_symbolic, fakes))
        shown = {size.node.expr for fake in fakes for size in getattr(fake, "shape", ()) if _is_symbolic(size)}
        self._is_shown = [isinstance(fake, torch.SymInt) and fake.node.expr in shown for fake in fakes]
        """Whether an input is an integer that the shape of another input gives."""
        self._is_weight = [node in weights and not _is_symbolic(fake) for node, fake in zip(inputs, fakes)]
        self._varies = [*map(_is_symbolic, fakes)]
        self._placements = [Placement.of(value_of(node)) for node in outputs]
        self._jitted: dict[Forms, Callable[..., Any]] = {}

    def __call__(self, given: Sequence[Any]) -> list[torch.Tensor]:
        forms: list[Any] = []
        arguments: list[Tensor] = []
        lent: list[torch.Tensor] = []  # The arguments only borrow this memory, some of which may be a new copy.
        device = Device.DEFAULT
        for value, is_weight, is_shown, varies in zip(given, self._is_weight, self._is_shown, self._varies):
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
            elif not is_shown:
                arguments.append(carrier(value))
            forms.append(form)
        if (function := self._jitted.get(key := tuple(forms))) is None:
            function = self._jitted[key] = jit(functools.partial(self._trace, key), dynamic=self._is_dynamic)
        try:
            with _on_pytorchs_threads(torch.get_num_threads()):
                results = function(*arguments)
        except OutOfRangeError as error:
            raise BadIndexError(*error.args) from None
        except linalg.LinAlgError as error:
            raise torch.linalg.LinAlgError(*error.args) from None
        return [placement.to_pytorch(result) for placement, result in zip(self._placements, results)]

    def _trace(self, forms: Forms, *arguments: Tensor) -> list[Tensor]:
        values = interpret(self._nodes, self._input_values(forms, iter(arguments)))
        return [placement.stored(values[node]) for placement, node in zip(self._placements, self._outputs)]

    def _input_values(self, forms: Forms, arguments: Iterator[Tensor]) -> dict[fx.Node, Any]:
        values: dict[fx.Node, Any] = {}
        sizes: dict[Any, Any] = {}

        def equate(size: Any, expected: int | torch.SymInt) -> None:
            """Comparing them tells the trace which sizes are constant, and which are one size."""
            wanted = sizes.setdefault(expected.node.expr, size) if _is_symbolic(expected) else int(expected)  # type: ignore[union-attr]
            assert size == wanted, f"PyTorch traced a size of {wanted}, and passed {size}"

        for node, form, is_shown, varies in zip(self._inputs, forms, self._is_shown, self._varies):
            if isinstance(fake := value_of(node), torch.Tensor):
                stored = next(arguments)
                values[node] = form.view(stored, arguments) if isinstance(form, Layout) else stored
                for size, expected in zip(values[node].shape, fake.shape):
                    equate(size, expected)
            elif isinstance(fake, float | torch.SymFloat):
                values[node] = next(arguments)
            elif not varies:
                values[node] = form
            elif not is_shown:
                values[node] = integer_in(next(arguments))
        shown = (node for node, is_shown in zip(self._inputs, self._is_shown) if is_shown)
        return values | {node: sizes[value_of(node).node.expr] for node in shown}
