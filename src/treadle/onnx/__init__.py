"""ONNX models as ordinary Treadle programs: `td.onnx.load("model.onnx")({"x": x})`. It needs the extra `onnx`."""

import importlib.util

from treadle import MissingExtraError

if importlib.util.find_spec("onnx") is None:
    raise MissingExtraError('ONNX models need onnx. In Treadle\'s source folder, run: pip install ".[onnx]"')

from treadle.onnx import backend
from treadle.onnx.errors import UnsupportedError
from treadle.onnx.model import Model, load
from treadle.onnx.ports import Port

__all__ = ["Model", "Port", "UnsupportedError", "backend", "load"]
