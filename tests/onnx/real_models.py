"""Real models give what ONNX Runtime gives, to 1e-3. `make onnx-models` runs this, which downloads about 1.4 GB."""

import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
import transformers
from huggingface_hub import hf_hub_download
from onnx_models import normal, oracle, traces_of

import treadle as td

sys.path.append(str(Path(__file__).parents[2]))  # The benchmarks are not installed with the package.
from benchmarks.quantised_onnx import file_of


def checked(source, sensitive=None):
    """The model, and a function that gives ONNX Runtime's outputs for a feed, once ours have agreed with them.

    The output named `sensitive` is held to 2% of its peak.
    """
    model, expected = td.onnx.load(source), oracle(source)

    def run(feed):
        before, ours, theirs = td.counters.compiled, model(feed), expected(feed)
        assert {name: each.shape for name, each in ours.items()} == {name: each.shape for name, each in theirs.items()}
        errors = {name: np.abs(ours[name].numpy() - array).max(initial=0) for name, array in theirs.items()}
        if sensitive:
            assert errors.pop(sensitive) < 0.02 * np.abs(theirs[sensitive]).max()
        error = max(errors.values())
        shape, compiled = next(iter(theirs.values())).shape, td.counters.compiled - before
        print(f"\n{shape}: {traces_of(model)} traces, {compiled} kernels compiled, error {error:.1e}", end="")
        assert error < 1e-3
        return theirs

    return model, run


def assert_agrees(source, feeds, traces, sensitive=None):
    model, run = checked(source, sensitive)
    for feed in feeds:
        run(feed)
    assert traces_of(model) == traces


def tokens(batch, length):
    generator = np.random.default_rng(length)
    mask = np.arange(length) < generator.integers(1, length + 1, (batch, 1))
    ids, kinds = (generator.integers(0, count, (batch, length)) for count in (30522, 2))
    return {"input_ids": ids, "attention_mask": mask.astype(np.int64), "token_type_ids": kinds}


def test_minilm():
    """A batch of 1 and a length of 1 have traces of their own."""
    path = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    sizes = [(1, 1), (1, 7), (3, 33), (1, 128), (1, 45), (8, 128), (2, 512)]
    assert_agrees(path, [tokens(*each) for each in sizes], traces=3)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("form", ["4-bit", "optimised"])
def test_minilm_after_onnx_runtimes_tools(form):
    assert_agrees(file_of(form), [tokens(*each) for each in [(1, 7), (3, 33), (1, 128), (8, 128)]], traces=2)


def assert_agrees_between_quantisers(source, feed):
    """Holds each float that is quantised, and each output, to 1e-3 of its peak.

    A difference in the last bit can pick another code, and that changes more codes in each later layer. So the model is
    cut before each quantiser, and goes on from ONNX Runtime's floats. An LSTM quantises inside its loop, where no cut
    reaches. It is held to two steps of its state's codes, and the model is cut after it too.
    """
    nodes, ports = source.graph.node, source.graph
    states = [node.output[0] for node in nodes if node.op_type == "DynamicQuantizeLSTM"]
    cuts = {*states, *(node.input[0] for node in nodes if node.op_type.startswith(("Quantize", "DynamicQuantize")))}
    ports.output.extend(onnx.ValueInfoProto(name=name) for name in sorted(cuts - feed.keys()))
    theirs = oracle(source)(feed)
    given = {f"given {name}": theirs[name] for name in cuts & theirs.keys()}
    for node in nodes:
        node.input[:] = [f"given {name}" if f"given {name}" in given else name for name in node.input]
    del ports.input[:]
    for name, array in (feed | given).items():
        code = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
        ports.input.append(onnx.helper.make_tensor_value_info(name, code, array.shape))
    ours = td.onnx.load(source)(feed | given)
    errors = {name: np.abs(ours[name].numpy() - array).max() / np.abs(array).max() for name, array in theirs.items()}
    state_error = max((errors.pop(name) for name in states), default=0)
    print(f"\n{len(errors)} tensors: error {max(errors.values()):.1e}, and {state_error:.1e} in LSTMs", end="")
    assert max(errors.values()) < 1e-3
    assert state_error < 2 * 2 / 255


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("form", ["dynamic-int8", "qdq-int8"])
def test_minilm_in_int8(form):
    assert_agrees_between_quantisers(onnx.load(file_of(form)), tokens(3, 33))


def test_a_piper_voice():
    def sentence(length):
        ids = np.zeros((1, 2 * length + 3), np.int64)
        ids[0, ::2] = [1, *np.random.default_rng(length).integers(14, 39, length), 2]
        # The first and the last scale are those of the noise.
        return {"input": ids, "input_lengths": np.array([ids.shape[1]]), "scales": np.float32([0, 1, 0])}

    path = hf_hub_download("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx")
    assert_agrees(path, map(sentence, (20, 31, 25)), traces=1)


