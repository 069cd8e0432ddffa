"""Exports the sentence encoder MiniLM, and its vocabulary, into the current folder. embed.c says how to use them."""

import json
from pathlib import Path

from huggingface_hub import hf_hub_download

import treadle as td
from treadle import Tensor

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
model = td.onnx.load(hf_hub_download(REPOSITORY, "onnx/model.onnx"), device="CPU")


def embed(tokens: Tensor) -> Tensor:
    ids = tokens[None]
    outputs = model({"input_ids": ids, "attention_mask": ids.ones_like(), "token_type_ids": ids.zeros_like()})
    mean = outputs["last_hidden_state"][0].mean(0)
    return mean / mean.norm()


td.export(embed, Tensor.empty(64, dtype="int64"), path="minilm.so", dynamic=True)

numbers = json.loads(Path(hf_hub_download(REPOSITORY, "tokenizer.json")).read_bytes())["model"]["vocab"]
Path("vocabulary.txt").write_text("\n".join(sorted(numbers, key=numbers.get)), encoding="utf-8")
