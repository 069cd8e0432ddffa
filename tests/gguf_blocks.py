"""Blocks in GGUF's formats, and what the gguf package makes of them."""

import gguf
import numpy as np

SCALE_OFFSETS = {
    "q8_0": [0], "q4_0": [0], "q4_1": [0, 2], "q5_0": [0], "q5_1": [0, 2],
    "q2_k": [80, 82], "q3_k": [108], "q4_k": [0, 2], "q5_k": [0, 2], "q6_k": [208],
}  # fmt: skip
"""Where a block has a float16."""
FORMATS = list(SCALE_OFFSETS)


def ggml_type(format):
    return gguf.GGMLQuantizationType[format.upper()]


def random_blocks(format, *shape):
    """Random bytes for weights of `shape`, but for the scales, which are finite."""
    rng, (size, block_bytes) = np.random.default_rng(shape), gguf.GGML_QUANT_SIZES[ggml_type(format)]
    blocks = rng.integers(0, 256, (*shape[:-1], shape[-1] // size, block_bytes), np.uint8)
    for offset in SCALE_OFFSETS[format]:
        blocks[..., offset : offset + 2].view(np.float16)[...] = rng.normal(0, 0.01, (*blocks.shape[:-1], 1))
    return blocks.reshape(*shape[:-1], -1)


def decoded(format, data):
    return gguf.quants.dequantize(data, ggml_type(format))


def rounded(format, weights):
    return decoded(format, gguf.quants.quantize(weights, ggml_type(format)))
