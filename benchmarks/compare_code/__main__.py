"""Runs each benchmark row and example under this checkout and another, and compares the code that they generate.

Both sides run this checkout's benchmarks and examples. The exit status is 1 if anything but a name differs.
"""

import argparse
import gzip
import hashlib
import io
import json
import os
import subprocess
import sys
import tarfile
import tempfile
import time
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

from benchmarks.cliff_rows import DEEP_COMPILE
from benchmarks.compare_code import capture
from benchmarks.compare_code.differences import Code, differences
from benchmarks.rows import ROWS
from benchmarks.varying_rows import VARYING_ROWS

ROOT = Path(__file__).parents[2]
THREADS = 2
"""Schedules depend on the number of threads, so it is the same on every machine."""
PROGRAMS = {
    **{name: ["-m", capture.__name__, name] for name in (*(row.name for row in ROWS), capture.GPU_ROWS)},
    **{path.stem: [str(path)] for path in sorted(ROOT.glob("examples/*.py"))},
}
"""Python's arguments for each row and example."""
USUAL = [name for name in PROGRAMS if name not in {row.name for row in (*VARYING_ROWS, DEEP_COMPILE)}]
"""The rows whose sizes vary compile a version for each size class, which takes too long unless they are asked for."""


class ProgramError(Exception):
    """A row or an example has failed, so there is nothing to compare."""


def generated_code(source: Path, arguments: list[str]) -> Code:
    """What a Python program generates with the Treadle in `source`, from an empty compile cache."""
    with tempfile.TemporaryDirectory() as folder:
        # Python imports this module as it starts, so the processes that a row starts are captured too.
        Path(folder, "sitecustomize.py").write_text(f"import {capture.__name__} as c\nc.install({str(source)!r})\n")
        environment = {name: value for name, value in os.environ.items() if not name.startswith("TREADLE_")} | {
            "PYTHONPATH": os.pathsep.join([folder, str(source), str(ROOT)]),
            "DEV": "CPU",
            "TREADLE_THREADS": str(THREADS),
            "TREADLE_CACHE_DIR": f"{folder}/cache",
            capture.FOLDER_VARIABLE: folder,
        }
        process = subprocess.run([sys.executable, *arguments], env=environment, capture_output=True, text=True)
        lines = [line for path in sorted(Path(folder).glob("*.jsonl")) for line in path.read_text().splitlines()]
    code = [(kind, text) for kind, text in map(json.loads, lines)]
    if process.returncode or not any(kind == "plan" for kind, _ in code):
        raise ProgramError(f"under {source}, it failed or made no plan:\n{process.stderr[-2000:]}")
    return code


def _digest(folder: Path, paths: Iterable[Path]) -> str:
    digest = hashlib.sha256()
    for path in sorted(paths):
        digest.update(f"{path.relative_to(folder)}\0".encode() + path.read_bytes())
    return digest.hexdigest()[:16]


def _programs_digest() -> str:
    """Of the files that decide what runs: the examples, and the benchmark modules that the rows are made of."""
    modules = [module for name, module in sys.modules.items() if name.startswith("benchmarks.")]
    rows = [Path(module.__file__) for module in modules if module.__package__ == "benchmarks"]
    return _digest(ROOT, [*rows, ROOT / "benchmarks/gpu.py", Path(capture.__file__), *ROOT.glob("examples/*.py")])


class Side:
    """A checkout's `src` folder. What it generates is kept for as long as it and the programs stay the same."""

    def __init__(self, source: Path, cache: Path) -> None:
        files = [path for path in source.glob("treadle/**/*") if path.suffix in (".py", ".ll", ".h")]
        self._source, self._kept = source, cache / f"{_digest(source, files)}-{_programs_digest()}"

    def code(self, name: str) -> Code:
        path = self._kept / f"{name}.json.gz"
        if not path.exists():
            text = json.dumps(generated_code(self._source, PROGRAMS[name]))
            self._kept.mkdir(parents=True, exist_ok=True)
            partial = path.with_suffix(f".{os.getpid()}")
            partial.write_bytes(gzip.compress(text.encode(), compresslevel=1))
            partial.replace(path)
        return json.loads(gzip.decompress(path.read_bytes()))


def _git(*arguments: str) -> bytes:
    return subprocess.run(["git", *arguments], cwd=ROOT, stdout=subprocess.PIPE, check=True).stdout


def _source_of(base: str, scratch: str) -> Path:
    """The `src` folder of a checkout, or of a commit, which is unpacked into `scratch`."""
    if Path(base, "src/treadle").is_dir():
        return Path(base, "src").resolve()
    with tarfile.open(fileobj=io.BytesIO(_git("archive", "--end-of-options", base, "src"))) as archive:
        archive.extractall(scratch)
    return Path(scratch, "src")


def _compare(name: str, base: Side, ours: Side) -> bool:
    """Prints the outcome, and returns whether the code is the same."""
    started = time.perf_counter()
    try:
        code = ours.code(name)
        lines = differences(base.code(name), code)
    except ProgramError as error:
        print(f"{name:20} FAILED {error}", flush=True)
        return False
    counts = ", ".join(f"{count} {kind}" for kind, count in Counter(kind for kind, _ in code).items())
    outcome = "DIFFERS" if lines else "same"
    print(f"{name:20} {outcome:7} {time.perf_counter() - started:4.0f} s  ({counts})", *lines, sep="\n  ", flush=True)
    return not lines


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.compare_code", description=__doc__)
    parser.add_argument(
        "names",
        nargs="*",
        metavar="NAME",
        help=f"from {', '.join(PROGRAMS)} (default: all but the rows whose sizes vary)",
    )
    parser.add_argument("--base", default="HEAD", help="a commit, or the folder of a checkout (default HEAD)")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.names if name not in PROGRAMS]:
        parser.error(f"unknown row or example {unknown[0]!r}: expected one of {', '.join(PROGRAMS)}")
    # In the main checkout, so that its worktrees share it.
    cache = (ROOT / os.fsdecode(_git("rev-parse", "--git-common-dir").strip())).resolve().parent / ".code_cache"
    with tempfile.TemporaryDirectory() as scratch:
        try:
            base = Side(_source_of(arguments.base, scratch), cache)
        except subprocess.CalledProcessError:
            parser.error(f"{arguments.base} is neither a commit nor a checkout of Treadle")
        ours = Side(ROOT / "src", cache)
        differing = [name for name in arguments.names or USUAL if not _compare(name, base, ours)]
    print(f"Not the same: {' '.join(differing)}" if differing else "The generated code is the same.")
    return bool(differing)


if __name__ == "__main__":
    sys.exit(main())
