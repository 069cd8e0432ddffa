"""A model's open sizes, and those that it computes: one trace gives what ONNX Runtime gives, for all of them."""

import numpy as np
import pytest
from onnx_models import assert_matches, model_of, normal, oracle, traces_of

import treadle as td
from treadle import Tensor, Variable

NUMBERS = {
    "zero": 0, "one": 1, "two": 2, "three": 3, "minus": -1, "z": [0], "o": [1], "t": [2], "rest": [-1],
    "last": [2**63 - 1], "least": [-(2**63)],
}  # fmt: skip
FLOATS = {"fzero": 0, "fone": 1, "half": 0.5, "fthree": 3, "part": 0.6, "level": 2}
SIZES = "s = Shape(x)  a = Gather(s, zero)  b = Gather(s, one)  av = Unsqueeze(a, z)  bv = Unsqueeze(b, z)"


@pytest.fixture(autouse=True)
def on_reference():
    with td.Context(DEV="REF"):
        yield


def built(nodes, inputs="float[A, B] x", output="float", **weights):
    constants = {name: np.array(each) for name, each in NUMBERS.items()}
    constants |= {name: np.array(each, np.float32) for name, each in FLOATS.items()}
    source = model_of(f"g ({inputs}) => ({output} y) {{ {SIZES} {nodes} }}", **constants, **weights)
    source.graph.output[0].type.tensor_type.ClearField("shape")
    return source


def matrices():
    """The largest is first, since the trace of a sort serves the sizes up to the next power of two."""
    return [{"x": normal(*shape)} for shape in [(12, 13), (6, 8), (9, 5), (7, 7)]]


def cuts_of(model):
    (function,) = model._functions.values()
    return max(replay.measures for each in function._traces.values() for replay in each.replays)


SHAPE_ARITHMETIC = {
    "reshape": "n = Mul(av, bv)  c = Concat<axis = 0>(o, n, rest)  y = Reshape(x, c)",
    "copied size": "c = Concat<axis = 0>(z, o, bv)  y = Reshape(x, c)",
    "size": "n = Size(x)  v = Reshape(n, rest)  y = Reshape(x, v)",
    "product": "n = ReduceProd(s)  y = Reshape(x, n)",
    "reversed": "r = Slice(s, rest, least, z, rest)  y = Reshape(x, r)",
    "halves": "h = Div(bv, t)  r = Sub(bv, h)  c = Concat<axis = 0>(h, r)  p, y = Split<axis = 1>(x, c)",
    "split shape": "p, q = Split<num_outputs = 2>(s)  c = Concat<axis = 0>(q, p)  y = Reshape(x, c)",
    "slice": "m = Mod(av, t)  e = Add(m, t)  y = Slice(x, e, last, o)",
    "backwards": "e = Sub(bv, t)  y = Slice(x, e, least, o, rest)",
    "limits": "m = Min(av, last)  n = Max(m, o)  y = ConstantOfShape<value = float[1] {2}>(n)",
    "expand": """c = Concat<axis = 0>(av, rest, bv)  r = Shape(c)  ones = ConstantOfShape<value = int64[1] {1}>(r)
        m = Mul(ones, minus)  e = Equal(c, m)  w = Where(e, ones, c)  y = Expand(x, w)""",
    "tile": "c = Concat<axis = 0>(t, av)  y = Tile(x, c)",
    "pad": "c = Concat<axis = 0>(z, av, o, bv)  y = Pad(x, c)",
    "reflect": 'c = Concat<axis = 0>(z, t, z, t)  y = Pad<mode = "reflect">(x, c)',
    "mask": """i = Range(zero, a, one)  j = Range(zero, b, one)  k = Unsqueeze(i, o)  c = Less(j, k)
        y = Where(c, x, fzero)""",
    "narrow integers": "n = Cast<to = 6>(s)  m = Add(n, n)  w = Cast<to = 7>(m)  y = ConstantOfShape(w)",
    "scale": "f = Cast<to = 1>(b)  r = Sqrt(f)  y = Div(x, r)",
    "shape as data": "f = Cast<to = 1>(s)  y = Div(f, fthree)",
    "floor": "f = Cast<to = 1>(bv)  h = Mul(f, half)  g = Floor(h)  n = Cast<to = 7>(g)  y = Slice(x, z, n, o)",
    "ceiling": "f = Cast<to = 1>(s)  h = Div(f, fthree)  g = Ceil(h)  n = Cast<to = 7>(g)  y = ConstantOfShape(n)",
    "float range": "f = Cast<to = 1>(b)  r = Range(fzero, f, fone)  y = Add(x, r)",
    "top": "k = Sub(bv, t)  y, i = TopK(x, k)",
    "triangle": "k = Sub(b, a)  y = Trilu(x, k)",
    "scan": """y, rows = Scan(fzero, x) <num_scan_inputs = 1, body = f (float c, float[B] r) => (float d, float e) {
        e = ReduceMax<keepdims = 0>(r)  d = Sub(e, c) }>""",
    "loop": """y = Loop(a, "", x) <body = f (int64 i, bool c, float[A, B] v) => (bool d, float[A, B] w) {
        d = Identity(c)  r = Gather(x, i)  w = Add(v, r) }>""",
}


