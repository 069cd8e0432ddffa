"""Internal: Treadle's tensors over PyTorch's host memory, remembered by address.

Weights stay where they are, and allocators give the same addresses out again, so a warm step imports nothing.
"""

import functools
import math
import weakref
from collections.abc import Sequence

import torch
from torch.utils.dlpack import to_dlpack

from treadle import Tensor, from_dlpack

MOST_REMEMBERED = 8192
MOST_FREED_BYTES = 8 << 20
"""Once PyTorch has freed so many bytes under remembered tensors, those tensors are forgotten.

A remembered tensor's own small allocations can land in the slivers that aligning its block left. While they stay,
malloc cannot fit an aligned block of that size there again, and each step takes fresh memory.
"""

_Key = tuple[int, torch.Size, torch.dtype, str]
"""An address, a shape, a dtype and Treadle's default device."""


def borrowed(address: int, shape: Sequence[int], dtype: torch.dtype, constant: bool = False) -> Tensor:
    """A tensor over host memory that it does not keep alive. It may be used only while another tensor does."""
    nbytes, host = math.prod(shape) * dtype.itemsize, torch.device("cpu")
    memory = torch._C._construct_storage_from_data_pointer(address, host, nbytes)
    return from_dlpack(to_dlpack(torch.empty(0, dtype=dtype, device=host).set_(memory, 0, shape)), constant)


class _RecentlyBorrowed:
    def __init__(self) -> None:
        self._entries: dict[_Key, tuple[Tensor, object]] = {}
        """Each tensor, and the weak reference that reports when its block is freed."""
        self._freed: list[_Key] = []
        self._freed_bytes = 0

    def tensor_over(self, tensor: torch.Tensor, address: int, device: str) -> Tensor:
        """`tensor` is contiguous and starts at `address`. `device` is Treadle's default."""
        if entry := self._entries.get(key := (address, tensor.shape, tensor.dtype, device)):
            return entry[0]
        if len(self._entries) >= MOST_REMEMBERED:
            self._entries.clear()
        storage, watcher = tensor.untyped_storage(), None
        if storage.resizable():  # It is from PyTorch's allocator, and not from Treadle's pool.
            watcher = weakref.ref(storage, functools.partial(self._note_freed, key, storage.nbytes()))
        entry = self._entries[key] = borrowed(address, tensor.shape, tensor.dtype), watcher
        return entry[0]

    def _note_freed(self, key: _Key, nbytes: int, _: object) -> None:
        self._freed.append(key)
        self._freed_bytes += nbytes
        if self._freed_bytes > MOST_FREED_BYTES or len(self._freed) > MOST_REMEMBERED:
            freed, self._freed, self._freed_bytes = self._freed, [], 0
            for each in freed:
                self._entries.pop(each, None)


recently_borrowed = _RecentlyBorrowed().tensor_over
