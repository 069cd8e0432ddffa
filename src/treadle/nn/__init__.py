"""Building blocks for models. A model is any Python object that holds tensors."""

from treadle.nn import optim, state, utils
from treadle.nn.attention import MultiheadAttention
from treadle.nn.convolutions import Conv1d, Conv2d, Conv3d, ConvTranspose1d, ConvTranspose2d, ConvTranspose3d
from treadle.nn.initial import skip_init
from treadle.nn.layers import Embedding, Linear, LSTMCell
from treadle.nn.norms import (
    BatchNorm,
    BatchNorm1d,
    BatchNorm2d,
    BatchNorm3d,
    GroupNorm,
    InstanceNorm,
    LayerNorm,
    LayerNorm2d,
    RMSNorm,
)
from treadle.nn.quantized.blocks import Blocks
from treadle.nn.quantized.models import quantize
from treadle.nn.quantized.weights import Dequantized, Quantizable, QuantizedWeight
from treadle.nn.recurrent import GRU, LSTM

__all__ = [
    "GRU", "LSTM", "BatchNorm", "BatchNorm1d", "BatchNorm2d", "BatchNorm3d", "Blocks", "Conv1d", "Conv2d", "Conv3d",
    "ConvTranspose1d", "ConvTranspose2d", "ConvTranspose3d", "Dequantized", "Embedding", "GroupNorm", "InstanceNorm",
    "LSTMCell", "LayerNorm", "LayerNorm2d", "Linear", "MultiheadAttention", "Quantizable", "QuantizedWeight", "RMSNorm",
    "optim", "quantize", "skip_init", "state", "utils",
]  # fmt: skip
