"""Plans, kernels and nests as text, and their verifiers, each given a planted fault."""

from dataclasses import replace

import pytest
from tensor.oracle import normal

from treadle import AxisType, Tensor, dtypes
from treadle.kernel.ir.expression import Space, Storage, load
from treadle.kernel.ir.nest import Assign, For, nest_text, verify_nest
from treadle.kernel.ir.stages import verify_kernel
from treadle.kernel.ir.text import kernel_text
from treadle.kernel.lower.lowering import lower
from treadle.lazy.evaluation import gather_work
from treadle.planner.plan import Region, plan_text, verify_plan
from treadle.runtime.compiling import plan_for
from treadle.support.errors import VerificationError
from treadle.support.settings import settings

STRAY = Storage("stray", dtypes.float32, 64, Space.GLOBAL)


@pytest.fixture(scope="module")
def plan():
    total = (Tensor(normal(3, 16)) + 1).contiguous().sum(1)
    _, recording, donations, *_ = gather_work([total._value])
    return plan_for(recording.graph, donations, settings())


def test_plan_text(plan):
    assert plan_text(plan).splitlines() == [
        "kernel map_48(scratch, input0)",
        "kernel reduce_3_16(result0, scratch)",
        "return result0",
    ]


def test_kernel_text(plan):
    assert kernel_text(plan.calls[1].kernel).splitlines() == [
        "kernel reduce_3_16(out0: float32[3], in0: float32[48])",
        "  loop i0 < 3",
        "    reduce r0 < 16",
        "      out0[i0] = sum(in0[16*i0 + r0] over r0)",
    ]


def test_nest_text(plan):
    assert nest_text(lower(plan.calls[0].kernel)).splitlines() == [
        "for i0 in index(0) .. index(48)",
        "  out0[i0] = (in0[i0] + 1.0)",
    ]


def with_first_call(plan, **changes):
    return replace(plan, calls=(replace(plan.calls[0], **changes), *plan.calls[1:]))


PLAN_FAULTS = {
    "too early": lambda plan: replace(plan, calls=plan.calls[::-1]),
    "past the end of scratch": lambda plan: replace(plan, scratch_bytes=plan.scratch_bytes - 1),
    "past the end of result0": lambda plan: replace(plan, result_bytes=(8,)),
    "wrong number of buffers": lambda plan: with_first_call(plan, regions=plan.calls[0].regions[:1]),
    "wrong number of variables": lambda plan: with_first_call(plan, variables=(plan.calls[0].kernel.axes[0].symbol,)),
    "unannounced": lambda plan: with_first_call(plan, regions=(Region("input", 0),) * 2),
}


@pytest.mark.parametrize("message", PLAN_FAULTS)
def test_a_faulty_plan_is_caught(plan, message):
    verify_plan(plan)
    with pytest.raises(VerificationError, match=message):
        verify_plan(PLAN_FAULTS[message](plan))


def with_store(holder, **changes):
    return replace(holder, stores=(holder.stores[0]._replace(**changes),))


def with_roles(stage, *roles):
    return replace(stage, axes=tuple(replace(axis, type=role) for axis, role in zip(stage.axes, roles)))


KERNEL_FAULTS = {
    "not bound": lambda stage: replace(stage, axes=stage.axes[1:]),
    "one name": lambda stage: replace(stage, axes=(*stage.axes, replace(stage.axes[0], extent=2))),
    "out of order": lambda stage: with_roles(stage, AxisType.VECTOR, AxisType.REDUCE),
    "two lane axes": lambda stage: with_roles(stage, AxisType.VECTOR, AxisType.VECTOR),
    "one Reduce": lambda stage: replace(stage, reduced=frozenset()),
    "inside its sum": lambda stage: with_store(stage, address=stage.axes[1].index),
    "wrong dtype": lambda stage: with_store(stage, value=stage.reduction.cast(dtypes.int32)),
    "no argument": lambda stage: with_store(stage, storage=STRAY),
    "read before it is written": lambda stage: with_store(stage, value=stage.reduction + load(STRAY, 0)),
}


@pytest.mark.parametrize("message", KERNEL_FAULTS)
def test_a_faulty_kernel_is_caught(plan, message):
    kernel = plan.calls[1].kernel
    verify_kernel(kernel)
    with pytest.raises(VerificationError, match=message):
        verify_kernel(kernel.with_stages(map(KERNEL_FAULTS[message], kernel.stages)))


NEST_FAULTS = {
    "not bound": lambda loop, assign: assign,
    "inside itself": lambda loop, assign: replace(loop, body=(loop,)),
    "serial axis is in a tile": lambda loop, assign: replace(assign, tile=(loop.axis,)),
    "unknown buffer": lambda loop, assign: with_store(assign, value=load(STRAY, 0)),
    "changes dtype": lambda loop, assign: with_store(assign, value=assign.stores[0].value.cast(dtypes.int32)),
}


@pytest.mark.parametrize("message", NEST_FAULTS)
def test_a_faulty_nest_is_caught(plan, message):
    nest = lower(plan.calls[0].kernel)
    verify_nest(nest)
    (loop,) = nest.body
    (assign,) = loop.body
    assert isinstance(loop, For) and isinstance(assign, Assign)
    with pytest.raises(VerificationError, match=message):
        verify_nest(replace(nest, body=(NEST_FAULTS[message](loop, assign),)))
