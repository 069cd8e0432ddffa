"""Writes that really fail. A limit on the size of files stands for a full disk, or kills the writer."""

import errno
import os
import signal

from robustness.child import run_child
from sharding.jobs import launch

import treadle as td
from treadle import Tensor
from treadle.backends.llvm import cache
from treadle.nn.state import safe_load, safe_save
from treadle.runtime.search import saved
from treadle.targets.target import target_for

SCRIPT = """
    import resource, signal
    sys.dont_write_bytecode = True
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    if len(sys.argv) > 1:
        signal.signal(signal.SIGXFSZ, getattr(signal, sys.argv[1]))
        resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))
    with td.Context(BEAM=int("SIG_IGN" in sys.argv), BEAM_SECONDS=0.1):
        print((Tensor(np.arange(4096)) * 3).sum().item(), td.counters.compiled > 0)
"""
SAVE = """
    import resource, signal
    sys.dont_write_bytecode = True
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    signal.signal(signal.SIGXFSZ, getattr(signal, sys.argv[1]))
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))
    try:
        with td.Context(DEV="REF"):
            td.nn.state.save_checkpoint(sys.argv[2], weight=Tensor(np.arange(4096)))
    except OSError as error:
        print(error.errno, error.filename)
"""
SAVE_ON_RANKS = """
import sys
import treadle as td
x = td.Tensor([1.0, 2.0]).shard(td.distributed.init(), 0)
try:
    td.nn.state.safe_save({"x": x}, sys.argv[1])
except IsADirectoryError:
    print("refused", x.sum().item())
"""


def files(folder):
    return [path for path in folder.rglob("*") if path.is_file()]


def test_a_full_disk_and_a_writer_killed_halfway_cost_only_compilations(tmp_path):
    answer = [str(3 * sum(range(4096))), "True"]
    assert run_child(SCRIPT, "SIG_IGN", TREADLE_CACHE_DIR=str(tmp_path)) == answer
    assert not files(tmp_path)
    run_child(SCRIPT, "SIG_DFL", status=-signal.SIGXFSZ, TREADLE_CACHE_DIR=str(tmp_path))
    assert [path.stat().st_size for path in files(tmp_path)] == [100]
    assert run_child(SCRIPT, TREADLE_CACHE_DIR=str(tmp_path)) == answer


def test_an_entry_larger_than_its_share_does_not_break_the_bound(tmp_path):
    code = bytes(cache.MAX_BYTES // cache.SHARDS + 1)
    with td.Context(CACHE_DIR=tmp_path):
        assert cache.cached_object("large", lambda: code) == code
    assert not files(tmp_path)


def test_search_results_are_bounded_and_the_users_files_stay(tmp_path, monkeypatch):
    monkeypatch.setattr(saved, "MAX_BYTES", 3 * cache.DISK_BLOCK_BYTES)
    (tmp_path / "searches").mkdir()
    (tmp_path / "searches" / "notes.txt").write_text("mine")
    with td.Context(CACHE_DIR=tmp_path):
        for size in range(2, 9):
            kernel, target = td.plan(Tensor.empty(size) + 1).calls[0]._request.kernel, target_for("host", 1)
            saved.write(kernel, target, saved.Result((), 1.0, 1.0, 1, 1.0))
        assert saved.read(kernel, target)
    assert len(files(tmp_path)) == 4 and (tmp_path / "searches" / "notes.txt").exists()


def test_a_save_to_a_full_disk_names_the_file_and_keeps_the_old_one(tmp_path):
    safe_save({"a": Tensor([1.0])}, path := tmp_path / "run.safetensors")
    assert run_child(SAVE, "SIG_IGN", path) == [str(errno.EFBIG), str(path)]
    assert (safe_load(path)["a"].tolist(), os.listdir(tmp_path)) == ([1.0], [path.name])


def test_the_next_save_removes_what_a_killed_one_left(tmp_path):
    run_child(SAVE, "SIG_DFL", tmp_path / "first.safetensors", status=-signal.SIGXFSZ)
    assert len(list(tmp_path.glob(".saving-*"))) == 1
    safe_save({"a": Tensor([1.0])}, tmp_path / "second.safetensors")
    assert os.listdir(tmp_path) == ["second.safetensors"]


def test_a_failed_save_raises_on_every_rank(tmp_path):
    status, printed = launch(2, SAVE_ON_RANKS, tmp_path, script="-c", DEV="REF", seconds=60)
    assert (status, printed.count("refused"), printed.count("3.0")) == (0, 2, 2), printed
