"""The devices that these tests run on. `GPU_CHECK=CUDA` names a real one, in place of PoCL and the emulated driver."""

import os

import fake_cuda
import pytest

from treadle import Context

os.environ.setdefault("POCL_DEVICES", "pthread pthread")
CHECKED = os.environ.get("GPU_CHECK")


@pytest.fixture(scope="session")
def emulated_cache(tmp_path_factory):
    return tmp_path_factory.mktemp("emulated")


@pytest.fixture
def cuda_driver(emulated_cache):
    with fake_cuda.installed(emulated_cache) as fake:
        yield fake


@pytest.fixture(params=[CHECKED] if CHECKED else ["CL", "CUDA"])
def device(request):
    """Also makes it the default."""
    if request.param == "CUDA" and not CHECKED:
        request.getfixturevalue("cuda_driver")
    with Context(DEV=request.param):
        yield request.param
