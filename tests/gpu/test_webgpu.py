"""What is particular to WEBGPU: packed words, its limits, and the software driver's."""

import gc

import numpy as np
import pytest
from tensor.oracle import assert_close, assert_same, normal

import treadle as td
from treadle import Context, Tensor, nn
from treadle.runtime import devices


@pytest.fixture(autouse=True)
def _on_webgpu():
    with Context(DEV="WEBGPU"):
        yield


@pytest.mark.parametrize("dtype", ["int8", "bool", "float16"])
def test_narrow_elements_are_read_and_written_from_any_start(dtype):
    values = (normal(4099) * 40).astype(dtype)
    x, start = Tensor(values).realize(), td.Variable("start", 0, 3)
    move = td.jit(lambda at: x[at + 2048 : at + 4096].assign(x[3 - at : 2051 - at].clone().contiguous()).max())
    for at in range(4):
        move(start.bind(at))
        values[at + 2048 : at + 4096] = values[3 - at : 2051 - at].copy()
        assert_same(x, values)
    assert_same(x[1:].to("CPU"), values[1:])


def test_a_remainder_is_exact_at_any_size():
    bits = np.random.default_rng(0).integers(0, 1 << 32, (2, 4096), np.uint32)
    x, y = bits.view(np.float32)
    with np.errstate(all="ignore"):
        assert_same(Tensor(x).fmod(Tensor(y)), np.fmod(x, y))


def test_the_driver_rewrites_no_two_ops_together():
    def expressions(x, y, root):
        return [(x - y) + y, (x + y) - y, (x + 1) - 1, y + (-y), y - y, root * root, x * y + x * x]

    x, y = np.array([[1, 0.3, 2.5, -4, 1e-30, -np.inf], [1e8, 1e4, np.inf, 2, 1, 1e-4]], np.float32)
    with np.errstate(all="ignore"):
        expected = expressions(x, y, np.sqrt(x))
    x, y = Tensor(x), Tensor(y)
    for got, wanted in zip(expressions(x, y, x.sqrt()), expected):
        np.testing.assert_allclose(got.numpy(), wanted, rtol=1e-6)


def test_every_float16_is_converted_exactly():
    halves = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    halves = halves[~np.isnan(halves)]
    assert_same(Tensor(halves).float(), halves.astype(np.float32))
    with np.errstate(all="ignore"):
        between = np.concatenate([(halves[:-1].astype("f") + halves[1:].astype("f")) / 2, normal(999) * 1e-7])
        assert_same(Tensor(between).half(), between.astype(np.float16))


def test_a_block_that_the_collector_frees_serves_again():
    cycle = [(Tensor(normal(3001)) + 1).realize()]
    cycle.append(cycle)
    del cycle
    gc.collect()
    assert_same(Tensor(normal(3001)) * 2, normal(3001) * 2)


def test_more_tasks_than_blocks():
    x = Tensor.arange(70_000).contiguous(opts=[])
    assert_same(x, np.arange(70_000, dtype=np.int32))


def test_a_loop_that_the_software_driver_would_cut_is_refused():
    x, length = Tensor.ones(1 << 17, dtype="int32").contiguous().realize(), td.Variable("length", 1, 1 << 17)
    total = td.jit(lambda count: x[:count].sum().contiguous(opts=[]))
    assert total(length.bind(60_000)).item() == 60_000
    for attempt in (lambda: total(length.bind(70_000)), lambda: x.sum().contiguous(opts=[]).item()):
        with pytest.raises(td.DeviceError, match="silently stop"):
            attempt()
    assert x.sum().item() == 1 << 17


def test_a_tensor_beyond_a_binding_is_refused(monkeypatch):
    device = devices.accelerator("WEBGPU")
    monkeypatch.setattr(device, "_limits", {**device._limits, "max-storage-buffer-binding-size": 4096})
    with pytest.raises(td.DeviceError, match="needs 8,000 bytes of one tensor"):
        (Tensor(normal(2000)) * 3).realize()


def test_a_software_adapter_is_not_the_default():
    assert devices.accelerator("WEBGPU") and devices.default_device() != "WEBGPU"


@pytest.mark.parametrize("format", ["q8_0", "q4_0"])
def test_quantised_weights(format):
    def result(device):
        with Context(DEV=device):
            layer = nn.Linear(256, 48, bias=False)
            layer.weight.assign(Tensor(normal(48, 256)))
            nn.quantize(layer, format)
            return [layer(Tensor(normal(rows, 256))) for rows in (1, 20)]

    for found, expected in zip(result("WEBGPU"), result("CPU")):
        assert_close(found, expected.numpy(), atol=1e-4)


WITHOUT_FLOAT64 = {
    "a long sum": lambda x: x.repeat(512).sum(),
    "linspace": lambda x: Tensor.linspace(0, 1, 2048) + Tensor.arange(0, 204.8, 0.1)[:2048] + x,
    "what a loop captures": lambda x: td.grad(lambda w: td.scan(lambda c, _: (c * w, None), x, length=3)[0].sum())(x),
    "sinh": lambda x: x.sinh(),
}


@pytest.mark.parametrize("name", [*list(WITHOUT_FLOAT64)[:-1], pytest.param("sinh", marks=pytest.mark.long)])
def test_no_op_needs_the_device_to_have_float64(name):
    assert not devices.accelerator("WEBGPU").target.has_float64
    with Context(DEV="REF"):
        expected = WITHOUT_FLOAT64[name](Tensor(normal(2048))).numpy()
    assert_close(WITHOUT_FLOAT64[name](Tensor(normal(2048))), expected, atol=1e-5, rtol=1e-5)
