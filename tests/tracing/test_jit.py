import copy
import gc
import pickle
import warnings
import weakref
from collections import namedtuple

import numpy as np
import pytest
import torch
from tensor.oracle import assert_close, assert_same, normal

import treadle as td
from treadle import Context, Tensor, Variable

A, B = normal(4, 4), normal(4, 4, seed=1)


def counted(function):
    """`function` jitted, and a list that gains an entry each time its Python runs."""
    runs = []

    def recording(*args, **kwargs):
        runs.append(None)
        return function(*args, **kwargs)

    return td.jit(recording), runs


def test_replay_computes_with_new_arguments():
    function, runs = counted(lambda x, y: (x @ y).relu().realize() + 1)
    for seed in range(3):
        a, b = normal(4, 4, seed=seed), normal(4, 4, seed=seed + 5)
        assert_close(function(Tensor(a), Tensor(b)), np.maximum(a @ b, 0) + 1)
    assert_close(function(Tensor(A).T, Tensor(B) * 2), np.maximum(A.T @ B * 2, 0) + 1)
    assert len(runs) == 1


@pytest.mark.filterwarnings("ignore:jitted")
def test_each_signature_is_traced_once():
    function, runs = counted(lambda x, factor=1: (x * factor, Tensor.training))
    x = Tensor(A)
    for _ in range(2):
        for tensor in (x, x[0], x.double(), x.to("CPU:1")):
            result, _ = function(tensor)
            assert (result.dtype, result.device, result.tolist()) == (tensor.dtype, tensor.device, tensor.tolist())
        for factor in (2, 2.0, 0.0, -0.0, float("nan")):
            assert function(x, factor=factor)[0].numpy().tobytes() == (A * np.float32(factor)).tobytes()
        with Tensor.train():
            assert function(x)[1] is True
        with Context(THREADS=5):
            assert function(x)[1] is False
        assert len(runs) == 11


def test_arguments_and_results_nest():
    Pair = namedtuple("Pair", "first second")
    function = td.jit(lambda items, *, named: {"pair": Pair(items[0] + items[1][0], [named["x"] * 2]), "other": None})
    for a, b in ((A, B), (B, A)):
        result = function([Tensor(a), (Tensor(b), "label")], named={"x": Tensor(a)})
        assert_same(result["pair"].first, a + b)
        assert_same(result["pair"].second[0], a * 2)
        assert result["other"] is None


def test_captured_tensors_are_inputs():
    weights = Tensor.ones(4, 4)
    row = weights[1]
    function, runs = counted(lambda x: x * row + Tensor([1.0, 2, 3, 4]))
    assert_close(function(Tensor(A)), A + np.arange(1, 5))
    weights.assign(Tensor(B))
    assert_close(function(Tensor(A)), A * B[1] + np.arange(1, 5))
    weights[1] = 0
    assert_close(function(Tensor(A)), A * 0 + np.arange(1, 5))
    assert len(runs) == 1


def test_captured_tensor_may_change_dtype():
    weights = Tensor([1.5, 2.5])
    function = td.jit(lambda: weights * 2)
    assert function().tolist() == [3, 5]
    weights.replace(weights.int())
    assert function().tolist() == [2, 4]


def test_writes_happen_once_on_every_call():
    count, table, argument = Tensor(0), Tensor.zeros(3, 2), Tensor.zeros(4)

    @td.jit
    def step(x):
        before = count.clone()
        count.assign(count + 1)
        table[1] += count
        x += 2
        return before, count

    for call in range(1, 4):
        assert [each.item() for each in step(argument[1:3])] == [call - 1, call]
    assert (count.item(), table.tolist(), argument.tolist()) == (3, [[0, 0], [6, 6], [0, 0]], [0, 6, 6, 0])


def test_tensor_made_inside_starts_afresh_on_every_call():
    @td.jit
    def function(x):
        total = Tensor([1.0, 2.0])
        untouched = Tensor([5.0, 6.0])
        total += x
        return total, untouched

    for _ in range(3):
        total, untouched = function(Tensor(1.0))
        assert (total.tolist(), untouched.tolist()) == ([2, 3], [5, 6])
        untouched.assign(untouched + 1).realize()


def test_results_belong_to_the_caller():
    state = Tensor(A)

    @td.jit
    def step(x):
        state.assign(state + x)
        doubled = x * 2
        return state, x, doubled, doubled

    arguments = [Tensor(B * scale) for scale in (1, 2, 4)]
    results = [step(x) for x in arguments]
    for result in results[2][:3]:
        result.assign(result * 0).realize()
    assert_same(results[0][0], A + B)
    assert_same(results[1][2], B * 4)
    assert_same(results[2][3], B * 8)
    assert_same(arguments[2], B * 4)
    assert_same(state, A + B + B * 2 + B * 4)


