"""Building blocks for models. A model is any Python object that holds tensors."""

from treadle.nn import state
from treadle.nn.layers import Embedding, LayerNorm, Linear, RMSNorm, skip_init

__all__ = ["Embedding", "LayerNorm", "Linear", "RMSNorm", "skip_init", "state"]
