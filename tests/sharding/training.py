"""Small models that train the same on one device and on several."""

import numpy as np

import treadle as td
from treadle import Tensor, nn

STEPS, BATCH = 3, 7
OPTIMISERS = {
    "sgd": lambda parameters: nn.optim.SGD(parameters, lr=0.1, momentum=0.9),
    "adam": lambda parameters: nn.optim.AdamW(parameters, lr=0.01, eps=1e-3),
}


class Plain:
    def __init__(self):
        self.up, self.down = nn.Linear(3, 10), nn.Linear(10, 5)

    def __call__(self, tokens):
        return self.down(self.up(tokens / 11).tanh())


class Rich:
    def __init__(self):
        self.embed, self.norm = nn.Embedding(11, 4), nn.BatchNorm(10)
        self.mix, self.up, self.down = nn.Conv1d(3, 3, 3, padding=1), nn.Linear(12, 10), nn.Linear(10, 5)

    def __call__(self, tokens):
        return self.down(self.norm(self.up(self.mix(self.embed(tokens)).flatten(1))).relu().dropout(0.25))


def parameter_axis(style, name, tensor):
    if style == "tensor":
        return {"up.weight": 0, "up.bias": 0, "down.weight": 1, "embed.weight": 0}.get(name)
    return 0 if style == "parameters" and tensor.ndim else None


class Training:
    """`style` is "data", "tensor" or "parameters", for what is split; or None, with one device for `devices`."""

    def __init__(self, model, optimiser, devices, style=None):
        Tensor.manual_seed(0)
        rng, self.model = np.random.default_rng(0), model()
        data = [Tensor(rng.integers(high, size=(STEPS, BATCH, *rest))) for high, rest in ((11, [3]), (5, []))]
        for name, tensor in nn.state.get_state_dict(self.model).items():
            tensor.shard_(devices, parameter_axis(style, name, tensor)) if style else tensor.to_(devices)
        axis = None if style == "tensor" else 1
        self.tokens, self.labels = (each.shard(devices, axis) if style else each.to(devices) for each in data)
        self.optimiser = OPTIMISERS[optimiser](nn.state.get_parameters(self.model))

    @Tensor.train()
    def step(self, tokens, labels):
        self.optimiser.zero_grad()
        loss = self.model(tokens).cross_entropy(labels).backward()
        nn.utils.clip_grad_norm_(self.optimiser.params, 0.5)
        self.optimiser.step()
        return loss

    def run(self, mode):
        """The losses, and then all the state."""
        if mode == "loop":
            losses = td.loop(STEPS, lambda i: self.step(self.tokens[i], self.labels[i])).numpy()
        else:
            step = td.jit(self.step) if mode == "jit" else self.step
            losses = np.array([step(self.tokens[i], self.labels[i]).item() for i in range(STEPS)])
        return {"losses": losses} | {name: tensor.numpy() for name, tensor in self.state().items()}

    def state(self):
        return nn.state.get_state_dict({"model": self.model, "optimiser": self.optimiser})


def assert_trained_alike(actual, expected):
    assert actual.keys() == expected.keys()
    for name in expected:
        np.testing.assert_allclose(actual[name], expected[name], 1e-4, 1e-5, err_msg=name)
