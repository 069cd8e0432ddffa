"""`loop`, `scan` and `while_loop` against Python loops, NumPy and PyTorch."""

import numpy as np
import pytest
import torch

import treadle as td
from treadle import Context, Tensor, Variable, nn
from treadle.support.errors import GradientError, TraceError


@pytest.fixture(params=["REF", "CPU"])
def device(request):
    with Context(DEV=request.param):
        yield request.param


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(np.float32)


def close(found, expected):
    expected = expected.detach().numpy() if hasattr(expected, "detach") else expected
    assert found.numpy().shape == np.shape(expected)
    np.testing.assert_allclose(found.numpy(), expected, rtol=1e-4, atol=1e-5)


OPTIMISERS = {
    "sgd": lambda weights: nn.optim.SGD(weights, lr=0.05),
    "momentum": lambda weights: nn.optim.SGD(weights, lr=0.05, momentum=0.9),
    "adam": lambda weights: nn.optim.Adam(weights, lr=0.01),
}


def trained(optimiser, style):
    Tensor.manual_seed(3)
    first, norm, last = layers = [nn.Linear(4, 6, bias=False), nn.BatchNorm(6), nn.Linear(6, 2)]
    opt = OPTIMISERS[optimiser](nn.state.get_parameters(layers))
    X, Y = Tensor(normal(16, 8, 4)), Tensor(normal(16, 8, 2))

    def step(i):
        opt.zero_grad()
        loss = (last(norm(first(X[i])).relu().dropout(0.25)) - Y[i]).square().mean().backward()
        opt.step()
        return loss

    with Tensor.train():
        if style == "python":
            losses = Tensor([step(i).item() for i in range(16)])
        elif style == "nested":
            losses = td.loop(4, lambda epoch: td.loop(4, lambda i: step(epoch * 4 + i))).flatten()
        elif style == "jit":
            half = td.jit(lambda start: td.loop(8, lambda i: step(start + i)))
            losses = Tensor.cat(*(half(Variable("start", 0, 8).bind(start)) for start in (0, 8)))
        else:
            losses = td.loop(16, td.jit(step) if style == "jitted body" else step)
    return [losses, *nn.state.get_state_dict(layers).values(), last.weight.grad, Tensor.rand(3)]


@pytest.mark.parametrize(
    ("where", "optimiser", "style"),
    [("REF", name, "loop") for name in OPTIMISERS]
    + [("REF", "momentum", style) for style in ("nested", "jit", "jitted body")]
    + [("CPU", "adam", "loop")],
)
def test_training_matches_a_python_loop(where, optimiser, style):
    with Context(DEV="REF"):
        expected = trained(optimiser, "python")
    with Context(DEV=where):
        for found, wanted in zip(trained(optimiser, style), expected, strict=True):
            close(found, wanted)


def test_sums_and_chains_match_their_written_out_forms(device):
    t, u, W = normal(4), normal(5, 4), normal(3, 4, 4)
    total, x, rows, matrices = Tensor(t), Tensor(t), Tensor(u), Tensor(W)
    td.loop(5, lambda i: total.assign(total + rows[i]))
    td.loop(3, lambda i: x.assign(x @ matrices[i]))
    close(total, t + u.sum(0))
    close(x, t @ W[0] @ W[1] @ W[2])


def test_swapped_duplicated_and_unchanged_carries(device):
    carry, _ = td.scan(lambda c, _: ((c[1], c[0] + c[1], c[1], c[3]), None), (0, 1, 5, 7), length=10)
    assert [each.item() for each in carry] == [55, 89, 55, 7]


def test_the_index_serves_where_a_tensor_of_indices_is_needed(device):
    close(td.loop(3, lambda i: i.one_hot(4)), np.eye(3, 4))
    a = normal(3)
    t = Tensor(a)
    close(td.loop(3, lambda i: t.gather(0, i)), a)


