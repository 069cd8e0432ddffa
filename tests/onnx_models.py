"""Small ONNX models written as text, and ONNX Runtime as their oracle."""

import copy

import numpy as np
import onnx
import onnxruntime

import treadle as td


def model_of(text, opset=21, domains="", **weights):
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : {opset}{domains}]> {text}')
    model.graph.initializer.extend(onnx.numpy_helper.from_array(array, name) for name, array in weights.items())
    return model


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
