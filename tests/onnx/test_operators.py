"""Operators against ONNX Runtime, with the attributes and opsets that the official cases leave out."""

import itertools
import math
from fractions import Fraction

import numpy as np
import onnx
import pytest
import torch
from onnx_models import assert_matches, model_of, node_model, normal

import treadle as td
from treadle.onnx import backend
from treadle.onnx.registry import OPERATORS

pytestmark = pytest.mark.usefixtures("on_reference")


@pytest.fixture
def on_reference():
    with td.Context(DEV="REF"):
        yield


def check(kind, *inputs, tolerance=1e-5, **options):
    assert_matches(*node_model(kind, *inputs, **options), tolerance=tolerance)


def floats(*values):
    return np.array(values, np.float32)


def test_every_attribute_from_opset_11_on_has_a_parameter():
    lacking = set()
    for name, operator in OPERATORS.items():
        for opset in range(11, onnx.defs.onnx_opset_version() + 1):
            if onnx.defs.has(name, opset):
                taken = {each.replace("_", "") for each in operator.signature.parameters}
                attributes = onnx.defs.get_schema(name, opset).attributes
                lacking |= {each for each in attributes if each.lower().replace("_", "") not in taken}
    assert lacking == {"seed", "value_string", "value_strings"}


@pytest.mark.parametrize(
    ("kind", "attributes"),
    [
        ("Softmax", {}), ("LogSoftmax", {"axis": 2}), ("Hardmax", {"axis": -2}), ("Squeeze", {"axes": [-3]}),
        ("Unsqueeze", {"axes": [5, 0]}), ("ReduceSum", {"axes": [0, -1], "keepdims": 0}), ("ReduceL2", {"axes": [2]}),
        ("Split", {"axis": 3, "split": [1, 4], "outputs": 2}), ("Split", {"outputs": 2}), ("Dropout", {"ratio": 0.3}),
        ("Shrink", {"bias": 0.2}), ("MeanVarianceNormalization", {}), ("LRN", {"size": 3}), ("Flatten", {"axis": 4}),
        ("Clip", {"min": -0.5, "opset": 9}), ("Slice", {"starts": [1], "ends": [-1], "axes": [3], "opset": 9}),
        ("Pad", {"pads": [0, 0, 1, 2, 0, 0, 0, 1], "value": 3.0, "opset": 9}),
        ("TopK", {"k": 2, "outputs": 2, "opset": 9}),
    ],
)  # fmt: skip
def test_early_opsets(kind, attributes):
    check(kind, normal(2, 1, 4, 5), **{"opset": 11, **attributes})


@pytest.mark.parametrize(("opset", "dtype"), [(7, np.float32), (9, np.float32), (10, np.bool_)])
def test_the_type_of_a_dropout_mask(opset, dtype):
    node = onnx.helper.make_node("Dropout", ["x"], ["y", "mask"])
    mask = backend.run_node(node, [normal(3)], opset_version=opset)[1]
    np.testing.assert_array_equal(mask, np.ones(3, dtype), strict=True)


@pytest.mark.parametrize(
    ("opset", "dtype"), [(7, np.float32), (7, np.float16), (11, np.float32), (13, np.float16), (13, np.float64)]
)
def test_clip_has_default_bounds(opset, dtype):
    x = np.array([-np.inf, -2, 3, np.inf, np.nan], dtype)
    check("Clip", x, opset=opset)
    if opset < 11:
        check("Clip", x, min=1.0, opset=opset)
        check("Clip", x, max=1.0, opset=opset)
    else:
        check("Clip", x, dtype(1), opset=opset)
        check("Clip", x, None, dtype(1), opset=opset)


@pytest.mark.parametrize("device", ["REF", "CPU"])
def test_a_remainder_of_zero_has_the_sign_of_the_divisor(device):
    a, b = np.meshgrid(floats(0, -0.0, 4, -4, 3, -3), floats(2, -2, np.inf, -np.inf))
    model = td.onnx.load(model_of("g (float[4, 6] a, float[4, 6] b) => (float[4, 6] y) { y = Mod(a, b) }", 28), device)
    dividend = td.Tensor(a, device=device, requires_grad=True)
    y = model({"a": dividend, "b": b})["y"]
    assert (y.sum().gradient(dividend)[0].numpy() == 1).all()
    assert y.numpy().tobytes() == np.mod(a, b).tobytes()


