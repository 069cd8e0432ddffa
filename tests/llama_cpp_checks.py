"""GGUF files in Treadle and in llama.cpp, which `make test` does not install. `make test-llama-cpp` runs this."""

import random
from pathlib import Path

import llama_cpp
import numpy as np
import pytest
from gguf_models import CASES, converted, is_matrix, tiny_model, write
from gguf_vocabularies import TEXTS, byte_level_vocabulary, sentencepiece_vocabulary
from tiny_models import CONTEXT, assert_logits_close, random_tokens

from benchmarks.gguf_file import gguf_file, quantise
from benchmarks.language import model_folder
from benchmarks.work import CORES
from treadle import Tensor, models, nn
from treadle.models.gguf_pretokenizers import PRETOKENIZERS

PROSE = (Path(__file__).parents[1] / "docs" / "models.md").read_text("utf-8")
K_QUANTS = ["Q4_K_M", "Q5_K_M", "Q6_K"]
FLOAT_CACHE = {"type_k": llama_cpp.GGML_TYPE_F32, "type_v": llama_cpp.GGML_TYPE_F32}


def their_logits(path, tokens, context, **options):
    model = llama_cpp.Llama(str(path), n_ctx=context, n_threads_batch=CORES, logits_all=True, verbose=False, **options)
    model.eval(tokens)
    return model.scores[: len(tokens)].copy()


def perplexity(logits, tokens):
    logits = logits[:-1].astype(np.float64)
    return np.exp(np.mean(np.logaddexp.reduce(logits, 1) - logits[np.arange(len(logits)), tokens[1:]]))


def varied_texts():
    generator = random.Random(0)
    pieces = [*TEXTS, *" \n\t.,'-/_$0123456789", "  ", " " * 17, "\r\n", "'s", "'LL", "the", "The", "aaa", "e\u0301"]
    return [PROSE, *TEXTS, *("".join(generator.choices(pieces, k=generator.randint(1, 12))) for _ in range(300))]


def assert_same_tokens(path):
    ours, theirs = models.load(path).tokenizer, llama_cpp.Llama(str(path), vocab_only=True, verbose=False)
    for text in varied_texts():
        assert ours.encode(text) == theirs.tokenize(text.encode(), add_bos=True, special=True), text


def with_vocabulary(folder, vocabulary):
    metadata, tensors = converted(tiny_model(folder, "llama3", vocab_size=len(vocabulary["tokenizer.ggml.tokens"])))
    metadata = {key: value for key, value in metadata.items() if not key.startswith("tokenizer.")}
    return write(folder / "model.gguf", metadata | vocabulary, tensors)


def test_smollm_has_the_same_tokens():
    assert_same_tokens(gguf_file(model_folder(), "Q8_0"))


@pytest.mark.parametrize("name", PRETOKENIZERS)
def test_each_pretokenizer_gives_the_same_tokens(tmp_path, name):
    vocabulary = byte_level_vocabulary(varied_texts(), 3000)
    assert_same_tokens(with_vocabulary(tmp_path, vocabulary | {"tokenizer.ggml.pre": name}))


@pytest.mark.parametrize("changes", [{}, {"tokenizer.ggml.add_space_prefix": False}, {"general.name": "Phi3"}])
def test_sentencepiece_gives_the_same_tokens(tmp_path, changes):
    assert_same_tokens(with_vocabulary(tmp_path, sentencepiece_vocabulary([PROSE], 1500) | changes))


@pytest.mark.parametrize("case", CASES)
def test_each_architecture_has_the_same_logits_in_f16(tmp_path, case):
    metadata, tensors = converted(tiny_model(tmp_path, case))
    halves = {name: np.float16(values) for name, values in tensors.items() if is_matrix(name, values)}
    path, tokens = write(tmp_path / "model.gguf", metadata, tensors | halves), random_tokens(40)
    ours = models.load_decoder(path)(Tensor(tokens)).numpy()
    theirs = their_logits(path, tokens, CONTEXT, **FLOAT_CACHE)
    print(f"\n{case}: logits within {np.abs(ours - theirs).max() / np.ptp(theirs):.1e} of their range")
    assert_logits_close(ours, theirs, share_of_range=3e-3)  # llama.cpp may round the activations to 16 bits too.


def assert_same_perplexity(path, tokens):
    ours = perplexity(models.load_decoder(path)(Tensor(tokens)).numpy(), tokens)
    theirs = perplexity(their_logits(path, tokens, len(tokens)), tokens)
    formats = {
        weight.quantized.format for weight in nn.state.gguf_load(path)[1].values() if hasattr(weight, "quantized")
    }
    print(f"\n{path.name[-20:]} {sorted(formats)}: perplexity {ours:.3f}, and {theirs:.3f} in llama.cpp")
    assert ours == pytest.approx(theirs, rel=0.01)


@pytest.mark.parametrize("kind", ["F16", "Q8_0", "Q4_0", *K_QUANTS])
def test_smollm_has_the_same_perplexity(kind):
    path = gguf_file(model_folder(), kind)
    assert_same_perplexity(path, models.load(path).tokenizer.encode(PROSE)[:1024])


def k_quants(folder, case, kind):
    """A random model in which every matrix is wide enough for them. In SmolLM2 only the down projections are."""
    sizes = {"hidden_size": 256, "intermediate_size": 256, "moe_intermediate_size": 256, "head_dim": 64}
    metadata, tensors = converted(tiny_model(folder, case, **sizes))
    tensors |= {name: values / 6 for name, values in tensors.items() if values.ndim > 1}  # To keep attention soft.
    quantise(write(folder / "floats.gguf", metadata, tensors), path := folder / f"{kind}.gguf", kind)
    return path


@pytest.mark.parametrize("kind", K_QUANTS)
def test_k_quants_have_the_same_perplexity(tmp_path, kind):
    assert_same_perplexity(k_quants(tmp_path, "llama3", kind), random_tokens(256))


@pytest.mark.parametrize("kind", K_QUANTS)
@pytest.mark.parametrize("case", ["llama3", "qwen3moe"])
def test_k_quants_have_the_logits_of_the_floats_that_llama_cpp_decodes_them_to(tmp_path, case, kind):
    """Times blocks, llama.cpp rounds activations to 8 bits, and a random router may then choose other experts."""
    path, decoded, tokens = k_quants(tmp_path, case, kind), tmp_path / "decoded.gguf", random_tokens(256)
    parameters = llama_cpp.llama_model_quantize_default_params()
    parameters.ftype, parameters.allow_requantize = llama_cpp.LLAMA_FTYPE_ALL_F32, True
    assert llama_cpp.llama_model_quantize(bytes(path), bytes(decoded), parameters) == 0
    ours = models.load_decoder(path)(Tensor(tokens)).numpy()
    assert_logits_close(ours, their_logits(decoded, tokens, CONTEXT, **FLOAT_CACHE))
