"""`plan`: what computing some tensors would run."""

from treadle.runtime.compute import gather_work
from treadle.runtime.program import lock, plan_for, runs_on_reference
from treadle.runtime.report import PlanReport
from treadle.runtime.sharded import is_sharded, partitioned, placement_of
from treadle.schedule.plan import Plan
from treadle.support.errors import DeviceError, DTypeError
from treadle.support.settings import Settings, settings
from treadle.tensor.core import Core


def plan(*tensors: Core) -> PlanReport:
    """What `Tensor.realize(*tensors)` would run. It computes nothing, and compiles only what BEAM must time."""
    for tensor in tensors:
        if not isinstance(tensor, Core):
            raise DTypeError(f"plan needs tensors, got {type(tensor).__name__}.")
    with lock:
        _, recording, donations = gather_work([tensor._node_to_compute() for tensor in tensors])
    tape = recording.tape
    if is_sharded(tape):
        placements = [placement_of(node.result.memory) if node.result else None for node in recording.inputs]
        tape, donations, *_ = partitioned(tape, donations, placements, settings())
    if runs_on_reference(tape):
        raise DeviceError("the REF device evaluates graphs without kernels, so it has no plan. Use CPU.")

    def make_plan(chosen: Settings) -> Plan:
        with lock:
            return plan_for(tape, donations, chosen)

    with lock:  # A search runs kernels.
        return PlanReport(make_plan(settings()), settings(), make_plan)