def test_slices_are_clamped():
    for start, end, step in itertools.product([-9, -2, 1, 9], [-(2**63), -2, 3, 2**62], [-(2**40), -2, 1, 3]):
        check("Slice", normal(2, 5), [start], [end], [-1], [step])


@pytest.mark.parametrize("mode", ["constant", "edge", "reflect", "wrap"])
def test_pads_may_be_negative(mode):
    check("Pad", normal(4, 6), [2, 1, -1, 2], np.float32(7), mode=mode)


def test_pads_may_be_wider_than_the_axis():
    node = onnx.helper.make_node("Pad", ["x", "pads"], ["y"], mode="reflect")
    (y,) = backend.run_node(node, [x := normal(2, 3), np.array([0, 7, 1, 4])])
    np.testing.assert_array_equal(y, np.pad(x, [(0, 1), (7, 4)], "reflect"))


@pytest.mark.parametrize("auto_pad", ["SAME_UPPER", "SAME_LOWER", "VALID"])
@pytest.mark.parametrize("strides", [[1, 1], [2, 3]])
def test_automatic_padding(auto_pad, strides):
    x, options = normal(2, 4, 7, 8), {"auto_pad": auto_pad, "strides": strides}
    check("Conv", x, normal(6, 2, 2, 3), normal(6), group=2, **options)
    check("ConvTranspose", x, normal(4, 3, 3, 4), normal(6), group=2, **options)
    check("MaxPool", x, kernel_shape=[2, 3], outputs=2, **options)
    check("AveragePool", x, kernel_shape=[2, 3], **options)
    check("LpPool", x, kernel_shape=[2, 3], p=3, **options)


@pytest.mark.parametrize("ceil_mode", [0, 1])
def test_pooling_with_uneven_pads(ceil_mode):
    x, options = normal(2, 3, 7, 8), {"kernel_shape": [3, 3], "pads": [1, 0, 0, 2], "strides": [2, 3]}
    for flag in (0, 1):
        check("MaxPool", x, outputs=2, storage_order=flag, ceil_mode=ceil_mode, **options)
        check("AveragePool", x, count_include_pad=flag, ceil_mode=ceil_mode, **options)
    check("LpPool", x, ceil_mode=ceil_mode, **options)


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
@pytest.mark.parametrize("transformation", ["half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric"])
def test_resize(mode, transformation):
    x, options = normal(1, 2, 7, 6), {"mode": mode, "coordinate_transformation_mode": transformation}
    check("Resize", x, floats(), floats(1, 1, 2, 3), opset=11, **options)
    check("Resize", x, None, floats(1, 1, 0.6, 1.7), **options)
    check("Resize", x, None, None, [1, 2, 10, 4], **options)


@pytest.mark.parametrize("rounding", ["floor", "ceil", "round_prefer_floor", "round_prefer_ceil"])
@pytest.mark.parametrize("transformation", ["asymmetric", "half_pixel"])
def test_nearest_sources_on_the_edge_between_two_elements(rounding, transformation):
    x, options = normal(1, 1, 20, 30), {"nearest_mode": rounding, "coordinate_transformation_mode": transformation}
    for scales in ((0.6, 0.3), (1.2, 0.8), (1.1, 1.4)):
        check("Resize", x, None, floats(1, 1, *scales), **options)
    check("Resize", x, None, None, [1, 1, 22, 18], **options)


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
def test_a_crop_keeps_the_sources_that_lie_on_the_edge(mode):
    options = {"mode": mode, "coordinate_transformation_mode": "tf_crop_and_resize", "extrapolation_value": -9.0}
    node, x = onnx.helper.make_node("Resize", ["x", "roi", "", "sizes"], ["y"], **options), floats(1, 2, 3, 4, 5, 6)
    for start, end in itertools.product([-7, -3, -1, 2, 13], [-2, 9, 11, 12, 17]):
        tenths = np.arange(start, end, np.sign(end - start))
        (y,) = backend.run_node(node, [x, floats(start / 10, tenths[-1] / 10), np.array([len(tenths)])])
        np.testing.assert_array_equal(y == -9, (tenths < 0) | (tenths > 10))
        np.testing.assert_allclose(y[tenths == 10], 6, rtol=1e-5)
    assert backend.run_node(node, [x, floats(-1e-5, 1 + 1e-5), np.array([2])])[0].tolist() == [-9, -9]


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
@pytest.mark.parametrize("aligned", [0, 1])
def test_grid_sample_far_outside(mode, padding, aligned):
    node = onnx.helper.make_node(
        "GridSample", ["x", "grid"], ["y"], mode=mode, padding_mode=padding, align_corners=aligned
    )
    inputs = [normal(2, 3, 4, 5), 2 * normal(2, 3, 6, 2)]
    name = mode if mode == "nearest" else f"bi{mode}"
    expected = torch.nn.functional.grid_sample(*map(torch.tensor, inputs), name, padding, bool(aligned))
    np.testing.assert_allclose(backend.run_node(node, inputs)[0], expected, atol=1e-5)


