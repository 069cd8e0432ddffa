"""`jit`: trace a function once for each signature, then replay its whole plan in one native call."""

from __future__ import annotations

import functools
import sys
import threading
import types
from collections.abc import Callable, Container
from typing import TYPE_CHECKING, Any, Generic, ParamSpec, Protocol, TypeVar, overload

from treadle.ir.graph import Renaming, map_sizes
from treadle.ir.index import Affine, Symbol
from treadle.lazy.cell import active_trace
from treadle.support.collector import collector_paused
from treadle.support.errors import TraceError
from treadle.support.forks import fork_delay
from treadle.support.recorder import recorder
from treadle.support.settings import settings
from treadle.support.tree import Structure, flatten_tree, unflatten_tree
from treadle.tensor.base import TensorBase
from treadle.tracing.binding import Binding
from treadle.tracing.integers import dynamic_axes, is_constant
from treadle.tracing.replay import UNFIT, Call, Replay, Unfit
from treadle.tracing.retracing import (
    CAPTURED,
    NEEDS_SIZE,
    RETRACE_WARNING,
    Signature,
    change_since,
    leaf_names,
    warn_of_retracing,
)
from treadle.tracing.shortcut import Shortcut, constant_key, has_shortcut
from treadle.tracing.traced import TracedFunction

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")

MAX_SIGNATURES = 256
MAX_VARIANTS = 64
"""The traces of one signature: for different states of the captured tensors, such as with and without gradients, and
for sizes that take the function's Python different ways."""


def _describe(leaves: list[Any], is_dynamic: bool) -> tuple[tuple[Any, ...], list[Symbol], list[int]]:
    """What the signature knows of each argument, the `Variable`s in them, and the sizes that it leaves open."""
    rename: Renaming | None = None  # Most calls have no `Variable`, so it is made on first use.
    descriptions: list[Any] = []
    sizes: list[Any] = []
    for leaf in leaves:
        if isinstance(leaf, TensorBase):
            value = leaf._value
            shape: Any = value.shape
            if is_dynamic and (varying := dynamic_axes(value)):
                sizes += [shape[axis] for axis in varying]
                shape = tuple([None if axis in varying else size for axis, size in enumerate(shape)])
            if Affine in map(type, shape):
                rename = rename or Renaming()
                shape = map_sizes(shape, rename)
            descriptions.append((shape, value.dtype, value.device, is_constant(value), value.slot is not None))
        elif isinstance(leaf, Affine):
            rename = rename or Renaming()
            descriptions.append(rename(leaf))
        else:
            descriptions.append(constant_key(leaf))
    return tuple(descriptions), list(rename.standard) if rename else [], sizes


def _as_values(results: Result) -> Result:
    """`results` with each tensor cloned: what a replay would give, for a call that is part of another trace."""
    leaves: list[Any] = []
    structure = flatten_tree(results, leaves)
    values: Result = unflatten_tree(
        structure, (leaf.clone() if isinstance(leaf, TensorBase) else leaf for leaf in leaves)
    )
    return values


