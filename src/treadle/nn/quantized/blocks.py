"""A weight in one of GGUF's block formats, laid out for vector code."""

import math
from typing import Self

import numpy as np
from numpy.typing import NDArray

from treadle import ArgumentError, DTypeError, ShapeError, Statistic, Tensor
from treadle.nn.quantized.encoding import ENCODERS
from treadle.nn.quantized.formats import FORMATS
from treadle.nn.quantized.weights import QuantizedWeight

PANEL_ROWS = 16
"""Rows that are interleaved, so that one load gives a code for each: the float32 lanes of the widest vectors."""
WEIGHTS_AT_ONCE = 1 << 16
"""An encoder passes over its weights many times, and this many stay in the L2 cache with its temporaries."""


def require_encodable(label: str, shape: tuple[int, ...], format: str) -> None:
    if format not in ENCODERS:
        raise ArgumentError(f"weights can be quantised to {', '.join(ENCODERS)}, got {format!r}.")
    if not shape or shape[-1] % FORMATS[format].size:
        raise ShapeError(
            f"{label} cannot be quantised to {format}: blocks of {FORMATS[format].size} do not divide its rows, "
            f"which have {shape[-1] if shape else 1} weights."
        )


class Blocks(QuantizedWeight):
    """A weight in a GGUF `format`, such as `"q4_k"`. `data` is an array of uint8, with a row's blocks on its last axis.

    It has `.format`, the floats' `.shape`, and `.fields`: a tensor for each field of a block, with the same bytes in
    all as `data`.
    """

    def __init__(self, format: str, data: NDArray[np.uint8], device: str | tuple[str, ...] | None = None) -> None:
        if format not in FORMATS:
            raise ArgumentError(f"Blocks needs one of the formats {', '.join(FORMATS)}, got {format!r}.")
        if not isinstance(data, np.ndarray) or data.dtype != np.uint8:
            raise DTypeError(f"Blocks needs a NumPy array of uint8, got {data!r:.60}.")
        size, block, _ = FORMATS[format]
        if not data.ndim or data.shape[-1] % block.itemsize:
            raise ShapeError(f"{format} needs rows of whole blocks of {block.itemsize} bytes, got shape {data.shape}.")
        rows, count = math.prod(data.shape[:-1]), data.shape[-1] // block.itemsize
        panel = 1 if rows % PANEL_ROWS else PANEL_ROWS
        blocks = np.ascontiguousarray(data).reshape(-1).view(block).reshape(rows // panel, panel, count)
        self.format, self.shape = format, (*data.shape[:-1], count * size)
        self.fields = {name: Statistic(np.moveaxis(blocks[name], 1, -1), device) for name in block.names or ()}

    @classmethod
    def quantize(cls, weight: Tensor, format: str) -> Self:
        """`weight` rounded to `"q8_0"`, `"q4_0"` or `"q4_k"`, in blocks along its last axis."""
        if not isinstance(weight, Tensor):
            raise DTypeError(f"Blocks.quantize needs a Tensor, got {type(weight).__name__}. Wrap it in Tensor().")
        shape = tuple(map(int, weight.shape))
        require_encodable("the tensor", shape, format)
        size, block, _ = FORMATS[format]
        weights = weight.detach().numpy().reshape(-1, size)  # Detached, so that a lazy weight does not stay stored.
        blocks, step = np.empty(len(weights), block), WEIGHTS_AT_ONCE // size
        with np.errstate(all="ignore"):
            for start in range(0, len(weights), step):
                part = np.ascontiguousarray(weights[start : start + step].T, np.float32)
                for name, field in ENCODERS[format](part).items():
                    blocks[name][start : start + step] = np.moveaxis(field, -1, 0)
        # A weight that is not finite spoils its block's factors too.
        if not all(np.isfinite(blocks[name]).all() for name in block.names or () if block[name].kind == "f"):
            raise ArgumentError(f"{format} cannot hold a NaN, an infinity, or a weight whose scale overflows float16.")
        row_bytes = shape[-1] // size * block.itemsize
        return cls(format, blocks.view(np.uint8).reshape(*shape[:-1], row_bytes), weight.device)

    def dequantize(self) -> Tensor:
        if not math.prod(self.shape):
            return Tensor.zeros(self.shape, device=self.fields["codes"].device)
        by_row = {
            name: field.permute(0, -1, *range(1, field.ndim - 1)).flatten(0, 1) for name, field in self.fields.items()
        }
        return FORMATS[self.format].decode(**by_row).reshape(self.shape)

    def state(self, name: str) -> dict[str, Tensor]:
        return {f"{name}.{field}": tensor for field, tensor in self.fields.items()}

    def data(self) -> NDArray[np.uint8]:
        """A copy of the blocks, as `Blocks` takes them and as a GGUF file holds them."""
        block = FORMATS[self.format].block
        panels, count, *_, panel = map(int, self.fields["codes"].shape)
        blocks = np.empty((panels, panel, count), block)
        for name, field in self.fields.items():
            blocks[name] = np.moveaxis(field.numpy(), -1, 1)
        return blocks.reshape(-1).view(np.uint8).reshape(*self.shape[:-1], count * block.itemsize)
