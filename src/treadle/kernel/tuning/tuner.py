"""The steps that schedules are written in. Each is one or more opts, and axes go by name."""

from __future__ import annotations

from collections.abc import Sequence

from treadle.ir.opt import AxisType, Opt, OptOps
from treadle.kernel.ir.expression import Storage
from treadle.kernel.ir.stages import Axis, Kernel
from treadle.kernel.opts.apply import apply_opt
from treadle.targets.target import Target


class Tuner:
    def __init__(self, kernel: Kernel, target: Target) -> None:
        self.kernel, self.target = kernel, target

    def __getitem__(self, name: str) -> Axis:
        return next(axis for axis in self.kernel.axes if axis.name == name)

    def apply(self, op: OptOps, name: str | int, arg: object) -> None:
        self.kernel = apply_opt(self.kernel, Opt(op, name, arg), self.target)

    def pad(self, name: str, multiple: int) -> None:
        if self[name].extent % multiple != 0:
            self.apply(OptOps.PADTO, name, multiple)

    def split(self, name: str, amount: int, role: AxisType, top: bool = False) -> list[str]:
        """Pads if need be. Gives the names of the new axes: none for an amount of 1."""
        if amount == 1:
            return []
        self.pad(name, amount)
        before = {axis.name for axis in self.kernel.axes}
        self.apply(OptOps.SPLIT, name, (amount, role, top) if top else (amount, role))
        return [axis.name for axis in self.kernel.axes if axis.name not in before]

    def take(self, name: str, amount: int, role: AxisType) -> None:
        """As `split`, but leaves no loop of one iteration behind."""
        if self[name].extent == amount > 1:
            self.convert(name, role)
        else:
            self.split(name, amount, role)

    def convert(self, name: str, role: AxisType) -> None:
        self.apply(OptOps.SPLIT, name, (0, role))

    def share_out(self, names: Sequence[str]) -> None:
        for name in names:
            self.convert(name, AxisType.THREAD)

    def demote(self, name: str, rows: int) -> None:
        self.pad(name, rows)
        self.apply(OptOps.DEMOTE, name, rows)

    def stage(self, name: str, operand: Storage) -> range:
        """Stages `operand` inside the loop `name`. Gives the places of the stages that this adds."""
        count, first = len(self.kernel.stages), self.kernel.stages.index(self.kernel.inside(self[name])[0])
        self.apply(OptOps.STAGE, name, operand.name)
        return range(first, first + len(self.kernel.stages) - count)

    def reorder(self, names: Sequence[str]) -> None:
        """Puts these loops in this order, in the places that they have between them."""
        for place, name in enumerate(names):
            current = [axis.name for axis in self.kernel.axes if axis.name in names]
            if current[place] != name:
                self.apply(OptOps.SWAP, current[place], name)
