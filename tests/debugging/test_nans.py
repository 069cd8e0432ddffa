"""CHECK_NANS names the operation whose NaN reaches a result, and no other."""

import math
import re

import numpy as np
import pytest
from debugging.lines import marked, named
from tensor.oracle import assert_close, assert_same, normal

import treadle as td
from treadle import Context, Tensor, nn


@pytest.fixture(autouse=True)
def _checking():
    with Context(CHECK_NANS=1):
        yield


MAKERS = {
    "`log` made a NaN, from the logarithm": lambda x: x.log(),
    "`sqrt` made": lambda x: x.sqrt(),
    "0 / 0": lambda x: (x - x) / (x - x),
    "infinity less infinity": lambda x: (x * 1e3).exp() - (x * 1e3).exp(),
    "0 times infinity": lambda x: (x * 1e3).exp() * (x - x),
    "fractional power": lambda x: x**1.7,
    "`acos` made": lambda x: x.acos(),
    "`sum` made": lambda x: (x * math.inf).sum(),
    "`cumsum` made": lambda x: (x * math.inf).cumsum(0),
    "`matmul` made": lambda x: (x * math.inf).reshape(1, 3).matmul(x.abs().reshape(3, 1)),
    "`softmax` made": lambda x: (x - math.inf).softmax(0),
}


@pytest.mark.parametrize("cause", MAKERS)
def test_the_maker_is_named_with_its_cause(cause):
    with pytest.raises(FloatingPointError, match=cause) as raised:
        (MAKERS[cause](Tensor([-2.0, 1.0, 3.0])) + 1).tanh().sum().item()
    assert named(raised) == MAKERS[cause].__code__.co_firstlineno


@pytest.mark.parametrize("device", ["CPU", "REF", "CL", ("CPU", "CPU:1")])
@pytest.mark.parametrize("wrap", [lambda function: function, td.jit, td.jit(dynamic=True), td.vmap])
def test_only_the_nan_that_reaches_the_result_counts(device, wrap):
    def function(x):
        masked = (x > 0).where(x.log(), 0)
        root = (x + 1).sqrt()  # root
        return masked + root

    x, run = np.float32([[-0.5, 2], [3, 1]]), wrap(function)
    place = (lambda each: each.shard(device, 0)) if isinstance(device, tuple) else (lambda each: each.to(device))
    assert_close(run(place(Tensor(x))), np.log(np.where(x > 0, x, 1)) + np.sqrt(x + 1))
    with pytest.raises(td.NanError) as raised:
        run(place(Tensor(x - 2))).numpy()
    assert named(raised) == marked("root")


MASKED = {
    "a slice": lambda x: x.log()[1:],
    "a lookup": lambda x: x.log()[Tensor([2, 1])],
    "a boolean mask": lambda x: x.log()[x > 0],
    "nan_to_num": lambda x: x.log().nan_to_num(),
    "isfinite": lambda x: x.log().isfinite().where(x.log(), 0),
    "isnan": lambda x: x.log().isnan().sum(),
    "a mask of a comparison": lambda x: (x.log() > 0) & (x > 0),
    "an infinity": lambda x: x / 0,
    "attention": lambda x: (y := x.reshape(1, 3, 1)).scaled_dot_product_attention(
        y, y, attn_mask=Tensor.eye(3) * x > 0
    ),
    "a softmax": lambda x: x.masked_fill(x < 0, -math.inf).softmax(0),
    "a logsumexp": lambda x: (x - math.inf).logsumexp(0),
    "a NaN in the data": lambda x: x * Tensor([math.nan, 1, 2]) + (x > 0).where(x.log(), 0),
    "special functions": lambda x: x.abs().lgamma() + (x / 4).erfinv() + x.softplus() + x.asinh() + x.atan2(x * 0),
    "a loop's result": lambda x: td.loop(3, lambda i: x[i].log()).nan_to_num(),
    "a NaN that is meant": lambda x: x.masked_fill(x < 0, math.nan).pad((1, 0), value=math.nan) * math.nan,
    "a factorisation that fails": lambda x: td.linalg.cholesky_ex(x.diag()).info,
    "a sort": lambda x: x.sort()[1] + x.topk(3)[1] + x.argmax(),
}


