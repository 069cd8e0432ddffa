"""Small ONNX models written as text, and ONNX Runtime as their oracle."""

import copy

import ml_dtypes
import numpy as np
import onnx
import onnxruntime

import treadle as td

MICROSOFT = "com.microsoft"


def model_of(text, opset=21, domains="", **weights):
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : {opset}{domains}]> {text}')
    model.graph.initializer.extend(onnx.numpy_helper.from_array(array, name) for name, array in weights.items())
    return model


def node_model(kind, *inputs, domain="", opset=21, outputs=1, stored=(), **attributes):
    """A model of one node, and its feed. The inputs whose numbers are in `stored` are initializers."""
    names = ["" if each is None else f"x{number}" for number, each in enumerate(inputs)]
    feed = {name: np.asarray(each) for name, each in zip(names, inputs) if name}
    weights = [onnx.numpy_helper.from_array(feed.pop(names[at]), names[at]) for at in stored if names[at]]
    results = [f"y{number}" for number in range(outputs)]
    node = onnx.helper.make_node(kind, names, results, domain=domain, **attributes)
    ports = [
        onnx.helper.make_tensor_value_info(name, onnx.helper.np_dtype_to_tensor_dtype(each.dtype), each.shape)
        for name, each in feed.items()
    ]
    graph = onnx.helper.make_graph([node], kind, ports, [onnx.ValueInfoProto(name=name) for name in results], weights)
    opsets = [onnx.helper.make_opsetid("", opset), onnx.helper.make_opsetid(MICROSOFT, 1)]
    return onnx.helper.make_model(graph, ir_version=10, opset_imports=opsets), feed


def normal(*shape):
    return np.random.default_rng([len(shape), *shape]).standard_normal(shape, np.float32)


def oracle(source):
    """ONNX Runtime, as a function from named arrays to named arrays."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    source = source.SerializeToString() if isinstance(source, onnx.ModelProto) else str(source)
    session = onnxruntime.InferenceSession(source, options, providers=["CPUExecutionProvider"])
    return lambda inputs: dict(zip((each.name for each in session.get_outputs()), session.run(None, inputs)))


def with_open_sizes(source):
    """A copy in which each size of each input has a name of its own."""
    model = copy.deepcopy(source)
    for port in model.graph.input:
        for axis, size in enumerate(port.type.tensor_type.shape.dim):
            size.dim_param = f"{port.name}_{axis}"
    return model


def traces_of(model):
    return sum(len(each.replays) for function in model._functions.values() for each in function._traces.values())


def assert_matches(source, *feeds, tolerance=1e-5):
    """Runs one loaded model on each feed, and gives it."""
    model, expected = td.onnx.load(source), oracle(source)
    for feed in feeds:
        feed = {name: np.asarray(value) for name, value in feed.items()}
        ours, theirs = model(feed), expected(feed)
        assert list(ours) == list(theirs)
        for name, array in theirs.items():
            np.testing.assert_allclose(ours[name].numpy(), array, rtol=tolerance, atol=tolerance, strict=True)
    return model


def check_node(kind, *inputs, tolerance=1e-5, **options):
    """Holds one node to ONNX Runtime, with its sizes declared and with them open."""
    source, feed = node_model(kind, *inputs, **options)
    assert_matches(source, feed, tolerance=tolerance)
    assert_matches(with_open_sizes(source), feed, tolerance=tolerance)


class Draws:
    """Seeded random arrays, each unlike those before."""

    def __init__(self):
        self._generator = np.random.default_rng(0)

    def floats(self, *shape):
        return self._generator.standard_normal(shape, np.float32)

    def scales(self, *shape):
        return self._generator.uniform(0.005, 0.02, shape).astype(np.float32)

    def codes(self, dtype, *shape):
        """Those of int8 keep to 7 bits, since ONNX Runtime's products of larger ones saturate on AVX2."""
        limits = ml_dtypes.iinfo(dtype)
        low, high = (-64, 63) if dtype is np.int8 else (limits.min, limits.max)
        return self._generator.integers(low, high + 1, shape).astype(dtype)
