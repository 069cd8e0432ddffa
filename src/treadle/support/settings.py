"""Settings: one frozen value in a context variable, with defaults from the environment."""

from __future__ import annotations

import difflib
import functools
import inspect
import operator
import os
import sys
from collections.abc import AsyncGenerator, Callable, Generator, Iterator
from contextlib import ContextDecorator, contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple, TypeVar, cast

from treadle.support.cpus import MAX_THREADS, usable_cpus
from treadle.support.errors import DeviceError, SettingError
from treadle.support.recorder import recorder

Function = TypeVar("Function", bound=Callable[..., Any])

BACKENDS = ("CPU", "CUDA", "CL", "WEBGPU", "REF", "SIM")
TARGETS = (
    "host", "amx", "avx512bf16", "avx512vnni", "avx512", "avxvnni", "avx2", "sse2", "neondot", "neon",
    "sm_80", "sm_90", "apple", "gfx1100",
)  # fmt: skip


class Settings(NamedTuple):
    DEV: str = ""
    """Empty until it is set: which device is best is found out only when one is needed."""
    DEBUG: int = 0
    NOOPT: int = 0
    BEAM: int = 0
    BEAM_SECONDS: float = 10.0
    TRAINING: int = 0
    NO_GRAD: int = 0
    AUTOCAST: str = "off"
    PCONTIG: int = 1
    PACK: int = 1
    ALLOW_TF32: int = 0
    ALLREDUCE: str = "auto"
    ALLREDUCE_16_BIT: int = 0
    TIMEOUT: float = 300.0
    TARGET: str = "host"
    THREADS: int = 1
    OPENMP: int = 0
    CACHE_DIR: str = ""
    VERIFY: int = 0
    VIZ: int = 0
    CHECK_NANS: int = 0

    @property
    def quiet(self) -> Settings:
        """These settings for a graph that the user did not write, and so should neither see nor wait for."""
        return self._replace(DEBUG=0, VIZ=0, BEAM=0)


class UnknownDeviceError(DeviceError, SettingError):
    """A device name, which may have come as an argument or as the setting DEV, is not one of ours."""


def parse_device(name: object) -> str:
    """The canonical spelling of a device: upper case, and without `:0`."""
    backend, colon, number = str(name).upper().partition(":")
    if not isinstance(name, str) or backend not in BACKENDS or (colon and not number.isdecimal()):
        raise UnknownDeviceError(f"unknown device {name!r}: expected {' or '.join(BACKENDS)}, with an optional ':n'.")
    return f"{backend}:{int(number)}" if colon and int(number) else backend


def _integer(low: int, high: int) -> Callable[[Any], int]:
    def parse(value: Any) -> int:
        try:
            number = int(value) if isinstance(value, str) else operator.index(value)
        except (TypeError, ValueError):
            number = low - 1
        if not low <= number <= high:
            raise ValueError(f"an integer from {low} to {high}")
        return int(number)

    return parse


def _seconds(value: Any) -> float:
    try:
        seconds = float(value)
    except (TypeError, ValueError, OverflowError):
        seconds = 0
    if not 0 < seconds < float("inf"):
        raise ValueError("a finite number of seconds above 0")
    return seconds


def _choice(names: tuple[str, ...]) -> Callable[[Any], str]:
    def parse(value: Any) -> str:
        if str(value).lower() not in names:
            raise ValueError(f"one of {', '.join(names)}")
        return str(value).lower()

    return parse


def _folder(value: Any) -> str:
    if not isinstance(value, str | os.PathLike):
        raise ValueError("a path")
    return os.path.expanduser(value)


_PARSERS: dict[str, Callable[[Any], Any]] = {
    "DEV": parse_device,
    "DEBUG": _integer(0, 7),
    "NOOPT": _integer(0, 1),
    "BEAM": _integer(0, 1024),
    "BEAM_SECONDS": _seconds,
    "TRAINING": _integer(0, 1),
    "NO_GRAD": _integer(0, 1),
    "AUTOCAST": _choice(("off", "bfloat16", "float16")),
    "ALLOW_TF32": _integer(0, 1),
    "PCONTIG": _integer(0, 2),
    "PACK": _integer(0, 1),
    "ALLREDUCE": _choice(("auto", "naive", "ring", "all2all")),
    "ALLREDUCE_16_BIT": _integer(0, 1),
    "TIMEOUT": _seconds,
    "TARGET": _choice(TARGETS),
    "THREADS": _integer(1, MAX_THREADS),
    "OPENMP": _integer(0, 1),
    "CACHE_DIR": _folder,
    "VERIFY": _integer(0, 1),
    "VIZ": _integer(0, 1),
    "CHECK_NANS": _integer(0, 1),
}
_READ_WITHOUT_PREFIX = ("ALLOW_TF32", "DEV", "DEBUG", "BEAM", "NOOPT", "VIZ")


def _parse(name: str, value: object) -> Any:
    if name not in _PARSERS:
        close = difflib.get_close_matches(name.upper(), _PARSERS, n=1)
        hint = f"Did you mean {close[0]}?" if close else f"The settings are {', '.join(_PARSERS)}."
        raise SettingError(f"unknown setting {name}. {hint}")
    try:
        return _PARSERS[name](value)
    except UnknownDeviceError:
        raise
    except ValueError as expected:
        raise SettingError(f"setting {name} must be {expected}, got {value!r}.") from None


