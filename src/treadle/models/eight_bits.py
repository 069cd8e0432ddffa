"""Weights of 8 bits, with a scale for each row. Decoding is limited by reading the weights, so smaller is faster."""

from collections.abc import Iterator
from typing import Any

from treadle import ArgumentError, Tensor, dtypes, nn, no_grad
from treadle.models.decoder import Decoder
from treadle.models.experts import PROJECTIONS, MixtureOfExperts
from treadle.models.gpt2 import Projection

LARGEST_CODE = 127


class Int8Rows(nn.QuantizedWeight):
    """A matrix of int8 `codes`, each row of which has a float32 `scale`. Rows may have any length."""

    def __init__(self, codes: Tensor, scale: Tensor) -> None:
        self.codes, self.scale = codes, scale.requires_grad_(False)

    def dequantize(self) -> Tensor:
        return self.codes.float() * self.scale[..., None]

    def state(self, name: str) -> dict[str, Tensor]:
        # A layer with several weights needs a name for the scale of each.
        return {"scale" if name == "weight" else f"{name}_scale": self.scale, name: self.codes}


def _rounded(weight: Tensor) -> Int8Rows:
    scale = weight.float().abs().max(-1) / LARGEST_CODE
    codes = (weight.float() / (scale == 0).where(1, scale)[..., None]).round().cast(dtypes.int8)
    return Int8Rows(codes.realize(scale), scale)


def _layers_with_weights(decoder: Decoder) -> Iterator[Any]:
    """The linear layers and the mixtures of experts of the decoder's own architecture.

    A layer from elsewhere, such as an adapter, is left whole: it may do more than a product, or read a weight itself.
    """
    own_modules = {base.__module__ for base in type(decoder).__mro__ if issubclass(base, Decoder)}

    def inside(holder: object) -> Iterator[Any]:
        for member in vars(holder).values():
            if type(member) in (nn.Linear, Projection, MixtureOfExperts):
                yield member
            elif type(member).__module__ in own_modules:
                yield from inside(member)
            elif isinstance(member, list):
                for item in member:
                    if hasattr(item, "__dict__"):
                        yield from inside(item)

    return inside(decoder)


def _is_rounded(layer: object, name: str) -> bool:
    return isinstance(vars(layer)[name], Int8Rows)  # Reading the attribute would give the weight as floats.


@no_grad()
def to_int8(decoder: Decoder) -> None:
    """Rounds the weights of every linear layer of `decoder` to 8 bits, in place. Call it before generating."""
    if not isinstance(decoder, Decoder):
        raise ArgumentError(f"to_int8 needs a decoder, such as model.session.decoder, got {type(decoder).__name__}.")
    for layer in _layers_with_weights(decoder):
        if isinstance(layer, MixtureOfExperts):
            for name in PROJECTIONS:
                if not _is_rounded(layer.experts, name):
                    setattr(layer.experts, name, _rounded(getattr(layer.experts, name)))
        elif not _is_rounded(layer, "weight"):
            layer.weight = _rounded(layer.weight.T if isinstance(layer, Projection) else layer.weight)


class Int8Linear(nn.Linear):
    """What older pickles hold in the place of a rounded layer."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.weight = Int8Rows(state["weight"], state["scale"]) if "scale" in state else state["weight"]
        self.bias = state["bias"]
