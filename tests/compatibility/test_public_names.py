"""Every name in the reference of commit e3792bf is where it was."""

import importlib
import operator
from types import SimpleNamespace

from compatibility.released import NAMES, named

from treadle.custom.arrays import Expression, View
from treadle.custom.kernel import Builder

MODULES = ("distributed", "models", "nn", "nn.optim", "nn.optim.schedules", "nn.state", "nn.utils", "onnx", "viz")
GIVEN_TO_KERNELS = SimpleNamespace(Builder=Builder, Expression=Expression, View=View)


def is_there(name):
    try:
        named(name) if name.startswith("treadle.") else operator.attrgetter(name)(GIVEN_TO_KERNELS)
    except AttributeError:
        return False
    return True


def test_every_name_is_there():
    assert len(NAMES) == 408
    assert [name for name in NAMES if not is_there(name)] == []


def test_each_module_imports_and_exports_its_names():
    for module in ("treadle", *(f"treadle.{each}" for each in MODULES)):
        own = {name.rpartition(".")[2] for name in NAMES if name.rpartition(".")[0] == module}
        assert own and own <= set(importlib.import_module(module).__all__), module