@pytest.mark.parametrize("ratio", [0, 2])
@pytest.mark.parametrize("opset", [11, 16])
def test_regions_of_different_sizes(ratio, opset):
    rois = floats([0, 0, 17, 13], [3.3, 2.1, 5.5, 11.2], [-6, 4, 30, 5.5])
    options = {"output_height": 2, "output_width": 3, "spatial_scale": 0.5, "sampling_ratio": ratio}
    check("RoiAlign", normal(2, 3, 8, 9), rois, [1, 0, 1], opset=opset, **options)


def test_deformed_convolution_in_groups():
    inputs = normal(2, 4, 6, 7), normal(6, 2, 2, 3), normal(2, 24, 3, 6), normal(6), normal(2, 12, 3, 6)
    check("DeformConv", *inputs, group=2, offset_group=2, strides=[2, 1], dilations=[2, 1], pads=[1, 0, 0, 1], opset=22)


@pytest.mark.parametrize("direction", ["forward", "reverse", "bidirectional"])
@pytest.mark.parametrize(
    ("kind", "gates", "options"),
    [("RNN", 1, {"clip": 0.5}), ("GRU", 3, {}), ("GRU", 3, {"linear_before_reset": 1}), ("LSTM", 4, {"clip": 2.0}),
     ("LSTM", 4, {"input_forget": 1})],
)  # fmt: skip
@pytest.mark.parametrize("lengths", [[5, 2, 3], [4, 0, 1]])
def test_recurrent_layers_with_lengths(direction, kind, gates, options, lengths):
    count, rows = 1 + (direction == "bidirectional"), 4 * gates
    inputs = [normal(5, 3, 2), normal(count, rows, 2), normal(count, rows, 4), normal(count, 2 * rows)]
    inputs += [np.int32(lengths), normal(count, 3, 4)]
    inputs += [-normal(count, 3, 4), normal(count, 12)] * (kind == "LSTM")
    check(kind, *inputs, outputs=2 + (kind == "LSTM"), hidden_size=4, direction=direction, **options)


def test_a_recurrent_layer_of_no_steps_ends_in_zeros():
    check(
        "RNN", normal(0, 2, 2), normal(1, 3, 2), normal(1, 3, 3), None, None, normal(1, 2, 3), hidden_size=3, outputs=2
    )


def test_recurrent_activations_take_their_own_parameters():
    options = {"activations": ["HardSigmoid", "LeakyRelu"], "activation_alpha": [0.3, 0.1], "activation_beta": [0.4]}
    check("GRU", normal(3, 2, 2), normal(1, 9, 2), normal(1, 9, 3), hidden_size=3, **options)


@pytest.mark.parametrize("length", [67, 360, 2053])
def test_long_fourier_transforms(length):
    x, node = normal(2, length, 2), onnx.helper.make_node("DFT", ["x"], ["y"])
    expected = np.fft.fft(x.astype(np.float64) @ [1, 1j])
    np.testing.assert_allclose(backend.run_node(node, [x])[0] @ [1, 1j], expected, rtol=1e-6)


def test_determinants_pivot():
    x = normal(4, 6, 6)
    x[0, 0, 0], x[1, 2] = 0, 0
    check("Det", x, tolerance=1e-4)


def test_integers_truncate():
    a, b = np.array([-7, 7, -8, 3], np.int32), np.array([2, -2, 3, 5], np.int32)
    check("Div", a, b)
    check("Mod", a, b, fmod=1)
    check("ReduceMean", a.reshape(2, 2), [0])
    check("Pow", a, floats(2, 3, 1, 0.5))


