"""`print(t)` and `td.debug.print`."""

import numpy as np
import pytest
from tensor.oracle import assert_close, assert_same, normal

import treadle as td
from treadle import Context, Tensor
from treadle.debug import print as show


@pytest.fixture
def lines(capsys):
    return lambda: capsys.readouterr().out.splitlines()


def test_a_tensor_shows_its_values_as_numpy_does():
    assert str(Tensor([[1.5, 2], [3, 4]])) == "Tensor([[1.5, 2. ],\n        [3. , 4. ]], dtype=float32)"
    assert f"{Tensor([0.5]).bfloat16().to('REF')}" == "Tensor([0.5], dtype=bfloat16, device=REF)"
    for count in (2000, 1 << 23):
        numbers = np.array2string(np.arange(count), separator=", ", prefix="Tensor(")
        assert str(Tensor.arange(count)).startswith(f"Tensor({numbers}, shape=({count},), dtype=")


def test_a_trace_computes_nothing_to_show_a_tensor(lines):
    outer = Tensor([1.0, 2.0])[Tensor([5])]
    td.jit(lambda x: print(x, outer) or x + 1)(Tensor([1, 2]))
    assert lines() == ["<Tensor int32[2] on CPU> <Tensor float32[1] on CPU>"]


def test_formats(lines):
    show("{} {:.2f} {x:d} {} {} {.shape}", Tensor(0.1), Tensor([1.0, 2.0]), "{a}", 0.1, Tensor.ones(2, 1), x=Tensor(3))
    assert lines() == ["0.1 [1.00 2.00] 3 {a} 0.1 (2, 1)"]
    show("{} {} {!r}", None, (2, 3), Tensor([1]))
    assert lines() == ["None (2, 3) array([1], dtype=int32)"]
    for text in ("{} {}", "{:d}", "{y}", "{", "no field"):
        with pytest.raises(td.ArgumentError, match="cannot fill"):
            td.jit(lambda x, text=text: show(text, x))(Tensor(1.0))
    with pytest.raises(td.DTypeError, match="format first"):
        show(Tensor(1.0))


@pytest.mark.parametrize("device", ["CPU", "REF", "CL", ("CPU", "CPU:1")])
def test_jit_prints_on_each_call_and_in_order(lines, device):
    total = Tensor.zeros(2).to(device).realize()

    @td.jit
    def step(x):
        doubled = x * 2
        show("sum {}", total.assign(total + doubled))
        show("x {} {}", x, x.to("CPU") * 1j)
        return doubled + 1

    for number in (1, 2):
        x = Tensor([1.0, 2.0]) * number
        assert step(x.shard(device, 0) if isinstance(device, tuple) else x.to(device)).tolist()[0] == 2 * number + 1
    assert lines() == ["sum [2. 4.]", "x [1. 2.] [0.+1.j 0.+2.j]", "sum [ 6. 12.]", "x [2. 4.] [0.+2.j 0.+4.j]"]


def test_sizes_that_vary(lines):
    @td.jit(dynamic=True)
    def positives(x):
        show("of {}", x.shape[0])
        show("{}", kept := x[x > 0])
        return td.loop(kept.shape[0], lambda i: show("{}", kept[i]) or kept[i] * 2)

    assert positives(Tensor([3, -1, 4])).tolist() == [6, 8]
    assert positives(Tensor([5, 6, -1, 7])).tolist() == [10, 12, 14]
    assert lines() == ["of 3", "[3 4]", "3", "4", "of 4", "[5 6 7]", "5", "6", "7"]


@pytest.mark.parametrize("wrap", [lambda function: function, td.jit])
@pytest.mark.parametrize("checkpoint", [False, True])
def test_a_loop_prints_once_an_iteration_even_if_it_is_differentiated(lines, wrap, checkpoint):
    def function(x, prints):
        def step(carry, row):
            if prints:
                td.loop(2, lambda j: show("{} {:.0f}", j, row[j]))
            return (carry * row).sin(), carry

        last, stack = td.scan(step, x, Tensor.arange(8.0).reshape(4, 2) + 1, checkpoint=checkpoint)
        return last.sum() + stack.square().sum()

    x = Tensor(normal(2))
    for found, expected in zip(wrap(td.value_and_grad(function))(x, True), td.value_and_grad(function)(x, False)):
        assert_close(found, expected.numpy())
    assert lines() == [f"{number % 2} {number + 1}" for number in range(8)]


def test_a_while_loop_prints_as_it_goes(lines):
    end = td.while_loop(lambda x: x < 20, lambda x: show("{}", x) or x * 3, Tensor(1), 1 << 40)
    assert (lines(), end.item()) == (["1", "3", "9"], 27)


def test_what_was_printed_before_a_failure_is_shown_once(lines):
    table, total = Tensor([1, 2]), Tensor(0)

    def body(i):
        show("{}", i)
        total.assign(total + table[i.clone() * 1])
        total.assign(total + table[i.clone() * 0])

    with pytest.raises(IndexError, match=r"i.clone\(\) \* 1"):
        td.loop(5, body)
    assert (lines(), total.item()) == (["0", "1", "2"], 0)


def test_a_loop_that_prints_reports_its_progress(lines):
    td.loop(2, lambda i: show("in {}", i), progress=lambda finished: print("done", finished))
    assert lines()[:4] == ["in 0", "done 1", "in 1", "done 2"]


def test_vmap_prints_each_example(lines):
    inner = td.vmap(lambda x, y: show("{} {}", x, y) or show("shared") or x + y, (None, 0))
    assert_same(td.vmap(inner, (0, None))(Tensor([1, 2]), Tensor([5, 6])), np.int32([[6, 7], [7, 8]]))
    assert lines() == ["1 5", "1 6", "2 5", "2 6", "shared"]
    halve = td.vmap(lambda x: td.while_loop(lambda y: y > 1, lambda y: show("{}", y) or y // 2, x, 9))
    assert (halve(Tensor([4, 6])).tolist(), lines()) == ([1, 1], ["4", "6", "2", "3"])


@pytest.mark.parametrize("wrap", [lambda function: function, td.jit])
def test_a_gradient_rule_may_print(lines, wrap):
    watch = td.custom_vjp(lambda x: x)
    watch.defvjp(lambda x: (x, None), lambda _, gradient: (show("{}", gradient) or gradient,))
    assert wrap(td.grad(lambda x: (watch(x) * 3).sum()))(Tensor([1.0])).tolist() == [3]
    assert lines() == ["[3.]"]
    in_a_loop = wrap(td.grad(lambda x: td.scan(lambda carry, row: (watch(carry) * row, None), x[0], x)[0]))
    assert in_a_loop(Tensor([3.0, 2.0])).tolist() == [12, 9]
    td.loop(1, lambda i: show("later"))
    assert lines() == ["later"]


def test_printing_beside_nan_checks(lines):
    with Context(CHECK_NANS=1), pytest.raises(td.NanError):
        td.jit(lambda x: show("{}", x.log()) or x.sqrt())(Tensor([-1.0]))
    assert lines() == ["[nan]"]
