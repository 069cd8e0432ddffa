"""RNN, GRU and LSTM. Each direction is one scan, and the inputs' products are taken before it.

The layers of `nn` cannot serve: their gates have another order and fixed activations, and no peepholes or clipping.
"""

import functools
from collections.abc import Callable
from typing import Literal, NamedTuple, TypeAlias

import treadle as td
from treadle import Tensor
from treadle.onnx.errors import UnsupportedError
from treadle.onnx.operators.axes import places
from treadle.onnx.operators.integer_products import dynamic_matmul
from treadle.onnx.operators.shapes import reverse_sequence
from treadle.onnx.registry import extension, operator
from treadle.onnx.sizes import Size, sizes_of
from treadle.onnx.values import ZeroPoint

Direction: TypeAlias = Literal["forward", "reverse", "bidirectional"]
Activation: TypeAlias = Callable[[Tensor], Tensor]
State: TypeAlias = list[Tensor]
Floats: TypeAlias = list[float] | None

DIRECTIONS = {"forward": 1, "reverse": 1, "bidirectional": 2}
"""How many scans each direction takes."""
_ACTIVATIONS: dict[str, tuple[Callable[..., Tensor], tuple[float, ...]]] = {
    "relu": (Tensor.relu, ()),
    "tanh": (Tensor.tanh, ()),
    "sigmoid": (Tensor.sigmoid, ()),
    "softsign": (Tensor.softsign, ()),
    "softplus": (Tensor.softplus, ()),
    "leakyrelu": (Tensor.leaky_relu, (0.01,)),
    "elu": (Tensor.elu, (1.0,)),
    "thresholdedrelu": (lambda x, alpha: (x >= alpha).where(x, 0), (1.0,)),
    "hardsigmoid": (Tensor.hardsigmoid, (0.2, 0.5)),
    "affine": (lambda x, alpha, beta: alpha * x + beta, (1.0, 0.0)),
    "scaledtanh": (lambda x, alpha, beta: alpha * (beta * x).tanh(), (1.0, 1.0)),
}
"""Each function, and the defaults of its alpha and beta."""


def _activations(names: list[str], alphas: Floats, betas: Floats) -> list[Activation]:
    """The alphas and betas go, in order, to the functions that take them."""
    supplies = iter(alphas or ()), iter(betas or ())

    def bound(name: str) -> Activation:
        if name.lower() not in _ACTIVATIONS:
            raise UnsupportedError(f"the activation {name!r} is not supported.")
        function, defaults = _ACTIVATIONS[name.lower()]
        parameters = [next(supply, default) for supply, default in zip(supplies, defaults)]
        return lambda x: function(x, *parameters)

    return [bound(name) for name in names]


class Layer(NamedTuple):
    """The parameters of one direction, which is `number` 0 or 1."""

    number: int
    weight: Tensor
    bias: Tensor
    functions: list[Activation]
    was_running: Tensor | None = None
    """Which sequences took the step before, if they have lengths."""


Linear: TypeAlias = Callable[[Layer, Tensor], Tensor]


def _linear(layer: Layer, x: Tensor) -> Tensor:
    return x.linear(layer.weight, layer.bias)


def _clipped(x: Tensor, clip: float | None) -> Tensor:
    return x if clip is None else x.clamp(-clip, clip)


def _initial_states(initial: list[Tensor | None], zeros: Tensor, steps: Size, lengths: Tensor | None) -> State:
    """An empty sequence ends in zeros, as in ONNX Runtime. The specification leaves that open."""
    if steps == 0:
        return [zeros for _ in initial]
    starts = [zeros if each is None else each for each in initial]
    if lengths is None:
        return starts
    return [(lengths > 0).unsqueeze(1).where(each, 0) for each in starts]


