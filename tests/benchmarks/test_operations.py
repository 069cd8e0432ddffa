"""The survey of operations leaves out no method, and notices a wrong value."""

import numpy as np

from benchmarks.expressions import Expression, Operand
from benchmarks.measure import Result, _disagreements
from benchmarks.operation_table import EXEMPT, GROUPS
from benchmarks.survey import table
from benchmarks.work import OURS
from treadle import Tensor


def test_every_public_method_is_either_timed_or_exempt():
    public = {name for name in dir(Tensor) if not name.startswith("_") and callable(getattr(Tensor, name))}
    timed = {Expression(ours, "", {}).method for group in GROUPS for ours in (*group.smooth, *group.plain)}
    exempt = {name for names in EXEMPT.values() for name in names.split()}
    assert timed - public == {"__getitem__"}
    assert public - timed == exempt, "add the method to a group of benchmarks/operation_table.py, or to its EXEMPT"


def test_a_case_with_gradients_returns_them_after_its_output():
    operands = {"x": Operand((3, 5)), "y": Operand((3, 5), has_gradient=False), "unused": Operand((2,))}
    function, arguments = Expression("x.mul(y)", "", operands, takes_gradients=True)._for_treadle()
    x, y, cotangent = (argument.numpy() for argument in arguments)
    np.testing.assert_array_equal([output.numpy() for output in function(*arguments)], [x * y, cotangent * y])


def test_outputs_of_all_zeros_agree_only_with_zeros():
    zeros = [np.zeros(3)]
    assert list(_disagreements({"torch": zeros, "same": zeros, "other": [np.eye(3)[0]]}, 1e-4)) == ["other"]


class Named:
    def __init__(self, label):
        self.label = label

    def count_kernels(self):
        return 7


def test_the_table_has_the_lowest_ratio_first_and_names_the_failures():
    results = [Result(Named(label), {OURS: ours, "torch": 2}) for label, ours in [("fast", 1), ("slow", 8)]]
    results.append(Result(Named("broken"), {"torch": 2}, {OURS: "WRONG"}))
    assert table(results, "Ratio", float).splitlines()[2:] == [
        "| 0.25 | 8 s | 2 s | 7 | slow |",
        "| 2.00 | 1 s | 2 s | 7 | fast |",
        "",
        "- broken: treadle: WRONG",
    ]
