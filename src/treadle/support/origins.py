"""Where in the user's program a value was written."""

from __future__ import annotations

import contextlib
import functools
import linecache
import os
import sys
import sysconfig
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextvars import ContextVar
from types import FrameType
from typing import NamedTuple

MOST_FRAMES = 4
"""How many frames of the user's own code an origin keeps. It keeps as many again of Treadle's programs."""
_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_PROGRAMS = tuple(_PACKAGE + part for part in ("models", "onnx", os.path.join("cli", "demo")))
"""Treadle's programs, which are written on the public API, as a user's model is."""
_METHODS = _PACKAGE + os.path.join("tensor", "methods", "")
_UNTELLING = ("backward", "gradient", "assign", "sequential")
"""These methods say nothing of what the nodes that they make compute."""


class Line(NamedTuple):
    path: str
    number: int
    function: str
    text: str

    @property
    def label(self) -> str:
        return f"{os.path.basename(self.path)}:{self.number}"

    @property
    def is_ours(self) -> bool:
        """Whether the line is in one of Treadle's programs, such as a model."""
        return self.path.startswith(_PACKAGE)


class Origin:
    """The lines that made a node, innermost first, and the Tensor method that they called.

    A node that gets new sources keeps this very object, so its identity follows the node from pass to pass.
    """

    __slots__ = ("is_gradient", "lines", "method", "step")

    def __init__(
        self, lines: tuple[Line, ...] = (), method: str = "", is_gradient: bool = False, step: int | None = None
    ) -> None:
        self.lines, self.method, self.is_gradient = lines, method, is_gradient
        self.step = step
        """In a plan that may be shown, the number of the step that the node came from, in the graph as written."""

    @property
    def label(self) -> str:
        return self.lines[0].label if self.lines else ""

    def copy(self, is_gradient: bool = False) -> Origin:
        return Origin(self.lines, self.method, self.is_gradient or is_gradient, self.step)


class Origins:
    """The origins of a graph's steps. All instances are equal, so that they play no part in the graph as a key."""

    def __init__(self, origins: Sequence[Origin | None]) -> None:
        self.each = origins

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Origins)

    def __hash__(self) -> int:
        return 0

    def __repr__(self) -> str:
        return "Origins()"


class Attribution:
    """Where each step was written, for one of the graphs that share a plan.

    For a jitted function, `traced_at` are the lines of the call that traced it.
    """

    def __init__(self, origins: Iterable[Origin], traced_at: tuple[Line, ...] = ()) -> None:
        self._steps = tuple([(each.lines, each.method, each.is_gradient) for each in origins])
        self._traced_at, self._hash = traced_at, hash(self._steps)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Attribution) and (self._steps, self._traced_at) == (other._steps, other._traced_at)

    def __hash__(self) -> int:
        return self._hash

    def origin(self, planned: Origin, callers: tuple[Line, ...]) -> Origin:
        """What the origin of a plan's node stands for, in a run that the lines `callers` asked for."""
        if planned.step is None:
            return Origin()
        lines, method, is_gradient = self._steps[planned.step]
        if self._traced_at:  # This run's callers take the place of those that traced the function.
            inside = list(reversed(lines))
            for line in self._traced_at:
                if line in inside:
                    inside.remove(line)
            lines = _innermost([*reversed(inside), *callers])
        return Origin(lines, method, is_gradient)


@functools.cache
def _is_users(path: str) -> bool:
    """Whether a file is the user's, a library's or one of Treadle's programs, and not Treadle's core or Python's."""
    if path.startswith(_PACKAGE):
        return path.startswith(_PROGRAMS)
    is_standard = path.startswith(sysconfig.get_path("stdlib") + os.sep) and "-packages" + os.sep not in path
    return not (is_standard or path.startswith("<frozen"))


@functools.lru_cache(1 << 14)
def _line(path: str, number: int, function: str) -> Line:
    return Line(path, number, function, linecache.getline(path, number).strip())


_stated: ContextVar[Callable[[], Iterable[tuple[str, int, str]]] | None] = ContextVar("stated", default=None)


@contextlib.contextmanager
def written_at(frames: Callable[[], Iterable[tuple[str, int, str]]]) -> Iterator[None]:
    """A context for front ends that replay a program, in which operations are shown as written somewhere else.

    `frames` gives a path, a line number and a function's name for each, innermost first. It is called only if needed.
    """
    token = _stated.set(frames)
    try:
        yield
    finally:
        _stated.reset(token)


def _innermost(stack: Iterable[Line]) -> tuple[Line, ...]:
    """The first lines of `stack`. Treadle's programs count apart, or a deep model would crowd out the user's."""
    lines: list[Line] = []
    ours = 0
    for line in stack:
        if not line.is_ours:
            lines.append(line)
        elif ours < MOST_FRAMES:
            lines.append(line)
            ours += 1
        if len(lines) - ours == MOST_FRAMES:
            break
    return tuple(lines)


def _stack(frame: FrameType | None) -> Iterator[Line]:
    while frame:
        code = frame.f_code
        if _is_users(code.co_filename):
            yield _line(code.co_filename, frame.f_lineno, code.co_name)
            if code.co_name == "<module>":
                return  # Beyond it lies only what launched the program.
        frame = frame.f_back


def users_lines() -> tuple[Line, ...]:
    """The innermost frames of the stack that are neither Treadle's nor Python's."""
    if (frames := _stated.get()) and (stated := _innermost(_line(*frame) for frame in frames())):
        return stated
    return _innermost(_stack(sys._getframe(1)))


def users_method() -> str:
    """The outermost public Tensor method that is running on behalf of the user's innermost line, if there is one."""
    method = ""
    frame: FrameType | None = sys._getframe(1)
    while frame and not _is_users((code := frame.f_code).co_filename):
        is_method = code.co_filename.startswith(_METHODS) and code.co_qualname.count(".") == 1
        if is_method and not code.co_name.startswith("_") and code.co_name not in _UNTELLING:
            method = code.co_name.removesuffix("_")
        frame = frame.f_back
    return method


def users_line(may_be_stated: bool = False) -> Line | None:
    """The innermost line outside Treadle and its programs. Finding it is quick enough to do in case of an error.

    If it `may_be_stated`, a line that `written_at` gives comes first.
    """
    if may_be_stated and _stated.get():
        return next(iter(users_lines()), None)
    frame: FrameType | None = sys._getframe(1)
    while frame and not _is_outside(frame.f_code.co_filename):
        frame = frame.f_back
    return _line(frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_name) if frame else None


@functools.cache
def _is_outside(path: str) -> bool:
    return _is_users(path) and not path.startswith(_PACKAGE)
