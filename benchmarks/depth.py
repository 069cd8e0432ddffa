"""The time to compile the GPT's step with many equal layers, beside that with few."""

import sys

from benchmarks.gpt import Arrays, batches_of_rows, first_step_runner, initial_weights, print_first_step
from benchmarks.work import OURS, SHALLOW, Runner

FEW, MANY = 12, 120
ROWS, TOKENS = 2, 32
"""A small batch, so that running the step is a small part of the time."""


class DeepFirstStep:
    label = f"{MANY} layers against {FEW}, empty compile cache"
    amount = None

    def prepare(self, engine: str) -> Runner:
        return first_step_runner(__name__, str(FEW if engine == SHALLOW else MANY))


def _weights(layers: int) -> Arrays:
    """The extra layers add zero, so both depths have the same loss. Weights are data, so all layers are compiled."""
    weights = initial_weights(layers)
    for layer in range(FEW, layers):
        weights[f"{layer}.mix.weight"][:] = 0
        weights[f"{layer}.down.weight"][:] = 0
    return weights


if __name__ == "__main__":
    print_first_step(OURS, _weights(int(sys.argv[1])), batches_of_rows()[0, :ROWS, : TOKENS + 1].copy())