@pytest.mark.parametrize("name", SHAPE_ARITHMETIC)
def test_shape_arithmetic_is_traced_once_and_reads_no_data(name):
    model = assert_matches(built(SHAPE_ARITHMETIC[name]), *matrices())
    assert (traces_of(model), cuts_of(model)) == (1, 0)


POSITIVE = "c = Greater(x, fzero)"
FROM_DATA = {
    "rounded float": ("f = Cast<to = 1>(s)  h = Mul(f, part)  n = Cast<to = 7>(h)  y = ConstantOfShape(n)", 2),
    "nonzero twice": (
        f"{POSITIVE}  e = Expand(c, s)  i = NonZero(c)  j = NonZero(e)  k = Add(i, j)  y = Cast<to = 1>(k)", 1
    ),
    "masked write": (
        """c = Greater(x, level)  i = NonZero(c)  j = Transpose(i)  g = GatherND(x, j)  h = Neg(g)
        y = ScatterND(x, j, h)""", 1
    ),
    "compress": (f"{POSITIVE}  f = Reshape(c, rest)  y = Compress(x, f)", 1),
    "unique": (
        "r = Round(x)  u, i, j, n = Unique<sorted = 0>(r)  k = Add(i, n)  m = Gather(k, j)  y = Cast<to = 1>(m)", 1
    ),
    "durations": (
        """d = Abs(x)  e = Ceil(d)  f = ReduceSum<keepdims = 0>(e)  n = Cast<to = 7>(f)  r = Range(zero, n, one)
        v = Unsqueeze(n, z)  c = Concat<axis = 0>(av, v)  w = Expand(r, c)  y = Cast<to = 1>(w)""", 1
    ),
    "float range": ("d = Abs(x)  m = ReduceMax<keepdims = 0>(d)  y = Range(fzero, m, half)", 1),
}  # fmt: skip


@pytest.mark.parametrize("name", FROM_DATA)
def test_a_size_from_data_is_traced_once(name):
    nodes, cuts = FROM_DATA[name]
    model = assert_matches(built(nodes), *matrices())
    assert (traces_of(model), cuts_of(model)) == (1, cuts)


def test_a_mask_may_choose_no_element_or_one():
    feeds = [{"x": np.float32([[9, 8, 7], [6, 5, 4]]) - less} for less in (7, 6, 3)]
    assert traces_of(assert_matches(built(FROM_DATA["masked write"][0]), *feeds)) == 1


def test_sizes_from_data_run_compiled():
    with td.Context(DEV="CPU"):
        assert traces_of(assert_matches(built(FROM_DATA["durations"][0]), *matrices()[1:3])) == 1


@pytest.mark.parametrize(
    "nodes",
    [
        "f = Cast<to = 10>(n)  y = Cast<to = 7>(f)",
        "f = Cast<to = 1>(n)  y = Cast<to = 7>(f)",
        "f = Cast<to = 3>(n)  y = Cast<to = 7>(f)",
        "m = Neg(n)  q = Div(m, three)  r = Mod<fmod = 1>(m, three)  p = Mod(m, three)  y = Concat<axis = 0>(q, r, p)",
    ],
)
def test_sizes_round_and_wrap_as_their_type_does(nodes):
    factor = np.array(2**22 + 1 if "to = 1>" in nodes else 701)
    assert_matches(built(f"n = Mul(s, factor)  {nodes}", output="int64", factor=factor), *matrices())


def test_a_position_is_not_traced_for_each_value():
    source = built("e = Add(at, t)  y = Slice(x, at, e, o)", "float[A, B] x, int64[1] at")
    model = assert_matches(source, *({"x": normal(3, 9), "at": [at]} for at in (2, 0, 5, 1)))
    assert (traces_of(model), cuts_of(model)) == (1, 1)