def phonemes(length):
    ids = np.array([[0, *np.random.default_rng(length).integers(50, 69, length), 0]])
    return {"input_ids": ids, "style": 0.1 * normal(1, 256), "speed": np.ones(1, np.float32)}


def without_phase_jumps(path):
    """Gives the vocoder `magnitude * sin(phase)` for a phase, which jumps by 2π where rounding changes a sign."""
    source = onnx.load(path)
    nodes = source.graph.node
    phase, magnitude = (f"/decoder/decoder/generator/{node}_output_0" for node in ("Where_1", "Sqrt"))
    (place,) = (place for place, node in enumerate(nodes) if phase in node.output)
    nodes[place].output[0] = "phase"
    nodes.insert(place + 1, onnx.helper.make_node("Sin", ["phase"], ["sine"]))
    nodes.insert(place + 2, onnx.helper.make_node("Mul", [magnitude, "sine"], [phase]))
    return source


def test_kokoro():
    """The waveform comes from the sine of thousands of radians, so ONNX Runtime's own optimiser changes its third
    digit. The features that the vocoder starts from are compared too.
    """
    source = without_phase_jumps(hf_hub_download("onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model.onnx"))
    source.graph.output.add(name="/decoder/decoder/decode.3/upsample/Resize_output_0")
    assert_agrees(source, map(phonemes, (12, 9, 14)), traces=1, sensitive="waveform")


def test_kokoro_in_int8():
    """Uncut, other codes may round a phoneme's duration the other way."""
    path = hf_hub_download("onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model_quantized.onnx")
    assert_agrees_between_quantisers(without_phase_jumps(path), phonemes(9))
    model, expected = td.onnx.load(path), oracle(path)
    for feed in map(phonemes, (9, 12)):
        waveform = model(feed)["waveform"].numpy()
        assert np.isfinite(waveform).all()
        assert waveform.size == pytest.approx(expected(feed)["waveform"].size, rel=0.1)
    assert traces_of(model) == 1


def test_whisper_decodes_with_a_growing_past():
    """The first step takes one branch, and all later ones the other."""
    encoder, decoder = (
        hf_hub_download("Xenova/whisper-tiny", f"onnx/{name}.onnx")
        for name in ("encoder_model", "decoder_model_merged")
    )
    states = oracle(encoder)({"input_features": normal(1, 80, 3000)})["last_hidden_state"]
    model, run = checked(decoder)
    past = {name: np.zeros((1, 6, 0, 64), np.float32) for name in model.inputs if name.startswith("past")}
    ids = np.array([[50258, 50259, 50359, 50363]])
    for step in range(20):
        feed = {"input_ids": ids, "encoder_hidden_states": states, "use_cache_branch": np.array([step > 0])}
        outputs = run(feed | past)
        # Only the first step gives the encoder's keys and values.
        renewed = [name for name in past if step == 0 or ".decoder." in name]
        past |= {name: outputs[name.replace("past_key_values", "present")] for name in renewed}
        ids = np.array([[1000 + step]])
    assert traces_of(model) == 2


class FirstOutput(torch.nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x):
        return self.inner(x)[0]


def resnet18():
    """With random weights, and batch norms whose statistics are not the initial ones."""
    config = transformers.ResNetConfig(
        depths=[2] * 4, hidden_sizes=[64, 128, 256, 512], layer_type="basic", num_labels=1000
    )
    torch.manual_seed(0)
    network = transformers.ResNetForImageClassification(config).train()
    network(torch.randn(4, 3, 64, 64))
    return network


NETWORKS = {
    "resnet18": (resnet18, (3, 224, 224)),
    "vit": (
        lambda: transformers.ViTForImageClassification.from_pretrained("google/vit-base-patch16-224"),
        (3, 224, 224),
    ),
    "whisper": (lambda: transformers.WhisperModel.from_pretrained("openai/whisper-tiny").encoder, (80, 3000)),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("exporter", ["torchscript", "dynamo"])
@pytest.mark.parametrize("name", NETWORKS)
def test_exported_from_pytorch(name, exporter, tmp_path):
    (make, shape), path = NETWORKS[name], tmp_path / f"{name}-{exporter}.onnx"
    if exporter == "dynamo":
        options = {"dynamo": True, "dynamic_shapes": ({0: "batch"},)}
    else:  # This opset has neither LayerNormalization nor Gelu, so they come as plain operators.
        options = {"dynamo": False, "dynamic_axes": {"x": {0: "batch"}}, "opset_version": 14}
    torch.onnx.export(
        FirstOutput(make()).eval(), (torch.zeros(2, *shape),), path, input_names=["x"], verbose=False, **options
    )
    assert_agrees(path, [{"x": normal(batch, *shape)} for batch in (1, 3, 2)], traces=2)
