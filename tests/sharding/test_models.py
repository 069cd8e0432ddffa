"""A language model whose weights are sharded after loading gives the same tokens."""

import pytest
from fuzz.shardings import group
from tiny_models import assert_logits_close, oracle_logits, random_tokens, save_model

import treadle as td
from treadle import Context, Tensor, models, nn


def shard_by_heads(decoder, devices):
    for name, tensor in nn.state.get_state_dict(decoder).items():
        is_input_split = name.endswith(("o_proj.weight", "down_proj.weight"))
        tensor.shard_(devices, 1 if is_input_split else 0 if name.endswith("_proj.weight") else None)


@pytest.mark.parametrize(("count", "heads"), [(2, (1, 1)), (3, (1, 1, 0))])
@Context(DEV="REF")
def test_a_tensor_parallel_decoder_matches_transformers(count, heads, tmp_path):
    oracle, tokens = save_model(tmp_path), random_tokens(6)
    session = models.load(tmp_path).session
    session.next_logits(tokens[:1])
    shard_by_heads(session.decoder, group("REF", count))
    for length in (5, 6):
        assert_logits_close(session.next_logits(tokens[:length]), oracle_logits(oracle, tokens)[length - 1])
    assert session.scheduler.runner.caches[0].key_pages.placement == (0, heads)


def test_a_layer_makes_two_allreduces_and_moves_nothing_else(tmp_path):
    save_model(tmp_path)
    decoder, devices = models.load_decoder(tmp_path), group("CPU", 2)
    shard_by_heads(decoder, devices)
    Tensor.realize(*nn.state.get_parameters(decoder))
    kinds = [call.kind for call in td.plan(decoder(Tensor([1, 2, 3], devices))).calls]
    assert kinds.count("allreduce") == 2 * len(decoder.layers)
    assert kinds.count("copy") == 2, "the rotary tables"
