"""Weights of 8 bits, with a scale for each row. Decoding a token is bound by reading the weights, so this speeds it."""

from typing import Any

from treadle import ArgumentError, Tensor, dtypes, nn, no_grad
from treadle.models.decoder import Decoder
from treadle.models.experts import PROJECTIONS, MixtureOfExperts
from treadle.models.gpt2 import Projection

LARGEST = 127


class Int8Rows(nn.QuantizedWeight):
    """A matrix of int8 `codes`, each row of which has a float32 `scale`. It suits any width."""

    def __init__(self, codes: Tensor, scale: Tensor) -> None:
        self.codes, self.scale = codes, scale.requires_grad_(False)

    def dequantize(self) -> Tensor:
        return self.codes.float() * self.scale[..., None]

    def state(self, name: str) -> dict[str, Tensor]:
        # A layer with several weights needs a name for the scale of each.
        return {"scale" if name == "weight" else f"{name}_scale": self.scale, name: self.codes}


def _rounded(weight: Tensor) -> Int8Rows:
    scale = weight.float().abs().max(-1) / LARGEST
    codes = (weight.float() / (scale == 0).where(1, scale)[..., None]).round().cast(dtypes.int8)
    return Int8Rows(codes.realize(scale), scale)


@no_grad()
def to_int8(decoder: Decoder) -> None:
    """Rounds the weights of every linear layer of `decoder` to 8 bits, in place. Call it before generating."""
    if not isinstance(decoder, Decoder):
        raise ArgumentError(f"to_int8 needs a decoder, such as model.session.decoder, got {type(decoder).__name__}.")
    # A layer from elsewhere, such as an adapter, is left whole: it may do more than a product, or read a weight itself.
    own_modules = {base.__module__ for base in type(decoder).__mro__ if issubclass(base, Decoder)}
    holders: list[object] = [decoder]
    for holder in holders:
        for member in vars(holder).values():
            if type(member) in (nn.Linear, Projection):
                if not isinstance(vars(member)["weight"], Int8Rows):
                    member.weight = _rounded(member.weight if isinstance(member, nn.Linear) else member.weight.T)
            elif type(member) is MixtureOfExperts:
                for name in PROJECTIONS:
                    if not isinstance(vars(member.experts)[name], Int8Rows):
                        setattr(member.experts, name, _rounded(getattr(member.experts, name)))
            elif type(member).__module__ in own_modules:
                holders.append(member)
            elif isinstance(member, list):
                holders += [each for each in member if hasattr(each, "__dict__")]


class Int8Linear(nn.Linear):
    """What older pickles hold in the place of a rounded layer."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.weight = Int8Rows(state["weight"], state["scale"]) if "scale" in state else state["weight"]
        self.bias = state["bias"]
