"""The emulation of CUDA C notices what a GPU would not forgive."""

import runpy
from pathlib import Path

import numpy as np
import pytest
from emulation import KernelFault, compiled
from tensor.oracle import normal

import treadle as td
from treadle import AxisType, Opt, OptOps, Tensor

BARRIER = "__syncthreads();"
gemm = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "tiled_gemm.py"))["gemm"]


@pytest.mark.parametrize("number", [0, 1])
def test_a_missing_barrier_spoils_the_tiled_gemm(cuda_driver, number):
    def without_barrier(source):
        parts = source.split(BARRIER)
        return BARRIER.join([*parts[:number], parts[number] + parts[number + 1], *parts[number + 2 :]])

    cuda_driver.edit, (a, b) = without_barrier, normal(2, 64, 64)
    assert not np.allclose(gemm(Tensor(a, "CUDA"), Tensor(b, "CUDA")).numpy(), a @ b, atol=1)


def test_a_barrier_that_some_threads_skip_is_a_fault(cuda_driver):
    cuda_driver.edit = lambda source: source.replace(BARRIER, f"if (thread) {BARRIER}")
    with pytest.raises(KernelFault, match="only part of a block"):
        gemm(*(Tensor(each, "CUDA") for each in normal(2, 64, 64))).numpy()


@pytest.mark.parametrize("dtype", ["int8", "float16", "float32"])
def test_wide_accesses_serve_buffers_that_start_at_any_element(cuda_driver, dtype):
    whole = (normal(1024 + 16) * 20).astype(dtype)
    opts = [Opt(OptOps.SPLIT, 0, (16 // whole.itemsize, AxisType.VECTOR))]
    source = td.plan((-Tensor(whole[:1024], "CUDA")).contiguous(opts=opts)).calls[0].source
    assert all(f"{access}<ALIGNED" in source.partition("void tasks(")[2] for access in ("load", "store"))
    for first, second in [(0, 0), (1, 0), (0, 2), (3, 1)]:
        out = np.zeros_like(whole)
        compiled(source)(2, 1, 0, [out[first:].ctypes.data, whole[second:].ctypes.data])
        np.testing.assert_array_equal(out, np.pad(-whole[second : second + 1024], (first, 16 - first)))
