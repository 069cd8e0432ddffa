"""Tensors that are read from a file, and reserved zeros."""

import gzip
import io

import numpy as np
import pytest
from tensor.oracle import assert_same, normal

import treadle as td
from treadle import Tensor, nn
from treadle.tensor import storage


def test_values_are_right_before_and_after_the_copy_and_the_file_is_never_written(tmp_path, monkeypatch):
    arrays = {"a": normal(9, 7), "b": normal(5, seed=1), "c": np.arange(3, dtype=np.int8), "empty": normal(0, 2)}
    nn.state.safe_save({name: Tensor(array) for name, array in arrays.items()}, path := tmp_path / "w.safetensors")
    saved, pending = path.read_bytes(), []
    monkeypatch.setattr(storage, "LEAST_DEFERRED_BYTES", 0)
    monkeypatch.setattr(storage, "Background", pending.append)
    tensors = nn.state.safe_load(path, non_blocking=True)
    tensors["b"] += 1
    arrays["b"] += 1
    for name, array in arrays.items():
        assert_same(tensors[name] * 2, array * 2)
    pending.pop()()
    assert path.read_bytes() == saved
    path.write_bytes(bytes(len(saved)))
    for name, array in arrays.items():
        assert_same(tensors[name], array)


@pytest.mark.parametrize("non_blocking", [False, True])
def test_a_file_is_read_at_any_offset(tmp_path, monkeypatch, non_blocking):
    values = normal(3, 5)
    (path := tmp_path / "raw").write_bytes(b"abc" + values.tobytes())
    monkeypatch.setattr(storage, "LEAST_DEFERRED_BYTES", 0)
    with path.open("rb") as file:
        tensors = td.from_file(file, {"text": (1, "uint8", [2]), "w": (3, td.dtypes.float32, (3, 5))}, non_blocking)
    assert bytes(tensors["text"].tolist()) == b"bc"
    assert_same(tensors["w"] * 2, values * 2)


@pytest.mark.parametrize(
    ("content", "entry", "error", "reason"),
    [
        (bytes(8), (4, "int32", [2]), td.FileFormatError, "w in .*raw needs bytes 4 to 12, but the file has 8"),
        (bytes(8), (-4, "int32", [1]), td.FileFormatError, "needs bytes -4 to 0"),
        (bytes(8), (0.5, "int32", [1]), td.DTypeError, "needs an integer"),
        (bytes(8), (0, "int32", [-1]), td.ShapeError, "sizes of 0 or more"),
        (b"", (0, "int32", [1]), td.FileFormatError, "raw is empty"),
    ],
)
def test_a_layout_that_does_not_fit_is_refused(tmp_path, content, entry, error, reason):
    (path := tmp_path / "raw").write_bytes(content)
    with path.open("rb") as file, pytest.raises(error, match=reason):
        td.from_file(file, {"w": entry})


def test_only_an_open_plain_file_is_read(tmp_path):
    (path := tmp_path / "raw.gz").write_bytes(gzip.compress(bytes(8)))
    with gzip.open(path) as compressed:
        for file in (path, compressed, io.BytesIO(bytes(8))):
            with pytest.raises(td.ArgumentError, match="needs an open file"):
                td.from_file(file, {"w": (0, "int32", [2])})


def test_reserved_zeros_are_written_like_any_tensor():
    cache, expected = td.reserve(40, 3), np.zeros((40, 3), np.float32)
    cache[7:9] = expected[7:9] = normal(2, 3)
    assert_same(cache, expected)
    assert_same(td.reserve(0, 2, dtype="int8"), np.zeros((0, 2), np.int8))
    with pytest.raises(MemoryError, match="cannot allocate"):
        td.reserve(2**62)
