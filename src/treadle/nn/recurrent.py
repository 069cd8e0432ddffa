"""Recurrent layers, with PyTorch's parameter names and layouts. Each direction of each layer is one `scan`."""

from abc import ABC, abstractmethod
from typing import ClassVar, NamedTuple

from treadle import ArgumentError, DTypeError, Index, ShapeError, Tensor, scan
from treadle.nn.initial import require_probability, require_tensor, uniform_parameter
from treadle.nn.layers import lstm_update

State = tuple[Tensor, ...]
"""The hidden values, which are also the output; and then what else a step hands on."""


class _Weights(NamedTuple):
    """The parameters of one direction of one layer."""

    weight_ih: Tensor
    weight_hh: Tensor
    bias_ih: Tensor | None
    bias_hh: Tensor | None
    weight_hr: Tensor | None


class _Recurrent(ABC):
    gates: ClassVar[int]

    def __init__(
        self, input_size: int, hidden_size: int, num_layers: int, bias: bool, batch_first: bool, dropout: float,
        bidirectional: bool, proj_size: int = 0,
    ) -> None:  # fmt: skip
        name = type(self).__name__
        if hidden_size < 1 or num_layers < 1:
            raise ArgumentError(f"{name} needs a positive hidden_size and num_layers, got {hidden_size}, {num_layers}.")
        if not 0 <= proj_size < hidden_size:
            raise ArgumentError(f"{name} needs proj_size to be 0, or below hidden_size {hidden_size}, got {proj_size}.")
        require_probability(self, dropout)
        self.input_size, self.hidden_size, self.proj_size = input_size, hidden_size, proj_size
        self.num_layers, self.bidirectional = num_layers, bidirectional
        self.batch_first, self.dropout = batch_first, dropout
        rows, width = self.gates * hidden_size, proj_size or hidden_size
        for layer in range(num_layers):
            shapes: dict[str, tuple[int, ...]] = {
                "weight_ih": (rows, width * len(self._suffixes(layer)) if layer else input_size),
                "weight_hh": (rows, width),
            }
            if bias:
                shapes |= {"bias_ih": (rows,), "bias_hh": (rows,)}
            if proj_size:
                shapes["weight_hr"] = (proj_size, hidden_size)
            for suffix in self._suffixes(layer):
                for stem, shape in shapes.items():
                    setattr(self, stem + suffix, uniform_parameter(hidden_size, *shape))

    def _suffixes(self, layer: int) -> list[str]:
        return [f"_l{layer}", f"_l{layer}_reverse"] if self.bidirectional else [f"_l{layer}"]

    @abstractmethod
    def _step(self, weights: _Weights, from_input: Tensor, from_hidden: Tensor, state: State) -> State:
        """The next state, given the two parts of the gates' sums."""

    def _direction(self, suffix: str, x: Tensor, start: State, is_inside: Tensor | None) -> tuple[State, Tensor]:
        weights = _Weights._make(getattr(self, stem + suffix, None) for stem in _Weights._fields)

        def step(state: State, given: tuple[Tensor, Tensor | None]) -> tuple[State, Tensor]:
            from_input, is_running = given
            new = self._step(weights, from_input, state[0].linear(weights.weight_hh.T, weights.bias_hh), state)
            if is_running is None:
                return new, new[0]
            return tuple(map(is_running.where, new, state)), is_running.where(new[0], 0)

        # The inputs of all steps make one large product, which is faster than a small one in each.
        from_inputs = x.linear(weights.weight_ih.T, weights.bias_ih)
        start = tuple(each.cast(from_inputs.dtype) for each in start)
        return scan(step, start, (from_inputs, is_inside), reverse=suffix.endswith("reverse"))

    def _starts(self, x: Tensor, given: State | None, batch: tuple[Index, ...], widths: tuple[int, ...]) -> State:
        shapes = [(self.num_layers * len(self._suffixes(0)), *batch, width) for width in widths]
        if given is None:
            return tuple(Tensor.zeros(shape, dtype=x.dtype, device=x.device) for shape in shapes)
        for each in given:
            require_tensor(self, each)
        if (found := [each.shape for each in given]) != shapes:
            wanted, got = (" and ".join(map(str, each)) for each in (shapes, found))
            raise ShapeError(f"{type(self).__name__} needs a state of shape {wanted}, got {got}.")
        return given

    def _mask(self, x: Tensor, lengths: Tensor) -> Tensor:
        """For each step of each sequence, whether it comes before the padding."""
        name = type(self).__name__
        require_tensor(self, lengths)
        if not lengths.dtype.is_integer:
            raise DTypeError(f"{name} needs integer lengths, got {lengths.dtype}.")
        if lengths.shape != x.shape[1:-1]:
            raise ShapeError(f"{name} needs lengths of shape {x.shape[1:-1]}, got {lengths.shape}.")
        # Looking the lengths up checks them, under jit too. As unsigned integers, negative ones are out of range.
        counts = Tensor.arange(x.shape[0] + 1, device=x.device)
        return counts[:-1].reshape(x.shape[0], *[1] * (x.ndim - 1)) < counts[lengths.cast("uint64")].unsqueeze(-1)

    def _run(
        self, x: Tensor, given: State | None, lengths: Tensor | None, widths: tuple[int, ...]
    ) -> tuple[Tensor, State]:
        require_tensor(self, x)
        if x.ndim not in (2, 3) or x.shape[-1] != self.input_size:
            raise ShapeError(
                f"{type(self).__name__} needs an input of 2 or 3 axes that ends in {self.input_size}, got {x.shape}."
            )
        is_transposed = self.batch_first and x.ndim == 3
        if is_transposed:
            x = x.transpose(0, 1)
        starts, ends = self._starts(x, given, x.shape[1:-1], widths), list[State]()
        is_inside = None if lengths is None else self._mask(x, lengths)
        if is_inside is not None:
            x = is_inside.where(x, 0)  # A NaN in the padding would reach the weights' gradients.
        for layer in range(self.num_layers):
            inputs = x.dropout(self.dropout) if layer else x
            outputs = []
            for suffix in self._suffixes(layer):
                start = tuple(each[len(ends)] for each in starts)
                end, output = self._direction(suffix, inputs, start, is_inside)
                ends.append(end)
                outputs.append(output)
            x = Tensor.cat(*outputs, dim=-1)
        if is_transposed:
            x = x.transpose(0, 1)
        return x, tuple(Tensor.stack(*each) for each in zip(*ends))


