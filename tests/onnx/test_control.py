"""If, Loop, Scan, functions and sequences."""

import numpy as np
import pytest
from onnx_models import assert_matches, model_of, normal, traces_of

import treadle as td
from treadle import Tensor

BRANCHES = """g (float[3] x, int64 i) => (float y) {
    inside = Less(i, three)
    y = If(inside) <then_branch = a () => (float p) { p = Gather(x, i) },
                    else_branch = b () => (float q) { q = ReduceSum<keepdims = 0>(x) }>
}"""
DOUBLING = """g (float[2] x, int64 most) => (float[2] y) {
    go = Constant<value = bool {1}>()
    y = Loop(most, go, x) <body = b (int64 i, bool c, float[2] v) => (bool again, float[2] w) {
        w = Add(v, v)
        top = ReduceMax<keepdims = 0>(w)
        again = Less(top, bound)
    }>
}"""
RUNNING = """g (float[N, 2] x, int64 n) => (float[2] last, float[M, 2] seen) {
    go = Constant<value = bool {1}>()
    last, seen = Loop(n, go, start) <body = b (int64 i, bool c, float[2] v) => (bool d, float[2] w, float[2] s) {
        d = Identity(c)
        row = Gather(x, i)
        w = Mul(v, row)
        s = Tanh(w)
    }>
}"""


def kinds(model, feed):
    return [call.kind for call in td.plan(*model.lazy(feed).values()).calls]


def test_a_branch_that_is_not_taken_cannot_fail():
    feeds = [{"x": normal(3), "i": i} for i in (1, 9, -1)]
    model = assert_matches(model_of(BRANCHES, three=np.array(3)), *feeds)
    assert "loop" in kinds(model, feeds[0])


@pytest.mark.parametrize(("i", "expected"), [(1, [0, 1, 0]), (9, [1, 1, 1])])
def test_a_branch_has_a_gradient(i, expected):
    model = td.onnx.load(model_of(BRANCHES, three=np.array(3)))
    assert td.grad(lambda x: model({"x": x, "i": i})["y"])(Tensor(normal(3))).tolist() == expected


@pytest.mark.parametrize("limit", [np.array(0, np.float32), np.array(0)])
def test_branches_may_differ_in_shape(limit):
    text = f"""g ({"float" if limit.dtype.kind == "f" else "int64"} s, float[3] x) => (float[N] y) {{
        c = Greater(s, limit)
        y = If(c) <then_branch = a () => (float[6] p) {{ p = Concat<axis = 0>(x, x) }},
                   else_branch = b () => (float[3] q) {{ q = Neg(x) }}>
    }}"""
    assert_matches(model_of(text, limit=limit), *({"s": limit.dtype.type(s), "x": normal(3)} for s in (1, -1, 2)))


def test_a_loop_that_stops_itself_compiles_once():
    feeds = [
        {"x": np.float32([1, start]), "most": most} for start, most in [(3, 2**63 - 1), (0.5, 4), (200, 5), (1, 0)]
    ]
    source = model_of(DOUBLING, bound=np.array(100, np.float32))
    model = assert_matches(source, *feeds)
    assert "loop" in kinds(model, feeds[0]) and traces_of(model) == 1
    gradient = td.grad(lambda x: model({"x": x, "most": 99})["y"].sum())(Tensor([1.0, 3.0]))
    assert gradient.tolist() == [64, 64]


def test_a_counted_loop_is_one_differentiable_loop():
    x, start = normal(4, 2), np.float32([1, 2])
    model = assert_matches(model_of(RUNNING, start=start), {"x": x, "n": 4}, {"x": x, "n": 2}, {"x": x, "n": 0})
    assert kinds(model, {"x": x, "n": 4}).count("loop") == 1
    gradient = td.grad(lambda x: model({"x": x, "n": 4})["last"].sum())(Tensor(x))
    np.testing.assert_allclose(gradient.numpy(), start * x.prod(0) / x, rtol=1e-5)


def test_a_loop_may_grow_its_carry_and_stack_until_it_stops():
    text = """g (float[1] x) => (float[N] y, float[M] sums) {
        go = Constant<value = bool {1}>()
        y, sums = Loop("", go, x) <body = b (int64 i, bool c, float[K] v) => (bool d, float[L] w, float s) {
            w = Concat<axis = 0>(v, v)
            s = ReduceSum<keepdims = 0>(w)
            d = Less(s, bound)
        }>
    }"""
    assert_matches(model_of(text, bound=np.array(9, np.float32)), {"x": np.float32([1])}, {"x": np.float32([3])})


def test_scan_axes_and_directions():
    text = """g (float[2] s, float[2, 3] a, float[3, 2] b) => (float[2] t, float[2, 3] y) {
        t, y = Scan(s, a, b) <num_scan_inputs = 2, scan_input_axes = [-1, 0], scan_input_directions = [1, 0],
            scan_output_axes = [1], scan_output_directions = [1],
            body = f (float[2] c, float[2] p, float[2] q) => (float[2] d, float[2] e) {
                e = Mul(c, p)
                d = Add(e, q)
            }>
    }"""
    feed = {"s": normal(2), "a": normal(2, 3), "b": normal(3, 2)}
    assert "loop" in kinds(assert_matches(model_of(text), feed), feed)


def test_local_functions_nest_and_take_attributes():
    text = """g (float[4] x) => (float[4] y) { h = my.Twice<slope = 0.5>(x)  y = my.Leak(h) }
        <domain: "my", opset_import: ["" : 21]>
        Leak <a: float = 0.25> (x) => (y) { y = LeakyRelu<alpha: float = @a>(x) }
        <domain: "my", opset_import: ["" : 21, "my" : 1]>
        Twice <slope> (x) => (y) { t = my.Leak<a: float = @slope>(x)  y = Add(t, t) }"""
    model = td.onnx.load(model_of(text, domains=', "my" : 1'))
    assert model({"x": [-8, -4, 0, 3]})["y"].tolist() == [-2, -1, 0, 6]


def test_sequences_inside_a_graph():
    text = """g (float[3, 2] x) => (float[2, N] y, int64 n) {
        rows = SplitToSequence<keepdims = 0>(x)
        last = Constant<value_int = -1>()
        row = SequenceAt(rows, last)
        more = SequenceInsert(rows, row, last)
        fewer = SequenceErase(more)
        negated = SequenceMap(fewer) <body = b (float[2] p) => (float[2] q) { q = Neg(p) }>
        y = ConcatFromSequence<axis = 1, new_axis = 1>(negated)
        n = SequenceLength(more)
    }"""
    assert_matches(model_of(text), {"x": normal(3, 2)})


def test_a_shape_may_depend_on_random_numbers():
    text = """g () => (int64[1, N] y) <float half = {0.5}> {
        r = RandomUniform<shape = [200]>()
        c = Less(r, half)
        y = NonZero(c)
    }"""
    Tensor.manual_seed(0)
    assert 70 < td.onnx.load(model_of(text), "REF")({})["y"].shape[1] < 130


def test_a_loop_without_a_condition_runs_to_its_count():
    text = """g (float[2] x, int64 n) => (float[2] y) {
        y = Loop(n, "", x) <body = b (int64 i, bool c, float[2] v) => (bool d, float[2] w) {
            d = Not(c)
            w = Add(v, v)
        }>
    }"""
    assert td.onnx.load(model_of(text))({"x": [1, 2], "n": 3})["y"].tolist() == [8, 16]
