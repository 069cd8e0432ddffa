"""What ranks run on two emulated GPUs a machine: mpiexec -n 2 python on_gpus.py SCENARIO FOLDER"""

import os
import sys
import warnings

import fake_cuda
import fake_nccl
import numpy as np
import pytest

import treadle as td
from treadle import Context, Tensor
from treadle.runtime import devices


def own_gpus(fake, rank):
    """Each card serves one process, as in NVIDIA's exclusive mode."""
    fake.taken, own = {1 - rank}, ["CUDA", "CUDA:1"][rank]
    early = Tensor([1.0, 2.0])
    group = td.distributed.init()
    assert group == ("CUDA@0", "CUDA:1@1")
    with Context(DEV="CUDA"):
        assert early.device == Tensor(1.0).device == own
    assert (early + Tensor(1.0)).shard(group, 0).sum().item() == 5
    assert list(devices.opened) == [own]


def unknown_launcher(fake, rank):
    del os.environ["MPI_LOCALRANKID"]
    td.distributed.init()
    assert list(devices.opened) == [td.Device.DEFAULT] == [["CUDA", "CUDA:1"][rank]]


def taken(fake, rank):
    fake.taken = {1}
    if rank == 1:
        with pytest.warns(UserWarning, match="cannot use CUDA:1"):
            assert td.Device.DEFAULT == "CPU"
    with pytest.raises(td.DeviceError, match=r"rank 1 cannot use CUDA:1.*DEVICE_UNAVAILABLE"):
        td.distributed.init()
    assert td.distributed.init("CPU") == ("CPU@0", "CPU@1")


def absent(fake, rank):
    fake.count = 1 - rank
    with pytest.raises(td.DeviceError, match=r"rank 1 cannot use CUDA.*NO_DEVICE"):
        td.distributed.init()


def _sums_with_nccl(fake, rank, fault):
    """Gives the lengths that NCCL summed after its check, and the warnings."""
    lengths = fake_nccl.install(fake, fault if rank == 1 else None)
    with warnings.catch_warnings(record=True) as caught:
        group = td.distributed.init()
    lengths.clear()
    values = np.arange(12.0, dtype=np.float32).reshape(4, 3)
    x = Tensor(values).shard(group, 0)
    assert (x.sum(0) * 2).tolist() == (values.sum(0) * 2).tolist()
    assert x.max(0).tolist() == values.max(0).tolist()
    return lengths, [str(each.message) for each in caught]


def nccl(fake, rank):
    assert _sums_with_nccl(fake, rank, None) == ([3], [])


def nccl_is_wrong(fake, rank):
    lengths, said = _sums_with_nccl(fake, rank, "sum")
    assert not lengths and ["rank 1 got ArithmeticError" in each for each in said] == [True] * (rank == 0)


def nccl_does_not_start(fake, rank):
    lengths, said = _sums_with_nccl(fake, rank, "start")
    assert not lengths and ["duplicate GPU" in each for each in said] == [True] * (rank == 0)


if __name__ == "__main__":
    name, folder = sys.argv[1:]
    with fake_cuda.installed(folder) as driver:
        globals()[name](driver, int(os.environ["PMI_RANK"]))
    print("finished")
