"""Signatures, weights, gradients and fusion of a loaded model."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest
import torch
from onnx_models import assert_matches, model_of, normal, traces_of

import treadle as td
from treadle import Tensor, nn
from treadle.cli.main import main

LAYER = """g (float[batch, 12] x) => (float[batch, 8] y) {
    turned = Transpose(w)
    h = MatMul(x, turned)
    shifted = Add(h, b)
    y = Tanh(shifted)
}"""


def layer():
    return model_of(LAYER, w=normal(8, 12), b=normal(8))


def test_shape_arithmetic_runs_no_kernel():
    text = """g (float[a, b, 4] x) => (float[n, 4] y) <int64[1] zero = {0}, int64[1] one = {1}, int64[1] rest = {-1}> {
        s = Shape(x)
        first = Gather(s, zero)
        second = Gather(s, one)
        rows = Mul(first, second)
        shape = Concat<axis = 0>(rows, rest)
        flat = Reshape(x, shape)
        count = CastLike(rows, x)
        y = Div(flat, count)
    }"""
    model = assert_matches(model_of(text), {"x": normal(2, 3, 4)}, {"x": normal(1, 5, 4)})
    (call,) = td.plan(model.lazy({"x": normal(2, 3, 4)})["y"]).calls
    assert len(call.operands) == 1


def test_indices_and_shapes_are_data():
    text = "g (int64[2] at, int64[2] shape) => (float[a, b] y) { rows = Gather(table, at)  y = Reshape(rows, shape) }"
    feeds = [{"at": at, "shape": shape} for shape in ([2, 3], [3, 2]) for at in ([0, 1], [4, -2], [3, 3])]
    model = assert_matches(model_of(text, table=normal(5, 3)), *feeds)
    assert traces_of(model) == 1
    with pytest.raises(IndexError, match="index 5"):
        model({"at": [5, 0], "shape": [2, 3]})


@pytest.mark.parametrize("size", [5, 100])
def test_a_size_that_depends_on_data_keeps_gradients(size):
    text = (
        "g (float[n] x) => (float[m] y) <float zero = {0}> { c = Greater(x, zero)  k = Compress(x, c)  y = Mul(k, k) }"
    )
    x = normal(size)
    model = assert_matches(model_of(text), {"x": x}, {"x": -x})
    gradient = td.grad(lambda x: model({"x": x})["y"].sum())(Tensor(x))
    np.testing.assert_allclose(gradient.numpy(), 2 * x.clip(0))


@pytest.mark.parametrize("is_jitted", [False, True])
def test_training_matches_pytorch(is_jitted):
    model, x = td.onnx.load(layer()), normal(5, 12)
    assert list(nn.state.get_state_dict(model)) == ["weights.b", "weights.turned"]
    w, b = (torch.tensor(each, requires_grad=True) for each in (normal(8, 12), normal(8)))
    ours, theirs = nn.optim.SGD(nn.state.get_parameters(model), lr=0.1), torch.optim.SGD([w, b], lr=0.1)

    def step(x):
        ours.zero_grad()
        model({"x": x})["y"].square().mean().backward()
        ours.step()

    run = td.jit(step) if is_jitted else step
    for _ in range(3):
        run(Tensor(x))
        theirs.zero_grad()
        (torch.tensor(x) @ w.T + b).tanh().square().mean().backward()
        theirs.step()
    np.testing.assert_allclose(model.weights["turned"].numpy(), w.detach().T, atol=1e-5)


def test_tied_weights_stay_tied():
    text = "g (int64[2] i) => (float[2, 9] y) { e = Gather(w, i)  t = Transpose(w)  y = MatMul(e, t) }"
    model = assert_matches(model_of(text, w=normal(9, 8)), {"i": [1, 7]})
    assert list(model.weights) == ["w"]
    model.weights["w"].assign(Tensor.ones(9, 8))
    assert model({"i": [1, 7]})["y"].tolist() == [[8] * 9] * 2


def test_a_stored_input_is_a_default():
    source = model_of("g (float[2] x, float[2] w) => (float[2] y) { y = Mul(x, w) }", w=normal(2))
    model = assert_matches(source, {"x": normal(2)}, {"x": normal(2), "w": np.float32([3, 4])}, {"x": normal(2)})
    assert list(model.inputs) == ["x"]


@pytest.mark.parametrize("device", ["REF", "SIM", "CPU:1"])
def test_inputs_move_to_the_model(device):
    x = normal(2, 12)
    y = td.onnx.load(layer(), device)({"x": Tensor(x)})["y"]
    assert y.device == device
    np.testing.assert_allclose(y.numpy(), np.tanh(x @ normal(8, 12).T + normal(8)), atol=1e-5)


def test_a_model_can_be_mapped():
    model, x = td.onnx.load(layer()), normal(3, 2, 12)
    y = td.vmap(lambda x: model({"x": x})["y"])(Tensor(x))
    np.testing.assert_allclose(y.numpy(), np.tanh(x @ normal(8, 12).T + normal(8)), atol=1e-5)


def test_random_numbers_differ_between_calls():
    model = td.onnx.load(model_of("g () => (float[400] y) { y = RandomNormal<shape = [400], mean = 3.0>() }"))
    Tensor.manual_seed(0)
    first, second = (model({})["y"].numpy() for _ in range(2))
    assert abs(first.mean() - 3) < 0.2 and abs(np.corrcoef(first, second)[0, 1]) < 0.2


PLAIN_OPS = {
    "attention": """t = Transpose<perm = [0, 2, 1]>(x)  s = MatMul(x, t)  r = Div(s, two)  p = Softmax(r)
        y = MatMul(p, x)""",
    "norm": """m = ReduceMean<axes = [-1]>(x)  c = Sub(x, m)  q = Pow(c, two)  v = ReduceMean<axes = [-1]>(q)
        e = Add(v, two)  d = Sqrt(e)  y = Div(c, d)""",
    "gelu": "h = MatMul(x, w)  a = Div(h, two)  e = Erf(a)  f = Add(e, two)  y = Mul(h, f)",
}


@pytest.mark.parametrize("name", PLAIN_OPS)
def test_plain_operators_fuse_into_one_kernel(name):
    source = model_of(
        f"g (float[2, 512, 16] x) => (float[2, 512, 16] y) <float two = {{2}}> {{ {PLAIN_OPS[name]} }}",
        13,
        w=normal(16, 16),
    )
    feed = {"x": normal(2, 512, 16)}
    assert len(td.plan(assert_matches(source, feed, tolerance=1e-4).lazy(feed)["y"]).calls) == 1


def test_the_command_shows_ports_plan_and_time(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("treadle.cli.onnx.PATIENCE", 0)
    onnx.save(layer(), path := tmp_path / "layer.onnx")
    assert main(["onnx", str(path), "--size", "batch=5"]) == 0
    printed = capsys.readouterr().out
    for part in ("x: float32[batch, 12] -> (5, 12)", "y: float32[batch, 8] -> (5, 8)", "plan of 1 call", " ms"):
        assert part in printed
    assert main(["onnx", str(path), "--size", "length=5"]) == main(["onnx", str(tmp_path / "absent.onnx")]) == 1
    first, second = capsys.readouterr().err.splitlines()
    assert "['batch']" in first and "absent.onnx" in second


def test_treadle_works_without_the_extra():
    script = "import sys; sys.modules['onnx'] = None; from treadle.cli.main import main; sys.exit(main(['onnx', 'a']))"
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.returncode == 1 and result.stderr.count("\n") == 1 and 'pip install ".[onnx]"' in result.stderr


def test_threads_whose_inputs_decide_a_shape_each_get_their_result():
    model = td.onnx.load(model_of("g (float[12] x, int64[2] shape) => (float[a, b] y) { y = Reshape(x, shape) }"))
    x, shapes = normal(12), [(3, 4), (3, 4), (2, 6), (3, 4), (12, 1), (2, 6)]
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(len(shapes)) as executor:
            results = list(executor.map(lambda shape: model({"x": x, "shape": np.array(shape)})["y"].numpy(), shapes))
    finally:
        sys.setswitchinterval(interval)
    for result, shape in zip(results, shapes):
        np.testing.assert_array_equal(result, x.reshape(shape))
    assert 1 <= traces_of(model) <= len(set(shapes))
