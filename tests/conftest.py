"""Every test runs with the verifiers on, and with a compile cache that lasts for one run."""

import gc
import os
import signal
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