@pytest.mark.parametrize("case", MASKED)
def test_what_a_program_masks_is_no_alarm(case):
    with Context(CHECK_NANS=0):
        expected = MASKED[case](Tensor([-2.0, 1.0, 3.0])).numpy()
    assert_same(MASKED[case](Tensor([-2.0, 1.0, 3.0])), expected)


@pytest.mark.parametrize(
    "decide", [lambda y: y.argmax(), lambda y: y.topk(1)[1], lambda y: y.int(), lambda y: (y > 0).sum()]
)
def test_a_nan_that_decides_an_integer_is_found(decide):
    logits = Tensor([-1.0, -2.0]).sqrt()  # root
    with pytest.raises(td.NanError) as raised:
        decide(logits).numpy()
    assert named(raised) == marked("root")


def test_a_gradient_names_its_forward_line():
    x = Tensor([0.0, 4.0], requires_grad=True)
    squares = x * x  # squares
    length = squares.sqrt()  # root
    length.sum().backward()
    assert length.tolist() == [0, 4]
    with pytest.raises(td.NanError, match="the gradient of") as raised:
        x.grad.numpy()
    assert named(raised) == marked("squares")
    assert re.search(rf"infinity came from the gradient of `sqrt`, at\n.*:{marked('root')}, in", str(raised.value))


def test_an_overflow_is_named_beside_the_nan_that_it_leads_to():
    x = Tensor([100.0, 1.0])
    harmless = (x - math.inf).exp() + x
    powers = harmless.exp()  # powers
    with pytest.raises(td.NanError, match=rf"infinity came from `exp`, at\n.*:{marked('powers')}, in") as raised:
        (powers / powers.sum()).realize()  # quotient
    assert named(raised) == marked("quotient")


def test_a_step_that_makes_a_nan_changes_nothing():
    layer = nn.Linear(3, 2)
    optimizer = nn.optim.Adam(nn.state.get_parameters(layer))

    @td.jit
    def step(x):
        optimizer.zero_grad()
        loss = layer(x.log()).square().mean().backward()  # logarithm
        optimizer.step()
        return loss

    step(Tensor(np.abs(normal(4, 3))))
    before = layer.weight.numpy()
    with pytest.raises(td.NanError) as raised:
        step(Tensor(normal(4, 3)))
    assert named(raised) == marked("logarithm")
    assert_same(layer.weight, before)
    assert math.isfinite(step(Tensor(np.abs(normal(4, 3)))).item())


def test_a_write_that_makes_a_nan_is_taken_back():
    x = Tensor([-1.0, 4.0]).realize()
    x.assign(x.sqrt())
    with pytest.raises(td.NanError):
        x.realize()
    assert x.tolist() == [-1, 4]


def test_a_nan_is_followed_through_carries_and_stacks():
    def step(carry, x):
        first, second = carry
        root = (first - x).sqrt()  # root
        return (first - x, root), second

    def run(start):
        return td.scan(step, (Tensor(start), Tensor(0.0)), Tensor([1.0, 1.0, 1.0]))[1].tolist()

    assert run(2.0) == [0, 1, 0]  # The last root is in no stack.
    with pytest.raises(td.NanError) as raised:
        run(1.0)
    assert named(raised) == marked("root")


def test_complex_values_and_narrow_floats():
    for x in (Tensor([0j, 1j]), Tensor([0.0, 1.0]).half(), Tensor([0.0, 1.0]).bfloat16()):
        with pytest.raises(td.NanError) as raised:
            (x / x).realize()  # quotient
        assert named(raised) == marked("quotient")


def test_checks_follow_what_was_written_under_them():
    root = Tensor([-1.0]).sqrt()  # root
    with Context(CHECK_NANS=0):
        early = Tensor([-1.0]).log()
        assert math.isnan(Tensor([-2.0]).log().item())
        with pytest.raises(td.NanError) as raised:
            root.item()
    assert named(raised) == marked("root")
    with pytest.raises(td.NanError, match="logarithm"):
        early.item()
