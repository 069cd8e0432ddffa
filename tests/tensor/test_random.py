import math

import numpy as np
import pytest
import torch
from tensor.oracle import FLOATS, assert_close, assert_same

import treadle as td
from treadle import Tensor

COUNT = 100_000


@pytest.fixture(autouse=True)
def _seeded():
    Tensor.manual_seed(7)


def assert_distributed(tensor, cumulative):
    """By Kolmogorov and Smirnov's test, at a level of 0.001."""
    values = np.sort(tensor.numpy().astype(float).ravel())
    assert np.abs(cumulative(values) - np.linspace(0, 1, values.size)).max() < 1.95 / math.sqrt(values.size)


def uniform(low, high):
    return lambda values: (values - low) / (high - low)


def normal(mean, std):
    return lambda values: torch.special.ndtr(torch.from_numpy((values - mean) / std)).numpy()


@pytest.mark.parametrize(
    ("method", "options", "cumulative"),
    [
        ("rand", {}, uniform(0, 1)),
        ("uniform", {"low": -2, "high": 5}, uniform(-2, 5)),
        ("randn", {}, normal(0, 1)),
        ("randn", {"dtype": "float64"}, normal(0, 1)),
        ("normal", {"mean": 3, "std": 0.5}, normal(3, 0.5)),
        ("scaled_uniform", {}, uniform(-(COUNT**-0.5), COUNT**-0.5)),
        ("glorot_uniform", {}, uniform(-math.sqrt(6 / 700), math.sqrt(6 / 700))),
        ("kaiming_uniform", {"a": 1}, uniform(-math.sqrt(3 / 500), math.sqrt(3 / 500))),
        ("kaiming_normal", {"a": 0}, normal(0, math.sqrt(2 / 500))),
    ],
)
def test_distribution(method, options, cumulative):
    assert_distributed(getattr(Tensor, method)(200, 500, **options), cumulative)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_rand_never_reaches_one(dtype):
    values = Tensor.zeros(COUNT, dtype=dtype).rand_like().numpy()
    assert values.dtype == dtype.numpy
    assert 0 <= values.min() < 0.01 and 0.99 < values.max() < 1


def test_randint_covers_its_range_evenly():
    values, counts = np.unique(Tensor.randint(COUNT, low=-3, high=4).numpy(), return_counts=True)
    assert values.tolist() == list(range(-3, 4))
    np.testing.assert_allclose(counts, COUNT / 7, rtol=0.04)


def test_draws_seeds_and_neighbours_are_uncorrelated():
    first, second = Tensor.rand(COUNT).numpy(), Tensor.rand(COUNT).numpy()
    Tensor.manual_seed(8)
    correlations = np.corrcoef([first, second, Tensor.rand(COUNT).numpy(), np.roll(first, 1), np.roll(second, -1)])
    assert np.abs(correlations - np.eye(5)).max() < 4 / math.sqrt(COUNT)


def test_numbers_do_not_depend_on_the_order_of_evaluation_or_the_device():
    in_order = [Tensor.rand(19).numpy() for _ in range(3)]
    for device in (None, "REF"):
        Tensor.manual_seed(7)
        lazy = [Tensor.rand(19, device=device) for _ in range(3)]
        Tensor.manual_seed(1)
        for number in (2, 0, 1):
            assert_same(lazy[number], in_order[number])


def test_every_reader_of_a_draw_sees_the_same_numbers():
    x = Tensor.randn(5, 19)
    total, part = x.sum(1).numpy(), x[1:, ::2].numpy()
    assert_close(x.sum(1), total)
    assert_close(x[1:, ::2], part)
    assert_close(x.realize().sum(1), x.numpy().sum(1))
    np.testing.assert_allclose(x.numpy()[1:, ::2], part, atol=1e-6)


def test_a_draw_is_splitmix64_of_the_seed_the_draw_and_the_position():
    gamma = 0x9E3779B97F4A7C15

    def mixed(word):
        word %= 2**64
        word = (word ^ word >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        word = (word ^ word >> 27) * 0x94D049BB133111EB % 2**64
        return word ^ word >> 31

    for draw in range(2):
        key = mixed(mixed(7 + gamma) + draw * gamma)
        assert Tensor.rand(5).tolist() == [(mixed(key + place * gamma) >> 40) / 2**24 for place in range(5)]


def test_jit_draws_what_plain_execution_draws():
    def draw():
        return Tensor.rand(19), Tensor.randint(19)

    def sequence(function):
        Tensor.manual_seed(3)
        return [each.tolist() for _ in range(3) for each in (*function(), Tensor.rand(19))]

    jitted = td.jit(draw)
    assert sequence(jitted) == sequence(draw) == sequence(jitted)


def test_dropout_keeps_the_mean_in_training_mode():
    with Tensor.train():
        values = Tensor.ones(COUNT).dropout(0.75)
        assert Tensor.ones(3).dropout(1).tolist() == [0, 0, 0]
    assert np.unique(values.numpy()).tolist() == [0, 4]
    assert values.numpy().mean() == pytest.approx(1, abs=0.02)


@pytest.mark.parametrize("draw", [Tensor.rand, Tensor.randn])
def test_a_seed_tensor_gives_the_first_draw_of_that_seed_and_advances_nothing(draw):
    seeded = td.jit(lambda seed: draw(50, seed=seed))
    other, first = seeded(Tensor(8)).numpy(), seeded(Tensor(7)).numpy()
    np.testing.assert_array_equal(first, draw(50).numpy())
    assert not np.array_equal(first, other)
    with pytest.raises(td.DTypeError, match="0-d tensor of integers, got 7"):
        draw(50, seed=7)
