"""Finding, loading and saving a model's tensors."""

import collections
import dataclasses
import errno
import os
from types import SimpleNamespace

import numpy as np
import pytest
import safetensors.numpy
import safetensors.torch
import torch

import treadle as td
from treadle import Tensor
from treadle.ir.dtype import ALL_DTYPES
from treadle.nn import replacing
from treadle.nn.state import get_parameters, get_state_dict, load_state_dict, safe_load, safe_save


def test_tensors_are_found_in_any_holder():
    slotted = dataclasses.make_dataclass("Slotted", ["scale"], slots=True)(Tensor(1))
    pair = collections.namedtuple("Pair", "left right")(Tensor(2), None)
    model = SimpleNamespace(parts=[slotted, {"pair": pair}], tied=pair.left, library=np, name="model")
    model.itself = model
    assert list(get_state_dict(model)) == ["parts.0.scale", "parts.1.pair.left", "tied"]
    assert [parameter.item() for parameter in get_parameters(model)] == [1, 2]


def test_failed_load_names_every_fault_and_changes_nothing():
    model = {name: Tensor([1.0]) for name in "abcde"}
    with pytest.raises(td.ArgumentError) as caught:
        load_state_dict(model, {"a": Tensor([2.0]), "b": Tensor([2.0, 3.0]), "c": Tensor(2.0), "x": Tensor(0)})
    assert str(caught.value).endswith(
        "missing: d, e; unexpected: x; wrong shape: b (expected (1,), got (2,)), c (expected (1,), got ())."
    )
    assert [tensor.tolist() for tensor in model.values()] == [[1.0]] * 5


def test_load_takes_values_and_dtypes_and_a_jitted_function_sees_them():
    model = {"a": Tensor([1.0]), "b": Tensor([2.0])}
    difference = td.jit(lambda: model["a"] - model["b"])
    assert difference().item() == -1
    load_state_dict(model, {"a": model["b"], "b": model["a"]})
    assert difference().item() == 1
    load_state_dict(model, {"a": Tensor([5.0], dtype="bfloat16"), "x": Tensor(0)}, strict=False)
    assert (difference().item(), model["a"].dtype) == (4, td.dtypes.bfloat16)


def test_every_dtype_and_shape_survives_a_file(tmp_path):
    values = np.random.default_rng(0).uniform(0, 100, (3, 5))
    arrays = {dtype.name: values.astype(dtype.numpy) for dtype in ALL_DTYPES}
    arrays |= {"scalar": np.array(2.5), "empty": np.zeros((0, 3)), "transposed": values.T}
    path = tmp_path / "all.safetensors"
    safe_save({name: Tensor(array) for name, array in arrays.items()} | {"transposed": Tensor(values).T}, path)
    theirs, ours = safetensors.torch.load(path.read_bytes()), safe_load(path)
    path.write_bytes(b"")
    for name, array in arrays.items():
        assert theirs[name].tolist() == array.tolist()
        np.testing.assert_array_equal(ours[name].numpy(), array, strict=True)


def test_failed_save_keeps_the_old_file(tmp_path, monkeypatch):
    def fill_the_disk(_, path, __):
        path.write_bytes(b"half")
        raise OSError(errno.ENOSPC, "no space left")

    path = tmp_path / "model.safetensors"
    safe_save({"a": Tensor([1.0])}, path)
    monkeypatch.setattr(safetensors.numpy, "save_file", fill_the_disk)
    with pytest.raises(OSError, match=r"no space.*model\.safetensors"):
        safe_save({"a": Tensor([2.0])}, path)
    assert (safe_load(path)["a"].tolist(), os.listdir(tmp_path)) == ([1.0], [path.name])


@pytest.mark.parametrize(("module", "step"), [(replacing, "lock_file"), (os, "fsync")])
def test_a_save_leaves_one_that_is_under_way_alone(tmp_path, monkeypatch, module, step):
    def save_another_first(*arguments, **options):
        monkeypatch.undo()
        safe_save({"b": Tensor([2.0])}, tmp_path / "inner")
        getattr(module, step)(*arguments, **options)

    monkeypatch.setattr(module, step, save_another_first)
    safe_save({"a": Tensor([1.0])}, tmp_path / "outer")
    assert {path.name: list(safe_load(path)) for path in tmp_path.iterdir()} == {"outer": ["a"], "inner": ["b"]}


