"""Each program as a C function, and the function that chooses among them.

A program's frame holds its integers, then the address of its fault record, and then those of its blocks.
"""

from __future__ import annotations

from collections.abc import Container, Iterator, Mapping, Sequence

from treadle.backends.interface import FAULT
from treadle.exporting import c_text
from treadle.exporting.conditions import conditions_of, names_in_call
from treadle.exporting.interface import DTYPES, Interface
from treadle.exporting.planning import Planned, Version
from treadle.exporting.weights import Weights
from treadle.ir.dimensions import LoopIndex, over_loops
from treadle.ir.index import Index, Symbol, product, substitute
from treadle.ir.ops import FAILURE_CODES, Failure
from treadle.lazy.cell import Cell
from treadle.runtime.program import Launch, Location, Repeat, Step, launches, loops
from treadle.support.buffers import Buffer

_PARAMETERS = "instance *self, const int64_t *given, char **inputs, treadle_tensor *outputs, treadle_error *error"


def _definition(name: str, lines: Sequence[str]) -> str:
    body = "".join(f"  {line}\n" for line in lines)
    return f"static treadle_status {name}({_PARAMETERS}) {{\n{body}}}\n"


def _variables_in_call(planned: Planned, version: Version) -> dict[Symbol, str]:
    """Each variable of a version's program, as C."""
    names = names_in_call(planned.trace)
    return {own: c_text.size(traced.index, names) for own, traced in zip(version.variables, planned.trace.variables)}


class _Function:
    """The body of one program's function. Its blocks of memory are the program's inputs, and then its own."""

    def __init__(self, planned: Planned, version: Version, writer: PlanWriter) -> None:
        self._planned, self._version, self._program, self._writer = planned, version, version.program, writer
        self._names = {symbol: f"frame[{number}]" for number, symbol in enumerate(self._program.integers)}
        self._first_own = len(self._program.input_devices)
        self.block_bytes = [sizes for _, sizes in self._program.blocks]
        self._copies: list[str] = []
        self._results = [*map(self._result, range(len(self._program.outputs)))]

    def _word(self, block: int) -> int:
        """Where the frame holds a block's address."""
        return len(self._program.integers) + (0 if block == FAULT else 1 + block)

    def _pointer(self, location: Location) -> str:
        block, offset = location
        return f"(char *)(uintptr_t)frame[{self._word(block)}] + {offset}"

    def _bytes(self, output: int) -> Index:
        shape, dtype, _ = self._planned.trace.types[output]
        return product(shape) * dtype.itemsize

    def _result(self, output: int) -> int | None:
        """The block that will hold an output, or None for state that is in its place already."""
        block, written = self._program.outputs[output], self._planned.trace.written
        if block >= self._first_own:
            return block
        if output < len(written) and self._planned.sources[block] is written[output]:
            return None
        # The output is one of the inputs, which the caller may free, and a later write to the state may change.
        copy = self._first_own + len(self.block_bytes)
        self.block_bytes.append((self._bytes(output),))
        self._copies.append(self._copy(self._pointer((copy, 0)), block, output))
        return copy

    def _copy(self, to: str, block: int, output: int) -> str:
        nbytes = c_text.size(self._bytes(output), names_in_call(self._planned.trace))
        return f"copy_bytes({to}, {self._pointer((block, 0))}, {nbytes});"

    def _source(self, block: int) -> str:
        source = self._planned.sources[block]
        if isinstance(source, Buffer):
            return f"self->weights + {self._writer.weights.offset(source)}"
        return f"self->state[{self._writer.state[source]}].start" if isinstance(source, Cell) else f"inputs[{source}]"

    def _frame(self) -> Iterator[str]:
        """Declares the frame, and fills in all but the addresses of the program's own blocks."""
        program, variables = self._program, _variables_in_call(self._planned, self._version)
        yield f"int64_t frame[{self._word(self._first_own + len(self.block_bytes))}];"
        for symbol, name in self._names.items():
            yield f"{name} = {variables.get(symbol, symbol.low)};"
        yield f"frame[{self._word(FAULT)}] = WORD(self->fault);"
        # A weight that is only read through its packed copy is left out.
        used = {block for launch in launches(program.steps) for block, _ in launch.buffers} | {*program.outputs}
        used |= {loop.condition[0] for loop in loops(program.steps) if loop.condition}
        for block in sorted(used.intersection(range(self._first_own))):
            yield f"frame[{self._word(block)}] = WORD({self._source(block)});"

    def _reservations(self) -> Iterator[str]:
        """All memory is taken first, so that running out of it leaves the state as it was."""
        program = self._program
        counters: dict[Symbol, Index] = {}  # A block in a loop must be as large as any iteration needs it.
        for loop in loops(program.steps):
            counter, last = program.integers[loop.counter], substitute(loop.trips, counters) - 1
            counters[counter] = LoopIndex(counter.name, counter.low, counter.high, counter.serial, None, last).index
        names = self._names | names_in_call(self._planned.trace)
        for number, sizes in enumerate(self.block_bytes):
            nbytes = "0"
            for each in sizes:
                nbytes = f"larger({nbytes}, {c_text.size(over_loops(substitute(each, counters)), names)})"
            yield f"if (reserve(&self->blocks[{number}], {nbytes}, error)) return TREADLE_OUT_OF_MEMORY;"
            yield f"frame[{self._word(self._first_own + number)}] = WORD(self->blocks[{number}].start);"

    def _steps(self, steps: Sequence[Step]) -> Iterator[str]:
        for step in steps:
            if isinstance(step, Launch):
                yield from self._launch(step)
                continue
            assert isinstance(step, Repeat), "only a graph on several devices has other steps"
            counter, trips = f"frame[{step.counter}]", c_text.size(step.trips, self._names)
            condition = f" && *({self._pointer(step.condition)})" if step.condition else ""
            yield f"for ({counter} = 0; {counter} < {trips}{condition}; {counter}++) {{"
            yield from (f"  {line}" for line in self._steps(step.steps))
            yield "}"

    def _launch(self, launch: Launch) -> Iterator[str]:
        arguments = [(self._word(block), offset) for block, offset in launch.buffers]
        arguments += [(word, 0) for word in launch.integers]
        table = f"arguments + {self._writer.place_of(tuple(arguments))}, {len(arguments)}"
        yield f"launch(self, NAMED({launch.kernel}), {int(launch.kernel in self._writer.threaded)}, frame, {table});"
        if launch.fault is None:
            return
        if isinstance(check := launch.check, Failure):
            status, message = "TREADLE_BAD_VALUE", check.message.format(place="%1", code="%2")
            numbers = f"self->fault[1] / {FAILURE_CODES}, self->fault[1] % {FAILURE_CODES}"
        else:
            status, message = "TREADLE_BAD_INDEX", "index %1 is out of range for an axis of size %2."
            numbers = f"self->fault[1], {c_text.size(check, self._names)}"
        has_failed = f"*(int64_t *)({self._pointer(launch.buffers[launch.fault])})"
        yield f'if ({has_failed}) return fail(error, {status}, {c_text.string(message)}, "", {numbers});'

    def _finish(self) -> Iterator[str]:
        trace, names = self._planned.trace, names_in_call(self._planned.trace)
        yield from self._copies
        for output, (block, (shape, dtype, _)) in enumerate(zip(self._results, trace.types)):
            if block is None:
                continue
            if output < len(trace.written):
                yield self._copy(f"self->state[{self._writer.state[trace.written[output]]}].start", block, output)
                continue
            sizes = c_text.braced(c_text.size(each, names) for each in shape)
            fields = c_text.braced([sizes, len(shape), DTYPES.index(dtype), self._pointer((block, 0))])
            yield f"outputs[{output - len(trace.written)}] = (treadle_tensor){fields};"
        yield "return TREADLE_OK;"

    def lines(self) -> list[str]:
        return [*self._frame(), *self._reservations(), *self._steps(self._program.steps), *self._finish()]


