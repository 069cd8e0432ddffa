"""A GPU's kernel takes only so many arguments, however many tensors meet in one expression."""

import itertools
import re

import numpy as np
import pytest
from tensor.oracle import assert_close, normal

import treadle as td
from treadle import Tensor, nn
from treadle.runtime import devices


def clipped(tensors):
    for each in tensors:
        each.grad = Tensor(each.numpy(), each.device)
    return [nn.utils.clip_grad_norm_(tensors, 1.0), *(each.grad for each in tensors)]


PROGRAMS = {
    "clip_grad_norm_": clipped,
    "sum": lambda tensors: [sum(tensors)],
    "staged sums": lambda tensors: [sum(each.sum() for each in tensors)],
    "siblings": lambda tensors: [tensors[0] * each for each in tensors],
    "running sums": lambda tensors: list(itertools.accumulate(tensors)),
    "beside the host": lambda tensors: [sum(tensors).to("CPU") * 2],
}


def argument_bytes(plan):
    sources = [call.source for call in plan.calls if call.kind == "kernel" and call.device != "CPU"]
    return max(8 * len(re.search(r"treadle_kernel\((.*?)\)", each)[1].split(",")) for each in sources)


@pytest.mark.parametrize("name", PROGRAMS)
def test_kernels_fit_what_opencl_reports(name):
    plan = td.plan(*PROGRAMS[name]([Tensor(normal(3, seed=each), "CL") for each in range(148)]))
    assert argument_bytes(plan) <= devices.accelerator("CL")._device.max_parameter_size


def test_kernels_fit_cuda(cuda_driver):
    rows = [Tensor(normal(2, 3, seed=each), "CUDA") for each in range(600)]
    groups = [sum(rows[start : start + 30]) for start in range(0, 600, 30)]
    assert argument_bytes(td.plan(sum(each.sum(1) for each in groups))) <= 4096


def test_the_norm_of_148_gradients_is_right():
    values = normal(148, 3)
    norm, first, *_ = clipped([Tensor(each, "CL") for each in values])
    assert_close(norm, np.linalg.norm(values))
    assert_close(first, values[0] / np.linalg.norm(values))
