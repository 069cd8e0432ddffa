"""Quantised models against ONNX Runtime, and the form that their products and weights take."""

import functools

import numpy as np
import onnx
import pytest
from ml_dtypes import int4, uint4
from onnx_models import MICROSOFT, Draws, assert_matches, check_node, model_of, node_model, with_open_sizes

import treadle as td
from treadle.ir.node import graph_text
from treadle.lazy.evaluation import gather_work
from treadle.onnx import UnsupportedError

check = functools.partial(check_node, domain=MICROSOFT)


@pytest.fixture
def draw():
    with td.Context(DEV="REF"):
        yield Draws()


def graph_of(model, feed):
    """The lines of the graph that computes the only output."""
    (y,) = model.lazy(feed).values()
    return graph_text(gather_work([y._value]).recording.graph.rebuild()).splitlines()


def types_of(op, model, feed):
    return [line.split()[1].split("[")[0] for line in graph_of(model, feed) if f"= {op}(" in line]


def checked(source, feed):
    assert_matches(with_open_sizes(source), feed)
    return assert_matches(source, feed)


def qdq_model(draw, product, x_shape, x_axis, w_shape, w_axis, bias=0):
    """An axis of None stands for one scale. The activations have zero points, and those of the weight are zeros."""
    x_count, w_count = ([] if axis is None else [shape[axis]] for shape, axis in ((x_shape, x_axis), (w_shape, w_axis)))
    text = f"""g (uint8{list(x_shape)} x) => (y) {{
        a = DequantizeLinear<axis = {x_axis or 0}>(x, x_scale, x_zero)
        b = DequantizeLinear<axis = {w_axis or 0}>(w, w_scale, w_zero)
        y = {product}(a, b{", c" * bool(bias)})
    }}"""
    weights = {
        "x_scale": draw.scales(*x_count), "x_zero": draw.codes(np.uint8, *x_count), "c": draw.floats(bias),
        "w": draw.codes(np.int8, *w_shape), "w_scale": draw.scales(*w_count), "w_zero": np.zeros(w_count, np.int8),
    }  # fmt: skip
    return model_of(text, **weights), {"x": draw.codes(np.uint8, *x_shape)}


@pytest.mark.parametrize(
    ("summed_in", "case"),
    [
        ("int32", ("MatMul", (2, 3, 8), None, (8, 80), 1)),
        ("int32", ("MatMul", (2, 3, 8), 1, (2, 8, 8), 0)),
        ("int32", ("Gemm<transA = 1, transB = 1, alpha = 0.5, beta = 2.0>", (8, 3), 1, (9, 8), 0, 9)),
        ("int32", ("Conv<pads = [1, 0, 2, 1], group = 2>", (2, 4, 5, 5), None, (6, 2, 3, 3), 0, 6)),
        ("float32", ("MatMul", (8, 8), None, (8, 8), 0)),
        ("float32", ("MatMul", (8, 8), 1, (8, 8), None)),
        ("float32", ("MatMul", (8,), None, (8, 8), None)),
        ("float32", ("Gemm<transB = 1>", (8, 8), None, (8, 8), 1)),
        ("float32", ("Conv", (1, 4, 5, 5), 1, (4, 4, 3, 3), None)),
        ("float32", ("Conv", (1, 4, 5, 5), None, (4, 4, 3, 3), 1)),
    ],
)
def test_a_product_of_dequantised_codes_sums_integers_if_its_scales_allow(draw, summed_in, case):
    source, feed = qdq_model(draw, *case)
    model = checked(source, feed)
    assert types_of("reduce", model, feed) == [summed_in]
    assert types_of("sub", model, feed) == ["int32"]


