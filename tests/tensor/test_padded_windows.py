"""Compiled pools and convolutions with padding, at widths around a vector's, against PyTorch."""

import os
import random

import pytest
import torch
import torch.nn.functional as F

import treadle as td
from treadle import Tensor


@pytest.mark.parametrize("seed", range(int(os.environ.get("WINDOW_CASES", "13"))))
def test_values_and_gradients_follow_pytorch(seed):
    draw = random.Random(seed).randint
    torch.manual_seed(seed)
    name, channels, kernel = ["avg_pool2d", "max_pool2d", "conv2d"][seed % 3], draw(1, 5), (draw(1, 5), draw(2, 5))
    options = {"stride": (draw(1, 3), draw(1, 2)), "padding": (draw(0, kernel[0] // 2), draw(1, kernel[1] // 2))}
    theirs = [torch.randn(draw(1, 2), channels, draw(5, 9), 7 + seed % 13, requires_grad=True)]
    if name == "conv2d":
        theirs.append(torch.randn(channels, 1, *kernel, requires_grad=True))
        options |= {"groups": channels}
    else:
        options |= {"kernel_size": kernel, "ceil_mode": bool(draw(0, 1))}
    ours = [Tensor(each.detach().numpy(), "CPU") for each in theirs]
    found, expected = getattr(Tensor, name)(*ours, **options), getattr(F, name)(*theirs, **options)
    upstream = torch.randn(expected.shape)
    gradients = found.gradient(*ours, gradient=Tensor(upstream.numpy(), "CPU"))
    for own, other in zip([found, *gradients], [expected, *torch.autograd.grad(expected, theirs, upstream)]):
        torch.testing.assert_close(torch.from_numpy(own.numpy()), other, rtol=1e-5, atol=2e-5)


@pytest.mark.parametrize("seed", range(int(os.environ.get("WINDOW_CASES", "10"))))
def test_a_convolution_that_skips_its_padding_follows_pytorch(seed):
    draw = random.Random(seed).randint
    torch.manual_seed(seed)
    kernel, dilation = (draw(2, 4), draw(2, 5)), (draw(1, 2), draw(1, 2))
    options = {"stride": (draw(1, 2), draw(1, 3)), "dilation": dilation, "padding": (draw(1, 3), draw(1, 4))}
    shapes = [(draw(8, 9), 16, 2 * draw(3, 4) + 1, 11 + 2 * draw(0, 12)), (16 * draw(1, 2), 16, *kernel)]
    theirs = [torch.randint(-3, 4, shape).float().requires_grad_() for shape in shapes]
    ours = [Tensor(each.detach().numpy(), "CPU") for each in theirs]
    found, expected = Tensor.conv2d(*ours, **options), F.conv2d(*theirs, **options)
    assert len(td.plan(found).calls) == 1
    upstream = torch.randint(-3, 4, expected.shape).float()
    gradients = found.gradient(*ours, gradient=Tensor(upstream.numpy(), "CPU"))
    for own, other in zip([found, *gradients], [expected, *torch.autograd.grad(expected, theirs, upstream)]):
        assert torch.equal(torch.from_numpy(own.numpy()), other)