@pytest.mark.parametrize(
    "keep", [Tensor.clone, Tensor.detach, lambda w: w.clone().realize(), lambda w: w.T.contiguous().T, lambda w: w * 1]
)
def test_earlier_value_survives_an_update_in_place(keep):
    w, expected = Tensor(A), A
    update = td.jit(lambda: w.assign(w * 2).sum())
    for _ in range(3):
        old = keep(w)
        update()
        assert_same(old, expected)
        assert_same(w, expected := expected * 2)


def test_state_that_shares_memory_is_updated_separately():
    first = Tensor(A)
    second = first.clone().realize()

    @td.jit
    def step():
        first.assign(first * 2)
        second.assign(second + first)

    step()
    assert_same(first, A * 2)
    assert_same(second, A * 3)


def test_swapping_and_copying_state():
    a, b, c = Tensor(A), Tensor(B), Tensor.zeros(4, 4)

    @td.jit
    def rotate():
        c.assign(a)
        a.assign(b)
        b.assign(c.T)

    for expected_a, expected_b in ((B, A.T), (A.T, B.T), (B.T, A)):
        rotate()
        assert_same(a, expected_a)
        assert_same(b, expected_b)


ALIASES = {"same": lambda x: (x, x), "view": lambda x: (x, x.T), "rows": lambda x: (x[1:], x[:-1])}


@pytest.mark.parametrize("name", ALIASES)
def test_arguments_may_alias(name):
    def update(x, y):
        x += y
        return y * 2, y

    jitted = td.jit(update)
    jitted(*(each.clone() for each in ALIASES[name](Tensor(A))))
    tensor, expected = Tensor(A), A.copy()
    results, expected_results = jitted(*ALIASES[name](tensor)), copy.deepcopy(update(*ALIASES[name](expected)))
    assert_same(tensor, expected)
    tensor.assign(0.0)
    for result, expected_result in zip(results, expected_results):
        assert_same(result, expected_result)


def test_argument_may_alias_a_captured_tensor():
    state = Tensor([1, 2])

    @td.jit
    def step(x):
        state.assign(state + 1)
        return x * 10

    assert [step(x).tolist() for x in (state, Tensor([0, 1]), state)] == [[20, 30], [0, 10], [40, 50]]


def test_jitted_functions_nest():
    count = Tensor(0)
    advance = td.jit(lambda amount: count.assign(count + amount))
    twice = td.jit(lambda amount: (advance(amount), advance(amount)))
    assert advance(Tensor(1)).item() == 1
    assert [[each.item() for each in twice(Tensor(amount))] for amount in (2, 3)] == [[3, 5], [8, 11]]


def test_growing_cache_needs_one_trace_and_no_new_compilation():
    cache, keys = Tensor.zeros(2, 16, 8), normal(2, 16, 8)

    def attend(new, start):
        end = start + new.shape[1]
        cache[:, start:end] = new
        return new.scaled_dot_product_attention(cache[:, :end], cache[:, :end])

    step, runs = counted(attend)
    compiled = set()
    for start, count in [(0, 3), (3, 1), (4, 4), (8, 4), (12, 2), (14, 2)]:
        chunk = Tensor(np.pad(keys[:, start : start + count], ((0, 0), (0, 4 - count), (0, 0))))
        result = step(chunk[:, : Variable("count", 1, 4).bind(count)], Variable("start", 0, 15).bind(start))
        seen = torch.from_numpy(keys[:, : start + count])
        assert_close(result, torch.nn.functional.scaled_dot_product_attention(seen[:, start:], seen, seen))
        compiled.add(td.counters.compiled)
    assert (len(runs), len(compiled)) == (1, 1)
    assert_same(cache, keys)


def test_variable_bounds_and_sharing_are_in_the_signature():
    function, runs = counted(lambda x, i, j: (x[i] - x[j], i + j))
    x, n = Tensor(A), Variable("n", 0, 3)
    one = n.bind(1)
    for i, j in [
        (one, one),
        (n.bind(2), n.bind(0)),
        (one, n.bind(3)),
        (Variable("m", 0, 2).bind(2), one),
        (one + 1, one),
    ]:
        difference, total = function(x, i, j)
        assert_same(difference, A[int(i)] - A[int(j)])
        assert int(total) == int(i) + int(j)
    assert len(runs) == 4


