"""Tokenizers that are built from a GGUF file's vocabulary. `make test-llama-cpp` compares more of them."""

import random

import pytest
import transformers
from gguf_models import BYTE_VOCABULARY, converted, tiny_model, write
from gguf_vocabularies import ADDED, TEXTS, byte_level_vocabulary, sentencepiece_vocabulary

from treadle import models
from treadle.models.gguf_pretokenizers import PRETOKENIZERS
from treadle.models.gguf_tokenizer import Vocabulary

WORDS = ["".join(random.Random(seed).choices("ab c", k=30)) for seed in range(40)]
PLAIN_TEXTS = [text for text in TEXTS if "<s>" not in text]


def built(metadata, **changes):
    return Vocabulary("model.gguf", metadata | {f"tokenizer.ggml.{key}": changes[key] for key in changes}).tokenizer()


@pytest.fixture(scope="module")
def byte_level():
    return byte_level_vocabulary(TEXTS, 400)


@pytest.mark.parametrize(("name", "oracle"), [("gpt-2", "GPT2Tokenizer"), ("qwen2", "Qwen2Tokenizer")])
def test_byte_level_tokens_are_those_of_transformers(byte_level, name, oracle):
    ids = {token: id for id, token in enumerate(byte_level["tokenizer.ggml.tokens"])}
    merges = [tuple(merge.split(" ")) for merge in byte_level["tokenizer.ggml.merges"]]
    ours, theirs = built(byte_level, pre=name), getattr(transformers, oracle)(vocab=ids, merges=merges)
    assert [ours.encode(text).ids for text in PLAIN_TEXTS] == theirs(PLAIN_TEXTS)["input_ids"]


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("default", "I|'|VE| |123|4| aBc|.|\n| b"),
        ("smollm", "I|'|VE| |1|2|3|4| aBc|.|\n| b"),
        ("llama-bpe", "I|'VE| |123|4| aBc|.\n| b"),
        ("tekken", "I|'VE| |1|2|3|4| a|Bc|.\n| b"),
        ("gpt-4o", "I'VE| |123|4| a|Bc|.\n| b"),
    ],
)
def test_text_is_cut_into_words_by_the_named_rules(byte_level, name, words):
    text = words.replace("|", "")
    cuts = built(byte_level, pre=name).pre_tokenizer.pre_tokenize_str(text)
    assert [text[start:end] for _, (start, end) in cuts] == words.split("|")


def test_any_text_comes_back_as_it_was(byte_level):
    sentencepiece = built(sentencepiece_vocabulary(WORDS, 60))
    for tokenizer in [sentencepiece, *(built(byte_level, pre=name) for name in PRETOKENIZERS)]:
        assert [tokenizer.decode(tokenizer.encode(text).ids) for text in PLAIN_TEXTS] == PLAIN_TEXTS


def joined_by_score(text, scores):
    """SentencePiece's algorithm, as it is defined."""
    pieces = list(text.replace(" ", "▁"))
    while places := [at for at in range(len(pieces) - 1) if pieces[at] + pieces[at + 1] in scores]:
        best = max(places, key=lambda at: scores[pieces[at] + pieces[at + 1]])
        pieces[best : best + 2] = [pieces[best] + pieces[best + 1]]
    as_bytes = {piece: [f"<0x{byte:02X}>" for byte in piece.encode()] for piece in pieces if piece not in scores}
    return [token for piece in pieces for token in as_bytes.get(piece, [piece])]


@pytest.mark.parametrize("prefix", [" ", ""])
def test_sentencepiece_joins_the_best_pair_first_and_falls_back_on_bytes(prefix):
    metadata = sentencepiece_vocabulary(WORDS, 60)
    scores = dict(zip(metadata["tokenizer.ggml.tokens"], metadata["tokenizer.ggml.scores"]))
    tokenizer = built(metadata, add_space_prefix=bool(prefix))
    for text in [*WORDS, *PLAIN_TEXTS, "a" + " " * 21 + "b"]:
        assert tokenizer.encode(text).tokens == ["<s>", *joined_by_score(prefix + text, scores)]


def test_added_tokens_are_matched_whole_and_only_control_tokens_are_hidden(byte_level):
    vocabulary = Vocabulary("model.gguf", byte_level)
    tokenizer = vocabulary.tokenizer()
    encoded = tokenizer.encode("a<tool>b<|im_end|>")
    assert encoded.tokens == ["a", "<tool>", "b", "<|im_end|>"]
    assert tokenizer.decode(encoded.ids) == "a<tool>b"
    assert set(map(tokenizer.id_to_token, vocabulary.stop_tokens)) == ADDED.keys() - {"<s>", "<tool>"}
    assert built(BYTE_VOCABULARY).decode([64, 265, 65]) == "ab"


@pytest.mark.parametrize(
    ("changes", "tokens"),
    [
        ({"pre": "qwen2"}, ["a"]),
        ({"pre": "llama-bpe"}, ["<s>", "a"]),
        ({"pre": "llama-bpe", "add_bos_token": False, "add_eos_token": True}, ["a", "</s>"]),
    ],
)
def test_the_file_or_else_the_pretokenizer_says_what_surrounds_a_text(byte_level, changes, tokens):
    assert built(byte_level, **changes).encode("a").tokens == tokens


def test_a_conversation_starts_with_one_bos_whether_or_not_its_template_has_it(tmp_path):
    tokenizer = models.load(write(tmp_path / "model.gguf", *converted(tiny_model(tmp_path, "llama3")))).tokenizer
    for opening in ("{{ bos_token }}", ""):
        tokenizer.chat_template = opening + "{{ messages[0].content }}"
        assert tokenizer.encode_chat([{"role": "user", "content": "a"}]) == [256, 64]
