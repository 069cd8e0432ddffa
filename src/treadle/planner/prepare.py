"""The passes that give fusion a better graph to work on, in their order."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from treadle.analysis.policy import Policy
from treadle.ir.node import Node, Outputs, mapped, topological_order
from treadle.ir.ops import Op
from treadle.passes.checks import shorten_checks
from treadle.passes.concatenations import distribute_over_concatenations
from treadle.passes.exponentials import share_exponentials
from treadle.passes.factors import regroup_factors
from treadle.passes.hoist import hoist_from_loops
from treadle.passes.integers import narrow_factors
from treadle.passes.multiply_adds import contract_multiply_adds
from treadle.passes.ordering import settle_order
from treadle.passes.products import widen_products
from treadle.passes.reducers import reduce_in_one_pass
from treadle.passes.reductions import reduce_rows_first, split_reductions
from treadle.passes.rewriting import has_opts
from treadle.passes.scans import split_scans
from treadle.passes.scatters import split_scatters
from treadle.passes.simplify import simplify
from treadle.passes.sorting.lowering import lower_sorts
from treadle.passes.sums import exchange_sums
from treadle.passes.widening import delay_widening
from treadle.passes.writes import isolate_writes
from treadle.planner.emit import fitting_tasks
from treadle.support.recorder import recorder


def _unshared(node: Node, policy: Policy) -> Node:
    """`node` over its own copy of what its kernel computes, so that other readers cannot change that kernel."""
    order = topological_order([node])
    emitter, _ = fitting_tasks(order, [node], policy)
    copies: dict[Node, Node] = {}
    for each in order:
        if each is node or any(use.group.node is node for use in emitter.fusion.computed.get(each, ())):
            sources = tuple(map(copies.__getitem__, each.sources))
            copies[each] = Node(each.op, sources, each.arg, *each.type, each.origin)
        else:
            copies[each] = each if each.op is Op.PARAMETER else each.apply(Op.CONTIGUOUS)
    return copies[node]


def isolate_opts(outputs: Sequence[Node], policy: Policy) -> list[Node]:
    """Unshares each node with opts. This pass asks fusion what a kernel would compute, so it cannot be in `passes`."""
    if not any(map(has_opts, topological_order(outputs))):
        return list(outputs)
    return mapped(settle_order(Outputs(outputs)), lambda node: _unshared(node, policy) if has_opts(node) else node)


class GraphPass(NamedTuple):
    name: str
    run: Callable[[Sequence[Node], Policy], list[Node]]
    purpose: str
    then_simplify: bool = True


PASSES = (
    # First, because the others match plain forms, and find shared values only once equal nodes are merged.
    GraphPass("simplify", lambda outputs, _: simplify(outputs),
              "Applies algebraic rules that keep IEEE results, and merges equal nodes.", then_simplify=False),
    # These two match reductions as they were written, before any are merged or divided.
    GraphPass("share exponentials", share_exponentials,
              "Normalises by a log-sum-exp with the exponentials that its sum has taken already."),
    GraphPass("distribute over concatenations", distribute_over_concatenations,
              "Moves elementwise work into the pieces of a concatenation, and combines those of a reduced stack."),
    # Before the passes that look for products of two factors.
    GraphPass("regroup factors", regroup_factors,
              "Merges nested sums, moves constants out of their terms, and multiplies the other factors into two."),
    # Before any reduction is divided, whose reshape would hide the zero points.
    GraphPass("narrow factors", narrow_factors,
              "Brings a product of 8-bit integers, less their zero points, to the form that a matrix unit takes."),
    # Before hoisting, which prepares the loops that this makes.
    GraphPass("lower sorts", lambda outputs, policy: lower_sorts(outputs, policy.target),
              "Builds each sort and search from ordinary ops and loops, and finds no more of an order than is read."),
    # Early, so that the work which leaves a body goes through the passes below. A body gets them when it is planned.
    GraphPass("hoist from loops", lambda outputs, policy: hoist_from_loops(outputs, policy.target),
              "Merges equal loops, and moves invariant work, such as packing weights, out of their bodies."),
    # Before any reduction is divided, which would hide the nested sums.
    GraphPass("exchange sums", exchange_sums, "Exchanges nested sums, where that saves a pass over a large value."),
    GraphPass("pad before widening", delay_widening,
              "Pads 16-bit floats before they become float32, so that tensor cores can take the copy."),
    # Before any reduction is divided, so that its partial results are wide too.
    GraphPass("widen products", widen_products, "Carries a long product of float32 in float64, on a CPU."),
    # Before splitting, whose reshape would merge the rows that a product is staged by.
    GraphPass("reduce rows first", reduce_rows_first,
              "Reduces a fused product's rows before its columns, so that it has a loop to be staged in."),
    # These three come before splitting too, which divides the reductions that they make.
    GraphPass("shorten checks", shorten_checks, "Checks many indices by their greatest, so that no copy is stored."),
    GraphPass("split scatters", split_scatters,
              "Cuts a long scatter to few places into parts, each with a private copy of the result."),
    GraphPass("reduce in one pass", reduce_in_one_pass,
              "Does a reduction together with one that it needs, a block at a time, and merges the blocks' states."),
    GraphPass("split reductions", split_reductions,
              "Cuts a long reduction with few outputs into a partial one, for every core, and a final one."),
    GraphPass("split scans", split_scans, "Cuts a long scan into blocks, each of which starts from a shorter scan."),
    # After the last simplifying, which shows the writes that read their base.
    GraphPass("isolate writes", isolate_writes,
              "Stores values that read the base they are written to, so that the write can be in place.",
              then_simplify=False),
    # Nothing may merge equal nodes from here on, or the copies would be shared again.
    GraphPass("isolate opts", isolate_opts,
              "Gives a kernel with explicit opts its own copy of what it computes.", then_simplify=False),
    # Last, because it must see every reader of a product, and no other pass knows FMA.
    GraphPass("form FMAs", lambda outputs, _: contract_multiply_adds(outputs),
              "Turns a * b + c into one fused multiply-add, where nothing else reads the product.",
              then_simplify=False),
)  # fmt: skip


def prepared(outputs: list[Node], policy: Policy) -> list[Node]:
    outputs = Outputs(outputs)
    for name, run, _, then_simplify in PASSES:
        if (changed := run(outputs, policy)) != outputs:
            outputs = Outputs(recorder.passed(name, simplify(changed) if then_simplify else changed))
    return settle_order(outputs)
