"""How a layer holds a quantised weight, and still shows it as a tensor."""

from abc import ABC, abstractmethod
from typing import Any, NoReturn, Self

from treadle import Statistic, Tensor, WriteError


class QuantizedWeight(ABC):
    """The base of quantised weights. Assign one to the `weight` of a layer, which then reads as its floats."""

    @abstractmethod
    def dequantize(self) -> Tensor:
        """The floats, as a lazy value with a row for each output. A product or a lookup decodes it as it reads."""

    @abstractmethod
    def state(self, name: str) -> dict[str, Tensor]:
        """The stored tensors, by the names that they have in a state dict if this is the attribute `name`."""


class Dequantized(Statistic):
    """The lazy floats of a `QuantizedWeight`, which is its `.quantized`. It is frozen, and refuses to be written."""

    __slots__ = ("quantized",)
    quantized: QuantizedWeight
    """A view of this tensor has no such attribute."""

    @classmethod
    def of(cls, weight: QuantizedWeight) -> Self:
        """The floats of `weight`, as its stored tensors are now."""
        floats = cls(weight.dequantize())
        floats.quantized = weight
        return floats

    @classmethod
    def full(cls, *arguments: Any, **options: Any) -> Tensor:
        return Tensor.full(*arguments, **options)  # So `zeros_like` gives a tensor that can be written and trained.

    def _refuse(self, *arguments: Any, **options: Any) -> NoReturn:
        # A write would not reach the stored tensors, so the next reading of a layer's weight would lose it.
        raise WriteError(
            "a quantised weight cannot be changed in place. Change a clone() of it, give its layer another with "
            "`layer.weight = layer.weight + change`, or move the tensors of nn.state.get_parameters."
        )

    assign = replace = to_ = shard_ = __setitem__ = _refuse
    __iadd__ = __isub__ = __imul__ = __itruediv__ = __ifloordiv__ = __imod__ = __ipow__ = __imatmul__ = _refuse


class Quantizable:
    """In a layer's class, `weight = nn.Quantizable()` declares a weight that `nn.quantize` may replace.

    The attribute takes a tensor or a `QuantizedWeight`, and always reads as a tensor. That is (outputs, inputs), or
    with `transposed`, (inputs, outputs).
    """

    def __init__(self, transposed: bool = False) -> None:
        self.transposed = transposed

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, layer: object, owner: type | None = None) -> Tensor:
        try:
            weight: Tensor | QuantizedWeight = layer.__dict__[self._name]
        except (AttributeError, KeyError):
            raise AttributeError(f"{owner and owner.__name__} has no {self._name} until it is given one.") from None
        if not isinstance(weight, QuantizedWeight):
            return weight
        # Decoded anew from the stored tensors, so that it follows them when they are loaded, moved or traced.
        floats = Dequantized.of(weight)
        return floats.T if self.transposed else floats

    def __set__(self, layer: object, weight: Tensor | QuantizedWeight) -> None:
        if isinstance(weight, Dequantized):
            # The layer shares the blocks if their rows are its outputs, so `head.weight = embedding.weight` is a tie.
            is_shared = hasattr(weight, "quantized") and not self.transposed
            weight = weight.quantized if is_shared else weight.clone()
        layer.__dict__[self._name] = weight

    def __delete__(self, layer: object) -> None:
        del layer.__dict__[self._name]