def test_an_input_may_be_as_large_as_its_type_allows():
    source = built("y = Slice(x, z, end, o)", "float[A, B] x, int64[1] end")
    assert_matches(source, *({"x": normal(3, 9), "end": [end]} for end in (2**63 - 1, 4, -(2**63), 2**62, -2)))


def test_axes_have_a_trace_for_each_value():
    source = built("y = ReduceSum(x, axes)", "float[A, B] x, int64[1] axes")
    assert traces_of(assert_matches(source, *(feed | {"axes": [at]} for feed in matrices() for at in (0, 1)))) == 2


def test_a_body_may_use_a_size_from_outside():
    nodes = """y = Loop(a, "", fzero) <body = f (int64 i, bool c, float v) => (bool d, float w) {
        d = Identity(c)  e = Add(n, o)  p = Slice(x, z, e, o)  r = ReduceSum<keepdims = 0>(p)  w = Sub(r, v) }>"""
    source = built(nodes, "float[A, B] x, int64[1] n")
    assert traces_of(assert_matches(source, *(feed | {"n": [1 + at % 3]} for at, feed in enumerate(matrices())))) == 1


BRANCHES = "y = If(c) <then_branch = p () => (float[M, N] u) {{ {} }}, else_branch = q () => (float[M, N] v) {{ {} }}>"


def test_a_flag_has_a_trace_for_each_way():
    source = built(BRANCHES.format("u = Concat<axis = 0>(x, x)", "v = Neg(x)"), "float[A, B] x, bool[1] c")
    model = assert_matches(source, *(feed | {"c": [flag]} for feed in matrices() for flag in (True, False)))
    assert (traces_of(model), len(model._functions)) == (2, 2)
    for flag, rows in ((True, 4), (False, 2)):
        assert model({"x": normal(2, 3), "c": Tensor([flag])})["y"].shape == (rows, 3)


@pytest.mark.parametrize("given", [np.array, Tensor, list])
def test_the_branch_of_a_flag_has_a_gradient(given):
    model = td.onnx.load(built(BRANCHES.format("u = Mul(x, fthree)", "v = Neg(x)"), "float[A, B] x, bool[1] c"))
    gradient = td.grad(lambda x, flag: model({"x": x, "c": given([flag])})["y"].sum())
    for flag, slope in ((True, 3), (False, -1)):
        assert gradient(Tensor(normal(2, 2)), flag).tolist() == [[slope] * 2] * 2


def test_a_condition_on_sizes_has_a_trace_for_each_way():
    source = built("c = Less(a, b) " + BRANCHES.format("u = Transpose(x)", "v = Neg(x)"))
    assert traces_of(assert_matches(source, *matrices())) == 2


def test_a_branch_that_is_not_taken_reads_no_size():
    taken = "r = Gather(x, i)  k = NonZero(r)  u = Cast<to = 1>(k)"
    source = built("c = Less(i, a) " + BRANCHES.format(taken, "v = Neg(x)"), "float[A, B] x, int64 i")
    assert_matches(source, *({"x": normal(3, 4), "i": i} for i in (1, 7, 2)))


def images():
    return [{"x": normal(*shape)} for shape in [(2, 2, 7, 10), (3, 2, 10, 5), (2, 2, 15, 20)]]


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
@pytest.mark.parametrize("transformation", ["half_pixel", "align_corners", "asymmetric"])
@pytest.mark.parametrize("given", ["scales", '"", sizes'])
def test_resize(mode, transformation, given):
    nodes = f"""more = Mul(s, times)  sizes = Add(more, plus)
        y = Resize<mode = "{mode}", coordinate_transformation_mode = "{transformation}">(x, "", {given})"""
    constants = {"scales": np.float32([1, 1, 0.6, 2]), "times": np.array([1, 1, 3, 1]), "plus": np.array([0, 0, 0, 3])}
    assert traces_of(assert_matches(built(nodes, "float[N, 2, H, W] x", **constants), *images())) == 1


def test_scales_may_be_data():
    source = built('y = Resize<mode = "linear">(x, "", scales)', "float[N, 2, H, W] x, float[4] scales")
    feeds = [feed | {"scales": np.float32([1, 1, 1.3 + at, 0.7])} for at, feed in enumerate(images())]
    assert traces_of(assert_matches(source, *feeds)) == 1


