"""Internal: a weight is packed once, so every write to it must be noticed.

A tensor's version misses writes through `.data`. Its storage's copy-on-write mark does not: PyTorch clears that
whenever anything asks for a writable pointer. With no other copy alive, clearing it moves no memory.
"""

import weakref

import torch

from treadle import Tensor
from treadle.torch.borrowing import borrowed
from treadle.torch.crossing import shared

_constants: weakref.WeakKeyDictionary[torch.UntypedStorage, dict[object, Tensor]] = weakref.WeakKeyDictionary()
"""The tensors over each storage that has not been written since it was marked."""


def _mark(weight: torch.Tensor) -> bool:
    """Marks a weight's storage as copy-on-write. False if that would not reveal every write."""
    # Memory that came from NumPy, a file or another process, or was lent to NumPy, can change behind PyTorch's back.
    if not weight.is_cpu or not weight.numel() or not weight.untyped_storage().resizable() or weight.is_shared():
        return False
    try:
        torch._lazy_clone(weight.detach())
    except RuntimeError:  # Only PyTorch's ordinary allocator supports the mark.
        return False
    return True


def weight_for(weight: torch.Tensor, device: str) -> Tensor:
    """The same constant tensor for as long as the contiguous `weight` keeps its values, if that can be known."""
    storage = weight.untyped_storage()
    constants = _constants.get(storage) if torch._C._is_cow_tensor(weight) else None
    if constants is None:
        if not _mark(weight):
            _constants.pop(storage, None)
            return shared(weight, device)
        constants = _constants[storage] = {}
    place = weight.const_data_ptr(), weight.shape, weight.dtype
    if (constant := constants.get((place, device))) is None:
        # It is borrowed, since a reference to the storage would keep the storage's entry alive for ever.
        constant = constants[place, device] = borrowed(*place, constant=True)
    return constant
