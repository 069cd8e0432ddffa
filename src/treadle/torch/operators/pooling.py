"""Pooling over the last two or three axes. PyTorch pools one axis as two."""

import math
from collections.abc import Sequence

from treadle import Tensor
from treadle.torch.operators.adjoints import pulled_back
from treadle.torch.operators.operands import widened
from treadle.torch.operators.views import along
from treadle.torch.registry import Size, Sizes, operator


def _for_each(rank: int, sizes: Sizes | int) -> tuple[int, ...]:
    given = [sizes] if isinstance(sizes, int) else [int(each) for each in sizes]
    return tuple(given * rank if len(given) == 1 else given)


def _adaptive_windows(x: Tensor, axis: int, count: Size) -> tuple[Tensor, Tensor]:
    """The positions in each of `count` windows, and which of those count. A shorter window repeats its last."""
    size, numbers = x.shape[axis], Tensor.arange(count, dtype="int64", device=x.device).unsqueeze(1)
    starts, ends = numbers * size // count, ((numbers + 1) * size + count - 1) // count
    if count == 0:
        longest: Size = 1
    elif size % count == 0:
        longest = size // count
    else:
        longest = size // count + 2  # A window may take a part of an element at each end.
    places = starts + Tensor.arange(longest, device=x.device)
    return places.minimum(ends - 1), places < ends


@operator("_adaptive_avg_pool2d", "_adaptive_avg_pool3d")
def adaptive_average_pool(x: Tensor, counts: Sizes) -> Tensor:
    x = widened(x)
    for axis, count in enumerate(counts, x.ndim - len(counts)):
        if count > 0 and x.shape[axis] % count == 0:
            x = x.unflatten(axis, (count, x.shape[axis] // count)).mean(axis + 1)
            continue
        places, is_inside = _adaptive_windows(x, axis, count)
        is_inside = is_inside.reshape((*places.shape, *[1] * (x.ndim - 1 - axis)))
        x = is_inside.where(x[along(x, axis, places)], 0).sum(axis + 1) / is_inside.sum(1)
    return x


def _peaks(x: Tensor, windows: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """Maxima and their positions. For each pooled axis, `windows` has positions as (..., window, tap)."""
    rank, places = len(windows), Tensor.zeros((), dtype="int64", device=x.device)
    for axis, positions in enumerate(windows):
        *leading, count, taps = positions.shape
        spread: list[Size] = [1] * (2 * rank)  # The axes of all windows come before those of all taps.
        spread[axis], spread[rank + axis] = count, taps
        places = places * x.shape[axis - rank] + positions.reshape((*leading, *spread))
    places = places.expand((*x.shape[:-rank], *places.shape[-2 * rank :])).flatten(-rank)
    values = x.flatten(-rank).gather(-1, places.flatten(-rank - 1)).reshape(places.shape)
    return values.max(-1), places.gather(-1, values.argmax(-1, keepdim=True)).squeeze(-1)


@operator("adaptive_max_pool2d", "adaptive_max_pool3d")
def adaptive_max_pool(x: Tensor, counts: Sizes) -> tuple[Tensor, Tensor]:
    return _peaks(x, [_adaptive_windows(x, axis, count)[0] for axis, count in enumerate(counts, -len(counts))])


# For 16-bit floats, PyTorch rounds each step of placing a window to 16 bits.
@operator("fractional_max_pool2d", "fractional_max_pool3d", when=lambda x, *_: x.itemsize > 2)
def fractional_max_pool(x: Tensor, window: Sizes, counts: Sizes, samples: Tensor) -> tuple[Tensor, Tensor]:
    rank, windows = len(counts), []
    samples = samples[0] if x.ndim == rank + 1 else samples
    for axis, (taps, count) in enumerate(zip(window, counts)):
        last, numbers = x.shape[axis - rank] - taps, Tensor.arange(count, device=x.device)
        phase = samples[..., 1 - axis if rank == 2 else axis, None]  # For images alone, the width's sample is first.
        step = Tensor.full((), last, samples.dtype, x.device) / max(count - 1, 1)
        starts = (numbers == count - 1).where(last, ((numbers + phase) * step).long() - (phase * step).long())
        windows.append(starts.unsqueeze(-1) + Tensor.arange(taps, device=x.device))
    return _peaks(x, windows)


def _register_pools(rank: int) -> None:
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
        margins = [(width, width + step) for width, step in zip(padding, stride)]
        padded = widened(x).pad([*[None] * (x.ndim - rank), *margins])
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

    @operator(
        f"max_pool{rank}d_with_indices_backward",
        *(f"{kind}_max_pool{rank}d_backward" for kind in ("adaptive", "fractional")),
    )
    def max_pool_backward(gradient: Tensor, x: Tensor, *options: Tensor) -> Tensor:
        indices = options[-1].flatten(-rank)  # In each of the three schemas, they come last.
        return x.zeros_like().flatten(-rank).scatter(-1, indices, gradient.flatten(-rank), "add").reshape(x.shape)

    @operator(f"_adaptive_avg_pool{rank}d_backward")
    def adaptive_average_pool_backward(gradient: Tensor, x: Tensor) -> Tensor:
        return pulled_back(lambda x: adaptive_average_pool(x, gradient.shape[-rank:]), x, gradient)


_register_pools(2)
_register_pools(3)