class _Traces:
    """Those of one signature. The lock is held to make one, so only callers that need the same trace wait for it."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.replays: list[Replay] = []
        self._shortcut: Shortcut | None = None

    def shortcut_to(self, replay: Replay, binding: Binding, call: Call, structure: Any, leaves: list[Any]) -> Shortcut:
        if (shortcut := self._shortcut) is None or shortcut.binding is not binding:
            shortcut = self._shortcut = Shortcut(replay, binding, call, structure, leaves)
        return shortcut

    def fitting(self, call: Call, tried: Container[Replay]) -> tuple[Replay, Binding] | None:
        for replay in self.replays:
            if replay not in tried and replay.fits(call.arguments) and (binding := replay.bind(call.integers)):
                return replay, binding
        return None


class _Decorator(Protocol):
    def __call__(self, function: Callable[Parameters, Result]) -> Jit[Parameters, Result]: ...


class Jit(Generic[Parameters, Result]):
    """Compiles a function or method of tensors. Use it as the decorator `@td.jit`.

    The function is traced once for each signature: the tensors' shapes, dtypes and devices, the bounds of `Variable`s,
    the values of other arguments, and the settings. Tensors that it captures are inputs, and its writes happen on
    every call. With `dynamic`, as in `@td.jit(dynamic=True)`, the sizes of tensor arguments are run-time integers.
    """

    @overload
    def __new__(cls, function: Callable[Parameters, Result], *, dynamic: bool = False) -> Jit[Parameters, Result]: ...
    @overload
    def __new__(cls, *, dynamic: bool = False) -> _Decorator: ...  # type: ignore[misc]
    def __new__(cls, function: Any = None, *, dynamic: bool = False) -> Any:
        return functools.partial(cls, dynamic=dynamic) if function is None else super().__new__(cls)

    def _start(self, function: Callable[Parameters, Result], *, dynamic: bool = False) -> None:
        self._is_dynamic = bool(dynamic)
        functools.update_wrapper(self, function, updated=())
        self._function = function
        self._name = getattr(function, "__name__", type(function).__name__)
        self._attribute: str | None = None
        self._traces: dict[tuple[Any, ...], _Traces] = {}
        self._shortcut: Shortcut | None = None
        """That of the last call."""
        self._has_warned = False

    if not TYPE_CHECKING:  # A checker that sees this ignores the two forms of `__new__`.
        __init__ = _start

    def __set_name__(self, _: type, name: str) -> None:
        self._attribute = name

    def __get__(self, instance: Any, _: type | None = None) -> Callable[..., Result]:
        if instance is None:
            return self
        if self._attribute is None or not hasattr(instance, "__dict__"):
            return types.MethodType(self, instance)
        # Kept on the instance, so that its traces, and the tensors that they capture, die with it.
        key = f"_jit_{self._attribute}_{id(self)}"
        bound: Jit[..., Result] | None = vars(instance).get(key)
        if bound is None or getattr(bound._function, "__self__", None) is not instance:
            bound = vars(instance)[key] = Jit(types.MethodType(self._function, instance), dynamic=self._is_dynamic)
        return bound

    def __reduce__(self) -> str | tuple[Any, ...]:
        """A copy starts without traces, because they capture the tensors of the original."""
        name = getattr(self, "__qualname__", "")
        if getattr(sys.modules.get(self.__module__), name, None) is self:
            return name  # The function cannot be pickled, since the decorator has taken its name.
        return functools.partial(Jit, dynamic=True) if self._is_dynamic else Jit, (self._function,)

    def reset(self) -> None:
        """Forgets every trace."""
        self._traces = {}
        self._shortcut = None

    def __call__(self, *args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        if active_trace.get() is not None:
            return _as_values(self._function(*args, **kwargs))
        if (shortcut := self._shortcut) is None:
            results = UNFIT
        elif shortcut.is_flat and not kwargs:
            results = shortcut.run(args)
        else:
            results = shortcut.run_nested(args, kwargs)
        while results is UNFIT:  # Again only if another thread has just changed the type of a captured tensor.
            results = self._call_by_signature(args, kwargs)
        return results  # type: ignore[no-any-return]

    def _call_by_signature(self, args: Any, kwargs: Any) -> Any:
        """Tries the traces of the call's signature in turn, and makes a new one if none serves. May give UNFIT."""
        leaves: list[Any] = []
        structure = flatten_tree(args, leaves), flatten_tree(kwargs, leaves) if kwargs else None
        descriptions, variables, sizes = _describe(leaves, self._is_dynamic)
        signature = (structure, descriptions, settings())
        arguments = [leaf for leaf in leaves if isinstance(leaf, TensorBase)]
        call = Call(arguments, variables, (*[each.read() for each in variables], *sizes))
        try:
            traces = self._traces.get(signature)
        except TypeError:
            raise self._unhashable(structure, leaves) from None
        if traces is None:
            traces = self._add_signature(signature)
        tried: list[Replay] = []
        measured: tuple[int, ...] = ()
        while True:
            if (found := traces.fitting(call, tried)) is None:
                with fork_delay.lock, traces.lock, collector_paused():
                    while (found := traces.fitting(call, tried)) is None:
                        with recorder.because(self._reason_to_trace(Signature(*signature), traces, arguments)):
                            new = self._trace(structure, leaves, variables, measured)
                            traces.replays = [new, *traces.replays[: MAX_VARIANTS - 1]]
                            new.bind(call.integers)  # This compiles it.
            replay, binding = found
            if replay.writes_through_alias(arguments):
                # Captured tensors share their cells as the real ones do, so this call is traced as a closure.
                return Jit(lambda: self._function(*args, **kwargs))()
            if not variables and not replay.measures and has_shortcut(leaves):
                self._shortcut = traces.shortcut_to(replay, binding, call, structure, leaves)
            if not isinstance(results := replay(call, binding), Unfit):
                return results
            tried.append(replay)
            measured = results.measured

    def _add_signature(self, signature: tuple[Any, ...]) -> _Traces:
        """The oldest signatures make room for it."""
        for oldest in [*self._traces][: 1 - MAX_SIGNATURES]:
            self._traces.pop(oldest, None)
        return self._traces.setdefault(signature, _Traces())

    def _trace(self, structure: Any, leaves: list[Any], variables: list[Symbol], measured: tuple[int, ...]) -> Replay:
        return Replay(TracedFunction(self._function, structure, leaves, variables, self._is_dynamic, measured))

    def _reason_to_trace(self, signature: Signature, traces: _Traces, arguments: list[TensorBase]) -> str:
        """For the recorder. It is also given as a warning, once, when the traces have become many."""
        if traces.replays:
            count = len(traces.replays) + 1
            change = NEEDS_SIZE if any(replay.fits(arguments) for replay in traces.replays) else CAPTURED
        else:
            earlier = [Signature(*each) for each, own in self._traces.copy().items() if own.replays]
            count, change = len(earlier) + 1, change_since(self._function, earlier, signature)
        if count == RETRACE_WARNING and not self._has_warned:
            self._has_warned = True
            warn_of_retracing(self._name, change, stacklevel=4)
        return f"jitted {self._name} is traced, because {change.cause}"

    def _unhashable(self, structure: tuple[Structure, Structure], leaves: list[Any]) -> TraceError:
        for name, leaf in zip(leaf_names(self._function, structure), leaves):
            try:
                hash(leaf)
            except TypeError:
                return TraceError(
                    f"argument '{name}' of jitted {self._name} has the unhashable type {type(leaf).__name__}. "
                    "Pass a Tensor, a Variable or a hashable value."
                )
        raise AssertionError("some argument is unhashable")
