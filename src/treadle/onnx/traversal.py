"""Internal: what the operators of one pass over a model's graph share."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field

from treadle.onnx.values import OnnxValue


@dataclass
class Traversal:
    is_differentiated: bool = False
    """Whether a gradient may be taken of the outputs."""
    is_jitted: bool = False
    """Whether the model's own `jit` is tracing the graph."""
    nonzeros: dict[OnnxValue, OnnxValue] = field(default_factory=dict)
    """The result of `NonZero` for each of its inputs so far."""


class DataNeededError(Exception):
    """The way through the graph depends on more data than a trace could be tied to, so the model goes without jit."""


_traversal: ContextVar[Traversal] = ContextVar("traversal")
current_traversal = _traversal.get


@contextlib.contextmanager
def traversing(traversal: Traversal) -> Iterator[None]:
    token = _traversal.set(traversal)
    try:
        yield
    finally:
        _traversal.reset(token)