def _recur(
    cell: Callable[[Layer, State, Tensor], State], x: Tensor, w: Tensor, r: Tensor, b: Tensor | None,
    lengths: Tensor | None, initial: list[Tensor | None], functions: list[Activation], direction: Direction,
    layout: int, linear: Linear = _linear,
) -> tuple[Tensor, ...]:  # fmt: skip
    """The hidden states, and then each part of the last state. A sequence's state stands still after its end."""
    if layout:
        x, initial = x.transpose(0, 1), [None if each is None else each.transpose(0, 1) for each in initial]
    count = DIRECTIONS[direction]
    zeros = Tensor.zeros(count, x.shape[1], r.shape[2], dtype=x.dtype)
    starts = _initial_states(initial, zeros, sizes_of(x)[0], lengths)
    input_bias, hidden_bias = (Tensor.zeros(count, 2 * w.shape[1], dtype=x.dtype) if b is None else b).chunk(2, 1)

    def reversed_in_time(steps: Tensor) -> Tensor:
        return steps.flip(0) if lengths is None else reverse_sequence(steps, lengths.long())

    def step(layer: Layer, state: State, given: tuple[Tensor, Tensor]) -> tuple[State, Tensor]:
        gates, time = given
        if lengths is None:
            new = cell(layer, state, gates)
            return new, new[0]
        new = cell(layer._replace(was_running=(time <= lengths).unsqueeze(1)), state, gates)
        is_running = (time < lengths).unsqueeze(1)
        return [is_running.where(*pair) for pair in zip(new, state)], is_running.where(new[0], 0)

    def scanned(number: int) -> list[Tensor]:
        is_reversed, share = direction == "reverse" or number == 1, len(functions) // count
        layer = Layer(number, r[number].T, hidden_bias[number], functions[number * share : (number + 1) * share])
        input_layer = layer._replace(weight=w[number].T, bias=input_bias[number])
        gates = linear(input_layer, reversed_in_time(x) if is_reversed else x)
        start = [each[number] for each in starts]
        last, y = td.scan(functools.partial(step, layer), start, (gates, Tensor.arange(x.shape[0])))
        return [reversed_in_time(y) if is_reversed else y, *last]

    ys, *states = zip(*map(scanned, range(count)))
    y = Tensor.stack(*ys, dim=1)
    if layout:
        y = y.permute(2, 0, 1, 3)
    return y, *(Tensor.stack(*each, dim=layout) for each in states)


@operator("RNN")
def rnn(
    x: Tensor, w: Tensor, r: Tensor, b: Tensor | None = None, lengths: Tensor | None = None, h: Tensor | None = None, *,
    activation_alpha: Floats = None, activation_beta: Floats = None, activations: list[str] | None = None,
    clip: float | None = None, direction: Direction = "forward", hidden_size: int = 0, layout: Literal[0, 1] = 0,
) -> tuple[Tensor, ...]:  # fmt: skip
    def cell(layer: Layer, state: State, gates: Tensor) -> State:
        return [layer.functions[0](_clipped(gates + state[0].linear(layer.weight, layer.bias), clip))]

    names = activations or ["Tanh"] * DIRECTIONS[direction]
    functions = _activations(names, activation_alpha, activation_beta)
    return _recur(cell, x, w, r, b, lengths, [h], functions, direction, layout)


@operator("GRU")
def gru(
    x: Tensor, w: Tensor, r: Tensor, b: Tensor | None = None, lengths: Tensor | None = None, h: Tensor | None = None, *,
    activation_alpha: Floats = None, activation_beta: Floats = None, activations: list[str] | None = None,
    clip: float | None = None, direction: Direction = "forward", hidden_size: int = 0, layout: Literal[0, 1] = 0,
    linear_before_reset: int = 0,
) -> tuple[Tensor, ...]:  # fmt: skip
    def cell(layer: Layer, state: State, gates: Tensor) -> State:
        (hidden,) = state
        f, g = layer.functions  # As the specification names the activations.
        cut = 2 * r.shape[2]  # The update and reset gates come first.
        sums = gates[:, :cut] + hidden.linear(layer.weight[:, :cut], layer.bias[:cut])
        update, reset = f(_clipped(sums, clip)).chunk(2, 1)
        weight, bias = layer.weight[:, cut:], layer.bias[cut:]
        recalled = reset * hidden.linear(weight, bias) if linear_before_reset else (reset * hidden).linear(weight, bias)
        return [(1 - update) * g(_clipped(gates[:, cut:] + recalled, clip)) + update * hidden]

    names = activations or ["Sigmoid", "Tanh"] * DIRECTIONS[direction]
    functions = _activations(names, activation_alpha, activation_beta)
    return _recur(cell, x, w, r, b, lengths, [h], functions, direction, layout)


