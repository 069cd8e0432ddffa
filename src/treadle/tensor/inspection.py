"""`plan`: what computing some tensors would run."""

from treadle.lazy.evaluation import gather_work
from treadle.passes.complex_numbers import without_complex
from treadle.runtime.attribution import numbered
from treadle.runtime.compiling import plan_for, runs_on_reference
from treadle.runtime.distributed.sharded import is_sharded, partitioned, placement_of
from treadle.runtime.report import PlanReport
from treadle.support.errors import DeviceError, DTypeError
from treadle.support.recorder import recorder
from treadle.support.settings import settings
from treadle.tensor.base import TensorBase


def plan(*tensors: TensorBase) -> PlanReport:
    """What `Tensor.realize(*tensors)` would run. It computes nothing, and compiles only what BEAM must time."""
    for tensor in tensors:
        if not isinstance(tensor, TensorBase):
            raise DTypeError(f"plan needs tensors, got {type(tensor).__name__}.")
    with recorder.telling(True):  # The origins name the calls, and the story is what a notebook draws.
        _, recording, donations, *_ = gather_work([tensor._value_to_compute() for tensor in tensors])
        graph = numbered(without_complex(recording.graph))
        if is_sharded(graph):
            placements = [placement_of(value.buffer.memory) if value.buffer else None for value in recording.inputs]
            graph, donations, *_ = partitioned(graph, donations, placements, settings())
        if runs_on_reference(graph):
            raise DeviceError("the REF device evaluates graphs without kernels, so it has no plan. Use CPU.")
        planned = plan_for(graph, donations, settings())
    return PlanReport(planned, settings())
