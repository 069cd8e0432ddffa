"""Plain code stops compiling when only its sizes, offsets and scalars change."""

import gc
import threading

import numpy as np
import pytest
from fuzz import families as fuzzer
from tensor.oracle import assert_close, assert_same, normal

import treadle as td
from treadle import Context, Tensor, Variable, dtypes, nn
from treadle.runtime import compiling, families
from treadle.runtime.versions import class_of


@pytest.fixture
def planned(monkeypatch):
    """The graphs that are planned from now on. Unlike the count of kernels, it does not depend on the disk cache."""
    graphs, plan_for = [], compiling.plan_for
    monkeypatch.setattr(compiling, "plan_for", lambda graph, *others: graphs.append(graph) or plan_for(graph, *others))
    compiling.compile_graph.cache_clear()
    return graphs


def test_writing_each_element_settles_and_stays_in_place(planned):
    y = Tensor(np.zeros(300, np.float32))
    memory = y._value.buffer.memory
    for epoch in range(3):
        for i in range(300):
            y[i] = i + epoch
            y.realize()
    assert len(planned) == 3 and y._value.buffer.memory is memory
    assert_same(y, np.arange(2, 302, dtype=np.float32))


def test_growing_by_concatenation_compiles_once_for_each_class(planned):
    rows = normal(200, 3)
    y = Tensor(rows[:2])
    for row in rows[2:]:
        y = y.cat(Tensor(row[None])).realize()
    assert len(planned) == 2 + len({class_of(length) for length in range(4, 200)})
    assert_same(y, rows)


@pytest.mark.parametrize("dtype", dtypes.all)
def test_a_scalar_that_changes_keeps_every_bit(dtype, planned):
    scalars = [0, 1, dtype.min, dtype.max, 0 if dtype is dtypes.bool else 100]
    if dtype.is_float:
        scalars += [-0.0, np.nan, 0.1, -1e-7, 1e-40]
    mask, values = np.array([True, False, True]), np.array([1, 0, 1]).astype(dtype.numpy)
    for scalar in scalars:
        expected = np.where(mask, values, np.array(scalar, dtype.numpy))
        assert Tensor(mask).where(Tensor(values), Tensor.full((3,), scalar, dtype=dtype)).numpy().tobytes() == (
            expected.tobytes()
        )
    assert len(planned) <= 3


@pytest.mark.parametrize("dtype", ["int8", "int32", "int64", "uint64"])
def test_integer_scalars_wrap_and_compare_as_constants_do(dtype):
    limits, steps = np.iinfo(dtype), np.arange(20, dtype=dtype)
    for scalar in (3, 5, 11, limits.max, limits.max - 7, limits.min, limits.min + 7):
        shifted = steps + np.array(scalar, dtype)
        actual = (Tensor.arange(20, dtype=dtype) + scalar < 9).where(Tensor(steps), scalar).cumsum(0).cast(dtype)
        assert_same(actual, np.where(shifted < 9, steps, np.array(scalar, dtype)).cumsum(dtype=dtype))


def test_arithmetic_with_a_changing_scalar_settles(planned):
    values = normal(50)
    for step in range(2, 40):
        rate = 0.9**step
        expected = np.clip(values * np.float32(rate) + step, step - rate, step + 0.1)
        assert_close((Tensor(values) * rate + step).clamp(step - rate, step + 0.1), expected)
    assert len(planned) == 3


def train(lengths):
    Tensor.manual_seed(0)
    embedding, head = nn.Embedding(11, 8), nn.Linear(8, 11)
    weights = nn.state.get_parameters([embedding, head])
    Tensor.realize(*weights)
    optimiser = nn.optim.Adam(weights, lr=0.01)
    for length in lengths:
        tokens = Tensor(np.random.default_rng(length).integers(0, 11, (2, length)))
        loss = head(embedding(tokens[:, :-1]).tanh()).reshape(-1, 11).cross_entropy(tokens[:, 1:].flatten())
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        yield loss.item()


def test_a_training_step_settles(planned):
    lengths = [20, 31, 25, 44, *range(45, 64, 3)]
    with Context(NOOPT=1):  # It compiles several times as fast.
        losses, counts = zip(*[(loss, len(planned)) for loss in train(lengths)])
    assert counts[3] == counts[-1]
    with Context(DEV="REF"):
        np.testing.assert_allclose(losses, list(train(lengths)), rtol=1e-4)


