"""A kernel that Treadle gets in another spelling than its peers."""

import dataclasses

from benchmarks.kernels import Function, Kernel
from benchmarks.work import OURS, Amount, Runner


@dataclasses.dataclass(frozen=True)
class Respelled:
    label: str
    usual: Kernel
    """What the peers run."""
    function: Function
    """What Treadle runs, on the same operands."""

    @property
    def amount(self) -> Amount | None:
        return self.usual.amount

    def prepare(self, engine: str) -> Runner:
        if engine == OURS:
            return dataclasses.replace(self.usual, function=self.function).prepare(OURS)
        return self.usual.prepare(engine)
