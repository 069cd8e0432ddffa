"""The devices that these tests run on: PoCL and the emulated CUDA driver, or else the one that `GPU_CHECK` names."""

import os
from dataclasses import replace

import pytest
from gpu_scope import CHECKED

from treadle import Context
from treadle.targets.target import GPUS

os.environ.setdefault("POCL_DEVICES", "pthread pthread")


@pytest.fixture(scope="session")
def emulated_cache(tmp_path_factory):
    return tmp_path_factory.mktemp("emulated")


@pytest.fixture
def cuda_driver(emulated_cache, monkeypatch):
    import fake_cuda  # It needs cuda-bindings, which a machine that checks another GPU may lack.

    for name, target in GPUS.items():  # So that blocks go on to further tasks.
        monkeypatch.setitem(GPUS, name, replace(target, most_blocks=3))
    with fake_cuda.installed(emulated_cache) as fake:
        yield fake


@pytest.fixture(params=[CHECKED] if CHECKED else ["CL", "CUDA", "WEBGPU"])
def device(request):
    """Also makes it the default."""
    if request.param == "CUDA" and not CHECKED:
        request.getfixturevalue("cuda_driver")
    with Context(DEV=request.param):
        yield request.param
