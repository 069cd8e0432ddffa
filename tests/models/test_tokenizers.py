"""The files beside `tokenizer.json` change the tokens as they do in transformers."""

import json

import pytest
import tokenizers
import transformers
from tiny_models import TEMPLATE, edit_json, save_tokenizer
from tokenizers import decoders, normalizers

import treadle as td
from treadle import models
from treadle.models.checkpoint import Checkpoint

TEXTS = ["a b", " a", "<s>a b</s>b", "a</s> b <turn> a", "a <tool> b<tool>", "a<|endoftext|>b"]


def assert_matches(folder):
    ours, oracle = models.Tokenizer(Checkpoint(folder)), transformers.AutoTokenizer.from_pretrained(folder)
    assert ours.end_token == oracle.eos_token_id
    for text in TEXTS:
        assert ours.encode(text) == (tokens := oracle(text)["input_ids"]), text
        assert ours.decode(tokens) == oracle.decode(tokens, skip_special_tokens=True), text
        messages = [{"role": "user", "content": text}]
        expected = oracle.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        assert ours.encode_chat(messages) == expected, text


def save_sentencepiece_tokenizer(folder, model_type, normalized=False, **config):
    """In the form of Llama 2's, whose normaliser puts a space before every stretch of text."""
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "b", "▁a", "▁b"]
    vocabulary = {piece: id for id, piece in enumerate(pieces)}
    core = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [("▁", "a"), ("▁", "b")], byte_fallback=True))
    core.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
    core.decoder = decoders.Sequence(steps)
    core.add_special_tokens([tokenizers.AddedToken(piece, normalized=normalized) for piece in pieces[:3]])
    core.save(str(folder / "tokenizer.json"))
    (folder / "config.json").write_text(json.dumps({"model_type": model_type}))
    config = {"tokenizer_class": "LlamaTokenizer", "chat_template": TEMPLATE} | config
    (folder / "tokenizer_config.json").write_text(json.dumps(config))


@pytest.mark.parametrize("model_type", ["llama", "mistral"])
@pytest.mark.parametrize(
    "config",
    [
        {},
        {"legacy": False},
        {"legacy": True},
        {"legacy": False, "normalized": True},
        {"legacy": False, "tokenizer_class": "LlamaTokenizerFast"},
        {"legacy": False, "tokenizer_class": "PreTrainedTokenizerFast"},
        {"add_prefix_space": False},
    ],
    ids=str,
)
def test_llama_tokenizer_puts_spaces_where_its_config_says(tmp_path, model_type, config):
    save_sentencepiece_tokenizer(tmp_path, model_type, **config)
    assert_matches(tmp_path)


@pytest.mark.parametrize(
    "changes",
    [
        {"added_tokens_decoder": {"259": {"content": "<tool>", "special": False}}},
        {"added_tokens_decoder": {"260": {"content": "a b"}, "259": {"content": "<tool>", "special": True}}},
        {"added_tokens_decoder": {"258": {"content": "<turn>", "lstrip": True, "rstrip": True, "special": True}}},
        {"eos_token": "<tool>"},
        {"pad_token": {"__type": "AddedToken", "content": "<tool>", "lstrip": True}},
        {"additional_special_tokens": ["<tool>"]},
        {"extra_special_tokens": {"tool_token": "<tool>"}, "chat_template": "a{{ tool_token }}"},
        {"split_special_tokens": True},
        {"tokenizer_class": "LlamaTokenizerFast", "legacy": False},
        {"tokenizer_class": "GPT2Tokenizer", "add_prefix_space": True},
    ],
    ids=str,
)
def test_tokenizer_config_is_honoured(tmp_path, changes):
    save_tokenizer(tmp_path)
    (tmp_path / "chat_template.jinja").unlink()
    (tmp_path / "config.json").write_text('{"model_type": "llama"}')
    edit_json(tmp_path / "tokenizer_config.json", **{"chat_template": TEMPLATE} | changes)
    assert_matches(tmp_path)


@pytest.mark.parametrize("changes", [{}, {"added_tokens_decoder": {}}], ids=str)
@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("special_tokens_map.json", {"eos_token": "<turn>", "bos_token": {"content": "<tool>", "rstrip": True}}),
        ("added_tokens.json", {"<tool>": 259}),
    ],
)
def test_older_files_win_unless_the_config_lists_the_added_tokens(tmp_path, name, content, changes):
    save_tokenizer(tmp_path)
    edit_json(tmp_path / "tokenizer_config.json", **changes)
    (tmp_path / name).write_text(json.dumps(content))
    assert_matches(tmp_path)


@pytest.mark.parametrize("added", [["<tool>"], {"x": {"content": "<tool>"}}, {"259": {"content": 3}}], ids=str)
def test_malformed_added_tokens_are_refused(tmp_path, added):
    save_tokenizer(tmp_path)
    edit_json(tmp_path / "tokenizer_config.json", added_tokens_decoder=added)
    with pytest.raises(td.FileFormatError, match="malformed token"):
        models.Tokenizer(Checkpoint(tmp_path))


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252"])
def test_chat_template_that_is_not_utf_8_is_refused(tmp_path, encoding):
    save_tokenizer(tmp_path)
    (tmp_path / "chat_template.jinja").write_text("é" + TEMPLATE, encoding)
    with pytest.raises(td.FileFormatError, match=r"chat_template\.jinja is not UTF-8"):
        models.Tokenizer(Checkpoint(tmp_path))


@pytest.mark.parametrize("config", [None, {"legacy": False}, {"tokenizer_class": "PreTrainedTokenizerFast"}], ids=str)
def test_escaped_special_tokens_are_encoded_as_characters(tmp_path, config):
    if config is None:
        save_tokenizer(tmp_path)
    else:
        save_sentencepiece_tokenizer(tmp_path, "llama", **config)
    ours, oracle = models.Tokenizer(Checkpoint(tmp_path)), transformers.AutoTokenizer.from_pretrained(tmp_path)
    for text in TEXTS:
        assert ours.encode(ours.escape(text)) == oracle(text, split_special_tokens=True)["input_ids"], text


def test_a_long_text_that_fits_the_context_is_encoded_whole(tmp_path):
    save_tokenizer(tmp_path)
    ours, text = models.Tokenizer(Checkpoint(tmp_path)), "<turn>" * 6000
    assert ours.encode(text, context=6001) == [256] + [258] * 6000
    with pytest.raises(models.PromptTooLongError, match="more than the context of 1000"):
        ours.encode(text, context=1000)
