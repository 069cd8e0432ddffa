"""What the ranks of a test's job run: mpiexec -n 2 python on_ranks.py SCENARIO FOLDER [ARGUMENT ...]

Starting a job is costly, so one scenario makes many checks.
"""

import functools
import itertools
import os
import signal
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from fuzz.shardings import failure
from sharding.training import Plain, Rich, Training, assert_trained_alike
from sharding.varying import check_steps
from tensor.oracle import EVERY_DTYPE, assert_close, assert_same, normal

import treadle as td
from treadle import Context, Tensor, Variable, nn
from treadle.ir.ops import Op
from treadle.ir.sharding import Collective, group_of
from treadle.runtime.distributed.world import joined
from treadle.support.cpus import usable_cpus
from treadle.support.settings import settings


def assert_equal_on_all(value):
    assert len(set(joined().gathered(value))) == 1


def every_dtype(devices):
    for dtype, rows in zip(EVERY_DTYPE, itertools.cycle([4, 1, 5])):
        data = np.random.default_rng(rows).integers(-2 if dtype.numpy.kind in "ifV" else 0, 3, (rows, 3))
        data = data.astype(dtype.numpy)
        if dtype.is_float:
            data[-1, 0] = np.nan
        x, wide = Tensor(data).shard(devices, 0), data.astype(np.float64)
        results = {name: getattr(x, name)(0) for name in ("sum", "prod", "max", "min")}
        Tensor.realize(*results.values())
        for name, result in results.items():
            assert_same(result, getattr(wide, name)(0), f"{name} of {dtype}")
        assert_same(x, wide)


def every_combiner(devices):
    """There are more pairs of a combiner and a type than the 32 operations that mpi4py lets a process have."""
    world, data = joined(), np.random.default_rng(0).integers(0, 3, (len(devices), 5))
    combiners = {Op.ADD: np.add, Op.MUL: np.multiply, Op.MAX: np.maximum, Op.MIN: np.minimum}
    for dtype, (combine, oracle) in itertools.product(EVERY_DTYPE, combiners.items()):
        parts, result = data.astype(dtype.numpy), np.empty(5, dtype.numpy)
        collective = Collective(group_of(devices), combine, 5, None, [((5,), dtype, "CPU")])
        world.perform(collective, result.view(np.uint8), parts[world.rank].view(np.uint8), 60)
        assert np.array_equal(result, functools.reduce(oracle, parts)), (dtype, combine)


def collectives(devices):
    count, rank, data = len(devices), td.distributed.rank, normal(5, 7)
    x = Tensor(data).shard(devices, 0, (0, 5, *[0] * (count - 2)))
    assert x.realize()._value.buffer.memory.parts[0].nbytes == data.nbytes * (rank == 1)
    assert_close(x.sum(0), data.sum(0))
    y = Tensor(data).shard(devices, 1)
    assert_same(y.to(devices[1]), data)
    assert_close(y.sum(1).shard(devices, 0, (4, *[0] * (count - 2), 1)), data.sum(1))
    assert_same(Tensor([float(rank + 7)]).shard(devices), [7], "replicas are rank 0's value")
    assert_equal_on_all(y.sum(1).numpy().tobytes())
    assert Tensor(np.float16([60000, 60000, -60000, -60000])).shard(devices, 0).sum().item() == 0
    first_rows = td.jit(lambda size: y[:size].sum(1))
    for size in (5, 0, 2):
        assert_close(first_rows(Variable("size", 0, 5).bind(size)), data[:size].sum(1))
    nested = td.loop(2, lambda i: td.loop(3, lambda j: y[i + j].sum()).sum() + y[i].max())
    assert_close(nested, [data[i : i + 3].sum() + data[i].max() for i in range(2)])


def training(devices, model, cases):
    with Context(DEV="REF"):
        expected = Training(model, "sgd", "REF").run("plain")
    for style, mode in cases:
        found = Training(model, "sgd", devices, style).run(mode)
        assert_trained_alike(found, expected)
        assert_equal_on_all(b"".join(each.tobytes() for each in found.values()))


