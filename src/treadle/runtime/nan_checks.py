"""CHECK_NANS. A graph runs as it always does, and only if a NaN may have reached a result is its trail followed."""

from __future__ import annotations

from collections.abc import Container, Sequence
from typing import NamedTuple

from treadle.ir.graph import Graph
from treadle.ir.node import Node, parameter
from treadle.ir.ops import Op
from treadle.ir.sharding import is_group
from treadle.ir.turns import silenced
from treadle.passes.complex_numbers import without_complex
from treadle.passes.nans import CAUSES, CODE, Codes, InfinityTrails, NanTrails, greatest_code, is_nan
from treadle.runtime.executable import Executable, run_aside
from treadle.runtime.versions import Versions
from treadle.support.blame import line_text
from treadle.support.caching import cached_property
from treadle.support.errors import NanError
from treadle.support.memory import Memory
from treadle.support.origins import Origin
from treadle.support.settings import Settings


def _subject(node: Node) -> str:
    origin = node.origin or Origin()
    operation = f"`{origin.method}`" if origin.method else "an operation"
    return f"the gradient of {operation}" if origin.is_gradient else operation


def _place(node: Node) -> str:
    lines = (node.origin or Origin()).lines
    return "\n".join(["at", *map(line_text, lines)]) if lines else "which was written before CHECK_NANS was set."


class _GreatestCode:
    """Finds the greatest of some `codes`, which are made from `inputs` and the variables of `graph`."""

    def __init__(self, graph: Graph, inputs: Sequence[Node], codes: Sequence[Codes], settings: Settings) -> None:
        greatest = [greatest_code(own) for own in codes if own]
        outputs = [node.apply(Op.COPY, arg="CPU") if is_group(node.device) else node for node in greatest]
        self._versions = Versions(graph.changed(inputs, outputs), (), settings.quiet) if outputs else None

    def __call__(self, inputs: Sequence[Memory], sizes: Sequence[int]) -> int:
        results = run_aside(self._versions.executable(sizes), inputs, sizes) if self._versions else []
        return max((int(memory.array(CODE.numpy, ())) for memory in results), default=0)


class _Followed(NamedTuple):
    find_maker: _GreatestCode
    """Gives the code of the operation that made a NaN in the results."""
    may_hide: bool
    """Whether a NaN could decide an integer or a bool, where it would not show."""


class NanChecked(Executable):
    """Runs the code that serves `graph` when its variables are `sizes`. It overwrites no input, since it may raise."""

    def __init__(
        self, shared: Executable, graph: Graph, sizes: Sequence[int], settings: Settings, unchecked: Container[int]
    ) -> None:
        self._shared, self._sizes, self._settings = shared, sizes, settings
        self._checked = [number for number in range(len(graph.outputs)) if number not in unchecked]
        graph = graph._replace(outputs=tuple(graph.outputs[number] for number in self._checked))
        self._graph, self._trails = without_complex(silenced(graph)), NanTrails()
        self.unchanged, self.homes = shared.unchanged, shared.homes
        steps = [self._graph.steps[place] for place in self._graph.outputs]
        results = [parameter(shape, dtype, device, number) for number, (*_, shape, dtype, device) in enumerate(steps)]
        self._has_nan = _GreatestCode(self._graph, results, [*map(self._trails.given_codes, results)], settings)
        self._are_floats = all(node.dtype.is_float for node in results)

    def _follow(self, trails: NanTrails) -> tuple[list[Node], list[tuple[Node, Codes]]]:
        """The graph's inputs, and each of its outputs with its codes."""
        inputs, outputs = self._graph.opened()
        return inputs, trails.of(outputs, {node: trails.given_codes(node) for node in inputs})

    @cached_property
    def _followed(self) -> _Followed:
        inputs, found = self._follow(self._trails)
        may_hide = any(codes and not node.dtype.is_float for node, codes in found)
        return _Followed(_GreatestCode(self._graph, inputs, [codes for _, codes in found], self._settings), may_hide)

    def _maker_of_infinity(self, inputs: Sequence[Memory]) -> Node | None:
        trails = InfinityTrails()
        parameters, found = self._follow(trails)
        of_nans = [is_nan(node).where(codes, 0) if codes and node.dtype.is_float else codes for node, codes in found]
        return trails.makers.get(_GreatestCode(self._graph, parameters, of_nans, self._settings)(inputs, self._sizes))

    def _error(self, maker: Node, inputs: Sequence[Memory]) -> NanError:
        message = f"{_subject(maker)} made a NaN, {CAUSES[maker.op]}, {_place(maker)}"
        earlier = self._maker_of_infinity(inputs) if "infinit" in CAUSES[maker.op] else None
        if earlier and (_subject(earlier), _place(earlier)) != (_subject(maker), _place(maker)):
            message += f"\nAn infinity came from {_subject(earlier)}, {_place(earlier)}"
        parameters, _ = self._graph.opened()
        codes = [*map(self._trails.given_codes, parameters)]
        if _GreatestCode(self._graph, parameters, codes, self._settings)(inputs, self._sizes):
            message += "\nThe data held a NaN already, which may be the cause."
        return NanError(message)

    def run(self, inputs: list[Memory], sizes: Sequence[int], results: list[Memory]) -> None:
        own = [memory.copy() if number in self._shared.overwritten else memory for number, memory in enumerate(inputs)]
        found: list[Memory] = []
        self._shared.run(own, sizes, found)
        checked = [found[number] for number in self._checked]
        is_suspect = (not self._are_floats and self._followed.may_hide) or self._has_nan(checked, self._sizes)
        if is_suspect and (maker := self._trails.makers.get(self._followed.find_maker(inputs, self._sizes))):
            raise self._error(maker, inputs)
        results += found