def test_a_sum_that_could_overflow_is_taken_in_floats(draw):
    text = """g (uint8[1, 40000] x, uint8[40000, 1] w) => (y) <float one = {1}> {
        a = DequantizeLinear(x, one)
        b = DequantizeLinear(w, one)
        y = MatMul(a, b)
    }"""
    x = np.full((1, 40000), 255, np.uint8)
    assert td.onnx.load(model_of(text))({"x": x, "w": x.T})["y"].item() == pytest.approx(40000 * 255**2)


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
@pytest.mark.parametrize("columns", [(), (5,)])
def test_products_that_give_floats(draw, dtype, columns):
    b, scale, zero, bias = draw.codes(dtype, 8, 5), draw.scales(*columns), draw.codes(dtype, *columns), draw.floats(5)
    a = draw.codes(np.uint8, 2, 3, 8)
    check("DynamicQuantizeMatMul", draw.floats(2, 3, 8), b, scale, zero, bias)
    check("DynamicQuantizeMatMul", draw.floats(3, 8), b, scale)
    check("MatMulIntegerToFloat", a, b, draw.scales(), scale, np.uint8(99), zero, bias)
    gemm = a[0], draw.scales(), np.uint8(99), b.T, scale, zero, np.arange(5, dtype=np.int32) * 999
    check("QGemm", *gemm, transB=1, alpha=0.5)
    check("QGemm", *gemm, np.float32(0.05), np.uint8(120), transB=1)


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
def test_operators_from_codes_to_codes(draw, dtype):
    x, y = ((draw.codes(dtype, *shape), draw.scales(), draw.codes(dtype)) for shape in [(2, 3, 4, 4), (2, 3, 1, 4)])
    result = draw.scales(), dtype(60)
    check("QLinearAdd", *x, *y, *result)
    check("QLinearMul", *x, *y, *result)
    check("QLinearSigmoid", *x, *result)
    check("QLinearLeakyRelu", *x, *result, alpha=0.2)
    check("QLinearGlobalAveragePool", *x, *result)
    check("QLinearAveragePool", *x, *result, kernel_shape=[3, 3], pads=[1] * 4, strides=[2, 2])
    check("QLinearConcat", *result, *x, *y, axis=2)
    check("QuantizeLinear", draw.floats(3, 4), *result)
    check("DequantizeLinear", *x)
    source, feed = node_model(
        "QLinearSoftmax", *x, np.float32(1 / 256), dtype(np.iinfo(dtype).min), domain=MICROSOFT, stored=[1, 2, 3, 4]
    )
    source.graph.node[0].attribute.append(onnx.helper.make_attribute("opset", 13))
    checked(source, feed)


@pytest.mark.parametrize(("direction", "count", "columns"), [("forward", 1, ()), ("bidirectional", 2, (16,))])
def test_an_lstm_on_codes(draw, direction, count, columns):
    w, r, states = draw.codes(np.int8, count, 6, 16), draw.codes(np.int8, count, 4, 16), draw.floats(2, count, 3, 4)
    zeros = np.zeros((count, *columns), np.int8) + (0 if columns else 3)
    inputs = draw.floats(5, 3, 6), w, r, draw.floats(count, 32), None, *states, draw.floats(count, 12)
    parameters = draw.scales(count, *columns), zeros, draw.scales(count, *columns), zeros
    check("DynamicQuantizeLSTM", *inputs, *parameters, outputs=3, direction=direction, hidden_size=4)


def test_an_lstm_on_codes_with_texts_of_several_lengths(draw):
    w, r, states = draw.codes(np.int8, 2, 6, 16), draw.codes(np.int8, 2, 4, 16), draw.floats(2, 2, 3, 4)
    x = draw.floats(6, 3, 6) * np.float32([1, 1, 1, 1, 1, 9])[:, None, None]
    inputs = x, w, r, draw.floats(2, 32), np.int32([5, 2, 1]), *states, None
    parameters = draw.scales(2), np.int8([0, 0]), draw.scales(2), np.int8([0, 0])
    check("DynamicQuantizeLSTM", *inputs, *parameters, outputs=3, direction="bidirectional", hidden_size=4)