@pytest.mark.parametrize("device", ["REF", "CPU"])
@pytest.mark.parametrize("dtype", [np.int32, np.uint32, np.int64, np.uint64])
def test_means_of_integers_are_exact(dtype, device):
    limits = np.iinfo(dtype)
    x = np.random.default_rng(0).integers(limits.min, limits.max, (20, 3), dtype)
    x[0], x[1] = limits.min, limits.max
    means = [Fraction(sum(row), 3) for row in x.tolist()]

    def run(kind, *inputs, **attributes):
        node = onnx.helper.make_node(kind, [f"x{number}" for number in range(len(inputs))], ["y"], **attributes)
        (y,) = backend.run_node(node, inputs, device)
        assert y.dtype == dtype
        return y.ravel().tolist()

    assert run("ReduceMean", x, np.array([1])) == [*map(math.trunc, means)]
    scattered = run("ScatterElements", x[:, :1], np.full((20, 2), -1), x[:, 1:], axis=1, reduction="mean")
    assert scattered == [*map(math.floor, means)]
    rows = np.arange(20).repeat(2)[:, None]
    assert run("ScatterND", x[:, 0], rows, x[:, 1:].ravel(), reduction="mean") == scattered


def test_interpolated_integers_keep_their_low_bits():
    node = onnx.helper.make_node("Resize", ["x", "", "scales"], ["y"], mode="linear")
    (y,) = backend.run_node(node, [2**30 + np.int32([1, 5]), floats(2)])
    assert (y - 2**30).tolist() == [1, 2, 4, 5]


def test_sums_of_half_floats_are_rounded_once():
    large = np.float16([60000, 2048])
    check("Mean", large, large)
    check("Sum", large, np.float16([60000, 1]), -large)
    check("MeanVarianceNormalization", np.float16([[[[600, 700]]]]))
    check("GroupNormalization", np.float16([[[600, 700]]]), np.float16([2]), np.float16([1]), num_groups=1, opset=18)
    scores, labels = np.float16([[-60000, 0], [-50000, 0], [1, 2]]), [0, 0, -100]
    check("NegativeLogLikelihoodLoss", scores, labels, ignore_index=-100)
    check("SoftmaxCrossEntropyLoss", scores, labels, ignore_index=-100)


@pytest.mark.parametrize(("opset", "count"), [(18, 2), (21, 6)])
def test_a_group_norm_scales_each_group_and_later_each_channel(opset, count):
    check("GroupNormalization", normal(2, 6, 3, 4), normal(count), -normal(count), num_groups=2, opset=opset)


def test_gathers_and_scatters_count_from_the_end():
    x, indices = normal(2, 3, 4, 2), np.array([[[-1, 0], [0, -3], [-1, 0]], [[1, 1], [-2, 2], [0, 0]]])
    check("Gather", x, indices, axis=-2)
    check("GatherND", x, indices, batch_dims=1)
    check("ScatterND", x, indices, normal(2, 3, 4, 2), reduction="add")
    with pytest.raises(IndexError):
        backend.run_node(onnx.helper.make_node("ScatterND", ["x", "i", "u"], ["y"]), [x, [[0, 3]], normal(1, 4, 2)])


def test_quantised_products_by_channel():
    generator = np.random.default_rng(0)
    x, w = (generator.integers(0, 256, shape, np.uint8) for shape in [(1, 3, 5, 5), (4, 3, 2, 2)])
    scales, zeros = floats(0.01, 0.02, 0.03, 0.04), np.full(4, 120, np.uint8)
    mine = np.float32(0.02), np.uint8(130)
    check(
        "QLinearConv",
        x,
        *mine,
        w,
        scales,
        zeros,
        np.float32(0.2),
        np.uint8(100),
        np.arange(4, dtype=np.int32) * 999,
        pads=[1] * 4,
    )
    check("MatMulInteger", x.reshape(25, 3), w.reshape(3, 16), mine[1], np.arange(16, dtype=np.uint8))
    check("DynamicQuantizeLinear", normal(7, 9), outputs=3)
    check("DynamicQuantizeLinear", floats(0, 0), outputs=3)


def test_suppression_of_random_boxes():
    check("NonMaxSuppression", normal(2, 40, 4), normal(2, 3, 40), [9], floats(0.2), floats(-0.3))
