"""What is particular to each driver, and what is said when one is missing."""

import dataclasses
import gc
import os
import re
import subprocess
import sys
import weakref
from pathlib import Path

import fake_cuda
import numpy as np
import pytest
from tensor.oracle import assert_close, assert_same, normal

import treadle as td
from treadle import AxisType, Context, Opt, OptOps, Tensor
from treadle.backends.cuda import device as cuda
from treadle.backends.cuda import driver
from treadle.cli.main import main
from treadle.runtime import devices

REAL_BINDINGS = driver.bindings.__wrapped__


@pytest.fixture
def no_driver(cuda_driver, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(driver, "LIBRARY", "libabsent.so.1")
        patch.setattr(driver, "bindings", REAL_BINDINGS)
        yield


def test_without_a_driver_cuda_tensors_can_be_made_and_planned(no_driver):
    x = Tensor([1.0, 2.0], "CUDA")
    assert x.tolist() == [1, 2]
    assert "__global__" in td.plan(x * 2).calls[0].source
    with Context(TARGET="sm_80"):
        assert devices.target_of("CUDA", td.support.settings.settings()).name == "sm_80"
    for use in ((x * 2).realize, td.Device["CUDA"].synchronize):
        with pytest.raises(td.DeviceError, match=r"needs NVIDIA's driver.*nvidia.com/drivers"):
            use()
    assert devices.default_device() == "CPU"


def test_the_command_lists_devices_and_remedies(no_driver, capsys):
    assert main(["devices"]) == 0
    rows = {line[2:].split()[0]: line for line in capsys.readouterr().out.splitlines()}
    assert rows["CPU"].startswith("*") and "Install a driver" in rows["CUDA"] and "KiB a block" in rows["CL:1"]


def test_the_command_fails_for_a_named_device_that_is_missing(no_driver, capsys):
    assert (main(["devices", "cl"]), main(["devices", "CUDA"])) == (0, 1)
    output = capsys.readouterr()
    assert re.fullmatch(r"  CL .*KiB a block\n", output.out)
    assert re.fullmatch(r"treadle: error: CUDA needs NVIDIA's driver.*\n", output.err)


def test_missing_packages_are_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "pyopencl", None)
    monkeypatch.setitem(sys.modules, "cuda.bindings.driver", None)
    monkeypatch.setattr(driver, "LIBRARY", None)
    with pytest.raises(td.DeviceError, match=r"source folder.*\[opencl\]"):
        devices.device_count("CL")
    with pytest.raises(td.DeviceError, match=r"source folder.*\[cuda\]"):
        REAL_BINDINGS()


def test_importing_loads_no_driver():
    script = "import sys, treadle; print([name for name in ('cuda', 'pyopencl') if name in sys.modules])"
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout == "[]\n"


@pytest.mark.parametrize(
    ("count", "major", "name", "message"),
    [(0, 9, "CUDA", "no NVIDIA GPU"), (1, 7, "CUDA", "capability 8.0"), (1, 9, "CUDA:1", "has 1 CUDA device")],
)
def test_a_missing_or_old_card_is_explained(cuda_driver, count, major, name, message):
    cuda_driver.count, cuda_driver.attributes["COMPUTE_CAPABILITY_MAJOR"] = count, major
    with pytest.raises(td.DeviceError, match=message):
        (Tensor([1.0], name) * 2).realize()


def test_an_old_driver_is_explained_and_leaves_the_cpu_as_the_default(cuda_driver):
    cuda_driver.version = 12040
    assert devices.default_device() == "CPU"
    with pytest.raises(td.DeviceError, match=r"for CUDA 12\.4\. Install a driver"):
        td.Device["CUDA"].synchronize()


def test_a_usable_card_is_the_default(cuda_driver):
    assert devices.default_device() == "CUDA"


@pytest.mark.parametrize("name", ["cuModuleLoadData", "cuMemcpyHtoDAsync", "cuLaunchKernel", "cuStreamSynchronize"])
def test_a_failed_call_raises(cuda_driver, name):
    cuda_driver.failures[name] = "UNKNOWN"
    with pytest.raises(td.DeviceError, match=f"{name} failed with CUDA_ERROR_UNKNOWN"):
        (Tensor([1.0, 2.0], "CUDA") * 2).tolist()