class LSTM(_Recurrent):
    """Layers of long short-term memory, as in PyTorch: `output, (h, c) = lstm(x, (h, c))`.

    `x` is (length, batch, input_size), or (batch, length, input_size) with `batch_first`, or has no batch. `h` and `c`
    are (layers * directions, batch, size), and zeros by default. `dropout` applies between layers, in training mode.
    """

    gates = 4

    def __init__(
        self, input_size: int, hidden_size: int, num_layers: int = 1, bias: bool = True, batch_first: bool = False,
        dropout: float = 0.0, bidirectional: bool = False, proj_size: int = 0,
    ) -> None:  # fmt: skip
        super().__init__(input_size, hidden_size, num_layers, bias, batch_first, dropout, bidirectional, proj_size)

    def _step(self, weights: _Weights, from_input: Tensor, from_hidden: Tensor, state: State) -> State:
        hidden, cell = lstm_update(from_input + from_hidden, state[1])
        if weights.weight_hr is not None:
            hidden = hidden.linear(weights.weight_hr.T)
        return hidden, cell

    def __call__(
        self, x: Tensor, hx: tuple[Tensor, Tensor] | None = None, *, lengths: Tensor | None = None
    ) -> tuple[Tensor, tuple[Tensor, Tensor]]:
        """With `lengths`, each sequence ends at its own length, as a packed one does, and then has outputs of zero."""
        if hx is not None and not (isinstance(hx, tuple | list) and len(hx) == 2):
            raise ArgumentError(f"LSTM needs its state as a pair (h, c), got {hx!r:.60}.")
        output, (hidden, cell) = self._run(x, hx, lengths, (self.proj_size or self.hidden_size, self.hidden_size))
        return output, (hidden, cell)


class GRU(_Recurrent):
    """Layers of gated recurrent units, as in PyTorch: `output, h = gru(x, h)`. The arguments are those of `LSTM`.

    The rows of each weight hold the reset, update and candidate gates, in that order.
    """

    gates = 3

    def __init__(
        self, input_size: int, hidden_size: int, num_layers: int = 1, bias: bool = True, batch_first: bool = False,
        dropout: float = 0.0, bidirectional: bool = False,
    ) -> None:  # fmt: skip
        super().__init__(input_size, hidden_size, num_layers, bias, batch_first, dropout, bidirectional)

    def _step(self, weights: _Weights, from_input: Tensor, from_hidden: Tensor, state: State) -> State:
        inputs, recalled = from_input.chunk(3, -1), from_hidden.chunk(3, -1)
        reset, update = (inputs[0] + recalled[0]).sigmoid(), (inputs[1] + recalled[1]).sigmoid()
        candidate = (inputs[2] + reset * recalled[2]).tanh()
        return (candidate + update * (state[0] - candidate),)

    def __call__(self, x: Tensor, hx: Tensor | None = None, *, lengths: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """`lengths` is as in `LSTM`."""
        output, (hidden,) = self._run(x, None if hx is None else (hx,), lengths, (self.hidden_size,))
        return output, hidden
