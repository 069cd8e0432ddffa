"""Compiled pools and depthwise convolutions with padding, at widths around a vector's, against PyTorch."""

import os
import random

import pytest
import torch
import torch.nn.functional as F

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
