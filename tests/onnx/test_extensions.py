"""The operators that ONNX Runtime's optimiser writes, against ONNX Runtime."""

import functools

import numpy as np
import pytest
from onnx_models import MICROSOFT, Draws, assert_matches, check_node, node_model, traces_of, with_open_sizes

import treadle as td
from treadle.onnx import UnsupportedError

check = functools.partial(check_node, domain=MICROSOFT)


@pytest.fixture
def draw():
    with td.Context(DEV="REF"):
        yield Draws()


def ints(values):
    return np.array(values, np.int32)


def test_gelus(draw):
    x, bias = 2 * draw.floats(2, 3, 8), draw.floats(8)
    check("Gelu", x)
    check("BiasGelu", x, bias)
    check("FastGelu", x)
    check("FastGelu", x, bias)
    check("QuickGelu", x)
    check("QuickGelu", x, alpha=0.7)


def test_layer_norms(draw):
    x, skip, (gamma, beta, bias) = draw.floats(2, 3, 8), draw.floats(2, 3, 8), draw.floats(3, 8)
    check_node("LayerNormalization", x, gamma, beta, opset=12, outputs=3, epsilon=0.1)
    check_node("SimplifiedLayerNormalization", x, gamma, opset=14, outputs=2)
    check_node("SimplifiedLayerNormalization", x, skip[0], axis=1, epsilon=0.1)
    check("SkipLayerNormalization", x, skip, gamma, beta, bias, outputs=4, epsilon=0.1)
    check("SkipLayerNormalization", x * 1e-4, skip[0] * 1e-4, gamma)
    check("SkipSimplifiedLayerNormalization", x, skip, gamma, bias, outputs=4, epsilon=0.1)
    halves = [each.astype(np.float16) for each in (x, skip, gamma, beta)]
    check("SkipLayerNormalization", *halves, tolerance=2e-3)
    check("SkipSimplifiedLayerNormalization", *halves, tolerance=2e-3)


def test_embeddings_with_their_norm(draw):
    ids, segment_ids, mask = ints([[4, 0, 8], [1, 7, 2]]), ints([[0, 0, 1], [0, 1, 1]]), ints([[1, 1, 0], [1, 0, 0]])
    words, positions, segments, norm = draw.floats(9, 8), draw.floats(5, 8), draw.floats(2, 8), draw.floats(2, 8)
    check(
        "EmbedLayerNormalization",
        ids,
        segment_ids,
        words,
        positions,
        segments,
        *norm,
        mask,
        outputs=3,
        stored=range(2, 7),
    )
    check(
        "EmbedLayerNormalization",
        ids,
        None,
        words,
        positions,
        None,
        *norm,
        None,
        ints([[4, 2, 3]]),
        outputs=2,
        stored=range(2, 7),
    )
    codes = [draw.codes(np.uint8, *shape) for shape in [(9, 8), (5, 8), (2, 8), (8,), (8,)]]
    inputs = ids, segment_ids, *codes, mask, *draw.scales(5), *draw.codes(np.uint8, 5)
    check("QEmbedLayerNormalization", *inputs, outputs=2, stored=range(2, 7))


def test_products_with_transposes(draw):
    check("FusedMatMul", draw.floats(2, 4, 3), draw.floats(5, 4), transA=1, transB=1, alpha=0.3)
    check("FusedMatMul", draw.floats(4), draw.floats(2, 4, 3), transA=1)
    check("FusedMatMul", draw.floats(4, 2, 3, 5), draw.floats(6, 2, 3, 5), transBatchA=1, transBatchB=1, transB=1)


@pytest.mark.parametrize(
    ("activation", "parameters"),
    [("Relu", []), ("Tanh", []), ("LeakyRelu", [0.3]), ("HardSigmoid", [0.3, 0.4]), ("Clip", [-0.5, 2.0])],
)
def test_products_with_activations(draw, activation, parameters):
    x, weight, bias, addend = draw.floats(2, 4, 5, 5), draw.floats(6, 2, 3, 3), draw.floats(6), draw.floats(2, 6, 3, 3)
    windows = {"group": 2, "pads": [1] * 4, "strides": [2, 2], "activation_params": parameters or None}
    check("FusedConv", x, weight, bias, addend, activation=activation, **windows)
    if activation != "Clip":
        named = dict(zip(("activation_alpha", "activation_beta"), parameters))
        check("FusedGemm", draw.floats(3, 4), draw.floats(6, 4), bias, transB=1, activation=activation, **named)