def _lstm_cell(
    peepholes: Tensor | None, clip: float | None, input_forget: int, linear: Linear = _linear
) -> Callable[[Layer, State, Tensor], State]:
    def cell(layer: Layer, state: State, gates: Tensor) -> State:
        hidden, memory = state
        f, g, h = layer.functions  # As the specification names the activations.
        sums = (gates + linear(layer, hidden)).chunk(4, 1)

        def gate(place: int, seen: Tensor) -> Tensor:
            """The gates are in the order input, output, forget."""
            total = sums[place] if peepholes is None else sums[place] + peepholes[layer.number].chunk(3)[place] * seen
            return f(_clipped(total, clip))

        input_gate = gate(0, memory)
        forget_gate = 1 - input_gate if input_forget else gate(2, memory)
        memory = forget_gate * memory + input_gate * g(_clipped(sums[3], clip))
        return [gate(1, memory) * h(memory), memory]

    return cell


@operator("LSTM")
def lstm(
    x: Tensor, w: Tensor, r: Tensor, b: Tensor | None = None, lengths: Tensor | None = None, h: Tensor | None = None,
    c: Tensor | None = None, peepholes: Tensor | None = None, *, activation_alpha: Floats = None,
    activation_beta: Floats = None, activations: list[str] | None = None, clip: float | None = None,
    direction: Direction = "forward", hidden_size: int = 0, input_forget: int = 0, layout: Literal[0, 1] = 0,
) -> tuple[Tensor, ...]:  # fmt: skip
    names = activations or ["Sigmoid", "Tanh", "Tanh"] * DIRECTIONS[direction]
    functions = _activations(names, activation_alpha, activation_beta)
    return _recur(_lstm_cell(peepholes, clip, input_forget), x, w, r, b, lengths, [h, c], functions, direction, layout)


@extension("DynamicQuantizeLSTM")
def quantised_lstm(
    x: Tensor, w: Tensor, r: Tensor, b: Tensor | None, lengths: Tensor | None, h: Tensor | None, c: Tensor | None,
    peepholes: Tensor | None, w_scale: Tensor, w_zero: ZeroPoint, r_scale: Tensor, r_zero: ZeroPoint, *,
    activation_alpha: Floats = None, activation_beta: Floats = None, activations: list[str] | None = None,
    clip: float | None = None, direction: Direction = "forward", hidden_size: int = 0, input_forget: int = 0,
) -> tuple[Tensor, ...]:  # fmt: skip
    """The weights are stored transposed. The whole input is quantised at once, and the hidden state at each step.

    The steps after the longest sequence, and the state of one that has ended, do not widen the range of the codes.
    """

    def on_codes(scale: Tensor, zero: Tensor | None) -> Linear:
        def linear(layer: Layer, x: Tensor) -> Tensor:
            own_zero = None if zero is None else zero[layer.number]
            running = x if layer.was_running is None else layer.was_running.where(x, 0)
            return dynamic_matmul(running, layer.weight, scale[layer.number], own_zero, layer.bias)

        return linear

    if lengths is not None:
        x = (places(x, 0) < lengths.max()).where(x, 0)
    names = activations or ["Sigmoid", "Tanh", "Tanh"] * DIRECTIONS[direction]
    functions = _activations(names, activation_alpha, activation_beta)
    cell = _lstm_cell(peepholes, clip, input_forget, on_codes(r_scale, r_zero))
    w, r = w.transpose(1, 2), r.transpose(1, 2)
    return _recur(cell, x, w, r, b, lengths, [h, c], functions, direction, 0, on_codes(w_scale, w_zero))
