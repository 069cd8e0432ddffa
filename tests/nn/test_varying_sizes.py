"""Training on batches of varying sizes, from one trace."""

import copy

import numpy as np
import pytest

import treadle as td
from treadle import Context, Tensor, nn


class Network:
    def __init__(self):
        self.embedding, self.cell = nn.Embedding(11, 4, padding_idx=0), nn.LSTMCell(4, 4)
        self.layers = [
            nn.Conv1d(4, 6, 3, stride=2, padding=1, padding_mode="reflect"), nn.BatchNorm(6), Tensor.tanh,
            nn.ConvTranspose1d(6, 4, 2, stride=2), nn.GroupNorm(2, 4), nn.InstanceNorm(4),
            lambda x: x.permute(2, 0, 1).dropout(0.2), nn.LayerNorm(4), nn.RMSNorm(4),
        ]  # fmt: skip
        self.head = nn.Linear(4, 3)

    def __call__(self, tokens):
        steps = self.embedding(tokens).transpose(1, 2).sequential(self.layers)
        (hidden, _), _ = td.scan(lambda state, x: (self.cell(x, state), None), self.cell(steps[0]), steps)
        return self.head(hidden)


def test_a_step_is_that_of_plain_code():
    def trainer(model, calls):
        weights = nn.state.get_parameters(model)
        stepper = nn.optim.AdamW(weights, 0.02, eps=1e-3)

        @Tensor.train()
        def step(tokens, labels):
            calls.append(None)
            stepper.zero_grad()
            loss = model(tokens).cross_entropy(labels).backward()
            nn.utils.clip_grad_norm_(weights, 1.0)
            stepper.step()
            return loss

        return step

    with Context(DEV="REF"):
        Tensor.manual_seed(0)
        rng, model, traces = np.random.default_rng(0), Network(), []
        twin = copy.deepcopy(model)
        steps = trainer(model, []), td.jit(trainer(twin, traces), dynamic=True)
        for batch, length in [(5, 5), (2, 8), (7, 3)]:
            tokens, labels, losses = rng.integers(0, 11, (batch, length)), rng.integers(0, 3, batch), []
            for step in steps:
                Tensor.manual_seed(batch)
                losses.append(step(Tensor(tokens), Tensor(labels)).item())
            assert losses[1] == pytest.approx(losses[0], rel=1e-5)
        plain, jitted = map(nn.state.get_state_dict, (model, twin))
        for name, tensor in plain.items():
            np.testing.assert_allclose(jitted[name].numpy(), tensor.numpy(), rtol=1e-4, atol=1e-5, err_msg=name)
    assert len(traces) == 1
