"""A call of a custom kernel in a graph, and its gradient."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol

from treadle.ir.dimensions import hints_in
from treadle.ir.dtype import DType
from treadle.ir.index import Affine, Shape
from treadle.ir.node import Type, type_text
from treadle.kernel.ir.stages import Kernel
from treadle.lazy.value import Value, all_results
from treadle.support.caching import cached_property
from treadle.support.errors import GradientError
from treadle.tensor.arguments import spread
from treadle.tensor.base import TensorBase
from treadle.tensor.operands import has_type_of, resized
from treadle.tensor.size import Size, shown
from treadle.tensor.tensor import Tensor


class TensorArgument(NamedTuple):
    """What stands for a tensor in a signature."""

    shape: Shape
    dtype: DType


@dataclass(frozen=True)
class _SizeArgument:
    """What stands for a run-time integer in a definition's arguments: its number among the call's."""

    number: int


def with_sizes(argument: Any, change: Callable[[Any], Any] = lambda size: size) -> Any:
    """`argument`, with `change` applied to each run-time integer in it or in its plain tuples."""
    if type(argument) is tuple:
        return tuple(with_sizes(each, change) for each in argument)
    if isinstance(argument, Size):
        argument = argument._size
    return change(argument) if isinstance(argument, Affine | _SizeArgument) else argument


class _Owner(Protocol):
    """The `CustomKernel`, which may be given its gradient after it has been called."""

    _backward: Callable[..., Any] | None


@dataclass(frozen=True)
class Definition:
    """The part of a call that is the same at all sizes."""

    owner: _Owner
    kernel: Kernel
    continued: tuple[int, ...]
    """The results that start as zeros. Each continues the memory of a further source, which holds those zeros."""
    returns_tuple: bool
    arguments: tuple[Any, ...] = ()
    """What the gradient is called with. The class `TensorArgument` marks each tensor's place."""
    options: tuple[tuple[str, Any], ...] = ()

    @cached_property
    def _hash(self) -> int:
        return hash(self.kernel)

    def __hash__(self) -> int:
        return self._hash


class CustomCall(NamedTuple):
    """The `arg` of a call. Its run-time sizes lie in tuples, where recording and narrowing a graph rename them."""

    definition: Definition
    sizes: Shape
    """What each of the kernel's variables stands for."""
    types: tuple[Type, ...]
    given: Shape
    """The run-time integers among the arguments."""

    @staticmethod
    def of(
        definition: Definition, sizes: Shape, types: tuple[Type, ...], arguments: Sequence[Any],
        options: Mapping[str, Any],
    ) -> CustomCall:  # fmt: skip
        given: list[Affine] = []

        def numbered(size: Affine) -> _SizeArgument:
            given.append(size)
            return _SizeArgument(len(given) - 1)

        plain = tuple(TensorArgument if isinstance(each, TensorArgument) else each for each in arguments)
        positional, named = with_sizes((plain, tuple(options.items())), numbered)
        return CustomCall(replace(definition, arguments=positional, options=named), sizes, types, tuple(given))

    @property
    def kernel(self) -> Kernel:
        return self.definition.kernel

    @property
    def continued(self) -> tuple[int, ...]:
        return self.definition.continued

    def __repr__(self) -> str:
        return self.kernel.title

    def results(self, values: Sequence[Value]) -> Any:
        return tuple(map(Tensor._of, values)) if self.definition.returns_tuple else Tensor._of(values[0])

    def _arguments(self, call: Value) -> tuple[list[Any], dict[str, Any]]:
        """The positional and the named arguments of the user's call."""
        stored = (self.definition.arguments, self.definition.options)
        positional, named = with_sizes(stored, lambda size: shown(self.given[size.number]))
        sources = iter(call.sources)
        return [Tensor._of(next(sources)) if each is TensorArgument else each for each in positional], dict(named)

    def adjoint(self, call: Value, gradients: Sequence[Value | None]) -> list[Value | None]:
        name, backward = self.kernel.title, self.definition.owner._backward
        if backward is None:
            raise GradientError(f"the custom kernel {name} has no gradient. Give it one with @{name}.gradient.")
        outputs = all_results(call)
        seeds = [gradient or output.filled(0) for gradient, output in zip(gradients, outputs)]
        arguments, options = self._arguments(call)
        found = spread((backward(self.results(seeds), self.results(outputs), *arguments, **options),))
        inputs = call.sources[: len(call.sources) - len(self.continued)]
        if len(found) != len(inputs) or not all(map(_is_gradient_of, found, inputs)):
            expected = ", ".join(type_text(value.dtype, hints_in(value.shape)) for value in inputs)
            raise GradientError(f"the gradient of {name} must give None or a tensor for {expected}, got {found}.")
        parts = (None if each is None else resized(each._value, value.shape) for each, value in zip(found, inputs))
        return [*parts, *[None] * len(self.continued)]


def _is_gradient_of(found: Any, value: Value) -> bool:
    return has_type_of(found._value, value) if isinstance(found, TensorBase) else found is None
