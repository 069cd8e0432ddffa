"""For inference a weight is packed once, and is never served stale."""

import copy
import gc
import weakref

import numpy as np
import pytest
import torch
from torch_checks import compiled

import treadle as td
from treadle.runtime.packing import _Copies


@pytest.fixture
def packings(monkeypatch):
    made, start = [], _Copies.__init__
    monkeypatch.setattr(
        _Copies, "__init__", lambda self, weights: (made.extend(weights[:1] and [1]), start(self, weights))[1]
    )
    return made


@pytest.fixture(autouse=True)
def _inference():
    with torch.no_grad():
        yield


def _train_once(layer):
    with torch.enable_grad():
        layer(torch.randn(4, 64)).sum().backward()
    torch.optim.Adam(layer.parameters(), lr=0.1, fused=True).step()


WRITES = [
    lambda layer: layer.weight.mul_(2),
    lambda layer: layer.weight.data[3, 5].fill_(9),
    lambda layer: layer.load_state_dict(torch.nn.Linear(64, 128).state_dict()),
    lambda layer: layer.load_state_dict(torch.nn.Linear(64, 128).state_dict(), assign=True),
    lambda layer: setattr(layer.weight, "data", torch.randn(128, 64)),
    lambda layer: torch.add(layer.weight, 1, out=layer.weight.data),
    _train_once,
]


def test_each_write_packs_again_and_nothing_else_does(packings):
    layer, x = torch.nn.Linear(64, 128), torch.randn(32, 64)
    ours = compiled(layer)
    for count, write in enumerate([lambda _: None, *WRITES], 1):
        write(layer)
        for _ in range(2):
            torch.testing.assert_close(ours(x), layer(x), rtol=1e-4, atol=1e-4)
        assert len(packings) == count


def test_a_write_that_one_graph_has_seen_is_seen_by_another():
    layer, x = torch.nn.Linear(64, 128), torch.randn(32, 64)
    graphs = compiled(lambda x: layer(x).relu()), torch.compile(lambda x: layer(x).relu() + 0, backend="treadle")
    for _ in range(2):
        for graph in graphs:
            torch.testing.assert_close(graph(x), layer(x).relu())
        layer.weight.data.neg_()


def test_weights_that_numpy_can_write_are_read_on_each_call():
    layer, x = torch.nn.Linear(64, 128), torch.randn(32, 64)
    ours = compiled(layer)
    ours(x)
    lent = layer.weight.detach().numpy()
    given = np.ones((128, 64), np.float32)
    for array, prepare in (
        (lent, lambda: None),
        (given, lambda: setattr(layer.weight, "data", torch.from_numpy(given))),
    ):
        prepare()
        for _ in range(2):
            array[1, 2] += 5
            torch.testing.assert_close(ours(x), layer(x))


def test_layers_that_share_a_graph_keep_their_packed_weights_until_they_go(packings):
    layers, x = [torch.nn.Linear(64, 128) for _ in range(3)], torch.randn(32, 64)
    apply = compiled(lambda layer, x: layer(x))
    for layer in layers * 2:
        torch.testing.assert_close(apply(layer, x), layer(x))
    assert len(packings) == 3
    gc.collect()
    before, storage = td.counters.live_bytes, weakref.ref(layers[-1].weight.untyped_storage())
    del layers[-1], layer
    gc.collect()
    assert storage() is None and before - td.counters.live_bytes == 128 * 64 * 4


def test_a_model_is_still_ordinary_after_it_has_been_served(tmp_path):
    layer, x = torch.nn.Linear(64, 128), torch.randn(32, 64)
    with torch.inference_mode():
        expected = compiled(layer)(x)
    address, twin = layer.weight.const_data_ptr(), copy.deepcopy(layer)
    torch.save(layer.state_dict(), tmp_path / "layer.pt")
    layer.weight.zero_()
    assert layer.weight.data_ptr() == address
    layer.load_state_dict(torch.load(tmp_path / "layer.pt"))
    torch.testing.assert_close((layer(x), twin(x)), (expected, expected))


def test_a_weight_can_be_offloaded_once_its_pointer_is_taken():
    layer, x = torch.nn.Linear(64, 128), torch.randn(32, 64)
    ours = compiled(layer)
    ours(x)
    layer.weight.data_ptr()
    layer.weight.untyped_storage().resize_(0)
    layer.weight.untyped_storage().resize_(layer.weight.nbytes)
    layer.reset_parameters()
    torch.testing.assert_close(ours(x), layer(x))
