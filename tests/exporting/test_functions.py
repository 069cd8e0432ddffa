"""What can be exported, through `load_exported`, and what is refused."""

import ctypes
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest
import torch
from exporting.hosts import assert_all_close, run

import treadle as td
from treadle import Tensor, nn
from treadle.cli.main import main
from treadle.exporting.interface import STATUSES
from treadle.exporting.loading import _Tensor


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


@pytest.fixture
def exported(tmp_path):
    def export(function, *examples, **options):
        td.export(function, *examples, path=tmp_path / "model.so", **options)
        return td.load_exported(tmp_path / "model.so")

    return export


def test_a_training_step_follows_pytorch_and_can_start_again(exported):
    layer, theirs = nn.Linear(6, 3), torch.nn.Linear(6, 3)
    theirs.load_state_dict({name: torch.tensor(each.numpy()) for name, each in nn.state.get_state_dict(layer).items()})
    optimizer, their_optimizer = (
        nn.optim.Adam([layer.weight, layer.bias], 0.1),
        torch.optim.Adam(theirs.parameters(), 0.1),
    )

    def step(x, labels):
        optimizer.zero_grad()
        loss = layer(x).cross_entropy(labels).backward()
        optimizer.step()
        return loss

    x, labels, before = normal(8, 6), np.arange(8) % 3, layer.weight.numpy()
    model = exported(step, x, labels)
    for _ in range(4):
        their_optimizer.zero_grad()
        (loss := torch.nn.functional.cross_entropy(theirs(torch.tensor(x)), torch.tensor(labels))).backward()
        their_optimizer.step()
        np.testing.assert_allclose(model(x, labels=labels), loss.item(), rtol=1e-5)
        with pytest.raises(td.OutOfRangeError):
            model(x, labels + 1)
    np.testing.assert_allclose(model.state()["layer.weight"], theirs.weight.detach(), atol=1e-5)
    model.reset()
    np.testing.assert_array_equal([model.state()["layer.weight"], layer.weight.numpy()], [before, before])


def test_a_cache_is_written_at_a_variable_and_takes_no_room(exported, tmp_path):
    cache, rows = Tensor.zeros(4096, 32).contiguous(), normal(5, 32)

    def decode(row, position):
        cache[position] = row
        return cache[: position + 1].sum(0)

    model = exported(decode, rows[0], td.Variable("position", 0, 4095).bind(7))
    assert_all_close([model(row, number) for number, row in enumerate(rows)], list(rows.cumsum(0)))
    assert not (tmp_path / "model.so.weights").exists()
    with pytest.raises(td.ShapeError, match="position >= 0 and <= 4095"):
        model(rows[0], 4096)


def test_state_may_be_swapped_and_returned(exported):
    a, b = Tensor([1.0, 2]), Tensor([3.0, 4])

    def swap(x):
        old = a.clone()
        a.assign(b)
        b.assign(old)
        return {"old": old, "x": x, "nothing": None}

    model = exported(swap, normal(3))
    assert [model(normal(3))["old"].tolist() for _ in range(3)] == [[1, 2], [3, 4], [1, 2]]
    np.testing.assert_array_equal(model({"x": normal(3)})["x"], normal(3))


def test_sizes_vary_together_and_others_are_refused_by_name(exported):
    places = normal(100, 6)
    model = exported(lambda x, y: (x + Tensor(places)[: x.shape[0]]) * y, normal(9, 6), normal(9, 1), dynamic=True)
    for rows in 1, 2, 16, 17, 100:
        assert_all_close(
            [model(normal(rows, 6), normal(rows, 1))], [(normal(rows, 6) + places[:rows]) * normal(rows, 1)]
        )
    for first, second, message in [
        ((101, 6), (101, 1), r"x.shape\[0\] <= 100"), ((4, 6), (5, 1), r"shape\[0\] == .\.shape\[0\]"),
        ((4, 7), (4, 1), "'x'.*size 7 on axis 1"), ((0, 6), (0, 1), "size 0 on axis 0"),
    ]:  # fmt: skip
        with pytest.raises(td.ShapeError, match=message):
            model(normal(*first), normal(*second))


def test_sizes_on_both_sides_of_a_bound_are_served(exported):
    model = exported(td.jit(lambda x: (x[:32] * 2, x[-5:] + 1), dynamic=True), normal(16))
    for x in map(normal, (1, 2, 4, 5, 31, 32, 33, 500)):
        assert_all_close(model(x), [x[:32] * 2, x[-5:] + 1])
    model = exported(lambda x: x.interpolate((8, 8)), normal(1, 1, 12, 14), dynamic=True)
    for x in normal(1, 1, 8, 8), normal(1, 1, 8, 30), normal(1, 1, 5, 8):
        assert_all_close([model(x)], [Tensor(x).interpolate((8, 8)).numpy()])


def test_loops_spectra_and_solvers(exported):
    def function(x, matrix):
        halved = td.while_loop(lambda y: y.abs().max() > 0.01, lambda y: y / 2, x, 100)
        return td.fft.rfft(x), halved, td.linalg.cholesky(matrix)

    x, matrix = normal(12), np.eye(3, dtype=np.float32) + 1
    model, halvings = exported(function, x, matrix), np.ceil(np.log2(np.abs(x).max() / 0.01))
    assert_all_close(model(x, matrix), [np.fft.rfft(x), x / 2**halvings, np.linalg.cholesky(matrix)])
    with pytest.raises(td.ArgumentError, match="positive"):
        model(x, -matrix)


