"""List or clear the saved search results and the compiled kernels and plans."""

import argparse
from pathlib import Path

from treadle.backends.llvm.cache import OWN_NAME, cache_folder
from treadle.runtime.search import saved


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("action", nargs="?", choices=("list", "clear"), default="list", help="default: list")
    parser.add_argument("--only", choices=("searches", "code"), help="leave the other kind of entry out")
    parser.add_argument("--opts", action="store_true", help="list each result's opts, to paste into contiguous()")
    parser.set_defaults(run=run)


def _files(folder: Path, pattern: str) -> list[Path]:
    return sorted(path for path in folder.glob(pattern) if OWN_NAME.fullmatch(path.name) and path.is_file())


def _list_searches(paths: list[Path], with_opts: bool) -> None:
    entries = [entry for path in paths if (entry := saved.entry_at(path)) and entry.is_current]
    width = max((len(entry.kernel) for entry in entries), default=0)
    if entries:
        print(f"  {'kernel':{width}}  {'target':8}{'beam':>5}{'default us':>13}{'tuned us':>13}")
    for name, target, _, result in sorted(entries, key=lambda entry: -entry.result.seconds):
        times = f"{result.default_seconds * 1e6:13.1f}{result.seconds * 1e6:13.1f}"
        print(f"  {name:{width}}  {target:8}{result.width:5}{times}")
        if with_opts:
            print(f"    {list(result.opts)}")
    if unusable := len(paths) - len(entries):
        print(f"  {unusable} damaged or from another version of Treadle, and so not used")


def _count(paths: list[Path], noun: str) -> str:
    return f"1 {noun}" if len(paths) == 1 else f"{len(paths):,} {noun}s"


def _remove(paths: list[Path], noun: str) -> None:
    for path in paths:
        path.unlink(missing_ok=True)
    print(f"Removed {_count(paths, noun)}")


def run(arguments: argparse.Namespace) -> None:
    print(f"Cache: {cache_folder()}")
    if arguments.only != "code":
        searches = _files(saved.folder(), "*")
        if arguments.action == "clear":
            _remove(searches, "search result")
        else:
            print(_count(searches, "search result"))
            _list_searches(searches, arguments.opts)
    if arguments.only != "searches":
        code = _files(cache_folder() / "objects", "[0-9a-f][0-9a-f]/*") + _files(cache_folder() / "programs", "*/*")
        if arguments.action == "clear":
            _remove(code, "compiled file")
        else:
            print(f"{_count(code, 'compiled file')}, {sum(path.stat().st_size for path in code) / 2**20:.1f} MiB")
