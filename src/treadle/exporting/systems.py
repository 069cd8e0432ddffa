"""What an export is made for: the system, which the file's suffix picks, and the processor."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from treadle.runtime.devices import target_of
from treadle.support.errors import ArgumentError
from treadle.support.settings import settings
from treadle.targets.target import CPUS, WASM, Target, architecture, runs_here, target_for

_LINUX = {"x86_64": "x86_64-unknown-linux-gnu", "aarch64": "aarch64-unknown-linux-gnu"}
_TRIPLES = {
    ".so": _LINUX,
    ".o": _LINUX,
    ".dylib": {"aarch64": "arm64-apple-macosx11.0.0"},
    ".dll": {"x86_64": "x86_64-pc-windows-msvc"},
    ".wasm": {"wasm32": WASM.triple},
}
_USUAL = {".dylib": "neondot", ".dll": "avx2", ".wasm": "wasm"}
"""What "host" means when this machine's processor is of another family."""


class Feature(NamedTuple):
    """Where a processor says that it has some instructions. `exported.c` explains the fields."""

    leaf: int
    subleaf: int
    word: int
    bit: int
    registers: int


_AVX, _AVX512, _TILES = 0x6, 0xE6, 0x60000
"""The bits of XCR0 that say that the system saves each set of registers."""
_FEATURES = {
    "fma": Feature(1, 0, 2, 12, _AVX), "movbe": Feature(1, 0, 2, 22, 0), "popcnt": Feature(1, 0, 2, 23, 0),
    "f16c": Feature(1, 0, 2, 29, _AVX), "sse2": Feature(1, 0, 3, 26, 0), "lzcnt": Feature(0x80000001, 0, 2, 5, 0),
    "bmi": Feature(7, 0, 1, 3, 0), "avx2": Feature(7, 0, 1, 5, _AVX), "bmi2": Feature(7, 0, 1, 8, 0),
    "avx512f": Feature(7, 0, 1, 16, _AVX512), "avx512dq": Feature(7, 0, 1, 17, _AVX512),
    "avx512cd": Feature(7, 0, 1, 28, _AVX512), "avx512bw": Feature(7, 0, 1, 30, _AVX512),
    "avx512vl": Feature(7, 0, 1, 31, _AVX512), "avx512vnni": Feature(7, 0, 2, 11, _AVX512),
    "avxvnni": Feature(7, 1, 0, 4, _AVX), "avx512bf16": Feature(7, 1, 0, 5, _AVX512),
    "amx-bf16": Feature(7, 0, 3, 22, _TILES), "amx-tile": Feature(7, 0, 3, 24, _TILES),
    "amx-int8": Feature(7, 0, 3, 25, _TILES),
    "neon": Feature(0, 0, 0, 1, 0), "dotprod": Feature(0, 0, 0, 20, 0),
}  # fmt: skip


def features_of(target: Target) -> dict[str, Feature]:
    """The features that the library checks for before it runs a kernel."""
    if target is WASM:
        return {}
    names = [each.removeprefix("+") for each in target.features.split(",") if each.startswith("+")]
    return {name: _FEATURES[name] for name in names}


def _nearest_to(host: Target) -> str:
    """The host's own code may use any instruction that it has, which is more than an export could check for."""
    named = [target_for(name, host.threads) for name in CPUS]
    return next(each.name for each in named if runs_here(each) and {*each.dot_units} <= {*host.dot_units})


def export_target(path: Path, name: str) -> Target:
    if path.suffix not in _TRIPLES:
        raise ArgumentError(f"the path of an export must end in one of {', '.join(_TRIPLES)}, got {path.name!r}.")
    if name not in (names := ("host", *CPUS, WASM.name)):
        raise ArgumentError(f"the target of an export must be one of {', '.join(names)}, got {name!r}.")
    triples, host = _TRIPLES[path.suffix], target_of("CPU", settings()._replace(TARGET="host"))
    if name == "host":
        name = _nearest_to(host) if architecture(host.triple) in triples else _USUAL[path.suffix]
    target = WASM if name == WASM.name else target_for(name, host.threads)
    if (family := architecture(target.triple)) not in triples:
        raise ArgumentError(f"a {path.suffix} export is for {' or '.join(triples)}, but target {name} is {family}.")
    return target if target is WASM else replace(target, triple=triples[family])
