"""Object code on disk, so that a second process compiles nothing.

An entry is a checksum of its name and its code, then the code. An entry that is not exactly that is a miss, and a disk
that refuses a write only costs the next process a compilation.
"""

from __future__ import annotations

import functools
import hashlib
import os
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import llvmlite

from treadle.support.platform import is_private
from treadle.support.settings import settings

MAX_BYTES = 256 << 20
SHARDS = 256
"""Entries are spread over this many folders, each with an equal share of the bound, so a write lists only one."""
DISK_BLOCK_BYTES = 4096
COMPILER_FOLDERS = ("support", "ir", "targets", "analysis", "passes", "kernel", "planner", "backends", "runtime")
OWN_NAME = re.compile(r"[0-9a-f]{64}(\.json)?|tmp\w{8}")
"""An entry, or what a killed writer left. CACHE_DIR may name a folder that holds the user's own files too."""

_CHECKSUM_BYTES = hashlib.sha256().digest_size


def cached_object(key: str, build: Callable[[], bytes]) -> bytes:
    """The code that this version of the compiler stored under `key`, or else the result of `build`, now stored."""
    if (code := find_object(key)) is None:
        store_object(key, code := build())
    return code


def find_object(key: str) -> bytes | None:
    name = entry_name(key)
    return read_entry(_path_of(name), name)


def store_object(key: str, code: bytes) -> None:
    name = entry_name(key)
    store(Path(_path_of(name)), with_checksum(name, code), MAX_BYTES // SHARDS)


def entry_name(key: str) -> str:
    return hashlib.sha256(_fingerprint() + key.encode(errors="surrogatepass")).hexdigest()


def _path_of(name: str) -> str:
    return os.path.join(folder_name(), "objects", f"{int(name, 16) % SHARDS:02x}", name)


def folder_name() -> str:
    return settings().CACHE_DIR or _default_folder()


def cache_folder() -> Path:
    return Path(folder_name())


def compiler_version() -> str:
    return _fingerprint().hex()


@functools.cache
def _fingerprint() -> bytes:
    """Changes with any edit to the compiler, released or not."""
    package = Path(__file__).parents[2]
    digest = hashlib.sha256(llvmlite.__version__.encode())
    for folder in COMPILER_FOLDERS:
        for path in sorted((package / folder).rglob("*")):
            if path.suffix in (".py", ".ll", ".h", ".cu", ".wgsl"):
                with suppress(FileNotFoundError):  # An editor's lock file is a link to nothing.
                    digest.update(path.read_bytes())
    return digest.digest()


@functools.cache
def _default_folder() -> str:
    import platformdirs

    return platformdirs.user_cache_dir("treadle")


def with_checksum(name: str, code: bytes) -> bytes:
    return hashlib.sha256(name.encode() + code).digest() + code


def checked(name: str, entry: bytes) -> bytes | None:
    """The code in `entry`, if its checksum is right."""
    code = entry[_CHECKSUM_BYTES:]
    return code if entry == with_checksum(name, code) else None


def read_private(path: str) -> bytes:
    """Empty if the file is missing, or if another user can have written it: what the cache holds will be run."""
    try:
        with open(path, "rb", buffering=0) as file:
            status = os.fstat(file.fileno())
            return file.read(status.st_size) if is_private(status) else b""
    except OSError:
        return b""


def read_entry(path: str, name: str) -> bytes | None:
    if (code := checked(name, read_private(path))) is not None:
        with suppress(OSError):
            os.utime(path)
    return code


def store(path: Path, entry: bytes, most_bytes: int) -> None:
    """Writes a private file in the cache, whole or not at all. Its folder then holds `most_bytes` at most."""
    if (room := most_bytes - _on_disk(len(entry))) < 0:
        return
    with suppress(OSError):
        for level in reversed(path.relative_to(cache_folder()).parents):
            (cache_folder() / level).mkdir(mode=0o700, parents=True, exist_ok=True)
        _evict(path.parent, room)
        _write(path, entry)


def _write(path: Path, entry: bytes) -> None:
    # Not by `tempfile`, which on Windows tries billions of names in a folder that refuses writes.
    partial = path.with_name(f"tmp{os.urandom(4).hex()}")
    try:
        with open(partial, "xb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            file.write(entry)
        os.replace(partial, path)
    except BaseException:
        with suppress(OSError):
            os.unlink(partial)
        raise


def _on_disk(nbytes: int) -> int:
    return (nbytes // DISK_BLOCK_BYTES + 1) * DISK_BLOCK_BYTES


def _evict(folder: Path, room: int) -> None:
    """Keeps the most recently used files that fit in `room` bytes. What a killed writer left ages out like the rest."""
    files = []
    for name in filter(OWN_NAME.fullmatch, os.listdir(folder)):
        with suppress(FileNotFoundError):  # Another process may be evicting too.
            status = os.stat(os.path.join(folder, name))
            files.append((status.st_mtime_ns, status.st_size, name))
    for _, nbytes, name in sorted(files, reverse=True):
        room -= _on_disk(nbytes)
        if room < 0:
            (folder / name).unlink(missing_ok=True)
