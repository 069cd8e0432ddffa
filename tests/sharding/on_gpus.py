"""What ranks run on two emulated GPUs a machine: mpiexec -n 2 python on_gpus.py SCENARIO FOLDER"""

import os
import sys

import fake_cuda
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


if __name__ == "__main__":
    name, folder = sys.argv[1:]
    with fake_cuda.installed(folder) as driver:
        globals()[name](driver, int(os.environ["PMI_RANK"]))
    print("finished")
