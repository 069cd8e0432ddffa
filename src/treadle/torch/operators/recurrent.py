"""One direction of one LSTM layer, as a loop. PyTorch unrolls its other recurrent layers before Treadle sees them."""

from typing import Any

from treadle import Tensor, grad, scan
from treadle.torch.operators.operands import widened
from treadle.torch.registry import operator

LSTM_MODE = 2


def _lstm(
    x: Tensor, from_input: Tensor, from_hidden: Tensor, bias: Tensor, hidden: Tensor, cell: Tensor, reverse: bool
) -> tuple[Tensor, Tensor, Tensor]:
    def step(state: tuple[Tensor, Tensor], gates: Tensor) -> tuple[tuple[Tensor, Tensor], Tensor]:
        hidden, cell = state
        gates = gates + hidden.cast(from_hidden.dtype).matmul(from_hidden.T, gates.dtype)
        admitted, kept, candidate, shown = gates.chunk(4, -1)
        cell = kept.sigmoid() * cell + admitted.sigmoid() * candidate.tanh()
        hidden = shown.sigmoid() * cell.tanh()
        return (hidden, cell), hidden

    gates = x.matmul(from_input.T, x.dtype.arithmetic) + bias
    start = tuple(widened(each).reshape(each.shape[-2:]) for each in (hidden, cell))
    (last_hidden, last_cell), outputs = scan(step, start, gates, reverse=reverse)
    return outputs, last_hidden.reshape(hidden.shape), last_cell.reshape(cell.shape)


def _bias(weight: Tensor, first: Tensor, second: Tensor, has_biases: bool) -> Tensor:
    return widened(first) + widened(second) if has_biases else widened(weight[:, 0]).zeros_like()


@operator("mkldnn_rnn_layer", when=lambda *given: given[9] == LSTM_MODE and not given[8] and not given[14])
def lstm_layer(
    x: Tensor, from_input: Tensor, from_hidden: Tensor, first_bias: Tensor, second_bias: Tensor, hidden: Tensor,
    cell: Tensor, reverse: bool, batch_sizes: list[int], mode: int, width: int, layers: int, has_biases: bool, *_: bool,
) -> tuple[Tensor, ...]:  # fmt: skip
    """The workspace stays empty, so the backward operator runs the layer again."""
    bias = _bias(from_input, first_bias, second_bias, has_biases)
    return *_lstm(x, from_input, from_hidden, bias, hidden, cell, reverse), Tensor.zeros(0, device=x.device)


@operator("mkldnn_rnn_layer_backward", when=lambda *given: given[14] == LSTM_MODE and not given[20] and not given[21])
def lstm_layer_backward(
    x: Tensor, from_input: Tensor, from_hidden: Tensor, first_bias: Tensor, second_bias: Tensor, hidden: Tensor,
    cell: Tensor, *rest: Any,
) -> tuple[Tensor, ...]:  # fmt: skip
    gradients, reverse, has_biases = rest[3:6], rest[6], rest[10]

    def blended(inputs: tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]) -> Any:
        pairs = zip(_lstm(*inputs, reverse), gradients)
        return sum((result * gradient).sum() for result, gradient in pairs if gradient is not None)

    bias = _bias(from_input, first_bias, second_bias, has_biases)
    *of_factors, of_bias, of_hidden, of_cell = grad(blended)((x, from_input, from_hidden, bias, hidden, cell))
    return *of_factors, of_bias, of_bias, of_hidden, of_cell
