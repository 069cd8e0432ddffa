"""PyTorch's names for arguments, given to every method that has one of those arguments."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

from treadle.support.errors import DTypeError

SPELLINGS = {"dim": "axis", "dims": "axis", "min": "min_", "max": "max_", "sorted": "sorted_"}
"""PyTorch's name for an argument, and Treadle's."""
WITH_INDICES_IN_PYTORCH = ("max", "min")
"""Given `dim`, PyTorch's also return the indices. `x.max(dim=1)[0]` would run here, and mean something else."""


@functools.cache  # A method may have two names, and stays one object.
def _with_spellings(method: Callable[..., Any]) -> Callable[..., Any]:
    name, parameters = method.__name__, inspect.signature(method).parameters
    spellings = {theirs: ours for theirs, ours in SPELLINGS.items() if ours in parameters and theirs not in parameters}
    if not spellings:
        return method

    @functools.wraps(method)
    def spelled(*args: Any, **options: Any) -> Any:
        if not options:
            return method(*args)
        for theirs in spellings.keys() & options.keys():
            if name in WITH_INDICES_IN_PYTORCH:
                raise DTypeError(
                    f"{name} takes no {theirs}=, since PyTorch's then gives indices too. Write {name}(axis=...) for "
                    f"the values, and arg{name}({theirs}=...) for the indices."
                )
            if spellings[theirs] in options:
                raise DTypeError(f"{name} got both {theirs}= and {spellings[theirs]}=, which are one argument.")
            options[spellings[theirs]] = options.pop(theirs)
        return method(*args, **options)

    return spelled


def accept_spellings(tensor_class: type) -> None:
    for family in tensor_class.__mro__:
        for name, member in vars(family).copy().items():
            if inspect.isfunction(member) and not name.startswith("_"):
                setattr(family, name, _with_spellings(member))
