"""vmap against a Python loop over the examples."""

import numpy as np
import pytest
from tensor.composite_methods import COMPOSITE_CASES, EDGES
from tensor.methods import BASIC_CASES, RANDOM
from tensor.oracle import assert_close, assert_same, normal

import treadle as td
from treadle import AxisType, Tensor, Variable, nn
from treadle.ir.ops import Kind, Op
from treadle.passes.batching import CALL_RULES, RULES


def tensor(*shape, seed=0, **options):
    return Tensor(normal(*shape, seed=seed), **options)


def as_tuple(results):
    return tuple(results) if isinstance(results, tuple | list) else (results,)


def looped(fn, in_axes=0):
    def function(*args):
        axes = in_axes if isinstance(in_axes, tuple) else (in_axes,) * len(args)
        size = next(arg.shape[axis] for arg, axis in zip(args, axes) if axis is not None)
        rows = [
            fn(*(arg if axis is None else arg[(slice(None),) * axis + (i,)] for arg, axis in zip(args, axes)))
            for i in range(size)
        ]
        stacks = tuple(Tensor.stack(*column) for column in zip(*map(as_tuple, rows)))
        return stacks if isinstance(rows[0], tuple | list) else stacks[0]

    return function


def assert_all_close(results, expected, tolerance=1e-5):
    for result, wanted in zip(as_tuple(results), as_tuple(expected), strict=True):
        assert result.dtype is wanted.dtype
        assert_close(result, wanted.numpy(), tolerance, tolerance)


def check(fn, *args, in_axes=0):
    assert_all_close(td.vmap(fn, in_axes)(*args), looped(fn, in_axes)(*args))


def test_every_op_has_a_rule():
    made_later = {Op.ALLREDUCE, Op.BLOCK_PREFIX}
    assert {*RULES, *CALL_RULES} == {op for op in Op if op.kind not in (Kind.LEAF, Kind.OUTPUT)} - made_later


READERS = ["item", "tolist", "numpy", "data", "masked_select", "nonzero", "unique", "bincount", "__getitem__"]
"""Some forms of these read a value, or count a mask."""
CASES = [case for case in [*BASIC_CASES, *COMPOSITE_CASES, *EDGES] if case not in RANDOM]


def cannot_be_looped(fn, args):
    try:
        td.loop(2, lambda _: fn(*args))
    except td.TraceError:
        return True
    return False


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.method)
def test_methods(case, on_ref):
    """With every input mapped, and with each of the first two mapped alone."""
    arrays = [np.stack([make(np.random.default_rng(seed)) for seed in range(2)]) for make in case.inputs]
    arrays, fn = (arrays, case.ours) if arrays else ([np.zeros(2)], lambda _: case.ours())
    count = len(arrays)
    alone = [tuple(0 if place == own else None for place in range(count)) for own in range(2 * (count > 1))]
    for in_axes in [(0,) * count, *alone]:
        args = [Tensor(array[0] if axis is None else array) for array, axis in zip(arrays, in_axes)]

        def on_copies(*tensors):
            return fn(*(each.clone() for each in tensors))

        if case.method in READERS and cannot_be_looped(on_copies, [Tensor(array[0]) for array in arrays]):
            with pytest.raises(td.TraceError, match=r"no value to read|depends on data"):
                td.vmap(on_copies)(*map(Tensor, arrays))
        else:
            check(on_copies, *args, in_axes=in_axes)


@pytest.mark.parametrize("case", RANDOM, ids=lambda case: case.method)
def test_random_methods(case, on_ref):
    """Most of these seed themselves, which gives all examples the same numbers, and then check their statistics."""
    for result, wanted in zip(as_tuple(td.vmap(case.ours, axis_size=2)()), as_tuple(case.theirs()), strict=True):
        assert_close(result, np.stack([wanted.numpy()] * 2))


def loops_of(result):
    return [[(axis.extent, axis.type) for axis in call.axes] for call in td.plan(result).calls]


def test_matvec_becomes_one_matmul():
    w, x = tensor(48, 32), tensor(24, 32)
    result = td.vmap(lambda row: w @ row)(x)
    assert len(loops_of(result)) == 1
    assert loops_of(result) == loops_of(x @ w.T)
    assert_close(result, x.numpy() @ w.numpy().T)