MASKS = {
    "none": None,
    "ends": ints([5, 2]),
    "ends and starts": ints([5, 4, 1, 0]),
    "keys": ints([[1, 1, 1, 0, 0], [0, 0, 0, 1, 1]]),
    "pairs": ints(np.arange(30).reshape(2, 3, 5) % 4 > 0),
}


@pytest.mark.parametrize("unidirectional", [0, 1])
@pytest.mark.parametrize("mask", MASKS)
def test_attention_with_a_past(draw, mask, unidirectional):
    """A small `mask_filter_value` shows that it is added, and keeps rounding out of the rows that are all padding."""
    options = {"num_heads": 2, "unidirectional": unidirectional, "mask_filter_value": -3.0}
    x, weights, bias, past = draw.floats(2, 3, 6), draw.floats(6, 24) / 2, draw.floats(24), draw.floats(2, 2, 2, 2, 4)
    check("Attention", x, weights, bias, MASKS[mask], past, outputs=2, **options)
    if mask != "ends and starts":
        parts, addend = draw.floats(3, 2, 3, 8), draw.floats(1, 2, 3, 5)
        check("MultiHeadAttention", *parts, bias, MASKS[mask], addend, *past, outputs=3, **options)


def test_attention_with_other_widths_and_a_bias(draw):
    x, weights, bias, addend = draw.floats(2, 3, 6), draw.floats(6, 22), draw.floats(22), draw.floats(2, 1, 3, 3)
    check("Attention", x, weights, bias, ints([3, 1]), None, addend, num_heads=2, qkv_hidden_sizes=[8, 8, 6], scale=0.2)


def test_attention_on_codes(draw):
    x, weights, zeros = draw.codes(np.uint8, 2, 3, 6), draw.codes(np.int8, 6, 24), draw.codes(np.int8, 24)
    inputs = x, weights, draw.floats(24), draw.scales(), draw.scales(24), ints([3, 2]), np.uint8(120), zeros
    check("QAttention", *inputs, num_heads=2)


@pytest.mark.parametrize(("queries", "unidirectional"), [(1, 1), (3, 0)])
def test_attention_to_another_text(draw, queries, unidirectional):
    query, bias = draw.floats(2, queries, 8), draw.floats(24)
    options = {"num_heads": 2, "unidirectional": unidirectional}
    check("MultiHeadAttention", query, draw.floats(2, 5, 8), draw.floats(2, 5, 6), None, MASKS["ends"], **options)
    check("MultiHeadAttention", query, *draw.floats(2, 2, 2, 5, 4), bias, **options)


def test_an_order_between_two_texts_is_refused(draw):
    inputs = draw.floats(2, 3, 8), *draw.floats(2, 2, 5, 8)
    source, feed = node_model("MultiHeadAttention", *inputs, domain=MICROSOFT, num_heads=2, unidirectional=1)
    with pytest.raises(UnsupportedError, match="unidirectional"):
        td.onnx.load(source)(feed)


@pytest.mark.parametrize("interleaved", [0, 1])
def test_rotary_embedding(draw, interleaved):
    tables, positions = draw.floats(2, 12, 2), np.array([[3, 0, 9], [1, 2, 11]])
    check("RotaryEmbedding", draw.floats(2, 3, 8), positions, *tables, interleaved=interleaved)
    check("RotaryEmbedding", draw.floats(2, 5, 3, 4), np.array([7]), *tables, interleaved=interleaved)
    partly = {"interleaved": interleaved, "num_heads": 2, "rotary_embedding_dim": 4}
    check("RotaryEmbedding", draw.floats(2, 3, 12), positions, *tables, **partly)


STEPS = {
    "a first prompt": (4, 0, [3, 3]),
    "a padded first prompt": (4, 0, [3, 1]),
    "a later prompt": (3, 4, [6]),
    "a token for texts of two lengths": (1, 5, [5, 2]),
    "a token into a cache with room": (1, 9, [4, 5]),
}
"""The number of new tokens, the length of the cache, and each text's last position."""


def grouped_inputs(draw, length, cached, lasts):
    batch = len(lasts)
    query, new, past = (
        draw.floats(batch, length, 64),
        draw.floats(2, batch, length, 32),
        draw.floats(2, batch, 2, cached, 16),
    )
    return [query / 2, *new, *past, ints(lasts), ints(max(lasts) + 1)]


