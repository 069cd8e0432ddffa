"""One kernel for many small calls that differ only in their numbers, as a Python loop over `y[i] = i` makes them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import replace

from treadle.ir.index import Index, Symbol
from treadle.kernel.ir.expression import Argument, Space, Storage
from treadle.kernel.ir.numbers import put_together, taken_apart
from treadle.kernel.ir.stages import Kernel, volume
from treadle.planner.plan import Call

FEWEST_SHARING = 8
"""A model has fewer kernels of one form than this, one for each width, and those are better left exact."""
MOST_POINTS = 1 << 22
"""A kernel with more takes about as long to run as to compile."""
MOST_ARGUMENTS = 8
"""What a GPU's kernel has room for, beside its buffers."""


def _may_be_shared(call: Call) -> bool:
    kernel = call.kernel
    if call.kind != "kernel" or call.opts is not None or len(kernel.stages) != 1:
        return False
    (stage,) = kernel.stages
    if stage.guards or stage.term_guards or stage.support:
        return False  # Their numbers are not taken apart, so every call would get the first kernel's.
    return all(each.space is Space.GLOBAL for each in kernel.written) and volume(kernel.axes) <= MOST_POINTS


def _covering(buffers: Sequence[Storage]) -> Storage:
    """One buffer whose range of lengths takes in those of all `buffers`."""
    least, most = min(each.size - each.shortfall for each in buffers), max(each.size for each in buffers)
    return Storage.of(buffers[0].name, buffers[0].dtype, Symbol("length", least, most).index)


def _shared(numbers: dict[Kernel, list[int]]) -> dict[Kernel, tuple[Kernel, tuple[Symbol, ...]]]:
    """For each kernel of one form: the general kernel, and its own arguments to that, as symbols with one value."""
    first = next(iter(numbers))
    series = list(zip(*numbers.values()))  # For each number of the form, its value in each kernel.
    varying = [values for values in dict.fromkeys(series) if min(values) < max(values)]
    if len(first.variables) + len(varying) > MOST_ARGUMENTS:
        return {}
    arguments = {
        values: Argument(f"v{number}", min(values), max(values))
        for number, values in enumerate(varying, len(first.variables))
    }
    general: list[Index] = [arguments[values].index if values in arguments else values[0] for values in series]
    buffers = [*map(_covering, zip(*(kernel.buffers for kernel in numbers)))]
    kernel = replace(put_together(first, general, buffers), variables=(*first.variables, *arguments.values()))
    return {
        own: (kernel, tuple(Symbol(str(values[place]), values[place], values[place]) for values in varying))
        for place, own in enumerate(numbers)
    }


def with_shared_kernels(calls: Sequence[Call]) -> tuple[Call, ...]:
    kernels = dict.fromkeys(call.kernel for call in calls if _may_be_shared(call))
    if len(kernels) < FEWEST_SHARING:
        return tuple(calls)
    forms: dict[Hashable, dict[Kernel, list[int]]] = defaultdict(dict)
    for kernel in kernels:
        form, numbers = taken_apart(kernel)
        forms[form][kernel] = numbers
    shared: dict[Kernel, tuple[Kernel, tuple[Symbol, ...]]] = {}
    for members in forms.values():
        if len(members) >= FEWEST_SHARING:
            shared |= _shared(members)

    def changed(call: Call) -> Call:
        if call.kernel not in shared or not _may_be_shared(call):
            return call
        kernel, numbers = shared[call.kernel]
        return replace(call, kernel=kernel, variables=(*call.variables, *numbers))

    return tuple(map(changed, calls) if shared else calls)
