"""What a tensor is tied to: the tensors that it is a view of, the gradient's graph, and other libraries."""

from collections.abc import Hashable

from treadle.tensor.base import TensorBase


class Ties(TensorBase):
    __slots__ = ()

    @property
    def ancestry(self) -> tuple[Hashable, ...]:
        """An opaque key for this tensor, then one for each tensor that it is a view of, nearest first.

        So `a` is `b` or a view of it if `b.ancestry[0] in a.ancestry`, and tensors with one last key share elements.
        """
        views = [self._view]
        while (view := views[-1]) is not None:
            views.append(view.parent)
        return tuple((self._cell, view) for view in views)

    @property
    def is_leaf(self) -> bool:
        """As in PyTorch: whether gradients stop here, because it needs none or because `backward` fills its `.grad`."""
        return self._is_leaf or not self.requires_grad

    @property
    def is_shared(self) -> bool:
        """Whether another library can write to its memory, through DLPack."""
        buffer = self._cell.value.buffer
        return buffer is not None and buffer.sharer is not None
