"""Trains one network on every rank's share of each batch: mpiexec -n 2 python examples/data_parallel.py

The losses are the same for any number of ranks, and with no mpiexec at all. Given a path, it keeps a checkpoint there.
"""

import sys

import numpy as np

import treadle as td
from treadle import Tensor, nn

STEPS, BATCH = 200, 128

devices = td.distributed.init()

Tensor.manual_seed(0)
layers = [nn.Linear(2, 32), Tensor.relu, nn.Linear(32, 4)]
for parameter in nn.state.get_parameters(layers):
    parameter.shard_(devices)
optimizer = nn.optim.SGD(nn.state.get_parameters(layers), lr=0.2, momentum=0.9)


@td.jit
def train_step(points: Tensor, labels: Tensor) -> Tensor:
    """The batch is split and the parameters are not, so the gradients are summed over the ranks."""
    optimizer.zero_grad()
    loss = points.shard(devices, axis=0).sequential(layers).cross_entropy(labels.shard(devices, axis=0)).backward()
    optimizer.step()
    return loss


generator = np.random.default_rng(0)
for step in range(1, STEPS + 1):
    points = generator.standard_normal((BATCH, 2), np.float32)
    quadrants = 2 * (points[:, 0] > 0) + (points[:, 1] > 0)
    loss = train_step(Tensor(points), Tensor(quadrants)).item()  # Every rank reads, and one prints.
    if step % 40 == 0:
        if td.distributed.rank == 0:
            print(f"step {step}: loss {loss:.6f}")
        if len(sys.argv) > 1:
            nn.state.save_checkpoint(sys.argv[1], layers=layers, optimizer=optimizer)
