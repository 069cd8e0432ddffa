"""How much the GPU tests cover: `GPU_LONG=1` widens their sweeps, and `GPU_CHECK=CUDA` names a real device as well."""

import os

CHECKED = os.environ.get("GPU_CHECK")
IS_LONG = bool(CHECKED or os.environ.get("GPU_LONG"))


def sweep(every, quick):
    assert all(each in every for each in quick)
    return every if IS_LONG else quick
