"""Weights of 8 bits. Decoding is bound by reading the weights, and a kernel widens them for next to nothing."""

from treadle import ArgumentError, Tensor, dtypes, nn, no_grad
from treadle.models.decoder import Decoder
from treadle.models.gpt2 import Projection

LARGEST = 127


class Int8Linear:
    """`x @ (weight * scale).T + bias`, with an int8 `weight` and one scale for each output."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        self.scale = weight.float().abs().max(1) / LARGEST
        self.weight = (weight.float() / (self.scale == 0).where(1, self.scale)[:, None]).round().cast(dtypes.int8)
        self.bias = bias
        Tensor.realize(self.weight, self.scale)

    def __call__(self, x: Tensor) -> Tensor:
        result = x @ self.weight.float().T * self.scale
        return result if self.bias is None else result + self.bias


@no_grad()
def to_int8(decoder: Decoder) -> None:
    """Rounds the weights of every linear layer of `decoder` to 8 bits, in place. Call it before generating."""
    if not isinstance(decoder, Decoder):
        raise ArgumentError(f"to_int8 needs a decoder, such as model.session.decoder, got {type(decoder).__name__}.")
    # A layer from elsewhere, such as an adapter, is left whole: it may do more than a product, or read a weight itself.
    own_modules = {base.__module__ for base in type(decoder).__mro__ if issubclass(base, Decoder)}
    holders: list[object] = [decoder]
    for holder in holders:
        for name, member in vars(holder).items():
            if type(member) in (nn.Linear, Projection):
                weight = member.weight if isinstance(member, nn.Linear) else member.weight.T
                setattr(holder, name, Int8Linear(weight, member.bias))
            elif type(member).__module__ in own_modules:
                holders.append(member)
            elif isinstance(member, list):
                holders += [each for each in member if hasattr(each, "__dict__")]
