"""Sampling at a grid, and resizing with antialiasing. PyTorch writes its other kinds of resizing as indexing."""

import math
from collections.abc import Callable, Sequence

from treadle import Tensor
from treadle.torch.operators.adjoints import pulled_back
from treadle.torch.operators.operands import widened
from treadle.torch.operators.views import along
from treadle.torch.registry import Sizes, operator

MODES, PADDING_MODES = ("bilinear", "nearest", "bicubic"), ("zeros", "border", "reflection")
"""By PyTorch's numbers for them."""


@operator("grid_sampler_2d", "grid_sampler_3d")
def grid_sample(x: Tensor, grid: Tensor, mode: int, padding_mode: int, align_corners: bool) -> Tensor:
    return x.grid_sample(grid, MODES[mode], PADDING_MODES[padding_mode], align_corners)


@operator("grid_sampler_2d_backward", "grid_sampler_3d_backward")
def grid_sample_backward(
    gradient: Tensor, x: Tensor, grid: Tensor, mode: int, padding_mode: int, align_corners: bool, _: Sequence[bool]
) -> tuple[Tensor, Tensor]:
    return (
        pulled_back(lambda x: grid_sample(x, grid, mode, padding_mode, align_corners), x, gradient),
        pulled_back(lambda grid: grid_sample(x, grid, mode, padding_mode, align_corners), grid, gradient),
    )


def _cubic(distance: Tensor) -> Tensor:
    """Keys's kernel, with the coefficient -1/2."""
    near = (1.5 * distance - 2.5) * distance * distance + 1
    return (distance < 1).where(near, -0.5 * (((distance - 5) * distance + 8) * distance - 4))


def _lanczos(distance: Tensor) -> Tensor:
    angle = math.pi * distance
    return distance.bool().where(3 * angle.sin() * (angle / 3).sin() / (angle * angle), 1)


def _register_antialiased(name: str, radius: int, kernel: Callable[[Tensor], Tensor]) -> None:
    def resized(x: Tensor, axis: int, count: int, step: float) -> Tensor:
        size, stretch = x.shape[axis], max(step, 1)
        centres = (Tensor.arange(count, device=x.device).double().unsqueeze(1) + 0.5) * x.dtype.convert(step)
        first = (centres - radius * stretch + 0.5).floor()
        taps = first + Tensor.arange(math.ceil(2 * radius * stretch) + 1, device=x.device)
        distances = (taps + 0.5 - centres).abs() / stretch
        is_used = (distances < radius) & (taps >= 0) & (taps < size)
        weights, shape = is_used.where(kernel(distances), 0), (*taps.shape, *[1] * (x.ndim - 1 - axis))
        totals = weights.sum(1, keepdim=True)
        weights = (weights / totals.bool().where(totals, 1)).cast(x.dtype).reshape(shape).contiguous()
        values = x[along(x, axis, taps.long().clamp(0, size - 1))]
        return (is_used.reshape(shape).where(values, 0) * weights).sum(axis + 1)

    @operator(f"_upsample_{name}2d_aa", when=lambda x, *_: x.is_floating_point())
    def resize(
        x: Tensor, counts: Sizes, align_corners: bool, row_scale: float | None = None, column_scale: float | None = None
    ) -> Tensor:
        x = widened(x)
        for axis, scale in ((3, column_scale), (2, row_scale)):
            size, count = int(x.shape[axis]), int(counts[axis - 2])
            if size == count:
                continue
            if align_corners:
                step = (size - 1) / (count - 1) if count > 1 else 0
            else:
                step = 1 / scale if scale else size / count
            x = resized(x, axis, count, step)
        return x

    @operator(f"_upsample_{name}2d_aa_backward")
    def resize_backward(gradient: Tensor, counts: Sizes, sizes: Sizes, aligns: bool, *scales: float | None) -> Tensor:
        zeros = Tensor.zeros(tuple(sizes), dtype=gradient.dtype, device=gradient.device)
        return pulled_back(lambda x: resize(x, counts, aligns, *scales), zeros, gradient)


_register_antialiased("bilinear", 1, lambda distance: 1 - distance)
_register_antialiased("bicubic", 2, _cubic)
_register_antialiased("lanczos", 3, _lanczos)