_thread_limits: list[int] = []
_environment: dict[str, Any] = {}
"""The settings that were last read from the environment."""


def _asks_for_origins(values: dict[str, Any]) -> int:
    """What these settings add to `recorder.askers`."""
    return 1 if values.get("VIZ") or values.get("CHECK_NANS") or values.get("DEBUG", 0) >= 2 else 0


@functools.cache
def default_threads() -> int:
    """What THREADS is unless it is set."""
    return min([usable_cpus(), *_thread_limits])


def limit_threads(count: int) -> None:
    """Lowers the default of THREADS, for a process that shares its cores."""
    _thread_limits.append(count)
    default_threads.cache_clear()
    _from_environment.cache_clear()


@functools.cache
def _from_environment() -> Settings:
    values: dict[str, Any] = {"THREADS": default_threads()}
    for name in _PARSERS:
        if text := os.environ.get(f"TREADLE_{name}"):
            values[name] = _parse(name, text)
        elif name in _READ_WITHOUT_PREFIX and name in os.environ:
            try:
                values[name] = _parse(name, os.environ[name])
            except SettingError:
                continue  # A bare name with a foreign value belongs to another program.
    # `limit_threads` has the environment read again, and what it asks for must count only once.
    change = _asks_for_origins(values) - _asks_for_origins(_environment)
    recorder.askers += change
    _environment.clear()
    _environment.update(values)
    return Settings(**values)


_stack: ContextVar[tuple[Settings, ...]] = ContextVar("settings", default=())
_defaults: list[Settings] = []


def settings() -> Settings:
    """The settings in force."""
    stack = _stack.get()
    if stack:
        return stack[-1]
    return _defaults[-1] if _defaults else _from_environment()


@contextmanager
def defaults_changed(**values: Any) -> Iterator[None]:
    """Changes settings for all threads, as the environment does. A `Context` reaches only its own thread."""
    _defaults.append(settings()._replace(**values))
    try:
        yield
    finally:
        _defaults.pop()


class Context(ContextDecorator):
    """Changes settings inside a `with` block or a decorated function: `with Context(DEBUG=2): ...`."""

    def __init__(self, **values: object) -> None:
        self._values = {name: _parse(name, value) for name, value in values.items()}
        self._askers = _asks_for_origins(self._values)

    def __enter__(self) -> Context:
        outer, own = _stack.get(), settings()._replace(**self._values)
        try:
            _stack.set((*outer, own))
        except BaseException:  # An interrupt here would skip `__exit__`.
            _stack.set(outer)
            raise
        recorder.askers += self._askers
        return self

    def __exit__(self, *_: object) -> None:
        _stack.set(_stack.get()[:-1])
        recorder.askers -= self._askers

    def __call__(self, function: Function) -> Function:
        # The body of a generator or a coroutine runs only after the call has returned.
        if inspect.isgeneratorfunction(function):
            wrapped = _generator_inside(self, function)
        elif inspect.isasyncgenfunction(function):
            wrapped = _async_generator_inside(self, function)
        elif inspect.iscoroutinefunction(function):
            wrapped = _coroutine_inside(self, function)
        else:
            return super().__call__(function)
        return cast(Function, functools.wraps(function)(wrapped))


@contextmanager
def _resumed(context: Context, opened: list[Settings]) -> Iterator[None]:
    """Runs one step of a decorated generator inside `context`.

    The generator may yield inside `with Context` blocks of its own. `opened` keeps those between steps, so that its
    caller is outside them.
    """
    with context:
        own = _stack.get()
        try:
            _stack.set((*own, *opened))
            yield
        finally:
            opened[:] = _stack.get()[len(own) :]
            _stack.set(own)


def _generator_inside(context: Context, function: Callable[..., Any]) -> Callable[..., Any]:
    def generate(*arguments: Any, **options: Any) -> Generator[Any, Any, Any]:
        steps = function(*arguments, **options)
        opened: list[Settings] = []
        resume, sent = steps.send, None
        while True:
            with _resumed(context, opened):
                try:
                    value = resume(sent)
                except StopIteration as stop:
                    return stop.value
            try:
                resume, sent = steps.send, (yield value)
            except BaseException as error:  # Closing too, so that the generator cleans up under its settings.
                resume, sent = steps.throw, error

    return generate


def _async_generator_inside(context: Context, function: Callable[..., Any]) -> Callable[..., Any]:
    async def generate(*arguments: Any, **options: Any) -> AsyncGenerator[Any, Any]:
        steps = function(*arguments, **options)
        opened: list[Settings] = []
        # An event loop closes every generator that it has seen start. It must leave this one to its wrapper.
        hooks = sys.get_asyncgen_hooks()
        try:
            sys.set_asyncgen_hooks(None, lambda _: None)
            step = steps.asend(None)
        finally:
            sys.set_asyncgen_hooks(*hooks)
        while True:
            with _resumed(context, opened):
                try:
                    value = await step
                except StopAsyncIteration:
                    return
            try:
                step = steps.asend((yield value))
            except BaseException as error:
                step = steps.athrow(error)

    return generate


def _coroutine_inside(context: Context, function: Callable[..., Any]) -> Callable[..., Any]:
    async def run(*arguments: Any, **options: Any) -> Any:
        with context:  # Each task has its own settings, so these do not reach the others while it waits.
            return await function(*arguments, **options)

    return run
