"""Internal: Treadle's dtypes and devices for PyTorch's."""

import functools

import torch

from treadle import DType, dtypes, from_dlpack

DTYPES: dict[torch.dtype, DType] = {getattr(torch, each.name): each for each in (*dtypes.all, *dtypes.all_complex)}
DEVICE_TYPES = ("cpu", "cuda")


def device_name(device: torch.device) -> str:
    return f"CUDA:{device.index or 0}" if device.type == "cuda" else str(from_dlpack(_nothing()).device)


@functools.cache
def _nothing() -> torch.Tensor:
    """A tensor in host memory, to see which device Treadle gives those."""
    return torch.empty(0, device="cpu")
