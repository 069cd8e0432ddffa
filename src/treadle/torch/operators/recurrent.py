"""One direction of one LSTM layer, as a loop. PyTorch unrolls its other recurrent layers before Treadle sees them."""

from typing import Any

from treadle import Tensor, grad, scan
from treadle.torch.operators.operands import widened
from treadle.torch.registry import has_arguments, operator

FORWARD, BACKWARD = "mkldnn_rnn_layer", "mkldnn_rnn_layer_backward"
SUPPORTED = {"mode": 2, "batch_sizes": [], "batch_first": False}
"""Mode 2 is the LSTM, and only packed sequences have batch sizes."""


def _lstm(
    x: Tensor, from_input: Tensor, from_hidden: Tensor, bias: Tensor, hidden: Tensor, cell: Tensor, reverse: bool
) -> tuple[Tensor, Tensor, Tensor]:
    def step(state: tuple[Tensor, Tensor], gates: Tensor) -> tuple[tuple[Tensor, Tensor], Tensor]:
        hidden, cell = state
        gates = gates + hidden.cast(from_hidden.dtype).matmul(from_hidden.T, gates.dtype)
        input_gate, forget_gate, candidate, output_gate = gates.chunk(4, -1)
        cell = forget_gate.sigmoid() * cell + input_gate.sigmoid() * candidate.tanh()
        hidden = output_gate.sigmoid() * cell.tanh()
        return (hidden, cell), hidden

    gates = x.matmul(from_input.T, x.dtype.arithmetic) + bias
    start = tuple(widened(each).reshape(each.shape[-2:]) for each in (hidden, cell))
    (last_hidden, last_cell), outputs = scan(step, start, gates, reverse=reverse)
    return outputs, last_hidden.reshape(hidden.shape), last_cell.reshape(cell.shape)


def _bias(weight: Tensor, first: Tensor, second: Tensor, has_biases: bool) -> Tensor:
    return widened(first) + widened(second) if has_biases else widened(weight[:, 0]).zeros_like()


@operator(FORWARD, when=has_arguments(FORWARD, **SUPPORTED))
def lstm_layer(
    x: Tensor, from_input: Tensor, from_hidden: Tensor, first_bias: Tensor, second_bias: Tensor, hidden: Tensor,
    cell: Tensor, reverse: bool, batch_sizes: list[int], mode: int, width: int, layers: int, has_biases: bool, *_: bool,
) -> tuple[Tensor, ...]:  # fmt: skip
    """The workspace stays empty, so the backward operator runs the layer again."""
    bias = _bias(from_input, first_bias, second_bias, has_biases)
    return *_lstm(x, from_input, from_hidden, bias, hidden, cell, reverse), Tensor.zeros(0, device=x.device)


@operator(BACKWARD, when=has_arguments(BACKWARD, **SUPPORTED))
def lstm_layer_backward(
    x: Tensor, from_input: Tensor, from_hidden: Tensor, first_bias: Tensor, second_bias: Tensor, hidden: Tensor,
    cell: Tensor, outputs: Tensor, last_hidden: Tensor, last_cell: Tensor, of_outputs: Tensor | None,
    of_last_hidden: Tensor | None, of_last_cell: Tensor | None, reverse: bool, mode: int, width: int, layers: int,
    has_biases: bool, *_: object,
) -> tuple[Tensor, ...]:  # fmt: skip
    def weighted_by_gradients(inputs: tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]) -> Any:
        pairs = zip(_lstm(*inputs, reverse), (of_outputs, of_last_hidden, of_last_cell))
        return sum((result * gradient).sum() for result, gradient in pairs if gradient is not None)

    bias = _bias(from_input, first_bias, second_bias, has_biases)
    inputs = x, from_input, from_hidden, bias, hidden, cell
    *of_factors, of_bias, of_hidden, of_cell = grad(weighted_by_gradients)(inputs)
    return *of_factors, of_bias, of_bias, of_hidden, of_cell