def test_equalities_that_end_cost_one_compilation_each(planned):
    cases = [(n, n, n) for n in (3, 4, 5, 6)] + [(7, 9, 9), (9, 5, 2), (4, 11, 3), (2, 2, 2), (16, 3, -1)]
    for rows, columns, term in cases:
        values = normal(rows, columns)
        assert_close(Tensor(values).mean(1) + term, values.mean(1) + term, atol=1e-6)
    assert len(planned) == 3 + 1 + 1


def test_a_variable_keeps_its_meaning_among_numbers_that_change(planned):
    row, count = Variable("row", 0, 3), Variable("count", 1, 4)
    for size in range(4, 12):
        values, at = normal(4, size), size * 7 % 4
        assert_close(Tensor(values)[row.bind(at)] * size + row.bind(3 - at), values[at] * size + (3 - at))
    assert len(planned) == 3
    for size in (3, 4, 5):
        values = normal(4, size)
        assert_close(Tensor(values)[: count.bind(size - 2)].sum(0), values[: size - 2].sum(0))


def test_an_index_is_checked_against_the_size_of_this_run():
    for size in (9, 8, 7, 6):
        assert Tensor(np.arange(size))[Tensor([5, -1])].tolist() == [5, size - 1]
    with pytest.raises(IndexError, match="size 5"):
        Tensor(np.arange(5))[Tensor([5, -1])].tolist()


def multiply(rows):
    left, right = normal(rows, 64), normal(64, 64, seed=1)
    assert_close(Tensor(left) @ Tensor(right), left @ right, atol=1e-4)


def are_general(graphs):
    return [bool(graph.variables) for graph in graphs]


def test_a_graph_that_has_done_enough_work_gets_its_own_code(planned, monkeypatch):
    monkeypatch.setattr(families, "COMPILING_WORK", 100_000)
    for rows in (20, 21, 22, 32, 32, 32, 20, 21):
        multiply(rows)
    assert are_general(planned) == [False, False, True]
    for _ in range(3):
        multiply(32)
    assert are_general(planned) == [False, False, True, False]


def test_one_run_of_enough_work_pays_unless_sizes_keep_changing(planned, monkeypatch):
    monkeypatch.setattr(families, "COMPILING_WORK", 1)
    for rows in (20, 20, 21, 21, 22):
        multiply(rows)
    assert are_general(planned) == [False] * 3
    for rows in range(23, 40):
        multiply(rows)
    assert are_general(planned) == [False] * 3 + [True]


def test_a_cheap_graph_never_gets_its_own_code(planned, monkeypatch):
    monkeypatch.setattr(families, "COMPILING_WORK", 1)
    y = Tensor(np.zeros(100_000, np.int32))
    for i in (1, 2, *[3] * 50):
        y[i] += i
        y.realize()
    assert are_general(planned) == [False, False, True]
    assert y.numpy()[:5].tolist() == [0, 1, 2, 150, 0]


def test_a_hot_shape_gets_its_own_code_though_a_scalar_changes(planned, monkeypatch):
    monkeypatch.setattr(families, "COMPILING_WORK", 30_000)
    for step, size in enumerate([70_000, 70_001, 70_003, *[70_002] * 12]):
        values = normal(size)
        assert_same(Tensor(values) * (step + 2), values * (step + 2))
    assert len(planned) == 4 and planned[-1].steps[0][3] == (70_002,)


def test_plans_opts_and_the_reference_keep_exact_sizes(planned):
    for size in range(3, 8):
        values = normal(size)
        assert_same(-Tensor(values), -values)
        assert [axis.extent for axis in td.plan((-Tensor(values)).contiguous(opts=[])).calls[0].axes] == [size]
        assert_same((-Tensor(values)).contiguous(opts=[]), -values)
    assert sum(are_general(planned)) == 1


def test_only_so_many_graphs_are_kept():
    x = Tensor([1, 2])
    for term in range(compiling.CACHED_EXECUTABLES + 50):
        (x + term).realize()
    gc.collect()
    assert sum(type(each) is families._Member for each in gc.get_objects()) == compiling.CACHED_EXECUTABLES


def test_threads_share_a_family(planned):
    wrong = []

    def work(first):
        for size in range(first, 64, 4):
            values = np.arange(size)
            if (Tensor(values) * size).sum().item() != values.sum() * size:
                wrong.append(size)

    threads = [threading.Thread(target=work, args=[first]) for first in range(20, 24)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert not wrong and len(planned) == 3


@pytest.mark.parametrize("seed", range(4))
def test_a_random_program_matches_the_reference_in_every_round(seed):
    fuzzer.draw(seed).check()
