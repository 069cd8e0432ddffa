"""What code written on the public API can learn about a tensor, and the state that is not trained."""

import pickle

import numpy as np
import pytest
import torch
from tensor.oracle import assert_same, normal

import treadle as td
from treadle import Tensor


def test_ancestry_leads_from_a_view_to_its_base():
    base = Tensor(normal(4, 3))
    turned = base.T
    row = turned[:2]
    base += 1
    assert row.ancestry[1:] == turned.ancestry and turned.ancestry[1:] == base.ancestry
    assert len({*row.ancestry, *base.clone().ancestry, *(base + 1).ancestry}) == 5


def test_leaves_are_those_of_pytorch():
    def leaves(make):
        frozen, weight = make([1.0, 2.0]), make([1.0, 2.0], requires_grad=True)
        return [each.is_leaf for each in (frozen, frozen * 2, weight, weight * 2, weight[:1], weight.detach())]

    assert leaves(Tensor) == leaves(torch.tensor)


def test_a_tensor_is_shared_while_another_library_can_write_to_it():
    imported = td.from_dlpack(normal(2, 3))
    assert imported.is_shared and imported.T.is_shared
    assert not imported.clone().is_shared and not Tensor(normal(2, 3)).is_shared


def test_shard_like_takes_the_devices_and_the_split():
    values, other = normal(5, 2), Tensor.zeros(5, 2).shard(("CPU", "CPU:1"), 0, (4, 1))
    placed = Tensor(values).shard_like(other)
    assert (placed.device, placed.placement) == (other.device, (0, (4, 1)))
    assert_same(placed.shard_like(Tensor(values)), values)
    with pytest.raises(td.ShapeError, match="equal shapes"):
        Tensor.zeros(2).shard_like(other)
    with pytest.raises(td.DTypeError, match="needs a tensor"):
        placed.shard_like("CPU")


def test_a_statistic_takes_no_gradient_and_is_found_under_its_older_name():
    mean = pickle.loads(pickle.dumps(td.Statistic([1.0, 2.0], requires_grad=True)))
    assert (type(mean), mean.requires_grad, type(mean * 2)) == (td.Statistic, False, Tensor)
    assert pickle.loads(b"ctreadle.nn.parameters\nStatistic\n.") is td.Statistic


def test_assigning_the_random_state_repeats_the_draws():
    saved = td.random_state().clone()
    first = Tensor.rand(5).numpy()
    td.random_state().assign(saved)
    assert_same(Tensor.rand(5), first)


def test_all_lists_each_dtype_once():
    named = {each for each in vars(td.dtypes).values() if isinstance(each, td.DType)}
    assert len({np.dtype(each.numpy) for each in td.dtypes.all}) == len(td.dtypes.all)
    assert {*td.dtypes.all} == named - {*td.dtypes.all_complex}
