"""A program written for commit e3792bf, which wrote the files in tests/data/e3792bf. They are never written again.

With that commit's `src` and this folder's parent on the path, `write_files()` gives the same kinds of file.
"""

import operator
import pickle
from pathlib import Path

import numpy as np

import treadle as td
import treadle.models
import treadle.onnx
import treadle.viz
from treadle import Tensor, nn

FOLDER = Path(__file__).parents[1] / "data/e3792bf"
STEPS = 3
"""Before the checkpoint, and again after it."""
GRID = np.arange(12, dtype=np.float32).reshape(3, 4)
NAMES = (FOLDER / "names.txt").read_text().split()
"""All that docs/reference.md listed. What a custom kernel works with is given to it, so those names have no module."""
OPTIMISERS = ("Adam", "AdamW", "LAMB", "LARS", "Muon", "SGD")


class Model:
    def __init__(self):
        self.embedding, self.linear, self.norm = nn.Embedding(7, 4), nn.Linear(4, 4, bias=False), nn.BatchNorm(4)
        self.head = nn.Linear(4, 7)
        self.head.weight, self.transposed = self.embedding.weight, self.linear.weight.T

    def __call__(self, tokens):
        return self.head(self.norm(self.linear(self.embedding(tokens))).dropout(0.25) @ self.transposed)

    @td.jit
    def predict(self, tokens):
        return self(tokens)


@td.jit
def double(x):
    return x * 2


def training():
    """A new model and its optimisers, by their names in the checkpoint."""
    model = Model()
    adam = nn.optim.Adam(nn.state.get_parameters([model.embedding, model.head]), lr=0.05)
    sgd = nn.optim.SGD(nn.state.get_parameters([model.linear, model.norm]), lr=0.1, momentum=0.9)
    return {"model": model, "adam": adam, "sgd": sgd}


@Tensor.train()
def train(model, adam, sgd):
    """The tokens of each step, which are random."""
    optimiser, batches = nn.optim.OptimizerGroup(adam, sgd), []
    for _ in range(STEPS):
        batches.append(tokens := Tensor.randint(8, high=7))
        optimiser.zero_grad()
        model(tokens).cross_entropy((tokens + 1) % 7).backward()
        optimiser.step()
    return Tensor.stack(*batches).numpy()


def arrays_of(holder, prefix=""):
    return {name: tensor.numpy() for name, tensor in nn.state.get_state_dict(holder, prefix).items()}


def tensors():
    base = Tensor(GRID, requires_grad=True)
    with td.no_grad():
        untracked = base.reshape(12)
    return {
        "base": base,
        "tied": base,
        "reshaped": base.reshape(2, 6),
        "transposed": base.T,
        "untracked": untracked,
        "slice": base[1:, ::2],
        "frozen": Tensor(GRID, dtype="bfloat16", requires_grad=False),
        "split": Tensor(GRID).shard(("CPU", "CPU:1"), axis=1, sizes=(3, 1)),
        "replicated": Tensor(GRID).shard(("CPU", "CPU:1")),
    }


def layers():
    """Each with the shape of an input."""
    return [
        (nn.Conv2d(2, 2, 3, padding="same"), (1, 2, 3, 3)),
        (nn.ConvTranspose1d(2, 2, 3, stride=2), (1, 2, 3)),
        (nn.GroupNorm(1, 2), (1, 2, 3)),
        (nn.InstanceNorm(2), (1, 2, 3)),
        (nn.LayerNorm(3), (2, 3)),
        (nn.RMSNorm(3), (2, 3)),
    ]


def outputs_of(layers):
    return [layer(Tensor(np.resize(GRID, shape)).sin()).numpy() for layer, shape in layers]


def stepped(optimiser):
    """The parameter after one more step."""
    (weight,) = optimiser.params
    optimiser.zero_grad()
    weight.sin().sum().backward()
    optimiser.step()
    return weight.numpy()


def values():
    """What else a program may keep beside its tensors."""
    kinds = [td.OptOps[name] for name in ("SPLIT", "SWAP", "PADTO", "STAGE", "DEMOTE", "TC")]
    return [
        td.dtypes.bfloat16, td.Opt(td.OptOps.SPLIT, 0, (4, td.AxisType.UPCAST)), *kinds, *td.AxisType,
        td.Variable("n", 1, 9), tensors()["split"].placement,
    ]  # fmt: skip


def named(name):
    return operator.attrgetter(name.removeprefix("treadle."))(treadle)


def functions():
    """The public functions and classes, which `pickle` stores by name, as in a list of layers with `Tensor.relu`."""
    found = {name: named(name) for name in NAMES if name.startswith("treadle.")}
    return {
        name: each for name, each in found.items() if callable(each) and "<" not in getattr(each, "__qualname__", "<")
    }


def write_files():
    Tensor.manual_seed(5)
    holders = training()
    train(**holders)
    model = holders["model"]
    nn.state.save_checkpoint(FOLDER / "checkpoint.safetensors", **holders)
    nn.state.safe_save(nn.state.get_state_dict(model), FOLDER / "weights.safetensors")
    expected = arrays_of(holders, "saved.") | {"random_state": nn.state.random_state().numpy()}
    expected["logits"] = model.predict(Tensor.arange(7)).numpy()
    pickled_training = pickle.dumps(holders)
    expected |= {"batches": train(**holders)} | arrays_of(holders, "resumed.")

    optimisers = [getattr(nn.optim, name)([Tensor(GRID)], lr=0.1) for name in OPTIMISERS]
    for optimiser in optimisers:
        stepped(optimiser)
    kept = {
        "tensors": tensors(),
        "layers": (some_layers := layers()),
        "optimisers": optimisers,
        "jitted": [double, td.jit(Tensor.square)],
        "values": values(),
        "functions": functions(),
        "error": td.ShapeError("a message"),
    }
    (FOLDER / "training.pickle").write_bytes(pickled_training)
    for name, value in kept.items():
        (FOLDER / f"{name}.pickle").write_bytes(pickle.dumps(value))
    expected |= {f"layer{number}": output for number, output in enumerate(outputs_of(some_layers))}
    expected |= {name: stepped(optimiser) for name, optimiser in zip(OPTIMISERS, optimisers)}
    np.savez_compressed(FOLDER / "expected.npz", **expected)
