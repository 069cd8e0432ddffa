"""Internal: from what a user calls a GGUF model to its files on disk."""

import os
import re
from collections.abc import Iterable
from pathlib import Path

from treadle.models import hub
from treadle.models.errors import ModelError

SUFFIX, MAGIC = ".gguf", b"GGUF"
PART = re.compile(r"(?P<stem>.*)-(?P<number>\d{5})-of-(?P<count>\d{5})\.gguf", re.ASCII)
"""The name of one file of a split model."""


def is_gguf(source: str | os.PathLike[str]) -> bool:
    """Whether `source` is a GGUF file. Some stores name a file for its hash, so the content is tried after the name."""
    path = Path(os.path.expanduser(source))
    if os.path.isdir(path):
        return False
    if path.suffix.lower() == SUFFIX:
        return True
    if not os.path.isfile(path):
        return False
    with open(path, "rb") as file:
        return file.read(len(MAGIC)) == MAGIC


def find_parts(source: str | os.PathLike[str], file: str | None) -> list[Path]:
    """The model's files, in order. `source` is one of them, or else a folder or hub repository that has `file`."""
    name, path = os.fspath(source), Path(os.path.expanduser(source))
    if file is None:
        if not os.path.isfile(path):
            raise ModelError(f"there is no file {name}. For one on the hub, give its repository, and --file or file=.")
        return _in_folder(path.parent, path.name)
    if os.path.isfile(path):
        raise ModelError(f"{name} is a file already, so leave out the file {file!r}.")
    if name and os.path.isdir(path):
        return _in_folder(path, file)
    hub.require_hub_name(source)
    return _on_hub(name, file)


def gguf_files_hint(files: Iterable[str]) -> str:
    """For an error: a sentence that lists the GGUF models among `files`, or nothing."""
    firsts = sorted({_part_names(file)[0] for file in files if file.lower().endswith(SUFFIX)})
    return f" Its GGUF files, for --file or file=, are {', '.join(firsts)}." if firsts else ""


def _part_names(file: str) -> list[str]:
    """The names of all the parts of the model that `file` belongs to. A model that is not split has one."""
    part = PART.fullmatch(file)
    if not part or not 1 <= int(part["number"]) <= int(part["count"]):
        return [file]
    return [f"{part['stem']}-{number:05}-of-{part['count']}{SUFFIX}" for number in range(1, int(part["count"]) + 1)]


def _in_folder(folder: Path, file: str) -> list[Path]:
    if not os.path.isfile(folder / file):
        raise ModelError(f"{folder} has no {file}.{gguf_files_hint(os.listdir(folder))}")
    paths = [folder / part for part in _part_names(file)]
    for path in paths:
        if not os.path.isfile(path):
            raise ModelError(f"{file} is one of {len(paths)} parts, but {path} is missing.")
    return paths


def _on_hub(name: str, file: str) -> list[Path]:
    parts, folder = _part_names(file), hub.cached_folder(name)
    if folder is None or not all(os.path.isfile(folder / part) for part in parts):
        listed = hub.list_files(name)
        for part in parts:
            if part not in listed:
                raise ModelError(f"{name} has no {part}.{gguf_files_hint(listed)}")
        folder = hub.download(name, parts[0])
        for part in parts[1:]:
            hub.download(name, part, folder)
    return [folder / part for part in parts]
