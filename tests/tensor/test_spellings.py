"""Calls that are written as for PyTorch mean what they do there, or are refused."""

import inspect

import pytest
import torch
import torch.nn.functional as F
from tensor.oracle import assert_close, normal

import treadle as td
from treadle import Tensor

pytestmark = pytest.mark.usefixtures("on_ref")


def test_dim_means_what_it_does_in_pytorch_wherever_there_is_an_axis():
    x, checked = normal(3, 4, 5), []
    for name, method in inspect.getmembers(Tensor, inspect.isfunction):
        if (
            "axis" in inspect.signature(method).parameters
            and hasattr(torch.Tensor, name)
            and name not in ("max", "min")
        ):
            options = {"dims": (1,)} if name == "flip" else {"dim": 1}
            found, expected = method(Tensor(x), **options), getattr(torch.tensor(x), name)(**options)
            assert isinstance(found, tuple) == isinstance(expected, tuple), name
            for own, other in zip(found, expected, strict=True):
                assert_close(own, other.numpy(), name=name)
            checked.append(name)
    assert {"sum", "softmax", "argmax", "cummax", "flip"} < set(checked)


def test_clamp_takes_min_and_max():
    x = normal(9)
    assert_close(Tensor(x).clamp(min=-0.5, max=0.2), x.clip(-0.5, 0.2))
    assert_close(Tensor(x).clip(max=0.2), x.clip(None, 0.2))


def test_topk_takes_sorted():
    x = normal(9)
    assert_close(Tensor(x).topk(3, sorted=True)[0], torch.tensor(x).topk(3, sorted=True)[0].numpy())


def test_the_transpose_of_a_batch():
    x = normal(2, 3, 4)
    assert_close(Tensor(x).mT, torch.tensor(x).mT.numpy())


@pytest.mark.parametrize("mode", ["linear", "bilinear", "trilinear", "nearest", "nearest-exact"])
@pytest.mark.parametrize("factor", [2, 0.5, 1.7, 0.7, 2.05, 1.09, "each"])
def test_interpolate_by_a_factor(mode, factor):
    count = {"linear": 1, "trilinear": 3}.get(mode, 2)
    x, factor = normal(2, 3, *[10, 7, 5][:count]), (1.5, 0.6, 3)[:count] if factor == "each" else factor
    variants = [{}, {"recompute_scale_factor": True}, *[{"align_corners": True}] * mode.endswith("linear")]
    for options in ({"scale_factor": factor, "mode": mode, **each} for each in variants):
        expected = F.interpolate(torch.tensor(x), **options).numpy()
        assert_close(Tensor(x).interpolate(**options), expected, name=str(options))
        assert_close(td.jit(Tensor.interpolate, dynamic=True)(Tensor(x), **options), expected, name=str(options))


def test_one_size_is_for_both_axes_in_bilinear_mode():
    x = normal(1, 2, 3, 4)
    assert_close(Tensor(x).interpolate(5, "bilinear"), F.interpolate(torch.tensor(x), 5, mode="bilinear").numpy())


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: x.max(dim=1), r"argmax\(dim=...\) for the indices"),
        (lambda x: x[0, 0].mT, "mT needs a tensor of 2 or more axes"),
        (lambda x: x.sum(axis=0, dim=1), "both dim= and axis="),
        (lambda x: x.interpolate(scale_factor=2), "needs a mode"),
        (lambda x: x.interpolate(4, scale_factor=2), "either size or scale_factor"),
        (lambda x: x.interpolate(scale_factor=2, mode="bilinear"), "resamples 2 axes, got 1"),
        (lambda x: x.interpolate(scale_factor=0, mode="nearest"), "positive scale_factor"),
        (lambda x: x[0].interpolate(scale_factor=2, mode="nearest"), "no axes"),
    ],
)
def test_what_is_ambiguous_is_refused(call, message):
    with pytest.raises(td.TreadleError, match=message):
        call(Tensor.ones(2, 3, 4))
