"""Quantising all the layers of a model."""

import inspect
from collections.abc import Hashable, Iterator
from typing import NamedTuple

from treadle import ArgumentError, Tensor
from treadle.nn.members import named_tensors, walk
from treadle.nn.quantized.blocks import Blocks, require_encodable
from treadle.nn.quantized.weights import Quantizable, QuantizedWeight


class Place(NamedTuple):
    """A `Quantizable` attribute of a layer."""

    name: str
    layer: object
    attribute: str
    is_transposed: bool

    @property
    def held(self) -> Tensor | QuantizedWeight:
        weight: Tensor | QuantizedWeight = vars(self.layer)[self.attribute]
        return weight

    @property
    def identity(self) -> Hashable:
        """Equal for places that can share their blocks."""
        key = self.held.ancestry[0] if isinstance(self.held, Tensor) else id(self.held)
        return key, self.is_transposed

    def rows(self) -> Tensor:
        """The floats, with a row for each output."""
        weight: Tensor = getattr(self.layer, self.attribute)
        return weight.T if self.is_transposed else weight


def _places(model: object) -> Iterator[Place]:
    for path, holder in walk(model):
        for attribute, member in getattr(holder, "__dict__", {}).items():
            declared = inspect.getattr_static(type(holder), attribute, None)
            if isinstance(declared, Quantizable) and isinstance(member, Tensor | QuantizedWeight):
                yield Place(path + attribute, holder, attribute, declared.transposed)


def _require_ties_kept(model: object, places: list[Place]) -> None:
    """Only layers that read one tensor in one way can go on sharing it as blocks."""
    by_name = {place.name: place for place in places}
    relatives: dict[Hashable, list[tuple[str, Tensor]]] = {}
    for name, tensor in named_tensors(model):
        relatives.setdefault(tensor.ancestry[-1], []).append((name, tensor))
    for place in places:
        if not isinstance(weight := place.held, Tensor):
            continue
        for name, other in relatives[weight.ancestry[-1]]:
            is_tied = weight.ancestry[0] in other.ancestry or other.ancestry[0] in weight.ancestry
            if is_tied and not (name in by_name and by_name[name].identity == place.identity):
                raise ArgumentError(
                    f"{place.name} cannot be quantised: it is tied to {name}, which cannot share its blocks. "
                    "Give one of them a clone(), or quantise a part of the model."
                )


def quantize(model: object, format: str) -> None:
    """Replaces the weights of `model`'s `Linear` and `Embedding` layers by `"q8_0"`, `"q4_0"` or `"q4_k"` blocks.

    Tied weights stay tied. If any weight does not fit, nothing changes. Call it before a jitted function first uses
    the model, since a trace keeps the tensors that it has captured.
    """
    if not (places := list(_places(model))):
        raise ArgumentError(f"quantize found no Linear or Embedding layer in the {type(model).__name__}.")
    places = [place for place in places if not (isinstance(place.held, Blocks) and place.held.format == format)]
    for place in places:
        require_encodable(place.name, tuple(map(int, place.rows().shape)), format)
    _require_ties_kept(model, places)
    blocks: dict[Hashable, Blocks] = {}
    for place in places:
        if place.identity not in blocks:
            try:
                blocks[place.identity] = Blocks.quantize(place.rows(), format)
            except ArgumentError as error:
                raise ArgumentError(f"{place.name} cannot be quantised: {error}") from None
    # All are looked up first, because a layer that the model holds twice has two places.
    for place, weight in [(place, blocks[place.identity]) for place in places]:
        setattr(place.layer, place.attribute, weight)
