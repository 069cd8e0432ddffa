"""Weights that serve from their file until they have been copied."""

import numpy as np
from tensor.oracle import assert_same, normal

from treadle import Tensor, nn
from treadle.models import mapping


def test_values_are_right_before_and_after_the_copy_and_the_file_is_never_written(tmp_path, monkeypatch):
    arrays = {"a": normal(9, 7), "b": normal(5, seed=1), "c": np.arange(3, dtype=np.int8), "empty": normal(0, 2)}
    nn.state.safe_save({name: Tensor(array) for name, array in arrays.items()}, path := tmp_path / "w.safetensors")
    saved, pending = path.read_bytes(), []
    monkeypatch.setattr(mapping, "FEWEST_BYTES", 0)
    monkeypatch.setattr(mapping, "Background", pending.append)
    tensors = mapping.load_mapped(path)
    tensors["b"] += 1
    arrays["b"] += 1
    for name, array in arrays.items():
        assert_same(tensors[name] * 2, array * 2)
    pending.pop()()
    assert path.read_bytes() == saved
    path.write_bytes(bytes(len(saved)))
    for name, array in arrays.items():
        assert_same(tensors[name], array)
