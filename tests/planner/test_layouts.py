"""Channels stay in blocks between convolutions, and only where every reader is served by that."""

import pytest
import torch
from tensor.oracle import assert_close, normal

import treadle as td
from treadle import Tensor
from treadle.planner import emit

F = torch.nn.functional


def residual(conv, pool, x, a, b):
    y = pool(conv(x, a, padding=1).relu(), 3, 2, padding=1)
    return conv((conv(conv(y, b, padding=1).relu(), b, padding=1) + y).relu(), b, stride=2)


def also_returned(conv, pool, x, a, b):
    y = conv(x, a).relu()
    return y, conv(y, b)


def also_averaged(conv, pool, x, a, b):
    y = conv(x, a).relu()
    return y.mean((1, 2)), conv(y, b)


@pytest.mark.parametrize(("network", "is_blocked"), [(residual, True), (also_returned, False), (also_averaged, False)])
def test_blocked_channels(network, is_blocked, monkeypatch):
    found, blockings = {}, emit.blockings
    monkeypatch.setattr(emit, "blockings", lambda fusion: found.update(own := blockings(fusion)) or own)
    arrays = [normal(2, 3, 19, 22), normal(32, 3, 3, 3) / 5, normal(32, 32, 3, 3) / 17]
    ours = network(Tensor.conv2d, Tensor.max_pool2d, *map(Tensor, arrays))
    theirs = network(F.conv2d, F.max_pool2d, *map(torch.tensor, arrays))
    ours, theirs = (each if isinstance(each, tuple) else (each,) for each in (ours, theirs))
    td.plan(*ours)
    assert bool(found) == is_blocked
    Tensor.realize(*ours)
    for result, expected in zip(ours, theirs):
        assert_close(result, expected, atol=1e-4)
