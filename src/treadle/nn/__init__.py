"""Building blocks for models. A model is any Python object that holds tensors."""

from treadle.nn import optim, state, utils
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

__all__ = [
    "BatchNorm", "BatchNorm1d", "BatchNorm2d", "BatchNorm3d", "Conv1d", "Conv2d", "Conv3d", "ConvTranspose1d",
    "ConvTranspose2d", "ConvTranspose3d", "Embedding", "GroupNorm", "InstanceNorm", "LSTMCell", "LayerNorm",
    "LayerNorm2d", "Linear", "RMSNorm", "optim", "skip_init", "state", "utils",
]  # fmt: skip
