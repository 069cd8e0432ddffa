"""Internal: the `_foreach` operators, as their plain ones on each tensor of a list. Optimisers are made of these."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch._ops import OpOverload

from treadle.torch.registry import overloads

_SAME_NAME = (
    "abs", "acos", "add", "asin", "atan", "ceil", "clamp_max", "clamp_min", "clone", "cos", "cosh", "div", "erf",
    "erfc", "exp", "expm1", "floor", "frac", "lerp", "lgamma", "log", "log10", "log1p", "log2", "max", "mm", "mul",
    "neg", "pow", "reciprocal", "round", "rsqrt", "sigmoid", "sign", "sin", "sinh", "sqrt", "sub", "tan", "tanh",
    "trunc",
)  # fmt: skip


def _power_sum(x: torch.Tensor, p: float = 2, dtype: torch.dtype | None = None) -> torch.Tensor:
    return (x.to(dtype or x.dtype).abs() ** p).sum()


_PLAIN: dict[str, Callable[..., Any]] = {
    **{name: getattr(torch, name) for name in _SAME_NAME},
    "addcdiv": lambda x, a, b, value=1: torch.addcdiv(x, a, b, value=value),
    "addcmul": lambda x, a, b, value=1: torch.addcmul(x, a, b, value=value),
    "copy": torch.ops.aten.copy.default,
    "maximum": torch.clamp_min,
    "minimum": torch.clamp_max,
    "norm": lambda x, p=2, dtype=None: torch.linalg.vector_norm(x, p, dtype=dtype),
    "powsum": _power_sum,
    "zero": torch.zeros_like,
}


def _on_each(plain: Callable[..., Any], *arguments: Any, **options: Any) -> list[torch.Tensor]:
    """An argument that is no list serves every call."""
    count = next(len(each) for each in arguments if isinstance(each, list | tuple))
    columns = [each if isinstance(each, list | tuple) else [each] * count for each in arguments]
    return [plain(*row, **options) for row in zip(*columns, strict=True)]


def _with_packed_factors(combine: Callable[..., Any], *arguments: Any) -> list[torch.Tensor]:
    """`addcmul` or `addcdiv`, whose last argument is a vector with a factor for each tensor."""
    *lists, factors = arguments
    return _on_each(lambda x, a, b, factor: x + combine(factor * a, b), *lists, factors.unbind())


ON_LISTS: dict[OpOverload, Callable[..., Any]] = {
    overload: functools.partial(_on_each, plain)
    for name, plain in _PLAIN.items()
    if hasattr(torch.ops.aten, f"_foreach_{name}")  # Some are recent.
    for overload in overloads(f"_foreach_{name}.*")
}
ON_LISTS[torch.ops.aten._foreach_addcmul.Tensor] = functools.partial(_with_packed_factors, torch.mul)
ON_LISTS[torch.ops.aten._foreach_addcdiv.Tensor] = functools.partial(_with_packed_factors, torch.div)
