"""Finding the line behind an error that a graph raises long after it was written.

Equal graphs share their code, which therefore knows no lines. Each graph keeps its own lines, which are read only
after a failure. A run that fails has overwritten nothing, so if several operations are in doubt it is run again.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import replace

from treadle.ir.dtype import dtypes
from treadle.ir.graph import Graph
from treadle.ir.index import Affine
from treadle.ir.node import Node, mapped, topological_order
from treadle.ir.ops import Failure, Fault, Op, checked_size, fault_of
from treadle.ir.sharding import is_distributed
from treadle.ir.turns import silenced
from treadle.passes.rewriting import has_opts
from treadle.runtime.executable import Executable, Wrapper, run_aside
from treadle.runtime.nan_checks import NanChecked
from treadle.runtime.versions import Versions
from treadle.support.blame import written_on
from treadle.support.errors import KernelOptError, TreadleError
from treadle.support.memory import Memory
from treadle.support.origins import Line, Origin
from treadle.support.settings import Settings

_TAG = Failure("OutOfRangeError", "the check of line {code} failed.")
"""The failure of a second run. Its code numbers the lines that are in doubt, from 1."""


def _all_nodes(graph: Graph) -> Iterator[Node]:
    """The graph's nodes, and those in the bodies of its loops."""
    for node in topological_order(graph.rebuild()):
        if node.op is Op.LOOP:
            yield from _all_nodes(node.arg.body.graph)
        yield node


def _changed(graph: Graph, change: Callable[[Node], Node]) -> Graph:
    """`graph` without its prints, and with `change` made to every node, also inside loops."""

    def everywhere(node: Node) -> Node:
        if node.op is not Op.LOOP:
            return change(node)
        body = replace(node.arg.body, graph=_changed(node.arg.body.graph, change))
        return Node(Op.LOOP, node.sources, node.arg._replace(body=body), *node.type, node.origin)

    inputs, outputs = silenced(graph).opened()
    return graph.changed(inputs, mapped(outputs, everywhere))


def _line_of(node: Node) -> Line | None:
    origin = node.origin or Origin()
    return origin.lines[0] if origin.lines else None


def _may_have_raised(node: Node, fault: Fault) -> bool:
    if node.op is not Op.CHECK:
        return False
    return node.arg == fault.check or (isinstance(node.arg, Affine) and not isinstance(fault.check, Failure))


def _tagged(check: Node, fault: Fault, number: int) -> Node:
    """`check`, made to wait for a second check, which fails with `number` if `check` is about to meet `fault`."""
    (source,) = check.sources
    size = Node.from_index(checked_size(check.arg), (), dtypes.int64, check.device).expand(check.shape)
    is_cause = source.cast(dtypes.int64).equals(fault.found) & size.equals(int(checked_size(fault.check)))
    zeros = is_cause.where(check.filled(number, dtypes.uint64), 0).apply(Op.CHECK, arg=_TAG)
    return check.with_sources((source + zeros.cast(source.dtype),))


def name_failed_check(
    error: Exception, graph: Graph, inputs: Sequence[Memory], sizes: Sequence[int], settings: Settings
) -> None:
    """Adds to `error` the line of the check that raised it, if a check did."""
    if (fault := fault_of(error)) is None:
        return
    lines = [*dict.fromkeys(_line_of(node) for node in _all_nodes(graph) if _may_have_raised(node, fault))]

    def tag(node: Node) -> Node:
        return _tagged(node, fault, lines.index(_line_of(node)) + 1) if _may_have_raised(node, fault) else node

    # Other ranks may not have failed, and would not take part.
    if len(lines) > 1 and not any(map(is_distributed, graph.devices)):
        try:
            run_aside(Versions(_changed(graph, tag), (), settings.quiet).executable(sizes), inputs, sizes)
        except (TreadleError, MemoryError) as again:
            if (tagged := fault_of(again)) and tagged.check == _TAG:
                lines = [lines[tagged.found - 1]]
    written_on(error, *lines)


def name_refused_opts(error: KernelOptError, graph: Graph, sizes: Sequence[int], settings: Settings) -> None:
    """Adds to `error` the line that gave the opts. If several gave some, each line's opts are tried alone."""

    def is_refused(line: Line | None) -> bool:
        def alone(node: Node) -> Node:
            return node.sources[0].apply(Op.CONTIGUOUS) if has_opts(node) and _line_of(node) != line else node

        try:
            Versions(_changed(graph, alone), (), settings.quiet).executable(sizes)
        except KernelOptError as again:
            return str(again) == str(error)
        return False

    lines = [*dict.fromkeys(_line_of(node) for node in _all_nodes(graph) if has_opts(node))]
    if len(lines) > 1:
        lines = [*filter(is_refused, lines)] or lines
    written_on(error, *lines)


class _Diagnosed(Wrapper):
    """Runs the code that serves `graph` when its variables are `sizes`, and names the line of a check that fails."""

    def __init__(self, shared: Executable, graph: Graph, sizes: Sequence[int], settings: Settings) -> None:
        super().__init__(shared)
        self._graph, self._sizes, self._settings = graph, sizes, settings

    def run(self, inputs: list[Memory], sizes: Sequence[int], results: list[Memory]) -> None:
        try:
            self._shared.run(inputs, sizes, results)
        except TreadleError as error:
            name_failed_check(error, self._graph, inputs, self._sizes, self._settings)
            raise


def diagnosed(
    shared: Executable, graph: Graph, sizes: Sequence[int], settings: Settings, unchecked: Container[int] = ()
) -> Executable:
    """`shared`, whose failures name the lines of `graph`. A graph without origins has nothing that can fail."""
    if not graph.origins:
        return shared
    own = _Diagnosed(shared, graph, sizes, settings)
    return NanChecked(own, graph, sizes, settings, unchecked) if settings.CHECK_NANS else own
