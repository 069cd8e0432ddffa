"""The GPT's step with its batch split between two processes of one thread each."""

import contextlib
import functools
import itertools
import os
import socket
import subprocess
import sys
import tempfile
from multiprocessing.connection import Client, Connection
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import gpt
from benchmarks.ops import method_ops, torch_ops
from benchmarks.work import OURS, Runner

RANKS = 2
START_SECONDS = 120
ENVIRONMENT = {"TREADLE_THREADS": "1", "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}


def _treadle(arrays: gpt.Arrays, folder: str) -> gpt.Trainer:
    import treadle as td

    devices = td.distributed.init()
    ops, weights = method_ops(td.Tensor), {name: td.Tensor(array).shard(devices) for name, array in arrays.items()}
    optimiser = td.nn.optim.AdamW(
        list(weights.values()), lr=gpt.RATE, betas=gpt.BETAS, eps=gpt.EPSILON, weight_decay=gpt.DECAY
    )

    @td.jit
    def step(rows: Any) -> Any:
        optimiser.zero_grad()
        loss = gpt.loss_of(ops, weights, rows.shard(devices, 0)).backward()
        optimiser.step()
        return loss

    return lambda rows: step(td.Tensor(rows)).item()


def _torch(arrays: gpt.Arrays, folder: str, is_compiled: bool = False) -> gpt.Trainer:
    import torch

    class Model(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.weights = torch.nn.ParameterList(map(torch.tensor, arrays.values()))

        def forward(self, rows: Any) -> Any:
            return gpt.loss_of(ops, dict(zip(arrays, self.weights)), rows)

    ops, rank = torch_ops(threads=1), int(os.environ["PMI_RANK"])
    torch.distributed.init_process_group("gloo", f"file://{folder}/meeting", world_size=RANKS, rank=rank)
    model = torch.nn.parallel.DistributedDataParallel(Model(), gradient_as_bucket_view=True)
    optimiser = torch.optim.AdamW(model.parameters(), gpt.RATE, gpt.BETAS, gpt.EPSILON, gpt.DECAY, fused=True)
    if is_compiled:
        model = torch.compile(model, dynamic=False)

    def step(rows: np.ndarray) -> float:
        optimiser.zero_grad()
        loss = model(torch.from_numpy(np.split(rows, RANKS)[rank]))
        loss.backward()
        optimiser.step()
        return loss.item()

    return step


TRAINERS = {OURS: _treadle, "torch": _torch, "torch-compiled": functools.partial(_torch, is_compiled=True)}


class _Job:
    """mpiexec gives each rank a process group of its own, where the worker's signals do not reach.

    So a rank sleeps on its connection between steps, and ends when that closes.
    """

    def __init__(self, engine: str) -> None:
        self._folder = tempfile.TemporaryDirectory()
        with socket.create_server(f"{self._folder.name}/socket", family=socket.AF_UNIX) as server:
            server.settimeout(START_SECONDS)
            launcher = [Path(sys.executable).with_name("mpiexec"), "-n", str(RANKS)]
            command = [*launcher, sys.executable, "-m", __name__, engine, self._folder.name]
            self._process = subprocess.Popen(command, env=os.environ | ENVIRONMENT)
            self._ranks = [Connection(server.accept()[0].detach()) for _ in range(RANKS)]

    def step(self, batch: int) -> float:
        for rank in self._ranks:
            rank.send(batch)
        return sum(rank.recv() for rank in self._ranks) / RANKS


class StepOnRanks:
    label = f"{gpt.Step.label}, {RANKS} ranks"
    amount = gpt.Step.amount

    def prepare(self, engine: str) -> Runner:
        job, following = _Job(engine), itertools.count()
        for _ in range(gpt.COMPARED_STEPS):
            job.step(0)
        return Runner(lambda: job.step(next(following)))


def _serve(engine: str, folder: str) -> None:
    with Client(f"{folder}/socket") as connection, contextlib.suppress(EOFError):
        step = TRAINERS[engine](gpt.initial_weights(), folder)
        batches = gpt.batches_of_rows()
        while True:
            connection.send(step(batches[connection.recv() % len(batches)]))


if __name__ == "__main__":
    _serve(*sys.argv[1:])