@pytest.mark.parametrize(
    "nodes",
    [
        'y = Conv<auto_pad = "SAME_UPPER", strides = [2, 2]>(x, w)',
        "y = ConvTranspose<strides = [2, 2], pads = [1, 1, 1, 1]>(x, w)",
        "y = MaxPool<kernel_shape = [3, 3], strides = [2, 2], pads = [1, 1, 1, 1]>(x)",
        'y = MaxPool<auto_pad = "SAME_UPPER", kernel_shape = [3, 3], strides = [2, 2]>(x)',
        "y = AveragePool<kernel_shape = [2, 2], strides = [2, 2]>(x)",
        'g = Transpose<perm = [0, 2, 3, 1]>(x)  y = GridSample<padding_mode = "reflection">(x, g)',
    ],
)
def test_operators_on_images(nodes):
    assert traces_of(assert_matches(built(nodes, "float[N, 2, H, W] x", w=normal(2, 2, 3, 3)), *images())) == 1


@pytest.mark.parametrize(("kind", "gates"), [("RNN", 1), ("GRU", 3), ("LSTM", 4)])
def test_recurrent_layers(kind, gates):
    nodes = f'y = {kind}<hidden_size = 3, direction = "bidirectional">(x, w, r)'
    source = built(nodes, "float[T, N, 4] x", w=normal(2, 3 * gates, 4), r=normal(2, 3 * gates, 3))
    assert traces_of(assert_matches(source, *({"x": normal(*sizes, 4)} for sizes in [(5, 2), (3, 3), (8, 4)]))) == 1


def test_suppression():
    inputs = "float[1, N, 4] x, float[1, 2, N] scores, int64[1] most"
    source = built("y = NonMaxSuppression(x, scores, most, part, fzero)", inputs, "int64")
    feeds = [{"x": normal(1, n, 4), "scores": normal(1, 2, n), "most": [n // 3]} for n in (31, 9, 20)]
    assert traces_of(assert_matches(source, *feeds)) == 1
    assert_matches(source, feeds[2] | {"scores": -np.ones((1, 2, 20), np.float32)}, feeds[1] | {"most": [0]})


def test_sizes_of_one_name_may_differ_and_those_that_do_not_fit_raise():
    source = built("c = Concat<axis = 0>(x, w)  y = Neg(c)", "float[N, B] x, float[N, B] w")
    model = assert_matches(source, *({"x": normal(n, 3), "w": normal(m, 3)} for n, m in [(4, 4), (2, 5)]))
    assert traces_of(model) == 1
    with pytest.raises(td.ShapeError, match=r"B is 3 in input 'x', but 5 in 'w'\. Concat node 'c'"):
        model({"x": normal(2, 3), "w": normal(2, 5)})


def test_a_declared_number_is_checked_after_the_first_trace_too():
    model = assert_matches(built("y = Neg(x)", "float[A, 3] x"), *({"x": normal(rows, 3)} for rows in (4, 0, 1, 2)))
    with pytest.raises(td.ShapeError, match=r"'x' must be float32\[A, 3\], got shape \(4, 5\)"):
        model({"x": normal(4, 5)})


@pytest.mark.parametrize("most", [9, None])
@pytest.mark.parametrize("is_jitted", [False, True])
def test_an_input_may_have_a_variable_size(is_jitted, most):
    source, x = built(SHAPE_ARITHMETIC["mask"]), normal(9, 4)
    model, expected = td.onnx.load(source), oracle(source)

    def run(whole, rows):
        return model({"x": whole[:rows]})["y"]

    run = td.jit(run) if is_jitted else run
    for rows in (5, 9, 1, 3):
        y = run(Tensor(x), Variable("rows", 1, most).bind(rows))
        np.testing.assert_array_equal(y.numpy(), expected({"x": x[:rows]})["y"], strict=True)


def test_a_shape_may_be_given_inside_other_traces():
    model, x = td.onnx.load(built("y = Reshape(x, shape)", "float[A, B] x, int64[2] shape")), normal(5, 3, 4)
    mapped = td.vmap(lambda x: model({"x": x, "shape": np.array([2, 6])})["y"])(Tensor(x))
    np.testing.assert_array_equal(mapped.numpy(), x.reshape(5, 2, 6))
    jitted = td.jit(lambda x, shape: model({"x": x, "shape": shape})["y"])
    for shape in ([2, 6], [4, 3]):
        np.testing.assert_array_equal(jitted(Tensor(x[0]), Tensor(shape)).numpy(), x[0].reshape(shape))
    with pytest.raises(td.TraceError, match=r"Reshape node 'y'.*vmap"):
        td.vmap(lambda shape: model({"x": x[0], "shape": shape})["y"])(Tensor([[2, 6], [4, 3]]))
