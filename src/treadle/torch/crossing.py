"""Internal: tensors pass between PyTorch and Treadle without a copy.

Treadle's stored tensors are dense. So one with other strides crosses as its memory, and becomes a view of that inside
the trace, where the view is only index arithmetic.
"""

import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Self

import torch
from torch.fx.experimental.symbolic_shapes import optimization_hint
from torch.utils.dlpack import to_dlpack

from treadle import Tensor, from_dlpack
from treadle.torch.borrowing import recently_borrowed
from treadle.torch.registry import Size, Sizes


def shared(tensor: torch.Tensor, device: str) -> Tensor:
    """The memory of a contiguous tensor, for a call that it outlives. `device` is Treadle's default."""
    if tensor.is_cuda:  # The protocol orders the caller's stream before Treadle's.
        return from_dlpack(tensor.detach())
    if (address := tensor.const_data_ptr()) % tensor.itemsize or not address:
        return from_dlpack(to_dlpack(tensor))  # Treadle copies memory that is not aligned, and a copy would go stale.
    return recently_borrowed(tensor, address, device)


@functools.lru_cache(1024)
def carrier(number: int) -> Tensor:
    """An empty tensor whose shape holds `number`, so that a dynamic trace sees it as a size."""
    return Tensor.empty(max(number, 0), max(-number, 0), device="CPU").realize()


def integer_in(carried: Tensor) -> Size:
    return carried.shape[0] - carried.shape[1]


def _inverse(order: Sequence[int]) -> list[int]:
    return sorted(range(len(order)), key=order.__getitem__)


def span(sizes: Sizes, strides: Sizes) -> Size:
    """How many elements lie from the first to the last, both included."""
    return 1 + sum((size - 1) * stride for size, stride in zip(sizes, strides))


def _strided(memory: Tensor, sizes: Sizes, strides: Sizes) -> Tensor:
    """`as_strided` for a vector that is exactly as long as the view's span. The strides are positive, and descend."""
    view = memory
    for axis, (size, stride) in enumerate(zip(sizes, strides)):
        inner = span(sizes[axis + 1 :], strides[axis + 1 :])
        if stride >= inner:
            # The last step is cut short where the memory ends. What is padded here is never read.
            whole = view.pad((0, size * stride - view.shape[-1]))
            view = whole.unflatten(-1, (size, stride))[..., :inner]
        else:
            view = view.unfold(-1, inner, stride)
    return view.squeeze(-1)


class Layout(NamedTuple):
    """How an input that is not contiguous lies in memory. It crosses as a contiguous tensor, the stored one."""

    order: tuple[int, ...]
    """The axes that take steps in memory, by descending stride, and then those that are broadcast."""
    stepping: int
    """How many axes take steps."""
    is_dense: bool
    """Whether those axes leave no gaps and do not overlap, so that the stored tensor has their sizes."""
    numbers: tuple[int | None, ...]
    """The sizes that the stored tensor does not give, and then the strides unless it is dense.

    None stands for a number that varies, which each call passes in a `carrier`.
    """

    def view(self, stored: Tensor, carriers: Iterator[Tensor]) -> Tensor:
        numbers = [integer_in(next(carriers)) if each is None else each for each in self.numbers]
        if self.is_dense:
            repeats = numbers
        else:
            rank = len(self.order)
            repeats = numbers[self.stepping : rank]
            stored = _strided(stored, numbers[: self.stepping], numbers[rank:])
        repeated = stored.reshape((*stored.shape, *[1] * len(repeats))).expand((*stored.shape, *repeats))
        return repeated.permute(_inverse(self.order))


class _Analysis(NamedTuple):
    layout: Layout
    carried: tuple[int, ...]
    """The numbers that the layout leaves open."""
    stored_shape: tuple[int, ...]
    stored_strides: tuple[int, ...]


@functools.lru_cache(4096)
def _analysed(shape: tuple[int, ...], strides: tuple[int, ...], varies: bool) -> _Analysis:
    axes = range(len(shape))
    stepping = sorted((axis for axis in axes if shape[axis] > 1 and strides[axis]), key=lambda axis: -strides[axis])
    others = [axis for axis in axes if axis not in stepping]
    sizes, steps = tuple(shape[axis] for axis in stepping), tuple(strides[axis] for axis in stepping)
    is_dense = all(step == span(sizes[at + 1 :], steps[at + 1 :]) for at, step in enumerate(steps))
    numbers = tuple(shape[axis] for axis in others)
    if not is_dense:
        numbers = (*sizes, *numbers, *steps)
        sizes, steps = (span(sizes, steps),), (1,)
    layout = Layout((*stepping, *others), len(stepping), is_dense, (None,) * len(numbers) if varies else numbers)
    return _Analysis(layout, numbers if varies else (), sizes, steps)


def lay_out(tensor: torch.Tensor, varies: bool) -> tuple[torch.Tensor, Layout | None, tuple[int, ...]]:
    """A contiguous tensor over the same memory, how `tensor` views it, and the numbers that the layout leaves open."""
    if tensor.is_neg() or tensor.is_conj():  # Its memory does not hold its values.
        tensor = tensor.clone()
    if tensor.is_contiguous():
        return tensor, None, ()
    layout, numbers, shape, strides = _analysed(tensor.shape, tensor.stride(), varies)
    return tensor.as_strided(shape, strides), layout, numbers


class ResultLayout(NamedTuple):
    """How a result is to lie in memory."""

    order: tuple[int, ...] | None
    """Its axes by descending stride, unless that is their own order."""
    strides: tuple[int, ...] | None
    """Its strides, if they are constants and not those that the order gives."""

    @classmethod
    def of(cls, fake: torch.Tensor) -> Self:
        shape, strides = [*map(optimization_hint, fake.shape)], [*map(optimization_hint, fake.stride())]
        order = tuple(sorted(range(fake.ndim), key=lambda axis: (-strides[axis], shape[axis] == 1)))
        dense = torch.empty_permuted(shape, order, device="meta").stride() if fake.ndim else ()
        is_static = all(type(each) is int for each in (*fake.shape, *fake.stride()))
        return cls(
            None if order == tuple(range(fake.ndim)) else order,
            fake.stride() if is_static and tuple(strides) != dense else None,
        )

    def stored(self, value: Tensor) -> Tensor:
        return value if self.order is None else value.permute(self.order)

    def to_pytorch(self, stored: Tensor) -> torch.Tensor:
        tensor: Any = torch.from_dlpack(stored if str(stored.device).startswith("CUDA") else stored.__dlpack__())
        if self.order is not None:
            tensor = tensor.permute(_inverse(self.order))
        if self.strides is not None:
            tensor = _with_strides(tensor, self.strides)
        return tensor.detach() if self.order or self.strides else tensor  # PyTorch must not take it for a view.


def _with_strides(tensor: torch.Tensor, strides: tuple[int, ...]) -> torch.Tensor:
    if not tensor.numel() or all(a == b or size == 1 for a, b, size in zip(tensor.stride(), strides, tensor.shape)):
        return tensor.as_strided(tensor.shape, strides)
    # An operator that keeps its input's gaps or repeats has asked for them.
    spread = tensor.new_empty_strided(tensor.shape, strides)
    once = tuple(slice(None) if stride else slice(1) for stride in strides)
    spread[once] = tensor[once]
    return spread
