"""The disk cache of object code."""

import errno
import os
import random
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from treadle.backends.llvm import cache
from treadle.backends.llvm.cache import cached_object
from treadle.support.settings import Context

CODE = random.Random(0).randbytes(3000)


@pytest.fixture(autouse=True)
def folder(tmp_path):
    with Context(CACHE_DIR=tmp_path / "my caché"):
        yield tmp_path / "my caché"


def is_built(key, code=CODE):
    """Whether asking for `key` had to build it. Either way the code must be right."""
    builds = []
    assert cached_object(key, lambda: builds.append(key) or code) == code
    return bool(builds)


def entries(folder):
    return [path for path in folder.rglob("*") if path.is_file()]


def test_each_key_is_built_once():
    assert [is_built(key, key.encode()) for key in ("a", "b", "a", "b")] == [True, True, False, False]


def test_a_second_process_builds_nothing(folder):
    is_built("a", b"first")
    script = "from treadle.backends.llvm.cache import cached_object; print(cached_object('a', lambda: b'second'))"
    environment = {**os.environ, "TREADLE_CACHE_DIR": str(folder)}
    assert subprocess.check_output([sys.executable, "-c", script], env=environment, text=True) == "b'first'\n"


def test_another_compiler_does_not_share_entries(monkeypatch):
    is_built("a")
    monkeypatch.setattr(cache.llvmlite, "__version__", "0.0")
    monkeypatch.setattr(cache, "_fingerprint", cache._fingerprint.__wrapped__)
    assert is_built("a")


def test_the_fingerprint_follows_the_compilers_sources(tmp_path, monkeypatch):
    source = tmp_path / "backends" / "cpu" / "pool.ll"
    source.parent.mkdir(parents=True)
    monkeypatch.setattr(cache, "__file__", str(source.with_name("cache.py")))
    fingerprints = []
    for text in ("one", "two", "one"):
        source.write_text(text)
        fingerprints.append(cache._fingerprint.__wrapped__())
    assert fingerprints[0] == fingerprints[2] != fingerprints[1]


@pytest.mark.parametrize(
    "damage",
    [
        lambda entry: b"",
        lambda entry: entry[:20],
        lambda entry: entry[:-1],
        lambda entry: entry + b"\0",
        lambda entry: entry[:1000] + bytes([entry[1000] ^ 1]) + entry[1001:],
    ],
)
def test_a_damaged_entry_is_rebuilt_and_repaired(folder, damage):
    is_built("a")
    (path,) = entries(folder)
    path.write_bytes(damage(path.read_bytes()))
    assert [is_built("a"), is_built("a")] == [True, False]


def test_an_entry_under_another_name_is_not_used(folder):
    is_built("a", b"one")
    (first,) = entries(folder)
    is_built("b", b"two")
    (second,) = set(entries(folder)) - {first}
    second.write_bytes(first.read_bytes())
    assert is_built("b", b"two")


def test_everything_is_private_and_what_others_could_write_is_not_used(folder, monkeypatch):
    is_built("a")
    assert not any(stat.S_IMODE(path.stat().st_mode) & 0o077 for path in [folder, *folder.rglob("*")])
    entries(folder)[0].chmod(0o666)
    assert [is_built("a"), is_built("a")] == [True, False]
    other_user = os.geteuid() + 1
    monkeypatch.setattr(os, "geteuid", lambda: other_user)
    assert is_built("a")


@pytest.mark.parametrize(
    ("step", "number"), [("mkdir", errno.EROFS), ("open", errno.EACCES), ("replace", errno.ENOSPC)]
)
def test_a_disk_that_refuses_writes_is_no_error_and_keeps_no_scraps(folder, monkeypatch, step, number):
    def refuse(*_, **__):
        raise OSError(number, os.strerror(number))

    is_built("old")
    with monkeypatch.context() as patch:
        patch.setattr(os, step, refuse)
        patch.setattr(os, "utime", refuse)
        assert [is_built("old"), is_built("new"), is_built("new")] == [False, True, True]
    assert len(entries(folder)) == 1


def test_a_file_in_place_of_the_folder_is_left_alone(folder):
    folder.write_text("mine")
    assert is_built("a")
    assert folder.read_text() == "mine"


def test_a_failed_build_raises_and_stores_nothing(folder):
    with pytest.raises(FileNotFoundError):
        cached_object("a", (folder / "absent").read_bytes)
    assert not entries(folder)


def test_the_size_is_bounded_and_the_least_recently_used_go_first(folder, monkeypatch):
    monkeypatch.setattr(cache, "SHARDS", 1)
    monkeypatch.setattr(cache, "MAX_BYTES", 4 * cache.DISK_BLOCK_BYTES)
    folder.mkdir()
    (folder / "notes.txt").write_text("mine")
    for key in range(12):
        for path in entries(folder):  # File times are coarse, so the passing of time is made plain.
            os.utime(path, (0, path.stat().st_mtime - 10))
        is_built("often")
        is_built(str(key))
        assert len(entries(folder / "objects")) <= 4
    assert [is_built(key) for key in ("often", "11", "10", "0")] == [False, False, False, True]
    assert (folder / "notes.txt").read_text() == "mine"


def test_concurrent_writers_and_evictions_give_whole_entries(folder, monkeypatch):
    monkeypatch.setattr(cache, "SHARDS", 1)
    monkeypatch.setattr(cache, "MAX_BYTES", 6 * cache.DISK_BLOCK_BYTES)

    def work(seed):
        with Context(CACHE_DIR=folder):
            keys = random.Random(seed).choices("abcdefghij", k=100)
            return sum(is_built(key, key.encode() * 3000) for key in keys)

    with ThreadPoolExecutor(6) as executor:
        assert 10 <= sum(executor.map(work, range(6))) < 600