@pytest.mark.parametrize(
    ("bits", "k", "n", "zeros"),
    [
        (4, 64, 32, "none"), (4, 70, 32, "packed"), (4, 96, 32, "float"), (4, 70, 5, "packed"), (4, 70, 5, "float"),
        (8, 70, 32, "none"), (8, 64, 5, "packed"), (2, 96, 16, "none"), (2, 160, 16, "packed"),
    ],
)  # fmt: skip
def test_products_with_blocks(draw, bits, k, n, zeros):
    blocks = -(-k // 32)
    codes, scales = draw.codes(np.uint8, n, blocks, 4 * bits), draw.scales(n * blocks)
    zero = {"packed": draw.codes(np.uint8, n, -(-blocks * bits // 8)), "float": 5 + draw.floats(n, blocks)}.get(zeros)
    inputs = draw.floats(2, 3, k), codes, scales, zero, None, draw.floats(n)
    check("MatMulNBits", *inputs, K=k, N=n, bits=bits, block_size=32, stored=[1, 2, 3, 5])


def test_blocks_that_do_not_fit_are_named(draw):
    inputs = draw.floats(1, 64), draw.codes(np.uint8, 16, 2, 16), draw.scales(16)
    source, feed = node_model("MatMulNBits", *inputs, domain=MICROSOFT, K=64, N=16, block_size=32, stored=[1, 2])
    with pytest.raises(td.ShapeError, match=r"16 rows of 2 blocks.* scales of shape \(16,\)"):
        td.onnx.load(source)(feed)


@pytest.mark.parametrize("has_zeros", [False, True])
def test_lookups_in_blocks(draw, has_zeros):
    indices, scales = np.array([[3, -1], [7, 0]]), draw.scales(7, 3)
    for dtype, bits, width, count in [(int4, 4, 41, 3), (uint4, 4, 48, 3), (np.uint8, 4, 24, 2), (np.uint8, 8, 48, 3)]:
        inputs = draw.codes(dtype, 7, width), indices, scales, draw.codes(dtype, 7, count) if has_zeros else None
        check("GatherBlockQuantized", *inputs, bits=bits, block_size=16, stored=[0, 2, 3])
    inputs = draw.codes(int4, 40, 7, 2), indices, draw.scales(3, 7, 2), draw.codes(int4, 3, 7, 2) if has_zeros else None
    check("GatherBlockQuantized", *inputs, block_size=16, quantize_axis=0, gather_axis=1, stored=[0, 2, 3])


def weight_only_model(draw, dtype, k, n, product="MatMul"):
    axis, shape, blocks = (0, (k, n), (-(-k // 32), n)) if product == "MatMul" else (1, (n, k), (n, -(-k // 32)))
    text = f"""g (float[3, {k}] x) => (y) {{
        b = DequantizeLinear<axis = {axis}, block_size = 32>(w, scale, zero)
        y = {product}(x, b)
    }}"""
    weights = {"w": draw.codes(dtype, *shape), "scale": draw.scales(*blocks), "zero": draw.codes(dtype, *blocks)}
    return model_of(text, **weights), {"x": draw.floats(3, k)}


@pytest.mark.parametrize("product", ["MatMul", "Gemm<transB = 1>"])
@pytest.mark.parametrize(("dtype", "k", "n"), [(int4, 96, 32), (uint4, 71, 32), (int4, 71, 25), (np.int8, 96, 32)])
def test_a_weight_that_is_only_dequantised(draw, dtype, k, n, product):
    checked(*weight_only_model(draw, dtype, k, n, product))


def test_weights_stay_in_four_bits_and_in_panels():
    draw = Draws()
    inputs = draw.floats(1, 256), draw.codes(np.uint8, 64, 8, 16), draw.scales(64, 8), draw.codes(np.uint8, 64, 4)
    blocks = node_model("MatMulNBits", *inputs, domain=MICROSOFT, K=256, N=64, block_size=32, stored=[1, 2, 3])
    for source, feed in (blocks, weight_only_model(draw, int4, 256, 64)):
        model = assert_matches(source, feed)
        stored = {line.split(": ")[1].split(" =")[0] for line in graph_of(model, feed) if "parameter" in line}
        assert stored == {
            f"float32[{len(*feed.values())}, 256]",
            "uint8[4, 128, 16]",
            "float32[4, 8, 16]",
            "uint8[4, 4, 16]",
        }
        assert len(td.plan(*model.lazy(feed).values()).calls) == 1


@pytest.mark.parametrize("device", ["REF", "CPU"])
def test_four_bit_weights_in_branches(device):
    """One is stored around its branch, and the other inside."""
    text = """g (float[3, 32] x, float sign) => (y) <float naught = {0}> {
        is_positive = Greater(sign, naught)
        y = If(is_positive) <
            then_branch = a () => (float[3, 16] p) { w = DequantizeLinear(outer, scale)\n p = MatMul(x, w) },
            else_branch = b () => (float[3, 16] q) { v = DequantizeLinear(inner, scale)\n q = MatMul(x, v) }
        >
    }"""
    draw = Draws()
    source = model_of(text, outer=draw.codes(int4, 32, 16), scale=draw.scales(16))
    inner = onnx.numpy_helper.from_array(draw.codes(uint4, 32, 16), "inner")
    source.graph.node[1].attribute[1].g.initializer.append(inner)
    with td.Context(DEV=device):
        assert_matches(source, *({"x": draw.floats(3, 32), "sign": np.float32(sign)} for sign in (1, -1)))


def test_codes_that_are_cast_are_not_folded(draw):
    text = "g (float[3, 16] x) => (y) { b = Cast<to = 1>(w)\n y = MatMul(x, b) }"
    assert not checked(model_of(text, w=draw.codes(np.int8, 16, 8)), {"x": draw.floats(3, 16)}).weights


def test_codes_that_are_also_an_input_can_be_given(draw):
    source = model_of(
        "g (int8[16, 8] w) => (y) <float s = {0.5}> { y = DequantizeLinear(w, s) }", w=draw.codes(np.int8, 16, 8)
    )
    assert_matches(source, {}, {"w": draw.codes(np.int8, 16, 8)})


@pytest.mark.parametrize(("dtype", "code"), [(int4, onnx.TensorProto.INT4), (uint4, onnx.TensorProto.UINT4)])
def test_four_bit_values(draw, dtype, code):
    text = f"""g (float[5, 9] x, int32[40] i) => (y, z, float[5, 9] u, v, w, t) {{
        q = QuantizeLinear<axis = 0>(x, scale, zero)
        y = DequantizeLinear<axis = 0>(q, scale, zero)
        p = QuantizeLinear<axis = 0, output_dtype = {code}>(x, scale)
        z = DequantizeLinear<axis = 0>(p, scale)
        turned = Transpose(table)
        wide = Cast<to = 6>(turned)
        t = Add(wide, wide)
        wrapped = Cast<to = {code}>(i)
        v = Cast<to = 3>(wrapped)
        nearest = Cast<to = {code}>(x)
        u = Cast<to = 1>(nearest)
        w = Cast<to = 1>(table)
    }}"""
    source = model_of(text, scale=9 * draw.scales(5), zero=draw.codes(dtype, 5), table=draw.codes(dtype, 9, 9))
    x = np.concatenate([draw.floats(4, 9), [np.arange(9, dtype=np.float32) - 2.5]])
    checked(source, {"x": x, "i": np.arange(-20, 20, dtype=np.int32)})


def test_a_gathered_four_bit_value_keeps_its_type(draw):
    """ONNX Runtime has no such `Gather`, so NumPy is the oracle."""
    text = """g (float[30] x, int64 i) => (y) <float one = {1}> {
        zero = Gather(zeros, i)
        q = QuantizeLinear(x, one, zero)
        y = Cast<to = 1>(q)
    }"""
    zeros, x = draw.codes(int4, 99), 9 * draw.floats(30)
    y = td.onnx.load(model_of(text, zeros=zeros))({"x": x, "i": np.int64(71)})["y"]
    np.testing.assert_array_equal(y.numpy(), np.clip(x.round() + int(zeros[71]), -8, 7))


def test_arithmetic_on_four_bits_is_refused(draw):
    with pytest.raises(UnsupportedError, match=r"Add node 'y'.* 4-bit"):
        td.onnx.load(model_of("g () => (y) { y = Add(w, w) }", w=draw.codes(int4, 3)))({})


def test_four_bit_tensors_in_files(draw, tmp_path):
    source, feed = weight_only_model(draw, int4, 71, 25)
    onnx.save(source, tmp_path / "inside.onnx")
    assert_matches(tmp_path / "inside.onnx", feed)
    damaged = onnx.load(tmp_path / "inside.onnx")
    onnx.save(source, tmp_path / "outside.onnx", save_as_external_data=True, size_threshold=0)
    assert_matches(tmp_path / "outside.onnx", feed)
    damaged.graph.initializer[0].raw_data += b"0"
    with pytest.raises(td.FileFormatError, match="'w' is damaged: 889 bytes"):
        td.onnx.load(damaged)
