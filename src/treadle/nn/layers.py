"""Layers made of one matrix or two, with PyTorch's parameter names, layouts and initial values."""

from treadle import ArgumentError, DTypeError, ShapeError, Tensor, dtypes
from treadle.nn.initial import also_spelled, parameter, require_tensor, uniform_parameter
from treadle.nn.quantized.weights import Quantizable


class Linear:
    """`x @ weight.T + bias`, where `weight` is (out_features, in_features)."""

    weight = Quantizable()

    def __init__(self, in_features: int, out_features: int, bias: bool = True) -> None:
        self.weight = uniform_parameter(in_features, out_features, in_features)
        self.bias = uniform_parameter(in_features, out_features) if bias else None

    def __call__(self, x: Tensor) -> Tensor:
        require_tensor(self, x)
        return x.linear(self.weight.T, self.bias)


class Embedding:
    """Looks up a row of `weight` for each integer. The row `padding_idx` starts as zeros and gets no gradient.

    The sizes may also be given as `num_embeddings` and `embedding_dim`.
    """

    weight = Quantizable()

    @also_spelled(num_embeddings="vocab_size", embedding_dim="embed_size")
    def __init__(self, vocab_size: int, embed_size: int, padding_idx: int | None = None) -> None:
        if padding_idx is not None and not -vocab_size <= padding_idx < vocab_size:
            raise ArgumentError(f"Embedding needs padding_idx to be one of its {vocab_size} rows, got {padding_idx}.")
        self.weight = parameter(Tensor.randn, vocab_size, embed_size)
        self.padding_idx = None if padding_idx is None else padding_idx % vocab_size
        if padding_idx is not None:
            self.weight[padding_idx] = 0.0

    def __call__(self, indices: Tensor) -> Tensor:
        require_tensor(self, indices)
        if not indices.dtype.is_integer:
            raise DTypeError(f"Embedding needs integer indices, got {indices.dtype}.")
        # As unsigned integers, negative indices are out of range, and do not count from the end.
        indices = indices.cast(dtypes.uint64)
        rows = self.weight[indices]
        if self.padding_idx is None:
            return rows
        return (indices == self.padding_idx).unsqueeze(-1).where(rows.detach(), rows)


def lstm_update(gates: Tensor, cell: Tensor) -> tuple[Tensor, Tensor]:
    """Internal: the next hidden values and cell, from the sums of the four gates."""
    input_gate, forget_gate, candidate, output_gate = gates.chunk(4, -1)
    cell = forget_gate.sigmoid() * cell + input_gate.sigmoid() * candidate.tanh()
    return output_gate.sigmoid() * cell.tanh(), cell


class LSTMCell:
    """One step of a long short-term memory: `h, c = cell(x, (h, c))`. The state starts as zeros if it is not given.

    The rows of each weight hold the input, forget, candidate and output gates, in that order.
    """

    def __init__(self, input_size: int, hidden_size: int, bias: bool = True) -> None:
        self.weight_ih = uniform_parameter(hidden_size, 4 * hidden_size, input_size)
        self.weight_hh = uniform_parameter(hidden_size, 4 * hidden_size, hidden_size)
        self.bias_ih = uniform_parameter(hidden_size, 4 * hidden_size) if bias else None
        self.bias_hh = uniform_parameter(hidden_size, 4 * hidden_size) if bias else None

    @also_spelled(hx="hc")
    def __call__(self, x: Tensor, hc: tuple[Tensor, Tensor] | None = None) -> tuple[Tensor, Tensor]:
        require_tensor(self, x)
        shape = (*x.shape[:-1], self.weight_hh.shape[1])
        if hc is None:
            hidden = cell = Tensor.zeros(shape, dtype=x.dtype, device=x.device)
        else:
            hidden, cell = hc
        if (hidden.shape, cell.shape) != (shape, shape):
            raise ShapeError(f"LSTMCell needs h and c of shape {shape}, got {hidden.shape} and {cell.shape}.")
        gates = x.linear(self.weight_ih.T, self.bias_ih) + hidden.linear(self.weight_hh.T, self.bias_hh)
        return lstm_update(gates, cell)