def test_without_locks_only_old_leftovers_are_removed(tmp_path, monkeypatch):
    def refuse(*_, **__):
        raise OSError(errno.ENOLCK, "no locks")

    monkeypatch.setattr(replacing, "lock_file", refuse)
    for name in (".saving-0ld_0ld_", ".saving-n3w_n3w_", ".saving-notes"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "model").write_bytes(b"half")
        if "n3w" not in name:
            os.utime(tmp_path / name, (0, 0))
    safe_save({"a": Tensor([1.0])}, tmp_path / "model")
    assert sorted(os.listdir(tmp_path)) == [".saving-n3w_n3w_", ".saving-notes", "model"]


def test_a_folder_that_refuses_writes_is_tried_once(tmp_path, monkeypatch):
    tried = []

    def refuse(name, *_):
        assert not tried, "Windows gives this error for a name that is taken too, but no other name would do better"
        tried.append(name)
        raise PermissionError(errno.EACCES, "access denied")

    monkeypatch.setattr(os, "mkdir", refuse)
    with pytest.raises(PermissionError, match=r"access denied.*model"), replacing.replacing(tmp_path / "model"):
        pass
    assert len(tried) == 1


def test_a_save_replaces_only_a_regular_file(tmp_path):
    os.mkfifo(path := tmp_path / "pipe")
    with pytest.raises(OSError, match="pipe: it is not a regular file"):
        safe_save({"a": Tensor([1.0])}, path)
    assert path.is_fifo()


def test_damaged_or_foreign_file_is_refused(tmp_path):
    path = tmp_path / "model.safetensors"
    safetensors.torch.save_file({"small": torch.ones(4).to(torch.float8_e4m3fn)}, path)
    with pytest.raises(td.FileFormatError, match="unsupported dtype F8_E4M3"):
        safe_load(path)
    os.truncate(path, path.stat().st_size - 1)
    with pytest.raises(td.FileFormatError, match="truncated"):
        safe_load(path)


def test_pytorch_weights_are_named_in_the_error_and_copied_once_converted():
    theirs = {"plain": torch.ones(2, 3), "turned": torch.ones(3, 2).T}
    model = {name: Tensor.zeros(2, 3) for name in theirs}
    with pytest.raises(td.ArgumentError, match=r"got torch\.Tensor under 'plain'.*from_dlpack"):
        load_state_dict(model, theirs)
    load_state_dict(model, {name: td.from_dlpack(value) for name, value in theirs.items()})
    for name, value in theirs.items():
        value.zero_()
        assert (model[name].numpy() == 1).all()


@pytest.mark.parametrize("names", ["w", "wv", "v"])
@pytest.mark.parametrize("data", [[[1.0, 2.0]], [1.0, 2.0]])
def test_loading_keeps_a_tie_through_a_view(names, data):
    weight = Tensor(data) if len(data) == 1 else Tensor(data).reshape(1, 2)
    model, new = {"w": weight, "v": weight.T}, {"w": Tensor([[3.0, 4.0]]), "v": Tensor([[3.0], [4.0]])}
    load_state_dict(model, {name: new[name] for name in names}, strict="w" in names)
    weight += 1
    assert model["v"].tolist() == [[4], [5]]


@pytest.mark.parametrize("base", [list, dict])
def test_a_list_or_dict_may_have_attributes_too(base):
    first, scale = Tensor(1.0), Tensor(2.0)
    model = type("Model", (base,), {})([first] if base is list else {"0": first})
    model.scale = scale
    assert {name: tensor.item() for name, tensor in get_state_dict(model).items()} == {"0": 1, "scale": 2}


def test_tensors_with_one_name_are_all_parameters_and_cannot_be_saved():
    model = {"a.b": Tensor(1.0), "a": {"b": Tensor(2.0)}}
    assert [parameter.item() for parameter in get_parameters(model)] == [1, 2]
    with pytest.raises(td.ArgumentError, match=r"two different tensors.*'a\.b'"):
        get_state_dict(model)