def test_a_quantised_layer_stays_in_its_blocks(exported, tmp_path):
    layers = [nn.Linear(1024, 512)]
    nn.quantize(layers, "q4_0")
    model = exported(layers[0], normal(1, 1024))
    assert_all_close([model(normal(1, 1024))], [layers[0](Tensor(normal(1, 1024))).numpy()])
    assert (tmp_path / "model.so.weights").stat().st_size < 1024 * 512 * 0.6


def test_instances_run_at_once_and_their_threads_end_with_them(tmp_path):
    x = normal(256, 256)
    td.export(lambda x: x @ x, x, path=tmp_path / "model.so")

    def work(scale):
        model = td.load_exported(tmp_path / "model.so", threads=3)
        return [model(x * scale) for _ in range(10)][-1]

    with ThreadPoolExecutor(3) as pool:
        assert_all_close([*pool.map(work, range(3))], [x @ x * scale**2 for scale in range(3)])
    before = {*os.listdir("/proc/self/task")}
    (model := td.load_exported(tmp_path / "model.so", threads=3))(x)
    workers = {*os.listdir("/proc/self/task")} - before
    del model
    assert len(workers) == 2 and len(workers & {*os.listdir("/proc/self/task")}) < 2


def test_an_output_may_be_the_next_input_and_bad_calls_get_statuses(exported):
    model, x = exported(lambda x: x.flip(0).cat(x), normal(4), dynamic=True), normal(40)
    call = model._library.treadle_model_run

    def status(size, rank=1, dtype=11, data=x.ctypes.data):
        return STATUSES[
            call(model._instance, ctypes.byref(_Tensor((size,), rank, dtype, data)), ctypes.byref(out), None)
        ]

    out = _Tensor()
    assert status(40) == status(80, data=out.data) == "OK"
    doubled = np.concatenate([x[::-1], x])
    np.testing.assert_array_equal(out.copy(), np.concatenate([doubled[::-1], doubled]))
    assert {status(-1), status(1 << 62)} == {"BAD_SIZE"}
    refusals = [status(4, rank=99), status(4, dtype=-5), status(4, data=0), status(4, data=x.ctypes.data + 1)]
    assert {*refusals, STATUSES[call(None, None, None, None)]} == {"BAD_ARGUMENT"}


def test_too_little_memory_is_an_error_and_the_next_call_works(exported):
    model = exported(lambda x: x[:, None, None] * x[:, None] * x, normal(4), dynamic=True)
    with pytest.raises(MemoryError):
        model(normal(1 << 19))
    with pytest.raises(td.ShapeError, match="too many elements"):
        model(normal(1 << 22))
    assert_all_close([model(normal(3))], [np.einsum("i,j,k", *[normal(3)] * 3)])


def test_weights_that_are_not_the_librarys_are_refused(tmp_path):
    for name in "ab":
        td.export(nn.Linear(300, 300), normal(1, 300), path=tmp_path / f"{name}.so")
    own, other = (tmp_path / f"{name}.so.weights" for name in "ab")
    for content, message in (
        (own.read_bytes()[:-1], "has .* bytes"),
        (other.read_bytes(), "is not the"),
        (b"", "cannot"),
    ):
        own.write_bytes(content)
        with pytest.raises(td.FileFormatError, match=message):
            td.load_exported(tmp_path / "a.so")


def test_names_from_a_file_stay_text(tmp_path):
    names, helper = ['*/ "a" \\ %s ??/\n#error é', "a-b", "a.b"], onnx.helper
    ports = [helper.make_tensor_value_info(name, 1, ["n", 3]) for name in names]
    graph = helper.make_graph([helper.make_node("Add", names[:2], names[2:])], "sum", ports[:2], ports[2:])
    onnx.save(helper.make_model(graph), tmp_path / "sum.onnx")
    assert main(["export", str(tmp_path / "sum.onnx"), "--output", str(tmp_path / "3 my-model.so")]) == 0
    run(tmp_path, "gcc", "-Werror", "-fsyntax-only", "3 my-model.h")
    model = td.load_exported(tmp_path / "3 my-model.so")
    assert [*model.inputs, *model.outputs] == names
    np.testing.assert_array_equal(model(dict.fromkeys(names[:2], normal(70, 3)))["a.b"], 2 * normal(70, 3))
    with pytest.raises(td.ShapeError, match="%s"):
        model(normal(2, 4), normal(2, 3))


WEIGHT = Tensor([1.0], requires_grad=True)


@pytest.mark.parametrize(
    ("function", "options", "message"),
    [
        (lambda x: x[x > 0], {}, "depends on data"),
        (lambda x: x.assign(x + 1), {}, "writes to an argument"),
        (lambda x: (x * WEIGHT).sum().backward(), {}, "zero_grad"),
        (lambda x: (x, 3), {}, "not a tensor"),
        (lambda x: td.debug.print("{}", x) or x, {}, "debug.print"),
        (lambda x: None, {}, "nothing to export"),
        (lambda x: x.reshape(4, *[1] * 8), {}, "limit is 8"),
        (Tensor.exp, {"path": "model.txt"}, "must end in"),
        (Tensor.exp, {"target": "sm_80"}, "must be one of"),
        (Tensor.exp, {"path": "model.dll", "target": "neon"}, "is for x86_64"),
        (Tensor.exp, {"path": "absent/model.so"}, "no folder"),
    ],
)
def test_what_cannot_be_exported_says_why_and_writes_nothing(function, options, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(td.TreadleError, match=message):
        td.export(function, normal(4), **{"path": "model.so", **options})
    assert not os.listdir()
