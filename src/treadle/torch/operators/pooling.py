"""Pooling over the last two or three axes. PyTorch pools one axis as two."""

import math

from treadle import Tensor
from treadle.torch.operators.adjoints import pulled_back
from treadle.torch.operators.operands import widened
from treadle.torch.registry import Sizes, operator


def _for_each(rank: int, sizes: Sizes | int) -> tuple[int, ...]:
    given = [sizes] if isinstance(sizes, int) else [int(each) for each in sizes]
    return tuple(given * rank if len(given) == 1 else given)


def _register(rank: int) -> None:
    @operator(f"avg_pool{rank}d")
    def average_pool(
        x: Tensor, window: Sizes, stride: Sizes = (), padding: Sizes = (0,), ceil_mode: bool = False,
        count_include_pad: bool = True, divisor: int | None = None,
    ) -> Tensor:  # fmt: skip
        window, stride, padding = (_for_each(rank, each) for each in (window, stride or window, padding))

        def means(x: Tensor) -> Tensor:
            return x.avg_pool2d(window, stride, 1, padding, ceil_mode, count_include_pad)

        if divisor is None:
            return means(widened(x))
        # With enough zeros around, every window is whole, so its mean gives its sum.
        padded = widened(x).pad(
            [each for at in reversed(range(rank)) for each in (padding[at], padding[at] + stride[at])]
        )
        kept = tuple(slice(size) for size in means(x).shape[-rank:])
        return padded.avg_pool2d(window, stride)[(..., *kept)] * (math.prod(window) / divisor)

    @operator(f"avg_pool{rank}d_backward")
    def average_pool_backward(gradient: Tensor, x: Tensor, *options: object) -> Tensor:
        return pulled_back(lambda x: average_pool(x, *options), x, gradient)  # type: ignore[arg-type]

    @operator(f"max_pool{rank}d_with_indices")
    def max_pool(
        x: Tensor, window: Sizes, stride: Sizes = (), padding: Sizes = (0,), dilation: Sizes = (1,),
        ceil_mode: bool = False,
    ) -> tuple[Tensor, Tensor]:  # fmt: skip
        window, stride, dilation, padding = (
            _for_each(rank, each) for each in (window, stride or window, dilation, padding)
        )
        return x.max_pool2d(window, stride, dilation, padding, ceil_mode, return_indices=True)

    @operator(f"max_pool{rank}d_with_indices_backward", f"adaptive_max_pool{rank}d_backward")
    def max_pool_backward(gradient: Tensor, x: Tensor, *options: Tensor) -> Tensor:
        indices = options[-1].flatten(-rank)
        return x.zeros_like().flatten(-rank).scatter(-1, indices, gradient.flatten(-rank), "add").reshape(x.shape)


_register(2)
_register(3)