@pytest.mark.parametrize("name", ["linear", "convolution", "embedding"])
def test_a_shared_weight_has_the_gradient_of_a_batched_layer(name):
    layer, w, x = {
        "linear": (lambda w, x: x @ w, tensor(64, 48), tensor(16, 32, 64)),
        "convolution": (lambda w, x: x.conv2d(w, padding=1), tensor(16, 8, 3, 3), tensor(8, 2, 8, 12, 12)),
        "embedding": (lambda w, x: w[x], tensor(500, 16), Tensor(np.arange(64).reshape(16, 4) * 7)),
    }[name]
    ours = td.grad(lambda w: td.vmap(layer, (None, 0))(w, x).square().sum())(w)
    direct = td.grad(lambda w: layer(w, x.flatten(0, 1)).square().sum())(w)
    assert len(td.plan(ours).calls) <= len(td.plan(direct).calls)
    assert td.plan(ours).scratch_bytes <= td.plan(direct).scratch_bytes


def test_per_example_convolution_gradients():
    w, x = tensor(16, 8, 3, 3) / 8, tensor(4, 1, 8, 12, 12)
    gradient = td.grad(lambda w, image: image.conv2d(w, padding=1).square().mean(), (0, 1))
    w.realize()
    one, all_four = td.plan(*gradient(w, tensor(1, 8, 12, 12))), td.plan(*td.vmap(gradient, (None, 0))(w, x))
    assert len(all_four.calls) <= len(one.calls)
    assert all_four.scratch_bytes <= 4 * one.scratch_bytes
    check(gradient, w, x, in_axes=(None, 0))


def test_per_example_gradients_of_a_network():
    def loss(weights, token, label):
        table, w = weights
        return (table[token].tanh() @ w).reshape(1, -1).cross_entropy(label.reshape(1))

    tokens, labels = Tensor([3, 0, 3, 6]), Tensor([1, 2, 0, 1])
    check(td.grad(loss), (tensor(7, 5), tensor(5, 3)), tokens, labels, in_axes=(None, 0, 0))


def test_nested_axes(on_ref):
    a, b, c = normal(3, 4), normal(4, 3), normal(4)

    def fn(pair, scale, *, shift, name):
        return {"sum": pair["a"] + pair["b"][0] * scale + shift, "same": (pair["b"][1] * 2, name)}, 1.5, None

    mapped = td.vmap(fn, ({"b": [-1, None], "a": 0}, None), ({"sum": -1, "same": None}, 0, 0))
    found, number, nothing = mapped({"a": Tensor(a), "b": (Tensor(b), Tensor(c))}, 2, shift=a, name="x")
    assert_close(found["sum"], 2 * a.T + 2 * b)
    assert_close(found["same"][0], c * 2)
    assert_same(number, [1.5] * 3)
    assert found["same"][1] == "x" and nothing is None


def test_nesting():
    x, y = tensor(3, 5), tensor(5, 4)
    table = td.vmap(lambda row: td.vmap(lambda column: (row - column).abs().max(), 1)(y))(x)
    assert_close(table, abs(x.numpy()[:, :, None] - y.numpy()).max(1))


@pytest.mark.parametrize("size", [0, 1])
def test_few_examples(size):
    x = tensor(size, 3)
    assert_close(td.vmap(lambda row: row.cumsum(0)[1:])(x), x.numpy().cumsum(1)[:, 1:])


def test_backward_reaches_arguments_captured_tensors_and_views(on_ref):
    def gradients(transform):
        x, w, zeros = tensor(4, 3, requires_grad=True), tensor(3, 3, requires_grad=True), Tensor.zeros(3)
        view, wide = tensor(2, 3)[1].requires_grad_(), zeros.requires_grad_().expand(2, 3)
        hidden = w.tanh()
        total = transform(lambda row: (hidden @ row + w[0] + view + wide).sin())(x).sum().backward()
        return x.grad, w.grad, view.grad, zeros.grad, *total.gradient(wide, hidden)

    assert_all_close(gradients(td.vmap), gradients(looped))


