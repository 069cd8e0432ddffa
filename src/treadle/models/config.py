"""Internal: checked access to the entries of a `config.json`."""

import math
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from treadle import Tensor
from treadle.models.errors import ModelError

Choice = TypeVar("Choice")
Activation = Callable[[Tensor], Tensor]

ACTIVATIONS: dict[str, Activation] = {
    "silu": Tensor.silu,
    "swish": Tensor.silu,
    "relu": Tensor.relu,
    "gelu": lambda x: x.gelu(approximate="none"),
    "gelu_new": Tensor.gelu,
    "gelu_fast": Tensor.gelu,
    "gelu_pytorch_tanh": Tensor.gelu,
}

EVERY_DECODER = {"is_causal": True, "per_layer_config": {}}
"""Entries that transformers reads for any architecture, each with the only value that is implemented."""


class Config:
    """The entries of a config. Each method checks one, and takes its `default` if the entry is absent or null.

    An architecture's `defaults` fill in only absent entries, since a null may turn a feature off.
    """

    def __init__(self, entries: Mapping[str, Any], defaults: Mapping[str, Any] | None = None) -> None:
        self.entries = {key: value for key, value in {**(defaults or {}), **entries}.items() if value is not None}

    def _get(self, key: str, default: object, expected: str, is_valid: Callable[[Any], bool]) -> Any:
        value = self.entries.get(key, default)
        if not is_valid(value):
            found = "it is missing" if value is None else f"got {value!r:.60}"
            raise ModelError(f"the model's config needs {key} to be {expected}, but {found}.")
        return value

    def size(self, key: str, default: int | None = None) -> int:
        return int(self._get(key, default, "a positive integer", lambda value: type(value) is int and value > 0))

    def count(self, key: str, default: int) -> int:
        return int(self._get(key, default, "an integer of at least 0", lambda value: type(value) is int and value >= 0))

    def number(self, key: str, default: float | None = None) -> float:
        return float(self._get(key, default, "a positive number", is_positive_number))

    def flag(self, key: str, default: bool) -> bool:
        return bool(self._get(key, default, "true or false", lambda value: value in (True, False)))

    def section(self, key: str) -> dict[str, Any]:
        return dict(self._get(key, {}, "an object", lambda value: isinstance(value, Mapping)))

    def choice(self, key: str, choices: Mapping[str, Choice], default: str | None = None) -> Choice:
        name = self._get(key, default, "a name", lambda value: isinstance(value, str))
        if name not in choices:
            raise ModelError(f"unsupported {key} {name!r}: expected one of {', '.join(choices)}.")
        return choices[name]

    def items(self, key: str, expected: str, is_valid: Callable[[Any], bool]) -> list[Any]:
        """A list, of which a file may give the only item by itself."""
        value = self._get(key, [], expected, lambda value: all(map(is_valid, _listed(value))))
        return list(_listed(value))

    def token_ids(self, key: str) -> set[int]:
        return set(self.items(key, "token ids", lambda value: type(value) is int))

    def texts(self, key: str) -> list[str]:
        return self.items(key, "text", lambda value: isinstance(value, str))

    def require(self, supported: Mapping[str, object]) -> None:
        """Refuses an entry that has any value but the `supported` one."""
        for key, value in supported.items():
            if self.entries.get(key, value) != value:
                raise ModelError(f"the model's config sets {key} to {self.entries[key]!r:.60}, which is not supported.")


def is_positive_number(value: Any) -> bool:
    return type(value) in (int, float) and 0 < value < math.inf


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
