"""Weights, checkpoints and pickles that were written by commit e3792bf open whole."""

import pickle
import pickletools
import subprocess
import sys

import numpy as np
import pytest
from compatibility import released
from compatibility.released import FOLDER, GRID

import treadle as td
from treadle import Tensor, nn

EXPECTED = dict(np.load(FOLDER / "expected.npz"))


def unpickled(name):
    return pickle.loads((FOLDER / f"{name}.pickle").read_bytes())


def assert_identical(holder, prefix):
    arrays = released.arrays_of(holder, prefix)
    assert arrays.keys() == {name for name in EXPECTED if name.startswith(prefix)}
    for name, array in arrays.items():
        np.testing.assert_array_equal(array, EXPECTED[name], name, strict=True)


def assert_computed(array, name):
    """Another processor may round sums in another order than the one that wrote the files."""
    np.testing.assert_allclose(array, EXPECTED[name], rtol=1e-4, atol=1e-5, err_msg=name)


def assert_resumes(holders):
    assert_identical(holders, "saved.")
    np.testing.assert_array_equal(released.train(**holders), EXPECTED["batches"])
    for name, array in released.arrays_of(holders, "resumed.").items():
        assert_computed(array, name)


def test_weights_load():
    model = released.Model()
    nn.state.load_state_dict(model, nn.state.safe_load(FOLDER / "weights.safetensors"))
    assert_identical(model, "saved.model.")
    assert_computed(model.predict(Tensor.arange(7)).numpy(), "logits")


def test_training_resumes_from_a_checkpoint():
    holders = released.training()
    nn.state.load_checkpoint(FOLDER / "checkpoint.safetensors", **holders)
    assert_resumes(holders)


def test_training_resumes_from_a_pickle():
    holders = unpickled("training")
    assert_computed(holders["model"].predict(Tensor.arange(7)).numpy(), "logits")
    assert holders["model"].norm.running_mean.requires_grad is False
    nn.state.random_state().assign(Tensor(EXPECTED["random_state"]))
    assert_resumes(holders)


@pytest.mark.parametrize("is_old", [True, False])
def test_tensors_keep_their_views_ties_and_placements(is_old):
    loaded, made = (
        unpickled("tensors") if is_old else pickle.loads(pickle.dumps(released.tensors())),
        released.tensors(),
    )
    assert loaded.keys() == made.keys() and loaded["tied"] is loaded["base"]
    for name, tensor in made.items():
        for fact in ("dtype", "device", "placement"):
            assert getattr(loaded[name], fact) == getattr(tensor, fact), name
        assert loaded[name].tolist() == tensor.tolist(), name
    assert loaded["base"].requires_grad is True and loaded["frozen"].requires_grad is False

    (loaded["reshaped"].sum() + 2 * loaded["transposed"].sum() + 4 * loaded["untracked"].sum()).backward()
    assert (loaded["base"].grad.numpy() == 3).all()
    with td.no_grad():
        loaded["base"] += 1
    np.testing.assert_array_equal(loaded["reshaped"].numpy(), GRID.reshape(2, 6) + 1)
    np.testing.assert_array_equal(loaded["transposed"].numpy(), GRID.T + 1)
    np.testing.assert_array_equal(loaded["untracked"].numpy(), GRID.ravel() + 1)
    np.testing.assert_array_equal(loaded["slice"].numpy(), GRID[1:, ::2])


def test_layers_and_optimisers_go_on_as_they_would_have():
    for number, output in enumerate(released.outputs_of(unpickled("layers"))):
        assert_computed(output, f"layer{number}")
    for name, optimiser in zip(released.OPTIMISERS, unpickled("optimisers"), strict=True):
        assert_computed(released.stepped(optimiser), name)


def test_functions_and_values_are_those_of_today():
    double, square = unpickled("jitted")
    assert double is released.double and square(Tensor([3])).item() == 9
    for name, function in unpickled("functions").items():
        # A bound method comes back bound to a copy.
        today = released.named(name)
        assert getattr(function, "__func__", function) is getattr(today, "__func__", today), name
    assert unpickled("values") == released.values()
    assert type(unpickled("error")) is td.ShapeError


def test_a_pickle_loads_before_treadle_is_imported():
    script = "import pickle, sys; print(pickle.load(sys.stdin.buffer)[0].__name__)"
    first_names_a_former_module = b"(ctreadle.tensor.jit\nJit\nt."
    printed = subprocess.check_output([sys.executable, "-c", script], input=first_names_a_former_module)
    assert printed.strip() == b"Jit"


def test_a_new_pickle_holds_ops_by_name():
    arguments = [argument for _, argument, _ in pickletools.genops(pickle.dumps(Tensor(GRID).reshape(2, 6).T))]
    assert "RESHAPE" in arguments and "PERMUTE" in arguments