def recurrence(w, xs, checkpoint=False):
    """`late` becomes batched only in the second iteration, and `count` never does."""

    def step(carry, x):
        state, late, count = carry
        return ((w @ state + x).tanh(), late + state, count + 1), (late * count, count)

    start = (Tensor.ones(3), Tensor.zeros(3), Tensor(0.0))
    (state, late, _), (ys, counts) = td.scan(step, start, xs, checkpoint=checkpoint)
    return state, late, ys, counts


def test_scan():
    check(recurrence, tensor(3, 3), tensor(2, 5, 3), in_axes=(None, 0))


@pytest.mark.parametrize("checkpoint", [False, True])
@pytest.mark.parametrize("in_axes", [(0, 0), (None, 0), (0, None)])
def test_gradients_of_scan_in_both_orders(in_axes, checkpoint, on_ref):
    def loss(w, xs):
        return sum(each.sin().sum() for each in recurrence(w, xs, checkpoint))

    args = [tensor(*shape) if axis is None else tensor(2, *shape) for shape, axis in zip([(3, 3), (5, 3)], in_axes)]
    check(td.grad(loss, (0, 1)), *args, in_axes=in_axes)
    ours, expected = (
        td.grad(lambda *args, transform=transform: transform(loss, in_axes)(*args).square().mean(), (0, 1))(*args)
        for transform in (td.vmap, looped)
    )
    assert_all_close(ours, expected, 1e-4)


def test_an_unbatched_carry_stays_so(on_ref):
    counts = td.vmap(lambda xs: recurrence(tensor(3, 3), xs)[3], out_axes=None)(tensor(2, 5, 3))
    assert_same(counts, np.arange(5))


def test_inside_and_around_loop(on_ref):
    x = tensor(3, 4)
    assert_close(td.loop(4, lambda i: td.vmap(lambda row: row[i] * i)(x)), (x.numpy() * np.arange(4)).T)
    assert_close(td.vmap(lambda row: td.loop(4, lambda i: row[i] * i))(x), x.numpy() * np.arange(4))
    with pytest.raises(IndexError):
        td.loop(5, lambda i: td.vmap(lambda row: row[i])(x))


def test_training_in_a_loop(on_ref):
    def trained(transform, repeat):
        w, x = tensor(3, 3), tensor(4, 2, 3)
        optimiser = nn.optim.SGD([w], lr=0.1)

        def step(i):
            optimiser.zero_grad()
            transform(lambda row: (w @ row).square().mean())(x[i]).mean().backward()
            optimiser.step()

        with Tensor.train():
            repeat(4, step)
        return w

    assert_all_close(trained(td.vmap, td.loop), trained(looped, lambda n, step: [*map(step, range(n))]))


def prefix_sum(row, count):
    """Once it has finished, its index may be past the end of `row`."""
    return td.while_loop(lambda c: c[0] < count, lambda c: (c[0] + 1, c[1] + row[c[0] + 4 - count]), (0, 0.0), 9)


def test_while_loop_leaves_finished_examples_alone():
    x, counts = tensor(3, 4), [1, 4, 0]
    steps, totals = td.vmap(prefix_sum)(x, Tensor(counts))
    assert_same(steps, counts)
    assert_close(totals, [row[4 - count :].sum() for row, count in zip(x.numpy(), counts)])
    with pytest.raises(IndexError):
        td.vmap(prefix_sum)(x, Tensor([1, 9, 0]))[1].numpy()


def test_while_loops_nested_shared_and_bounded(on_ref):
    def nested(row, count):
        def body(carry):
            i, total = carry
            inner = td.loop(2, lambda j: row[i + 4 - count] * j, reduce="sum")
            return i + 1, total + inner + prefix_sum(row, i + 5 - count)[1]

        return td.while_loop(lambda carry: carry[0] < count, body, (0, 0.0), 3)

    x, counts = tensor(3, 4), Tensor([1, 4, 0])
    check(nested, x, counts)
    check(nested, x, Tensor(2), in_axes=(0, None))
    check(td.vmap(nested, (None, 0)), x, Tensor([[1, 2], [4, 0], [0, 0]]))


