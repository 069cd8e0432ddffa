"""Internal: random operators become a seed from PyTorch's generator, and a pure function of that seed.

So `torch.manual_seed` repeats them, and a backward pass can make a dropout mask again instead of saving it.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

SEED_RANGE = (-(2**63), 2**63 - 1)

for _name in ("treadle::uniform", "treadle::normal"):
    torch.library.define(_name, "(Tensor seed, SymInt[] size, *, ScalarType dtype) -> Tensor")
    torch.library.register_fake(_name, lambda seed, size, *, dtype: seed.new_empty(size, dtype=dtype))


def is_drawing_a_seed(arguments: Sequence[Any]) -> bool:
    """Whether the arguments of `randint`, which end in a size, ask for the whole range of seeds."""
    bounds = tuple(arguments[:-1])
    return all(type(each) is int for each in bounds) and bounds == SEED_RANGE


def is_seed(node: fx.Node) -> bool:
    return node.target is torch.ops.aten.randint.low and is_drawing_a_seed(node.args)


def _drawn(operator: Any, size: Sequence[int], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    seed = torch.ops.aten.randint.low(*SEED_RANGE, [], dtype=torch.int64, device=device)
    values: torch.Tensor = operator(seed, list(size), dtype=dtype)
    return values


def uniform(size: Sequence[int], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    return _drawn(torch.ops.treadle.uniform, size, dtype, device)


def normal(size: Sequence[int], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    return _drawn(torch.ops.treadle.normal, size, dtype, device)
