"""`gradient` gives what plain code gives, or raises. It never leaves out a path that it cannot see."""

import pytest

import treadle as td
from treadle import Tensor

ROWS = [1.0, 1.0]


def in_loop(function):
    return td.loop(2, lambda i: function(Tensor(ROWS)[i]))[0]


TRACES = {
    "jit": lambda function: td.jit(function)(Tensor(1.0)),
    "vmap": lambda function: td.vmap(function)(Tensor(ROWS))[0],
    "loop": in_loop,
    "scan": lambda function: td.scan(lambda carry, r: (carry, function(r)), Tensor(0.0), Tensor(ROWS))[1][0],
    "loop in jit": lambda function: td.jit(lambda: in_loop(function))(),
    "vmap in loop": lambda function: in_loop(lambda r: td.vmap(function)(r.reshape(1))[0]),
}
TARGETS = {
    "plain": lambda: Tensor(5.0),
    "tracked": lambda: Tensor(5.0, requires_grad=True),
    "view": lambda: Tensor([4.0, 5.0])[1],
}


@pytest.mark.parametrize("trace", TRACES)
@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("is_computed", [False, True])
def test_a_captured_tensor_that_comes_from_the_target_is_refused(trace, target, is_computed):
    w = TARGETS[target]()
    h = (w * 2).realize() if is_computed else w * 2
    with pytest.raises(td.TraceError, match="computed from a target"):
        TRACES[trace](lambda r: (h * r + w).gradient(w)[0])
    assert TRACES[trace](lambda r: (w * 2 * r + w).gradient(w)[0]).item() == 3
    assert TRACES[trace](lambda r: (h.detach() * r + w).gradient(w)[0]).item() == 1
    assert TRACES[trace](lambda r: (h * r + w).gradient(h)[0]).item() == 1


def test_arguments_are_checked_on_every_call():
    w, slope = Tensor(5.0), td.jit(lambda h, w: (h * 3 + w).gradient(w)[0])
    assert slope(Tensor(2.0), w).item() == 1
    for h in (w * 2, w, w.clone()):
        with pytest.raises(td.TraceError, match="computed from a target"):
            slope(h, w)
    assert slope((w * 2).detach(), w).item() == 1


def test_what_an_earlier_iteration_computed_from_the_target_is_refused():
    w, h, older = Tensor(5.0), Tensor(1.0), Tensor(1.0)

    def body(i):
        (slope,) = (older + w).gradient(w)
        older.assign(h)
        h.assign(w * 2)
        return slope

    with pytest.raises(td.TraceError, match="earlier iteration"):
        td.loop(3, body)
    with pytest.raises(td.TraceError, match="earlier iteration"):
        td.scan(lambda carry, _: (w * 2, (carry + w).gradient(w)[0]), Tensor(1.0), length=2)


@pytest.mark.parametrize("how", ["jit", "loop", "plain"])
def test_descent_on_several_weights_is_not_refused(how):
    a, b = Tensor(1.0), Tensor(2.0)

    def step(_=None):
        slopes = (a * b).gradient(a, b)
        for weight, slope in zip((a, b), slopes):
            weight -= 0.25 * slope

    run = td.jit(step) if how == "jit" else step
    td.loop(3, step) if how == "loop" else [run() for _ in range(3)]
    x, y = 1, 2
    for _ in range(3):
        x, y = x - y / 4, y - x / 4
    assert (a.item(), b.item()) == (x, y)


@pytest.mark.parametrize(
    "triple", [lambda x: td.jit(lambda a: a * 3)(x.clone()), lambda x: (x.clone().clone() * 3).realize()]
)
def test_history_that_was_dropped_behind_a_clone_is_noticed(triple):
    w = Tensor(1.0)
    for source in (w, (w * 2).realize()):
        with pytest.raises(td.GradientError, match="dropped"):
            (triple(source) + w).gradient(w)
