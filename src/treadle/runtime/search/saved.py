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
    return list(map(_plain, arg)) if isinstance(arg, tuple) else {"role": arg.name} if type(arg) is AxisType else arg


def _typed(arg: Any) -> Any:
    return tuple(map(_typed, arg)) if isinstance(arg, list) else AxisType[arg["role"]] if type(arg) is dict else arg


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
    entry = entry_at(path := _path(kernel, target))
    if entry is None or not entry.is_current:
        return None
    try:
        apply_opts(kernel, entry.result.opts, target)
    except KernelOptError:
        return None
    with suppress(OSError):
        os.utime(path)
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