def programs(devices, start, stop):
    for seed in range(start, stop):
        assert not (report := failure(seed, devices=devices)), report


def reference(devices, folder):
    assert td.distributed.init() == devices and td.distributed.size == len(devices)
    assert max(usable_cpus() // len(devices), 1) == settings().THREADS
    assert_equal_on_all(Tensor.rand(3).numpy().tobytes())
    every_dtype(devices)
    every_combiner(devices)
    collectives(devices)
    programs(devices, 0, 4)
    for style in ("data", "tensor", "parameters"):
        check_steps(devices, style)
    training(devices, Plain, [("data", "jit"), ("tensor", "plain"), ("parameters", "loop")])
    nn.state.safe_save({"x": Tensor(normal(4, 5)).shard(devices, 1)}, folder / "x.safetensors")
    assert_same(nn.state.safe_load(folder / "x.safetensors")["x"], normal(4, 5))
    assert td.distributed.is_distributed(Tensor.zeros(4).shard(devices))
    assert not td.distributed.is_distributed(Tensor.zeros(4))
    td.distributed.run_once((folder / "once").mkdir)  # A second call would raise.
    with pytest.raises(FileExistsError):
        td.distributed.run_once((folder / "once").mkdir)
    with pytest.raises(td.DistributedError, match="ZeroDivisionError"):
        td.distributed.run_once(lambda: 1 / 0)


def compiled(devices, folder):
    collectives(devices)
    check_steps(devices, "tensor")


def searched(devices, folder):
    x = Tensor(normal(8, 16)).shard(devices, 0)
    with Context(BEAM=1, BEAM_SECONDS=0.05):
        result = x.sum(0).softmax().numpy()
    assert_close(Tensor(result), Tensor(normal(8, 16), "REF").sum(0).softmax().numpy())
    assert_equal_on_all(result.tobytes())


def thorough(devices, folder, seeds):
    every_dtype(devices)
    collectives(devices)
    programs(devices, 0, int(seeds))
    training(devices, Rich, itertools.product(["data", "tensor", "parameters"], ["plain", "jit", "loop"]))


def out_of_step(devices, folder):
    """Rank 0 reads one tensor while the others read its twin."""
    twins = [Tensor([1.0, 2.0, value]).shard(devices, 0) for value in (3.0, 4.0)]
    print("wrong:", twins[td.distributed.rank > 0].sum().item())


def lone_read(devices, folder):
    total = Tensor([1.0, 2.0]).shard(devices, 0).sum()
    if td.distributed.rank == 0:
        print("wrong:", total.item())


def late(devices, folder):
    total = Tensor([1.0, 2.0]).shard(devices, 0).sum()
    time.sleep(100 * td.distributed.rank)
    with Context(TIMEOUT=0.2):
        print("wrong:", total.item())


def failing(devices, folder, how):
    """Saves for ever, but the last rank stops after the third checkpoint."""
    x = Tensor.zeros(1000).shard(devices, 0)
    for step in itertools.count(1):
        nn.state.safe_save({"x": x.assign(x + 1)}, folder / "x.safetensors")
        if step == 3 and td.distributed.rank == len(devices) - 1:
            (folder / "failed").touch()
            if how == "exception":
                raise ValueError("the data ran out")
            sys.exit("the data ran out") if how == "exit" else os.kill(os.getpid(), signal.SIGKILL)


def stray_index(devices, folder):
    """Only the last rank has the bad index, and the others are by then inside the allreduce."""
    positions = Tensor([0] * (len(devices) - 1) + [9]).shard(devices, 0)
    print("wrong:", Tensor([1.0, 2.0]).shard(devices)[positions].sum().item())


if __name__ == "__main__":
    names, folder, *arguments = sys.argv[1:]
    if names == "early" and os.environ["PMI_RANK"] == "1":
        raise SystemExit if arguments else ValueError("there is no data")
    ranks = td.distributed.init()
    for name in names.split(","):
        globals()[name](ranks, Path(folder), *arguments)
    print("finished")