def test_data_moves_between_all_devices(cuda_driver):
    x = Tensor([1.0, 2.0], "CPU")
    for name in ("CUDA:1", "CUDA", "CL:1", "CL", "SIM"):
        x = x.to(name) * 2
    assert x.tolist() == [32, 64]


def test_a_jitted_call_is_one_graph_launch_and_allocates_nothing(cuda_driver):
    step = td.jit(lambda x: ((x * 2).contiguous() * 2).contiguous() * 2)
    results = [step(Tensor([each, 1.0], "CUDA")) for each in (0.0, 1.0, 2.0)]
    assert [each.tolist() for each in results] == [[0, 8], [8, 8], [16, 8]]
    del results
    cuda_driver.calls.clear()
    result = step(Tensor([5.0, 1.0], "CUDA"))
    assert cuda_driver.calls["cuGraphLaunch"] == 1
    assert not {"cuLaunchKernel", "cuMemAlloc", "cuStreamSynchronize"} & {*cuda_driver.calls}
    assert result.tolist() == [40, 8]


def test_spare_blocks_are_given_back_before_memory_runs_out(cuda_driver):
    gpu = devices.accelerator("CUDA")
    gpu.allocate(40 << 20)
    held = gpu.allocate(41 << 20)
    with pytest.raises(MemoryError, match="CUDA is out of memory"):
        gpu.allocate(40 << 20)
    del held
    assert gpu.allocate(40 << 20).nbytes == 40 << 20


def test_uploads_of_any_size_keep_their_bytes(cuda_driver):
    gpu, sizes = devices.accelerator("CUDA"), [cuda.STAGING_BYTES * part // 8 for part in (3, 3, 3, 9, 1)]
    blocks = [gpu.allocate(size) for size in sizes]
    for number, block in enumerate(blocks):
        gpu.upload((block, 0), data := np.full(block.nbytes, number, np.uint8))
        data[:] = 99
    assert [(block.bytes.min(), block.bytes.max()) for block in blocks] == [(each, each) for each in range(5)]


def test_a_kernel_may_take_more_than_48_kb_of_shared_memory(cuda_driver):
    @td.custom_kernel
    def reverse(k, x):
        (thread,), (step,), (later,) = (k.axes(role, **{name: 128}) for name, role in roles.items())
        out, tile = k.output((128, 128)), k.local((128, 128))
        tile[step, thread] = x[step, thread]
        out[later, thread] = tile[thread, later]
        return out

    roles = {"thread": AxisType.LOCAL, "step": AxisType.LOOP, "later": AxisType.LOOP}
    assert_same(reverse(Tensor(values := normal(128, 128), "CUDA")), values.T)
    assert cuda_driver.calls["cuFuncSetAttribute"] == 1


def test_blocks_go_on_to_the_tasks_past_the_grid(cuda_driver):
    result = (Tensor(values := normal(80), "CUDA") * 2).contiguous(opts=[Opt(OptOps.SPLIT, 0, (8, AxisType.LOCAL))])
    assert_same(result, values * 2)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    "view",
    [lambda x: x, lambda x: x.T, lambda x: x[1:, ::2], lambda x: x.T.reshape(-1), lambda x: x[1, 2], lambda x: x[:0]],
)
def test_dlpack_carries_cuda_memory(cuda_driver, view, dtype):
    values = np.arange(12, dtype=np.float32).reshape(3, 4)
    for copy in (None, True):
        x = view(Tensor(values, "CUDA:1", dtype))
        assert x.__dlpack_device__() == (2, 1)
        other = td.from_dlpack(x.__dlpack__(copy=True) if copy else x)
        del x
        gc.collect(0)
        assert (other.device, other.dtype.name) == ("CUDA:1", dtype)
        assert_same(other, view(values))


def test_dlpack_shares_cuda_memory_and_never_overwrites_it(cuda_driver):
    x = (Tensor([1.0, 2.0], "CUDA") * 2).realize()
    other = td.from_dlpack(x)
    assert other._value.buffer.memory.address == x._value.buffer.memory.address > fake_cuda.TAG
    assert other.assign(other * 2).tolist() == [4, 8]
    assert x.tolist() == [2, 4]
    assert np.from_dlpack(x, device="cpu").tolist() == [2, 4]


