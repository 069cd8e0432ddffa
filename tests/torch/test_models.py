"""Small models of transformers' classes match eager mode, forward and backward."""

import pytest
import torch
import transformers
from torch_checks import assert_matches, compiled

WIDTHS = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 4, "intermediate_size": 48}
IDS = torch.randint(3, 90, (2, 12), generator=torch.Generator().manual_seed(0))
TEXT = {"input_ids": IDS, "attention_mask": (torch.arange(12) < torch.tensor([[12], [7]])).long()}
IMAGES = {"pixel_values": torch.randn(2, 3, 32, 32, generator=torch.Generator().manual_seed(0))}
WHISPER = {
    f"{part}_{name}": size
    for part in ("encoder", "decoder")
    for name, size in {"layers": 1, "attention_heads": 4, "ffn_dim": 48}.items()
}
MODELS = {
    "BertModel": (WIDTHS | {"vocab_size": 99}, TEXT),
    "ViTModel": (WIDTHS | {"image_size": 32, "patch_size": 8}, IMAGES),
    "ConvNextModel": (
        {"num_stages": 2, "hidden_sizes": [8, 16], "depths": [1, 1], "layer_scale_init_value": 1.0},
        IMAGES,
    ),
    "T5ForConditionalGeneration": (
        {"vocab_size": 99, "d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 1, "decoder_start_token_id": 0},
        TEXT | {"labels": IDS, "use_cache": False},
    ),
    "WhisperModel": (
        WHISPER | {"vocab_size": 99, "pad_token_id": 0, "num_mel_bins": 6, "d_model": 32, "max_source_positions": 16},
        {"input_features": IMAGES["pixel_values"][:, 0, :6], "decoder_input_ids": IDS, "use_cache": False},
    ),
    "LlamaForCausalLM": (
        WIDTHS | {"vocab_size": 99, "num_key_value_heads": 2},
        TEXT | {"labels": IDS, "use_cache": False},
    ),
}


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[] if name == "BertModel" else pytest.mark.long) for name in MODELS]
)
def test_values_and_gradients(name):
    (sizes, inputs), kind = MODELS[name], getattr(transformers, name)
    torch.manual_seed(0)
    model = kind(kind.config_class(**sizes, initializer_range=0.2)).eval()
    assert_matches(compiled(model), model, **inputs)
