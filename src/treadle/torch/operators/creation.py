"""Operators that make a tensor from numbers. An empty one is zeros, which cost nothing unless they are read."""

import math
from collections.abc import Callable

from treadle import Tensor, dtypes
from treadle.torch import seeds  # noqa: F401 (it defines Treadle's own operators)
from treadle.torch.operators.bessel import bessel_i
from treadle.torch.registry import Result, Scalar, Size, Sizes, operator


@operator("full", takes_changing_floats=True)
def full(size: Sizes, value: Scalar, *, result: Result) -> Tensor:
    return result.full(size, value)


@operator("full_like", "fill.Scalar", "fill.Tensor", takes_changing_floats=True)
def full_like(x: Tensor, value: Scalar, *, result: Result) -> Tensor:
    return result.full(x.shape, value)


@operator("scalar_tensor", takes_changing_floats=True)
def scalar_tensor(value: Scalar, *, result: Result) -> Tensor:
    return result.full((), value)


@operator("empty.memory_format", "empty_strided", "empty_permuted", "_efficientzerotensor")
def empty(size: Sizes, *_: object, result: Result) -> Tensor:
    return result.full(size, 0)


@operator("empty_like")
def empty_like(x: Tensor, *, result: Result) -> Tensor:
    return result.full(x.shape, 0)


@operator("new_empty_strided")
def new_empty_strided(_: Tensor, size: Sizes, strides: Sizes, *, result: Result) -> Tensor:
    return result.full(size, 0)


@operator("arange", "arange.start", "arange.start_step")
def arange(start: Scalar, end: Scalar = None, step: Scalar = 1, *, result: Result) -> Tensor:
    if result.dtype.is_integer:
        start, end, step = (int(each) if isinstance(each, float) else each for each in (start, end, step))
    return Tensor.arange(start, end, step, result.dtype, result.device)


@operator("resize", when=lambda x, size, memory_format=None: x.is_contiguous() and memory_format is None)
def resize(x: Tensor, size: Sizes) -> Tensor:
    return x.flatten().pad((0, math.prod(size) - x.numel())).reshape(tuple(size))


def _register_window(name: str, height: Callable[..., Tensor]) -> None:
    """`height` is a function of the distance from the middle, as a share of half the width."""

    @operator(f"{name}_window.*")
    def window(length: Size, periodic: bool = True, *options: float, result: Result) -> Tensor:
        if length == 1:
            return result.full([1], 1)
        steps = Tensor.arange(length, device=result.device).double()
        return height((2 * steps / (length if periodic else length - 1) - 1).abs(), *options)


_register_window("bartlett", lambda x: 1 - x)
_register_window("hamming", lambda x, alpha=0.54, beta=0.46: alpha + beta * (math.pi * x).cos())
_register_window("blackman", lambda x: 0.42 + 0.5 * (math.pi * x).cos() + 0.08 * (2 * math.pi * x).cos())
_register_window("kaiser", lambda x, beta=12.0: bessel_i(0, beta * (1 - x * x).sqrt()) / bessel_i(0, x.full_like(beta)))


@operator("prims::iota")
def iota(length: Size, *, start: Size, step: Size, requires_grad: bool, result: Result) -> Tensor:
    return Tensor.arange(length, dtype=dtypes.int64, device=result.device).mul(step).add(start)


@operator("treadle::uniform")
def uniform(seed: Tensor, size: Sizes, *, result: Result) -> Tensor:
    return Tensor.rand(tuple(size), dtype=result.dtype, seed=seed)


@operator("treadle::normal")
def normal(seed: Tensor, size: Sizes, *, result: Result) -> Tensor:
    return Tensor.randn(tuple(size), dtype=result.dtype, seed=seed)
