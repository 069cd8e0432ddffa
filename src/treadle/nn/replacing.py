"""Internal: replacing a user's file, whole or not at all.

The new file is written in a hidden folder beside the old one, and its writer holds a lock there. The system releases
the lock when a writer is killed, which tells the next one that the folder is abandoned.
"""

import os
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from treadle.support.platform import lock_file

PREFIX = ".saving-"
PATTERN = PREFIX + "[a-z0-9_]" * 8
"""The names of the hidden folders."""
LONGEST_SAVE_SECONDS = 24 * 60 * 60
"""A folder that has no lock to ask is abandoned at this age."""


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Gives a file to write, which takes the place and the mode of `path` if the block ends without an error."""
    target = Path(path).resolve()
    if target.is_dir():
        raise IsADirectoryError(f"cannot save {path}: it is a folder.")
    if target.exists() and not target.is_file():
        raise OSError(f"cannot save {path}: it is not a regular file.")
    if not target.parent.is_dir():
        raise FileNotFoundError(f"cannot save {path}: there is no folder {target.parent}.")
    _remove_abandoned(target.parent)  # First, because the new file may need their room.
    try:
        with _locked_folder(target.parent) as folder:
            partial = folder / "partial"
            partial.touch()
            mode = (target if target.exists() else partial).stat().st_mode
            yield partial
            with partial.open("r+b") as file:
                os.fsync(file)
            partial.chmod(mode)
            partial.replace(target)
    except OSError as error:
        # A failed write names no file, and other failures name the hidden one.
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None


@contextmanager
def _locked_folder(parent: Path) -> Iterator[Path]:
    """The lock is on a file, because over NFS a lock on a folder is not seen by other machines."""
    # Not by `tempfile`, which on Windows tries billions of names in a folder that refuses writes.
    folder = parent / f"{PREFIX}{os.urandom(4).hex()}"
    folder.mkdir(mode=0o700)
    try:
        with open(folder / "locking", "wb") as lock:
            with suppress(OSError):  # Some file systems have no locks.
                lock_file(lock, waits=True)
                # The lock gets its name only now, or another writer could find it free and remove the folder.
                (folder / "locking").rename(folder / "lock")
            yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _remove_abandoned(parent: Path) -> None:
    for folder in parent.glob(PATTERN):
        with suppress(OSError):  # The folder may be another user's, or have just gone.
            if _is_abandoned(folder):
                shutil.rmtree(folder)


def _is_abandoned(folder: Path) -> bool:
    try:
        with open(folder / "lock", "r+b") as lock:
            lock_file(lock, waits=False)
    except BlockingIOError:
        return False
    except FileNotFoundError:
        return time.time() - folder.stat().st_mtime > LONGEST_SAVE_SECONDS
    return True