def test_captured_variable_keeps_its_value():
    n = Variable("n", 0, 3)
    fixed = n.bind(2)
    function = td.jit(lambda x, i: x[i] + x[fixed])
    for value in (0, 3):
        assert_same(function(Tensor(A), n.bind(value)), A[value] + A[2])


@pytest.mark.parametrize("index", [Variable("n", 0, 9).bind, Tensor], ids=["variable", "tensor"])
@pytest.mark.parametrize("is_aliased", [False, True])
def test_index_out_of_range_raises_before_any_write(index, is_aliased):
    count, cache = Tensor(0), Tensor([0, 0, 0])

    @td.jit
    def step(position, _):
        count.assign(count + 1)
        cache[position] = count

    other = count if is_aliased else Tensor(0)
    for position in (1, 2):
        with pytest.raises(IndexError, match="index 3 is out of range for an axis of size 3"):
            step(index(3), other)
        step(index(position), other)
    assert (count.item(), cache.tolist()) == (2, [0, 1, 2])


def test_failed_trace_writes_nothing():
    state = Tensor([1.0])

    @td.jit
    def step(x):
        state.assign(state + 1)
        return x.item()

    with pytest.raises(td.TraceError, match="depends on an input of a jitted function"):
        step(Tensor(1.0))
    assert state.tolist() == [1]


def test_traced_values_cannot_be_read_or_smuggled_out():
    leaked = []
    td.jit(lambda x: leaked.append(x + 1))(Tensor(1.0))
    with pytest.raises(td.TraceError, match="Return it from the function"):
        leaked[0].item()
    with pytest.raises(td.TraceError, match="variable 'n' has no value"):
        td.jit(lambda n: int(n))(Variable("n", 0, 3).bind(1))


def test_unhashable_argument_is_named():
    with pytest.raises(td.TraceError, match=r"argument 'batch\['x'\]' .* unhashable type ndarray"):
        td.jit(lambda batch: batch)({"x": A})


def test_repeated_retracing_warns_once_and_names_the_argument():
    function = td.jit(lambda x, step: x)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for step in range(20):
            function(Tensor(A), step)
    assert len(caught) == 1
    assert "because argument 'step' changed" in str(caught[0].message)
    assert caught[0].filename == __file__


class Accumulator:
    def __init__(self, start):
        self.total = Tensor(start)

    @td.jit
    def add(self, amount):
        self.total += amount
        return self.total


def test_each_instance_has_its_own_traces():
    first, second = Accumulator(0), Accumulator(100)
    assert [each.add(Tensor(1)).item() for each in (first, second, first)] == [1, 101, 2]
    twin = copy.deepcopy(first)
    assert [each.add(Tensor(1)).item() for each in (twin, twin, first)] == [3, 4, 3]


@td.jit
def doubled(x):
    return x * 2


def test_a_jitted_function_can_be_sent_to_a_worker():
    for function, expected in [(doubled, 6), (td.jit(abs), 3)]:
        assert pickle.loads(pickle.dumps(function))(Tensor(3)).item() == expected


def test_jitted_method_does_not_keep_its_instance_alive():
    instance = Accumulator(0)
    instance.add(Tensor(1))
    watcher = weakref.ref(instance)
    del instance
    gc.collect()
    assert watcher() is None


def test_replays_hold_no_more_memory_as_they_go():
    state = Tensor(normal(64, 64))
    step = td.jit(lambda x: state.assign(state * 0.5 + x).sum())
    live = set()
    for _ in range(6):
        step(Tensor(1.0))
        live.add(td.counters.live_bytes)
    assert len(live) == 1


def test_a_repeated_call_still_refuses_a_gradient_whose_history_lies_outside():
    function = td.jit(lambda w, h: (h * w).sum().gradient(w)[0])
    w, h = Tensor([1.0, 2.0]), Tensor([3.0, 4.0])
    for _ in range(2):
        assert function(w, h).tolist() == [3.0, 4.0]
    for dependent in ((w * 2).realize(), w):
        with pytest.raises(td.TraceError, match="history"):
            function(w, dependent)


def test_a_captured_view_that_is_replaced_is_not_read_from_its_old_base():
    weight = Tensor([1.0, 2.0, 3.0, 4.0]).realize().reshape(2, 2)
    scaled = td.jit(lambda x: x * weight)
    x = Tensor([1.0, 10.0]).realize()
    for _ in range(3):
        assert scaled(x).tolist() == [[1, 20], [3, 40]]
    weight.replace(Tensor([[5.0, 6.0], [7.0, 8.0]]))
    assert scaled(x).tolist() == [[5, 60], [7, 80]]