def test_jit_in_both_orders_with_variables():
    w, x, traces = tensor(3, 3), tensor(6, 3), []

    @td.jit
    def outer(x, size, column):
        traces.append(size)
        return td.vmap(td.jit(lambda row: (w @ row).relu() + row[column]))(x[:size])

    for size, column in [(2, 0), (5, 2)]:
        found = outer(x, Variable("size", 1, 6).bind(size), Variable("column", 0, 9).bind(column))
        rows = x.numpy()[:size]
        assert_close(found, np.maximum(rows @ w.numpy().T, 0) + rows[:, column, None])
        w += 1
    assert len(traces) == 1
    with pytest.raises(IndexError):
        outer(x, Variable("size", 1, 6).bind(2), Variable("column", 0, 9).bind(3))


def test_custom_kernel():
    @td.custom_kernel
    def product(k, a, b):
        out, i = k.output(a.shape), k.axis(a.shape[0] - 1, AxisType.LOOP)
        out[i] = a[i] * b[i]
        return out

    product.gradient(lambda g, _, a, b: (product(g, b), product(g, a)))
    x, w, mask = tensor(3, 4), tensor(4), np.array([1, 1, 1, 0])
    mapped = td.vmap(product, (0, None))
    assert_close(mapped(x, w), x.numpy() * w.numpy() * mask)
    assert_close(td.grad(lambda w: mapped(x, w).sum())(w), x.numpy().sum(0) * mask)
    assert mapped(x[:0], w).shape == (0, 4)


def test_each_example_and_each_call_draws_its_own_numbers():
    draw = td.vmap(td.vmap(lambda: Tensor.rand(50), axis_size=3), axis_size=4)
    runs = []
    for function in (draw, td.jit(draw)):
        Tensor.manual_seed(1)
        runs.append(np.stack([function().numpy(), function().numpy()]))
    np.testing.assert_array_equal(*runs)
    assert len(np.unique(runs[0])) == runs[0].size
    assert abs(runs[0].mean() - 0.5) < 0.03


def test_writes(on_ref):
    x, calls, total = tensor(3, 4), Tensor(0), Tensor.zeros(3)

    def fn(column):
        calls.assign(calls + 1)
        column[1:] *= 2

    td.vmap(fn, 1)(x)
    assert calls.item() == 1
    assert_close(x, normal(3, 4) * [[1], [2], [2]])
    with pytest.raises(td.TraceError, match=r"differs between examples to a captured tensor \(float32\[3\]\)"):
        td.vmap(lambda column: (fn(column), total.assign(column)), 1)(x)
    with pytest.raises(td.TraceError, match="'a', which the function also reaches"):
        td.vmap(lambda a, b: a.assign(b + 1))(x, x)
    assert calls.item() == 1
    assert_close(x, normal(3, 4) * [[1], [2], [2]])


def test_backward_inside(on_ref):
    w, x = tensor(4, requires_grad=True), tensor(3, 4)
    with pytest.raises(td.TraceError, match="Use grad"):
        td.vmap(lambda row: (w * row).sum().backward())(x)
    assert w.grad is None
    for _ in range(2):
        td.vmap(lambda row: w.square().sum().backward())(x)
    assert_close(w.grad, 4 * w.numpy())


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({}, td.ShapeError, r"axis 0 of 'x' is 3 and axis 0 of 'y\['b'\]' is 4"),
        ({"in_axes": (0,)}, td.ArgumentError, "2 positional"),
        ({"in_axes": (2, None)}, td.OutOfRangeError, "axis 2 for 'x'"),
        ({"in_axes": (0, {"c": 0})}, td.ArgumentError, "nested like 'y'"),
        ({"in_axes": None}, td.ArgumentError, "axis_size"),
        ({"in_axes": (1, 0), "axis_size": 5}, td.ShapeError, "axis_size is 5"),
        ({"in_axes": (1, 0), "out_axes": None}, td.ShapeError, "'result', which differs"),
        ({"in_axes": (1, 0), "out_axes": 2}, td.OutOfRangeError, "axis 2 for 'result'"),
    ],
)
def test_errors_name_the_argument(options, error, message):
    with pytest.raises(error, match=message):
        td.vmap(lambda x, y: x, **options)(tensor(3, 4), {"b": tensor(4)})