@pytest.mark.parametrize(
    "options",
    [{}, {"local_window_size": 2, "softcap": 1.5, "scale": 0.4}, {"do_rotary": 1, "smooth_softmax": 1}],
    ids=["plain", "window", "rotary"],
)
@pytest.mark.parametrize("step", STEPS)
def test_grouped_queries(draw, step, options):
    inputs = grouped_inputs(draw, *STEPS[step]) + (list(draw.floats(2, 12, 8)) if "do_rotary" in options else [])
    check("GroupQueryAttention", *inputs, outputs=3, num_heads=4, kv_num_heads=2, **options)


@pytest.mark.parametrize("step", ["a first prompt", "a later prompt", "a token for texts of two lengths"])
def test_grouped_queries_that_are_packed_with_positions_a_bias_and_sinks(draw, step):
    query, key, value, *others = grouped_inputs(draw, *STEPS[step])
    (batch, length, _), total = query.shape, others[-1]
    positions = (np.arange(batch * length).reshape(batch, length) * 3 + 2) % 11
    inputs = np.concatenate([query, key, value], 2), None, None, *others, *draw.floats(2, 12, 8), positions
    options = {"num_heads": 4, "kv_num_heads": 2, "do_rotary": 1, "rotary_interleaved": 1}
    check("GroupQueryAttention", *inputs, draw.floats(1, 4, length, total), draw.floats(4), outputs=3, **options)


def test_a_growing_cache_is_traced_once(draw):
    steps = [grouped_inputs(draw, 1, cached, [cached, 2]) for cached in (3, 4, 7)]
    built = [
        node_model("GroupQueryAttention", *each, domain=MICROSOFT, outputs=3, num_heads=4, kv_num_heads=2)
        for each in steps
    ]
    assert traces_of(assert_matches(with_open_sizes(built[0][0]), *(feed for _, feed in built))) == 1


@pytest.mark.parametrize("last", [-1, 6])
def test_a_last_position_outside_the_cache_is_an_error(draw, last):
    *inputs, _, total = grouped_inputs(draw, 1, 5, [5])
    source, feed = node_model(
        "GroupQueryAttention", *inputs, ints([last]), total, domain=MICROSOFT, num_heads=4, kv_num_heads=2
    )
    with pytest.raises(IndexError):
        td.onnx.load(source)(feed)


def test_attention_is_one_kernel():
    source, feed = node_model(
        "MultiHeadAttention", *Draws().floats(3, 2, 256, 64), None, ints([256, 99]), domain=MICROSOFT, num_heads=2
    )
    assert len(td.plan(td.onnx.load(source, "CPU").lazy(feed)["y0"]).calls) == 1


@pytest.mark.parametrize(
    ("kind", "count", "attributes", "error", "message"),
    [
        ("Attention", 7, {"num_heads": 1}, UnsupportedError, "the input past_sequence_length in Attention"),
        ("Attention", 3, {"num_heads": 1, "do_rotary": 1}, UnsupportedError, "do_rotary=1 in Attention"),
        ("Attention", 3, {}, td.FileFormatError, "lacks the attribute num_heads"),
        ("Attention", 3, {"num_heads": 1.5}, td.FileFormatError, "needs its attribute num_heads to be int"),
        ("FastGelu", 1, {"bias": 1.0}, UnsupportedError, "the attribute bias in FastGelu"),
        ("BiasGelu", 1, {}, td.FileFormatError, "lacks the input bias"),
        ("BiasGelu", 3, {}, UnsupportedError, "more than 2 inputs in BiasGelu"),
        ("Gelu", 1, {"approximate": "tanh"}, UnsupportedError, "the attribute approximate in Gelu"),
        ("FusedConv", 2, {"activation": "Mish"}, UnsupportedError, "activation='Mish' in FusedConv"),
        ("MatMulNBits", 5, {"K": 1, "N": 1, "block_size": 16}, UnsupportedError, "the input g_idx in MatMulNBits"),
        ("NhwcMaxPool", 1, {}, UnsupportedError, "the operator com.microsoft.NhwcMaxPool"),
    ],
)
def test_faults_are_named_at_load(draw, kind, count, attributes, error, message):
    source, _ = node_model(kind, *draw.floats(count, 2), domain=MICROSOFT, **attributes)
    with pytest.raises(error, match=message):
        td.onnx.load(source)
