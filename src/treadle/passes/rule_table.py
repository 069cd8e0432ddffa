"""One rule for each op: the table that gradients, batching and placement each keep."""

from collections.abc import Callable
from typing import TypeVar

from treadle.ir.ops import Op

Rule = TypeVar("Rule")


class RuleTable(dict[Op, Rule]):
    def rule(self, *ops: Op) -> Callable[[Rule], Rule]:
        """A decorator that makes a function the rule for `ops`."""

        def register(function: Rule) -> Rule:
            self.update(dict.fromkeys(ops, function))
            return function

        return register