def test_the_index_on_any_axis_in_expressions_and_as_a_value(device):
    a = normal(10, 20)
    t = Tensor(a)

    def body(i, t):
        return [
            t[9 - i],
            t[:, i],
            t[0, i * 2 : (i + 1) * 2],
            t[i // 2, i % 3] * i - t[i - 1, 0],
            t[-1 - i, 0] + i / 2 + (i == 3),
        ]

    expected = zip(*(body(i, a) for i in range(10)))
    for found, rows in zip(td.loop(10, lambda i: body(i, t)), expected, strict=True):
        close(found, np.stack(rows))


@pytest.mark.parametrize("count", [0, 1, 4])
def test_trip_counts(device, count):
    a = normal(5, 3)
    t, total = Tensor(a), Tensor.zeros(3)

    def function(n):
        return td.loop(n, lambda i: total.assign(total + t[i]) * 2)

    for found in (function(count), td.jit(function)(Variable("n", 0, 5).bind(count))):
        assert found.numpy().shape == (count, 3)
    close(found, 2 * (a[:count].sum(0) + a[:count].cumsum(0)))
    close(total, 2 * a[:count].sum(0))


def test_stacking_and_reducing(device):
    a = normal(5, 2, 3)
    t = Tensor(a)
    for axis in (0, 1, -1):
        close(td.loop(5, lambda i: t[i], axis=axis), np.stack(a, axis))
    for name in ("sum", "prod", "max", "min"):
        close(td.loop(5, lambda i: t[i], reduce=name), getattr(a, name)(0))


def test_loops_nest_and_equal_loops_stay_apart(device):
    a = normal(3, 3)
    t = Tensor(a)
    close(td.loop(3, lambda i: td.loop(3, lambda j: t[j, i] + i)), a.T + np.arange(3)[:, None])
    close(td.loop(3, lambda i: td.loop(i, lambda j: t[i, j], reduce="sum")), np.tril(a, -1).sum(1))
    close(td.loop(3, lambda i: t[i, 0])[:, None] * td.loop(3, lambda i: t[i, 1]), np.outer(a[:, 0], a[:, 1]))


@pytest.mark.parametrize("checkpoint", [False, True])
def test_an_lstm_has_pytorch_s_gradients(device, checkpoint):
    torch.manual_seed(0)
    theirs, ours = torch.nn.LSTMCell(3, 4), nn.LSTMCell(3, 4)
    names = [name for name, _ in theirs.named_parameters()]
    for name in names:
        setattr(ours, name, Tensor(getattr(theirs, name).detach().numpy(), requires_grad=True))
    arrays = normal(7, 2, 3), normal(2, 4), normal(2, 4, seed=1)
    xs, *state = inputs = [torch.tensor(each, requires_grad=True) for each in arrays]
    loss = 0
    for x in xs:
        state = theirs(x, tuple(state))
        loss += state[0].square().sum()
    (loss + state[1].sum()).backward()

    def step(state, x):
        state = ours(x, state)
        return state, state[0]

    xs, h, c = own = [Tensor(each, requires_grad=True) for each in arrays]
    state, hs = td.scan(step, (h, c), xs, checkpoint=checkpoint)
    (hs.square().sum() + state[1].sum()).backward()
    found = [each.grad for each in (*own, *(getattr(ours, name) for name in names))]
    Tensor.realize(*found)
    for gradient, expected in zip(found, [*inputs, *theirs.parameters()], strict=True):
        close(gradient, expected.grad)


@pytest.mark.parametrize(("where", "checkpoint"), [("REF", False), ("REF", True), ("CPU", False)])
def test_second_derivatives(where, checkpoint):
    w, xs = (torch.tensor(each, requires_grad=True) for each in (normal(3), normal(5, 3)))
    carry = torch.ones(3)
    for x in xs:
        carry = (carry * w + x).sin()
    (slope,) = torch.autograd.grad(carry.sum(), w, create_graph=True)
    expected = torch.autograd.grad(slope.square().sum(), (w, xs))
    with Context(DEV=where):
        w, xs = Tensor(normal(3)), Tensor(normal(5, 3))
        carry, _ = td.scan(lambda c, x: ((c * w + x).sin(), None), Tensor.ones(3), xs, checkpoint=checkpoint)
        for found, wanted in zip(carry.sum().gradient(w)[0].square().sum().gradient(w, xs), expected):
            close(found, wanted)


def test_gradients_through_nested_loops_over_one_input(device):
    a = normal(3, 2, 4)
    t, scale = Tensor(a), Tensor(2.0)
    total = td.loop(3, lambda i: td.loop(2, lambda j: t[i, j].sin() * scale, reduce="sum"), reduce="sum")
    for found, expected in zip(total.sum().gradient(t, scale), (2 * np.cos(a), np.sin(a).sum())):
        close(found, expected)


def test_a_carry_that_leads_to_no_loss_adds_nothing_to_gradients(device):
    w, unused = Tensor([0.0, 2.0], requires_grad=True), Tensor([1.0, 1.0], requires_grad=True)
    (total, _), _ = td.scan(lambda c, _: ((c[0] + w, c[1] + w.sqrt() * unused), None), (w * 0, w * 0), length=3)
    total.sum().backward()
    assert w.grad.tolist() == [3, 3]
    assert unused.grad is None


def test_a_tensor_beside_a_differentiable_one_gets_no_history(device):
    w, scale = Tensor([2.0], requires_grad=True), Tensor([0.0])
    td.loop(2, lambda i: (scale.assign(scale + 1), w * 2))
    td.loop(3, lambda i: (w * scale).sum().backward())
    assert w.grad.tolist() == [6]


def test_gradients_accumulate_without_zero_grad(device):
    a = normal(4, 3)
    w, t = Tensor(normal(3), requires_grad=True), Tensor(a)
    for times in (1, 2):
        td.loop(4, lambda i: (w * t[i]).sum().backward())
        close(w.grad, times * a.sum(0))
    td.loop(2, lambda i: setattr(w, "grad", None))
    assert w.grad is None


def test_an_inner_loop_of_unknown_length_sets_gradients(device):
    w = Tensor([1.0], requires_grad=True)

    def step(i):
        w.grad = None
        (w * i).sum().backward()

    td.loop(3, lambda epoch: td.loop(4 - 2 * epoch, step))
    assert w.grad.tolist() == [1]


def test_backward_in_a_body_never_drops_a_gradient_silently(device):
    w, leaf = Tensor([2.0], requires_grad=True), Tensor([[1.0], [3.0]], requires_grad=True)
    outside, state = w * 2, Tensor([1.0])
    for attempt in (
        lambda: td.loop(2, lambda i: (w * outside).sum().backward()),
        lambda: td.loop(2, lambda i: state.assign(state * w).sum().backward()),
        lambda: td.scan(lambda c, x: (c, (w * x).sum().backward()), None, leaf),
        lambda: td.scan(lambda c, _: (c * w, (c * w).sum().backward()), state, length=2),
    ):
        with pytest.raises(TraceError, match="backward in a loop"):
            attempt()
    assert w.grad is None
    td.scan(lambda c, _: ((c * w).detach(), (c * w).sum().backward()), state, length=2)
    assert w.grad.tolist() == [3]


def test_xs_and_the_start_are_values_while_the_body_assigns_their_tensor(device):
    t = Tensor([1.0, 2.0, 3.0])

    def step(carry, x):
        t.assign(t * 2)
        return carry + t, x

    carry, ys = td.scan(step, t, t)
    assert (carry.tolist(), ys.tolist(), t.tolist()) == ([15, 30, 45], [1, 2, 3], [8, 16, 24])


def test_a_body_may_make_and_compute_constants(device):
    def body(i):
        flat = Tensor([1.0, 2.0, 3.0, 4.0])
        return flat.reshape(2, 2).realize()[i] + flat[i]

    assert td.loop(2, body).tolist() == [[2, 3], [5, 6]]


@pytest.mark.parametrize(("bound", "steps"), [(0, 0), (3, 3), (50, 7)])
def test_while_loop_ends_at_its_condition_or_its_bound(device, bound, steps):
    for most in (bound, Variable("most", 0, 50).bind(bound)):
        seen = Tensor.zeros(50, dtype="int32")

        def body(carry, seen=seen):
            seen[carry[0]] = carry[1]
            return carry[0] + 1, carry[1] * 2

        count, value = td.while_loop(lambda carry: carry[1] < 100, body, (0, 1), most)
        assert (count.item(), value.item()) == (steps, 2**steps)
        assert seen.tolist() == [2**k for k in range(steps)] + [0] * (50 - steps)


def test_while_loop_has_no_gradient(device):
    x = Tensor(1.0)
    with pytest.raises(GradientError, match="while_loop"):
        td.while_loop(lambda c: c < 5, lambda c: c * 2, x, 9).gradient(x)


def test_a_body_that_never_runs_checks_no_index(device):
    t, far = Tensor([1.0, 2.0]), Tensor([10**9])

    def body(carry):
        return carry + t[far].exp().sum() + td.loop(2, lambda j: t[far + j].sum(), reduce="sum")

    assert td.while_loop(lambda c: c < 0, body, 1.0, 5).item() == 1
    assert td.scan(lambda c, _: (body(c), None), 1.0, length=Variable("n", 0, 5).bind(0))[0].item() == 1
    assert td.loop(0, lambda i: t[i + 7]).shape == (0,)


@pytest.mark.parametrize("wrap", [lambda function: function, td.jit])
def test_a_bad_tensor_index_in_a_late_iteration_changes_nothing(device, wrap):
    places, counts, steps = Tensor([0, 1, 7, 1]), Tensor([0, 0]).realize(), Tensor([0]).realize()

    def body(i):
        steps.assign(steps + 1)
        counts[places[i]] += 1

    function = wrap(lambda: td.loop(4, body))
    with pytest.raises(IndexError, match="7"):
        function()
    assert (counts.tolist(), steps.tolist()) == ([0, 0], [0])
    places[2] = 1
    function()
    assert (counts.tolist(), steps.tolist()) == ([1, 3], [4])


@pytest.mark.parametrize(
    ("fault", "error", "words"),
    [
        (lambda i, t: t[i + 1], IndexError, "4"),
        (lambda i, t: t[i - 5], IndexError, "-5"),
        (lambda i, t: t[i * i], IndexError, "may leave"),
        (lambda i, t: t[i : i + 2], IndexError, "5"),
        (lambda i, t: t[:i], TraceError, "changes with the index"),
        (lambda i, t: t.sum().item(), TraceError, "loop's body"),
        (lambda i, t: 1 if i > 2 else 0, TraceError, "loop"),
        (lambda i, t: [1, 2, 3, 4][i], TraceError, "loop"),
        (lambda i, t: td.scan(lambda c, x: (c.cat(c), x), t, t), TraceError, r"'carry' enters as float32\[4\].*\[8\]"),
        (lambda i, t: td.scan(lambda c, x: ({"n": c["n"] + x}, x), {"n": 0}, t), TraceError, "n.*int32.*float32"),
    ],
)
def test_a_fault_is_named_and_changes_nothing(fault, error, words):
    t = Tensor([1.0, 2.0, 3.0, 4.0])
    with pytest.raises(error, match=words):
        td.loop(4, lambda i: fault(i, t.assign(t + 1)))
    assert t.tolist() == [1, 2, 3, 4]


def test_what_escapes_is_refused_where_it_is_used(device):
    t, kept = Tensor([1.0, 2.0, 3.0]), []
    td.loop(3, lambda i: kept.extend([i, i + 0, t[i], t * 2, i * 1.5, Tensor([4.0, 5.0, 6.0])]))
    index, derived, view, value, scaled, constant = kept
    for attempt in (
        lambda: t.__setitem__(index, 0),
        lambda: t[derived],
        lambda: index.item(),
        lambda: view.assign(0),
        lambda: t.assign(value),
        lambda: t.assign(t + scaled),
        lambda: td.loop(3, lambda i: t.assign(t + value)),
        lambda: td.jit(lambda: t[index])(),
    ):
        with pytest.raises(TraceError, match="escaped"):
            attempt()
    assert (t + constant).tolist() == [5, 7, 9]


def test_the_simulator_runs_loops_and_reports_only_the_outer_one():
    with Context(DEV="SIM"):
        t, total, seen = Tensor([1.0, 2.0, 3.0, 4.0]), Tensor([0.0]), []
        td.loop(2, lambda i: total.assign(total + td.loop(4, lambda j: t[j]).sum()), progress=seen.append)
    assert (total.tolist(), seen) == ([20], [1, 2, 2])


def test_a_carried_dict_may_come_back_in_another_order(device):
    def step(carry, x):
        (inner,) = carry["inner"]
        return {"inner": ({"b": inner["b"] * 2, "a": inner["a"] + x},), "n": carry["n"] + 1}, None

    last, _ = td.scan(step, {"n": 0, "inner": ({"a": 0.0, "b": 1.0},)}, Tensor([1.0, 2.0, 4.0]))
    assert (last["n"].item(), last["inner"][0]["a"].item(), last["inner"][0]["b"].item()) == (3, 7, 8)
    with pytest.raises(TraceError, match=r"enters as.*'a'.*leaves as.*'b'"):
        td.scan(lambda carry, x: ({"b": x}, x), {"a": 0.0}, Tensor([1.0]))


def test_a_scan_takes_arrays():
    xs = np.random.default_rng(0).standard_normal((5, 2))
    _, sums = td.scan(lambda total, x: (total + x, total + x), np.zeros(2), xs)
    np.testing.assert_allclose(sums.numpy(), xs.cumsum(0))


def test_errors_say_what_to_use_in_place_of_lists_and_arrays():
    with pytest.raises(td.ShapeError, match="make one of it with Tensor"):
        td.scan(lambda total, x: (total + x, x), 0.0, [1.0, 2.0])
    with pytest.raises(TraceError, match="can index a Tensor, but not a list or an array"):
        td.loop(2, lambda i: Tensor(np.ones((2, 3))[i]))
