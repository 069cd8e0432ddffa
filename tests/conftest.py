"""Every test runs with the verifiers on, and with a compile cache that lasts for one run."""

import gc
import os
import signal
import sys
import tempfile

import pytest

os.environ["TREADLE_VERIFY"] = "1"
os.environ.setdefault("DEV", "CPU")  # Even beside a GPU.
# The oracles' idle threads would spin on the cores that other tests are using.
os.environ |= {"OMP_WAIT_POLICY": "PASSIVE", "OPENBLAS_NUM_THREADS": "1"}
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # Otherwise each process that a test starts compiles Treadle's source.
signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background job starts with Ctrl-C ignored.
if "TREADLE_CACHE_DIR" not in os.environ:
    _cache = tempfile.TemporaryDirectory(prefix="treadle-tests-")
    os.environ["TREADLE_CACHE_DIR"] = _cache.name

NOT_ON_WINDOWS = {
    "test_everything_is_private_and_what_others_could_write_is_not_used": "files have no owner or mode",
    "test_a_log_that_is_damaged_or_that_others_may_write_is_not_trusted[<lambda>1]": "files have no owner or mode",
    "test_a_save_replaces_only_a_regular_file": "there are no named pipes among files",
    "test_dropped_code_is_unmapped": "it reads /proc",
    "test_workers_start_on_first_need_and_then_sleep": "it reads /proc",
    "test_the_child_of_a_fork_gets_its_own_workers_and_both_exit_cleanly": "there is no fork",
    "test_sdot_runs_under_an_emulator": "it needs qemu-user",
    "test_empty_and_0d[expand]": "PyTorch takes a size of -1 for a new axis there, which it refuses on Linux",
}


def pytest_runtest_setup(item):
    if sys.platform == "win32" and item.name in NOT_ON_WINDOWS:
        pytest.skip(f"not on Windows: {NOT_ON_WINDOWS[item.name]}")


def pytest_collection_finish():
    gc.freeze()  # Otherwise each full collection walks the million objects of the oracles' modules.


@pytest.fixture(autouse=True)
def _without_earlier_graphs():
    """Whether a graph gets kernels for its exact sizes depends on those before it, so no test may see another's."""
    from treadle.runtime.families import forget_families  # Not before the environment is set.

    forget_families()


@pytest.fixture
def on_ref():
    from treadle import Context  # Not before the environment is set.

    with Context(DEV="REF"):
        yield
