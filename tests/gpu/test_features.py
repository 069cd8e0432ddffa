"""A device checks its features, and does without those that fail. Faults are planted in the emulation of CUDA."""

import re
import warnings

import fake_cuda
import numpy as np
import pytest
from tensor.oracle import assert_close, assert_same, normal

import treadle as td
from treadle import Context, Tensor
from treadle.cli.main import main


def test_the_report_has_every_feature(device, capsys):
    assert main(["devices", device, "--check"]) == 0
    report = capsys.readouterr().out
    passed = re.findall(r"^(.*?) +passed$", report, re.MULTILINE)
    assert "Driver: " in report and {"copies", "barriers", "16-bit floats"} <= {*passed}
    if device == "CUDA":
        assert {"shuffles", "mma_16x8x16_bf16", "mma_16x8x32_u8_s8", "asynchronous copies", "graphs", "loops"} <= {
            *passed
        }


def test_only_a_gpu_is_checked(capsys):
    assert main(["devices", "CPU", "--check"]) == main(["devices", "--check"]) == 1
    assert "needs the name of a GPU" in capsys.readouterr().err


def sums():
    x = normal(3, 700)
    assert_close(Tensor(x).sum(1), x.sum(1), atol=1e-4)


def product():
    a, b = (each.round().astype(np.float16) for each in normal(2, 64, 256))
    assert_same(Tensor(a).matmul(Tensor(b).T, dtype="float32"), a.astype("f") @ b.T.astype("f"))


def rounding():
    assert_same(Tensor(normal(9)).half(), normal(9).astype(np.float16))


def repeated_calls():
    step = td.jit(lambda x: (x * 2).contiguous() + 1)
    held = [step(Tensor([float(number)])) for number in range(4)]
    assert [each.item() for each in held] == [1, 3, 5, 7]


def counting():
    count = Tensor([0])
    td.jit(lambda: td.loop(5, lambda i: count.assign(count + 2)))()
    assert count.item() == 10


def replacing(pattern, replacement):
    def plant(fake):
        fake.edit = lambda source: re.sub(pattern, replacement, source)

    return plant


def ignoring(name):
    return lambda fake: setattr(fake, f"_{name}", lambda *arguments: None)


def failing(name):
    return lambda fake: fake.failures.update({name: "NOT_SUPPORTED"})


FAULTS = {
    "shuffles": (replacing(r"(__shfl_xor_sync\(.*), 16\)", r"\1, 8)"), sums),
    "mma_16x8x16_f16": (replacing(r"(= mma_\w+)_f16_f16_f32\(", r"\1_bf16_bf16_f32("), product),
    "asynchronous copies": (replacing(r"(copy_async<ALIGNED.*), 1\);", r"\1, thread != 5);"), product),
    "16-bit floats": (replacing(r"= f16_from_f32\(", "= 1 ^ f16_from_f32("), rounding),
    "graphs": (ignoring("cuGraphExecKernelNodeSetParams"), repeated_calls),
    "loops": (failing("cuGraphConditionalHandleCreate"), counting),
}


@pytest.mark.parametrize("feature", FAULTS)
def test_a_feature_that_fails_is_turned_off_with_one_warning(feature, tmp_path):
    plant, program = FAULTS[feature]
    with fake_cuda.installed(tmp_path) as fake, Context(DEV="CUDA"), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        plant(fake)
        program()
        program()
    assert [f"failed its check of {feature}: " in str(each.message) for each in caught] == [True]


def test_a_verdict_is_remembered_for_its_driver(tmp_path):
    def kernels_loaded(version, length):
        with fake_cuda.installed(tmp_path) as fake:
            fake.version = version
            assert (Tensor([1.0] * length, "CUDA") + 1).tolist() == [2] * length
            return len(fake.sources)

    assert [kernels_loaded(*each) for each in [(13000, 1), (13000, 2), (13010, 2)]] == [3, 1, 3]


def test_a_device_without_barriers_is_refused_and_reported(tmp_path, capsys):
    with fake_cuda.installed(tmp_path) as fake, Context(DEV="CUDA"), pytest.MonkeyPatch.context() as patch:
        fake.edit = lambda source: source.replace("__syncthreads();", "")
        with pytest.raises(td.DeviceError, match=r"check of barriers: .* values differ"):
            sums()
        patch.setattr("treadle.cli.devices.features_of", lambda device: ["copies", "barriers"])
        assert main(["devices", "CUDA", "--check"]) == 1
    assert re.search(r"copies +passed\nbarriers +FAILED: ", capsys.readouterr().out)