class PlanWriter:
    def __init__(self, interface: Interface, state: Sequence[Cell], threaded: Container[str], weights: Weights) -> None:
        self.state: Mapping[Cell, int] = {cell: number for number, cell in enumerate(state)}
        self.threaded, self.weights = threaded, weights
        self.arguments: list[tuple[int, int]] = []
        """The arguments of all launches, each a word of the frame and an addend."""
        self.most_blocks = self.most_arguments = 0
        self._places: dict[tuple[tuple[int, int], ...], int] = {}
        self._functions: list[str] = []
        self._inputs = interface.inputs

    def place_of(self, arguments: tuple[tuple[int, int], ...]) -> int:
        """Where a launch's arguments start in the table. Launches with equal ones share them."""
        if arguments not in self._places:
            self._places[arguments] = len(self.arguments)
            self.most_arguments = max(self.most_arguments, len(arguments))
            self.arguments += arguments
        return self._places[arguments]

    def _function(self, lines: Sequence[str]) -> str:
        """Adds a function, and gives its name."""
        name = f"plan_{len(self._functions)}"
        self._functions.append(_definition(name, lines))
        return name

    def _choice(self, planned: Planned) -> Iterator[str]:
        """Runs the first version that fits if a call meets the trace's conditions, and otherwise falls through."""
        yield "do {"
        for number, (test, words) in enumerate(conditions_of(planned.trace, self._inputs)):
            yield f"  if (!({test})) {{"
            yield f"    if (furthest < {number}) furthest = {number}, unmet = {c_text.string(words)};"
            yield "    break;"
            yield "  }"
        for version in planned.versions:
            function, names = _Function(planned, version, self), _variables_in_call(planned, version)
            self.most_blocks = max(self.most_blocks, len(function.block_bytes))
            test = " && ".join(c_text.holds(each, names) for each in version.conditions) or "1"
            yield f"  if ({test}) return {self._function(function.lines())}(self, given, inputs, outputs, error);"
        yield '  return fail(error, TREADLE_BAD_SIZE, "these sizes give a value too many elements.", "", 0, 0);'
        yield "} while (0);"

    def text(self, plans: Sequence[Planned]) -> str:
        """All the functions. If no trace serves a call, the error comes from the one that it came nearest to."""
        lines = ["int furthest = -1;", 'const char *unmet = "";']
        lines += [line for each in plans for line in self._choice(each)]
        lines.append('return fail(error, TREADLE_BAD_SIZE, "the export needs %s.", unmet, 0, 0);')
        return "\n".join([*self._functions, _definition("run_plan", lines)])
