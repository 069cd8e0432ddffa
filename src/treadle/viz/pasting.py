"""Which tensor a kernel's opts belong to, and whether they would apply if they were pasted there."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from treadle.analysis.policy import Policy
from treadle.ir.graph import record
from treadle.ir.node import Node, type_text
from treadle.ir.ops import Op
from treadle.ir.shape import capacity
from treadle.ir.sharding import members
from treadle.passes.rewriting import has_opts
from treadle.planner.names import computed_words
from treadle.planner.planning import make_plan
from treadle.planner.tasks import Task
from treadle.runtime.kernels import Request, optimised
from treadle.runtime.packing import PACKED
from treadle.support.errors import KernelOptError
from treadle.support.origins import Origin
from treadle.support.settings import Settings
from treadle.support.traversal import postorder
from treadle.viz.places import Json

_DIFFERENT = "Stored with opts, that tensor gets a kernel with other axes, so start from what td.plan then shows."


def _steps(nodes: Iterable[Node]) -> set[int | None]:
    """The steps of the user's graph that `nodes` come from."""
    return {node.origin.step for node in nodes if node.origin}


def _stored(task: Task) -> list[Node]:
    return [write.node for write in task.group.writes] if task.group else []


def _visible_type(node: Node) -> str:
    """A reduction's node keeps its axes, which the user's tensor mostly does not."""
    reduced = node.arg.axes if node.op is Op.REDUCE else ()
    return type_text(node.dtype, tuple(size for axis, size in enumerate(node.shape) if axis not in reduced))


class Pasting:
    """Tries out the opts of the kernel of one of a plan's `tasks`. `written` is the user's graph, sources first."""

    def __init__(self, task: Task, tasks: Sequence[Task], written: Sequence[Node]) -> None:
        self._task, self._tasks, self._written = task, tasks, written
        root, steps = task.node, _steps([task.node])
        alike = [node for node in reversed(written) if _steps([node]) == steps]
        self._tensor = next((node for node in alike if capacity(node.shape) == capacity(root.shape)), None)
        self._is_sharded = len({device for node in alike for device in members(node.device)}) > 1

    def _inputs(self) -> set[Node]:
        """The nodes at which the trial plan starts: those stored two kernels earlier, since planning all takes long."""
        reads = set(self._task.reads)
        near = [task for task in self._tasks if task is self._task or not reads.isdisjoint(task.writes)]
        far = _steps(node for task in self._tasks for node in _stored(task))
        far -= _steps(node for task in near for node in task.members)
        return {node for node in self._written if node.op is Op.OUTPUT or not far.isdisjoint(_steps([node]))}

    def _applies(self, tensor: Node, request: Request, settings: Settings) -> bool:
        """Whether `tensor`, given the kernel's opts, is planned as a kernel with the same axes."""
        inputs, pasted = self._inputs(), tensor.apply(Op.CONTIGUOUS, arg=optimised(request).opts)
        order = postorder([pasted], lambda node: () if node in inputs else node.sources)
        graph = record(order, [pasted], {node: node for node in inputs}).graph
        policy = Policy(request.target, settings.PCONTIG, settings.ALLREDUCE)
        calls = make_plan(graph.rebuild(), (), policy, is_named=False).calls
        try:
            kernels = [optimised(Request.of(call, settings)) for call in calls if call.opts == pasted.arg]
        except KernelOptError:
            return False
        return any(kernel.axes == optimised(request).axes for kernel in kernels)

    def _reads_packed_weight(self) -> bool:
        sources = (source for node in self._task.members for source in node.sources)
        return any(node.op is Op.PARAMETER and node.origin and node.origin.method == PACKED for node in sources)

    def verdict(self, origin: Origin, request: Request, settings: Settings) -> Json:
        """The tensor that takes the opts, if the user's program has one, and any obstacle to pasting them there.

        `origin` is that of the kernel's result.
        """
        if origin.is_gradient:
            return {"obstacle": "The kernel computes a gradient, which is no tensor on any line, so it takes no opts."}
        if self._is_sharded:
            return {"obstacle": "The kernel computes one shard, and opts are for the kernel of a whole tensor."}
        if self._tensor is None:
            return {"obstacle": "The kernel stores a value that the compiler added, so it takes no opts."}
        owner = {"tensor": _visible_type(self._tensor), "maker": origin.method or computed_words(self._tensor)}
        if has_opts(self._tensor):
            return owner | {"isGiven": True}
        if self._reads_packed_weight():
            return owner | {"obstacle": f"They are for a weight that jit has packed. {_DIFFERENT}"}
        return owner if self._applies(self._tensor, request, settings) else owner | {"obstacle": _DIFFERENT}
