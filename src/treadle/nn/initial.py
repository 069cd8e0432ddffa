"""Internal: what the layers share."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, TypeVar, cast

import numpy as np

from treadle import ArgumentError, DTypeError, Tensor

Method = TypeVar("Method", bound=Callable[..., object])

_is_skipping = ContextVar("skip_init", default=False)


@contextlib.contextmanager
def skip_init() -> Iterator[None]:
    """Layers made in this context draw no random numbers and take no memory: they are zeros, to be loaded later."""
    token = _is_skipping.set(True)
    try:
        yield
    finally:
        _is_skipping.reset(token)


def require_tensor(layer: object, value: object) -> None:
    if not isinstance(value, Tensor):
        raise DTypeError(f"{type(layer).__name__} needs a Tensor, got {type(value).__name__}. Wrap it in Tensor().")


def require_probability(layer: object, dropout: float) -> None:
    if not 0 <= dropout <= 1:
        raise ArgumentError(f"{type(layer).__name__} needs a dropout from 0 to 1, got {dropout}.")


def as_sizes(sizes: Any, count: int) -> tuple[int, ...]:
    """Several sizes as they are, or a single one `count` times."""
    return tuple(sizes) if np.ndim(sizes) else (sizes,) * count


def parameter(initial: Callable[..., Tensor], *shape: int) -> Tensor:
    return Tensor.zeros(*shape) if _is_skipping.get() else initial(*shape)


def uniform_parameter(fan_in: int, *shape: int) -> Tensor:
    """PyTorch's usual start: uniform within one over the square root of `fan_in`, either side of 0."""
    bound = fan_in**-0.5 if fan_in > 0 else 0.0
    return parameter(functools.partial(Tensor.uniform, low=-bound, high=bound), *shape)


def also_spelled(**names: str) -> Callable[[Method], Method]:
    """Lets a method take each keyword of `names` in place of the one that it maps to."""

    def decorate(method: Method) -> Method:
        @functools.wraps(method)
        def call(*args: object, **options: object) -> object:
            renamed = {names[name]: options.pop(name) for name in names if name in options}
            return method(*args, **options, **renamed)

        return cast(Method, call)

    return decorate
