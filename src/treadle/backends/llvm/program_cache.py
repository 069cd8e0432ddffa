"""Programs on disk. They have bounds of their own, since plain code makes thousands, which must not push out kernels.

Creating a file takes a good part of the time that planning a short graph does. So the programs of short graphs are
appended to a few logs, and only a long graph's gets a file. A record of a log is a name, a length and an entry. It is
found by its name and trusted by its checksum, so whatever else the log holds does no harm.
"""

from __future__ import annotations

import os
from contextlib import suppress
from pathlib import Path

from treadle.backends.llvm import cache
from treadle.support import platform

FILE_BYTES, FILE_SHARDS = 64 << 20, 32
LOG_BYTES, LOGS = 16 << 20, 256
LONGEST_LOGGED_KEY = 4096
"""The key of a graph of about 50 nodes, whose planning takes thirty times as long as creating a file."""
_LENGTH_BYTES = 4


def _log_of(name: str) -> str:
    return os.path.join(cache.folder_name(), "programs", "logs", f"{int(name[:8], 16) % LOGS:064x}")


def _file_of(name: str) -> str:
    return os.path.join(cache.folder_name(), "programs", f"{int(name[:8], 16) % FILE_SHARDS:02x}", name)


def find_program(key: str) -> bytes | None:
    name = cache.entry_name(key)
    if len(key) > LONGEST_LOGGED_KEY:
        return cache.read_entry(_file_of(name), name)
    log = cache.read_private(_log_of(name))
    mark = bytes.fromhex(name)
    if (found := log.rfind(mark)) < 0:
        return None
    start = found + len(mark) + _LENGTH_BYTES
    length = int.from_bytes(log[start - _LENGTH_BYTES : start], "little")
    return cache.checked(name, log[start : start + length])


def store_program(key: str, program: bytes) -> None:
    name = cache.entry_name(key)
    entry = cache.with_checksum(name, program)
    if len(key) > LONGEST_LOGGED_KEY:
        cache.store(Path(_file_of(name)), entry, FILE_BYTES // FILE_SHARDS)
    elif len(entry) < (half := LOG_BYTES // LOGS // 2):
        path, record = _log_of(name), bytes.fromhex(name) + len(entry).to_bytes(_LENGTH_BYTES, "little") + entry
        if not _append(path, record):
            # The folder holds nothing but the logs and what killed writers left, which this bound ages out.
            cache.store(Path(path), cache.read_private(path)[-half:] + record, 2 * LOG_BYTES)


def _append(path: str, record: bytes) -> bool:
    """False if the log must first be made, or be cut down to its newest records."""
    with suppress(OSError):
        descriptor = os.open(path, platform.APPEND_FLAGS, 0o600)
        try:
            status = os.fstat(descriptor)
            has_room = platform.is_private(status) and status.st_size + len(record) <= LOG_BYTES // LOGS
            return has_room and os.write(descriptor, record) == len(record)
        finally:
            os.close(descriptor)
    return False
