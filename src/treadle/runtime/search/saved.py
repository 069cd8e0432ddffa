"""Search results on disk, one JSON file for each kernel and target. Whatever is not a sound entry is a miss."""

from __future__ import annotations

import hashlib
import json
import os
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from treadle.backends.llvm.cache import cache_folder, compiler_version, store
from treadle.ir.opt import AxisType, Opt, OptOps
from treadle.kernel.ir.stages import Kernel
from treadle.kernel.ir.text import kernel_text
from treadle.kernel.opts.apply import apply_opts
from treadle.support.errors import KernelOptError
from treadle.targets.target import Target

MAX_BYTES = 32 << 20
"""Some 8,000 results, which stand for a day of searching."""


class Result(NamedTuple):
    opts: tuple[Opt, ...]
    seconds: float
    default_seconds: float
    width: int
    budget: float


class Entry(NamedTuple):
    kernel: str
    target: str
    is_current: bool
    """Whether this version of the compiler wrote it."""
    result: Result


def folder() -> Path:
    return cache_folder() / "searches"


def _path(kernel: Kernel, target: Target) -> Path:
    key = f"{kernel_text(kernel)}\n{target}".encode(errors="surrogatepass")
    return folder() / f"{hashlib.sha256(key).hexdigest()}.json"


def _checksum(path: Path, fields: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps([path.name, fields], sort_keys=True).encode()).hexdigest()


def _plain(arg: Any) -> Any:
    """An opt's argument, as JSON can hold it."""
    if isinstance(arg, tuple):
        return list(map(_plain, arg))
    return {"role": arg.name} if isinstance(arg, AxisType) else arg


def _typed(arg: Any) -> Any:
    """The inverse of `_plain`."""
    if isinstance(arg, list):
        return tuple(map(_typed, arg))
    return AxisType[arg["role"]] if isinstance(arg, dict) else arg


def entry_at(path: Path) -> Entry | None:
    try:
        fields = dict(json.loads(path.read_bytes()))
        if fields.pop("checksum") != _checksum(path, fields):
            return None
        opts = tuple(Opt(OptOps[op], axis, _typed(arg)) for op, axis, arg in fields["opts"])
        times = float(fields["seconds"]), float(fields["default_seconds"])
        result = Result(opts, *times, int(fields["width"]), float(fields["budget"]))
        return Entry(str(fields["kernel"]), str(fields["target"]), fields["compiler"] == compiler_version(), result)
    except (OSError, ValueError, TypeError, KeyError, RecursionError):
        return None


def read(kernel: Kernel, target: Target) -> Result | None:
    path = _path(kernel, target)
    entry = entry_at(path)
    if entry is None or not entry.is_current:
        return None
    try:
        apply_opts(kernel, entry.result.opts, target)
    except KernelOptError:
        return None
    with suppress(OSError):
        os.utime(path)  # The folder is trimmed by age.
    return entry.result


def write(kernel: Kernel, target: Target, result: Result) -> None:
    """A disk that refuses only costs the next process a search."""
    path = _path(kernel, target)
    fields = result._asdict() | {
        "opts": [[opt.op.name, opt.axis, _plain(opt.arg)] for opt in result.opts],
        "kernel": kernel.name,
        "target": target.name,
        "compiler": compiler_version(),
    }
    store(path, json.dumps(fields | {"checksum": _checksum(path, fields)}).encode(), MAX_BYTES)
