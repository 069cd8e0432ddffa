"""Internal: PyTorch's random operators, written with uniform and normal values from a seed."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._ops import OpOverload

from treadle.torch import seeds
from treadle.torch.registry import Function, overloads
from treadle.torch.types import DEVICE_TYPES, DTYPES

RANDOM: dict[OpOverload, Callable[..., Any]] = {}
MOST_INTEGERS = 2**40
"""`randint` scales a float64, whose 53 bits leave no bias that shows below this many integers."""


def _random(*names: str) -> Callable[[Function], Function]:
    """Leaves to PyTorch a call with a generator of its own, or with a device or a dtype that Treadle lacks."""

    def register(function: Function) -> Function:
        @functools.wraps(function)
        def decomposition(*args: Any, generator: Any = None, **options: Any) -> Any:
            like = next((each for each in args if isinstance(each, torch.Tensor)), None)
            device = options.get("device") or (torch.device("cpu") if like is None else like.device)
            dtype = options.get("dtype") or (torch.get_default_dtype() if like is None else like.dtype)
            if generator is not None or device.type not in DEVICE_TYPES or dtype not in DTYPES or dtype.is_complex:
                return NotImplemented
            return function(*args, **options)

        RANDOM.update({overload: decomposition for name in names for overload in overloads(name)})
        return function

    return register


def _wide(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype is torch.float64 else torch.float32


def _fractions(like: torch.Tensor) -> torch.Tensor:
    return seeds.uniform(like.shape, _wide(like.dtype), like.device)


def _normals(like: torch.Tensor) -> torch.Tensor:
    return seeds.normal(like.shape, _wide(like.dtype), like.device)


def _shaped_like(like: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    """`values`, with the dtype and the strides of `empty_like(like)`."""
    result: torch.Tensor = torch.ops.aten.copy(torch.empty_like(like), values)
    return result


def _like_a_tensor(sample: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    def sample_like(x: torch.Tensor, *bounds: Any, **options: Any) -> torch.Tensor:
        like = torch.empty_like(x, **options)
        return _shaped_like(like, sample(*bounds, like.shape, dtype=like.dtype, device=like.device))

    return sample_like


@_random("rand", "rand.generator")
def rand(size: Sequence[int], **options: Any) -> torch.Tensor:
    like = torch.empty(size, **options)
    return seeds.uniform(size, like.dtype, like.device)


@_random("randn", "randn.generator")
def randn(size: Sequence[int], **options: Any) -> torch.Tensor:
    like = torch.empty(size, **options)
    return seeds.normal(size, like.dtype, like.device)


@_random("randint", "randint.low")
def randint(*arguments: Any, dtype: torch.dtype | None = None, **options: Any) -> Any:
    *bounds, size = arguments
    low, high = bounds if len(bounds) == 2 else (0, *bounds)
    if seeds.is_drawing_a_seed(arguments) or not 0 < high - low <= MOST_INTEGERS:
        return NotImplemented
    steps = rand(size, dtype=torch.float64, **options) * (high - low)
    return (steps.long() + low).to(dtype or torch.int64)


_random("rand_like")(_like_a_tensor(torch.rand))
_random("randn_like")(_like_a_tensor(torch.randn))
_random("randint_like", "randint_like.low_dtype")(_like_a_tensor(torch.randint))


@_random("randperm")
def randperm(n: int, *, dtype: torch.dtype | None = None, **options: Any) -> torch.Tensor:
    return rand([n], dtype=torch.float64, **options).argsort().to(dtype or torch.int64)


@_random("uniform")
def uniform(x: torch.Tensor, low: float = 0.0, high: float = 1.0) -> torch.Tensor:
    return _shaped_like(x, seeds.uniform(x.shape, x.dtype, x.device) * (high - low) + low)


@_random("normal_functional")
def normal_like(x: torch.Tensor, mean: float = 0.0, std: float = 1.0) -> torch.Tensor:
    return _shaped_like(x, _normals(x) * std + mean)


@_random("normal.Tensor_float", "normal.float_Tensor", "normal.Tensor_Tensor")
def normal(mean: Any, std: Any = 1.0) -> torch.Tensor:
    if isinstance(std, torch.Tensor):
        torch._assert_async(torch.all(std >= 0), "normal expects all elements of std >= 0.0")
    like = mean + std
    return (_normals(like) * std + mean).to(like.dtype).contiguous()


@_random("normal.float_float")
def normal_of_size(mean: float, std: float, size: Sequence[int], **options: Any) -> torch.Tensor:
    return randn(size, **options) * std + mean


@_random("log_normal")
def log_normal(x: torch.Tensor, mean: float = 1.0, std: float = 2.0) -> torch.Tensor:
    return _shaped_like(x, (_normals(x) * std + mean).exp())


def _exponentials(like: torch.Tensor) -> torch.Tensor:
    """As in PyTorch, no value is zero, since samplers divide by them."""
    fractions = _fractions(like)
    return -(1 - fractions.clamp_min(torch.finfo(fractions.dtype).eps / 2)).log()


@_random("exponential")
def exponential(x: torch.Tensor, rate: float = 1.0) -> torch.Tensor:
    return _shaped_like(x, _exponentials(x) / rate)


@_random("geometric")
def geometric(x: torch.Tensor, p: float) -> torch.Tensor:
    return _shaped_like(x, (_exponentials(x) / -math.log1p(-p)).ceil())


@_random("cauchy")
def cauchy(x: torch.Tensor, median: float = 0.0, sigma: float = 1.0) -> torch.Tensor:
    return _shaped_like(x, (math.pi * (_fractions(x) - 0.5)).tan() * sigma + median)


@_random("bernoulli", "bernoulli.p", "bernoulli.Tensor")
def bernoulli(x: torch.Tensor, p: Any = None) -> torch.Tensor:
    chances = x if p is None else p
    if isinstance(chances, torch.Tensor):
        torch._assert_async(torch.all((chances >= 0) & (chances <= 1)), "bernoulli expects chances from 0 to 1")
    return _shaped_like(x, _fractions(x) < chances)


@_random("native_dropout")
def native_dropout(x: torch.Tensor, p: float, train: bool | None) -> tuple[torch.Tensor, torch.Tensor]:
    if train is False or p == 0:
        return x.clone(), torch.ones_like(x, dtype=torch.bool)
    is_kept = _shaped_like(torch.empty_like(x, dtype=torch.bool), _fractions(x) >= p)
    return x * is_kept * (1 / (1 - p) if p < 1 else 0.0), is_kept


@_random("rrelu_with_noise_functional")
def random_leaky_relu(
    x: torch.Tensor, noise: torch.Tensor, lower: float = 1 / 8, upper: float = 1 / 3, training: bool = False
) -> tuple[torch.Tensor, torch.Tensor]:
    if not training:
        return torch.ops.aten.leaky_relu(x, (lower + upper) / 2), noise.clone()
    slopes = torch.where(x <= 0, uniform(x, lower, upper), 1)
    return x * slopes, slopes


@_random("multinomial")
def multinomial(weights: torch.Tensor, count: int, replacement: bool = False) -> torch.Tensor:
    is_valid = torch.all((weights >= 0) & weights.isfinite()) & torch.all(weights.sum(-1) > 0)
    torch._assert_async(is_valid, "multinomial expects finite weights of 0 or more, with a positive sum")
    if not replacement or count == 1:
        # Among exponential variables, each is the least with a chance in proportion to its rate.
        return (weights / _exponentials(weights)).topk(count).indices
    totals = weights.double().cumsum(-1)
    draws = seeds.uniform([*weights.shape[:-1], count], torch.float64, weights.device)
    return torch.searchsorted(totals, draws * totals[..., -1:], right=True)