def imported(values):
    """A tensor over another owner's CUDA memory, and a weak reference that lasts until the owner is told to free it."""
    owner = (Tensor(values, "CUDA") * 1).realize()
    return td.from_dlpack(owner), weakref.ref(owner._value.buffer)


@pytest.mark.parametrize("wait", [Tensor.tolist, lambda _: td.Device["CUDA"].synchronize()])
def test_imported_memory_is_held_until_the_kernels_that_read_it_have_run(cuda_driver, wait):
    x, watcher = imported([1.0, 2.0])
    result = (x * 2).realize()
    del x
    gc.collect(0)
    assert watcher() is not None
    wait(result)
    assert watcher() is None and result.tolist() == [2, 4]


def test_imported_memory_does_not_pile_up_in_a_program_that_never_waits(cuda_driver, monkeypatch):
    monkeypatch.setattr(cuda, "MOST_HELD_BYTES", 2 * cuda.LEAST_HELD_BYTES)
    owners = [(Tensor([float(each)], "CUDA") * 1).realize() for each in range(9)]
    watchers = [weakref.ref(each._value.buffer) for each in owners]
    capsules, total = [owners.pop().__dlpack__() for _ in watchers], Tensor([0.0], "CUDA")
    while capsules:
        total = (total + td.from_dlpack(capsules.pop())).realize()
        assert sum(each() is not None for each in watchers) <= len(capsules) + 3
    assert total.item() == 36


@pytest.mark.parametrize("theirs", [0, 1, 77], ids=["none", "primary", "other"])
def test_the_callers_context_stays_current(cuda_driver, theirs):
    cuda_driver.cuCtxSetCurrent(theirs)
    x = (Tensor([1.0, 2.0], "CUDA") * 2).to("CUDA:1") * 2
    assert x.tolist() == [4, 8] and int(cuda_driver.cuCtxGetCurrent()[1]) == theirs
    cuda_driver.failures["cuLaunchKernel"] = "UNKNOWN"
    with pytest.raises(td.DeviceError):
        (x * 2).realize()
    assert int(cuda_driver.cuCtxGetCurrent()[1]) == theirs


def test_a_custom_kernel_with_more_arguments_than_opencl_takes_is_refused():
    @td.custom_kernel
    def total(k, *parts):
        (at,), out = k.axes(AxisType.LOOP, at=2), k.output((2,))
        out[at] = sum(part[at] for part in parts)
        return out

    count = devices.accelerator("CL")._device.max_parameter_size // 16
    with pytest.raises(td.DeviceError, match=rf"{count + 1} buffers.*CL_DEVICE_MAX_PARAMETER_SIZE"):
        total(*(Tensor([1.0, each], "CL") for each in range(count))).realize()


def test_opencl_refuses_dlpack():
    with pytest.raises(BufferError, match="CL"):
        Tensor([1.0], "CL").__dlpack__()


def test_a_device_without_float64_emulates_it(monkeypatch):
    device = devices.accelerator("CL")
    monkeypatch.setattr(device, "target", dataclasses.replace(device.target, has_float64=False))
    x = Tensor(values := normal(19), "CL")
    third = x.double() / 3
    assert "f64 v" not in td.plan(third).calls[0].source
    np.testing.assert_array_equal(third.numpy(), values.astype(np.float64) / 3)
    assert_close(x.exp() + x.tan(), np.exp(values) + np.tan(values))
    assert_close(x.cumsum(0) + x.cumprod(0), values.cumsum() + values.cumprod())


def test_every_call_passes_through_the_real_bindings():
    """The script prints the driver's functions that it did not reach."""
    here = Path(__file__).parent
    path = os.pathsep.join([str(here.parent), str(Path(td.__file__).parents[1])])
    environment = os.environ | {"PYTHONPATH": path, "DEV": "", "TREADLE_DEV": ""}
    done = subprocess.run(
        [sys.executable, here / "bindings_script.py"], env=environment, capture_output=True, text=True
    )
    assert (done.returncode, done.stdout) == (0, ""), done.stderr
