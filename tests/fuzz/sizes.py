"""A random program is jitted once and called at many sizes, against PyTorch."""

import contextlib
import math
import random
import re
import tempfile
from typing import NamedTuple

import torch

import treadle as td
from fuzz.program_generator import Unsuitable
from fuzz.script import DATA, IMPORTS, compare, on_model, random_settings, with_input_for, without_line, words
from fuzz.shrinking import without_each
from fuzz.size_generator import STEPS, SYMBOLS, Draft, is_measured
from treadle import Tensor
from treadle.runtime.versions import class_of
from treadle.support.errors import TreadleError

SMALL = [0, 1, 2, 2, 3, 4, 5, 6, 7, 8, 11, 12, 13, 15, 16]
SIZES = [*SMALL, 17, 17, 23, 31, 32, 48, 64, 65, 67, 128, 131, 256, 257, 509, 1024, 1025, 4096, 4097, 65536, 65537]
PROBE = (12, 7, 5)
"""The sizes at which each line is tried as it is drawn."""
MOST_ELEMENTS = {"CPU": 150_000, "REF": 5_000, "SIM": 3_000, "CUDA": 10_000, "CL": 50_000}
MOST_TRIPS = 70
"""The model runs loops and maps in Python."""
BOUND = 70
DIVISORS = (1, 2, 3, 4, 8)
"""A trace may write a size as a multiple of another, and it is then that other's class that counts."""
NEED_NUMBERS = (" if ", "min(", ":3]", "-20:", "groups=")
"""What a `Variable` cannot do: Python cannot compare it, and a slice is not cut short at its end."""
REFUSALS = (RuntimeError, IndexError, ZeroDivisionError)
MISFIT = re.compile("must match|cannot be multiplied|is invalid for input|Expected size for first two")
OUTER_GRADIENT = "(results[0] * results[0].flip(0)).sum().gradient(given[0])"
OF_VARIABLES = """
from fuzz.varying import with_sizes


def data(seed, shape, *options, plain=data, requires_grad=None):
    return with_sizes(plain(seed, [int(size) for size in shape], *options), shape)
"""


def _model(definitions, sizes, results):
    """In float64 and in float32."""
    code = f"{DATA}{definitions}\ngiven = arguments{sizes}\nresults = {results}"
    return [on_model(code, precision) for precision in (torch.float64, torch.float32)]


def _call_refused(jitted, given, refusal):
    """Sizes that do not fit each other must raise. Others that PyTorch refuses may have a result, but never a crash."""
    try:
        Tensor.realize(*jitted(*given)[0])
    except (TreadleError, ZeroDivisionError):
        return
    assert not MISFIT.search(str(refusal)), f"sizes were accepted that PyTorch refuses: {refusal}"


class Case(NamedTuple):
    inputs: dict[str, str]
    captured: frozenset[str]
    lines: tuple[str, ...]
    results: tuple[str, ...]
    calls: tuple[tuple[int, int, int], ...] = ()
    settings: dict[str, object] | None = None
    variables: tuple[int, int | None] | None = None
    """The bounds of n, m and k, if they are `Variable`s. Otherwise the program has `dynamic=True`."""
    is_differentiated: bool = False
    """Whether a gradient is taken through each call, from outside."""

    def definitions(self):
        used = words(" ".join((*self.lines, *self.results)))
        inputs = {name: text for name, text in self.inputs.items() if name in used}
        arguments = [name for name in inputs if name not in self.captured]
        lines = [
            *(f"{name} = {text}" for name, text in inputs.items() if name in self.captured),
            f"def arguments({', '.join(SYMBOLS)}):",
            f"    return [{', '.join(inputs[name] for name in arguments)}]",
            f"def program({', '.join(arguments)}):",
            *(f"    {line}" for line in self.lines),
            f"    return [{', '.join(self.results)}]",
            "def after(results, given):",
            f"    return [*results, *given{f', *{OUTER_GRADIENT}' * self.is_differentiated}]",
        ]
        return "\n".join(lines)

    def _code(self):
        """`given_for(sizes)` makes the arguments of a call."""
        if self.variables is None:
            return f"{IMPORTS}{DATA}\n{self.definitions()}\ngiven_for = lambda sizes: arguments(*sizes)"
        bound = f"(Variable(name, *{self.variables}).bind(size) for name, size in zip({SYMBOLS}, sizes))"
        return f"{IMPORTS}{DATA}{OF_VARIABLES}\n{self.definitions()}\ngiven_for = lambda sizes: arguments(*{bound})"

    def source(self):
        return (
            f"import treadle as td\ntd.Context(**{self.settings}).__enter__()\n{self._code()}\n"
            f"jitted = td.jit(program, dynamic={self.variables is None})\nfor sizes in {self.calls}:\n"
            "    given = given_for(sizes)\n    print([each.numpy() for each in after(jitted(*given), given)])"
        )

    def check(self):
        """How many calls were compared."""
        with contextlib.ExitStack() as stack:
            if self.settings.get("DEV") == "CUDA":
                import fake_cuda  # It needs cuda-bindings, which the other devices do without.

                stack.enter_context(fake_cuda.installed(stack.enter_context(tempfile.TemporaryDirectory())))
            stack.enter_context(td.Context(**self.settings))
            return self._compared()

    def _compared(self):
        exec(self._code(), scope := {})
        traces, seen, count = [], set(), 0

        def numbered(*given):
            traces.append(None)
            return scope["program"](*given), len(traces)

        jitted = td.jit(numbered, dynamic=self.variables is None)
        has_selection = any(word in line for line in self.lines for word in ("nonzero", "masked_select", "] < "))
        for sizes in self.calls:
            try:
                expected = _model(self.definitions(), sizes, "after(program(*given), given)")
            except (Unsuitable, ValueError):  # The result is left open, or an argument's size is negative.
                continue
            except REFUSALS as refusal:
                _call_refused(jitted, scope["given_for"](sizes), refusal)
                continue
            given, before = scope["given_for"](sizes), td.counters.compiled
            try:
                results, trace = jitted(*given)
            except (td.ShapeError, td.TraceError, IndexError):
                if self.variables is None:
                    raise
                return count  # A `Variable` is refused where its bounds or its value do not fit an operation.
            lengths = [int(size) for each in given for size in each.shape] + list(sizes)
            classes = trace, *(class_of(size // divisor) for size in lengths for divisor in DIVISORS)
            if classes in seen and not has_selection:
                assert td.counters.compiled == before, f"{sizes} compiled again, in classes that had been seen"
            seen.add(classes)
            for number, (found, *models) in enumerate(zip(scope["after"](results, given), *expected, strict=True)):
                compare(found.numpy(), *models, f"results[{number}] at {sizes}, against PyTorch")
            count += 1
        return count

    def _candidates(self):
        yield from (self._replace(calls=(each,)) for each in self.calls)
        yield from (self._replace(calls=fewer) for fewer in without_each(self.calls))
        yield from (self._replace(results=fewer) for fewer in without_each(self.results))
        for change in (without_line, with_input_for):
            yield from (change(self, place) for place in reversed(range(len(self.lines))))
        yield self._replace(is_differentiated=False)
        yield self._replace(settings={"DEV": "REF"})

    def simpler(self):
        return (each for each in self._candidates() if each.results and each.calls and each != self)


def _shape_at(shape, sizes):
    return tuple(eval(size, dict(zip(SYMBOLS, sizes), measured=int)) for size in shape)


def _case_of(draft, results):
    return Case(draft.inputs, frozenset(draft.captured), tuple(draft.lines), tuple(map(str, results)))


def _probed(draft, results):
    """The model's results, or None if it has none."""
    try:
        return _model(_case_of(draft, results).definitions(), PROBE, "program(*given)")
    except (Unsuitable, ValueError, *REFUSALS):
        return None


def _fits(draft, sizes, most):
    if max(_shape_at(draft.trips, sizes), default=0) > MOST_TRIPS:
        return False
    return all(math.prod(max(size, 1) for size in _shape_at(shape, sizes)) <= most for shape in draft.extents)


def _extended(draft, most):
    """With one more value, or None if the step that was drawn does not suit."""
    draft, choose = draft.copy(), draft.choose
    made = choose.choice(STEPS)(draft, choose.choice([draft.values[-1]] * 3 + [choose.choice(draft.values)]))
    if (
        not made
        or "None" in made[0]
        or not 0 < len(made[1]) <= 4
        or any("measured" in each for each in draft.inputs.values())
    ):
        return None
    value = draft.line(*made)
    if not _fits(draft, PROBE, most) or not (probed := _probed(draft, [value])):
        return None
    return draft if is_measured(value.shape) or probed[0][0].shape == _shape_at(value.shape, PROBE) else None


def _with_gradients(draft):
    """The draft and the gradients' texts, of which there are none if the model leaves them open."""
    longer, last = draft.copy(), draft.values[-1]
    targets = [name for name, text in draft.inputs.items() if "requires_grad" in text]
    targets = draft.choose.sample(targets, min(len(targets), draft.choose.randint(1, 2)))
    longer.lines.append(f"gradients = ({last} * {longer.operand(*last.shape)}).sum().gradient({', '.join(targets)})")
    gradients = [f"gradients[{number}]" for number in range(len(targets))]
    return (longer, gradients) if targets and _probed(longer, gradients) else (draft, [])


def _calls(draft, most, allowed):
    """Equal sizes come before unequal ones, and a size that changes often stays in its class."""
    choose, calls = draft.choose, []
    sizes = choose.choice([PROBE, (choose.choice(SIZES),) * len(SYMBOLS)])
    for _ in range(100):
        if sizes not in calls and all(size in allowed for size in sizes) and _fits(draft, sizes, most):
            calls.append(sizes)
        if len(calls) == 9:
            break
        sizes = list(calls[-1] if calls else PROBE)
        if choose.random() < 0.5:
            sizes = [choose.choice([*class_of(size), choose.randint(*class_of(size)), size]) for size in sizes]
        else:
            for place in {choose.randrange(len(SYMBOLS)), choose.randrange(2)}:
                sizes[place] = choose.choice(SIZES)
        sizes = tuple(sizes)
    return tuple(calls)


def _settings(choose, device):
    settings = {"DEV": device, "PCONTIG": choose.choice([1, 1, 2])}
    if device == "CPU":
        settings |= random_settings(choose)
        settings |= {"BEAM": 1, "BEAM_SECONDS": 0.2} if choose.random() < 0.04 else {}
    if device == "SIM":
        settings |= {"TARGET": choose.choice(["avx512", "neon", "sm_80", "sm_80"]), "THREADS": choose.choice([1, 4])}
    return settings


def draw(seed, device=None):
    choose = random.Random(seed)
    drawn = choose.choice(["CPU"] * 20 + ["SIM"] * 12 + ["REF"] * 6 + ["CUDA", "CL"])
    settings, draft = _settings(choose, device or drawn), Draft(choose)
    most, length = MOST_ELEMENTS[device or drawn], choose.randint(1, 6)
    draft.values.append(draft.input(("n", *(draft.size() for _ in range(choose.choice([0, 1, 1, 1, 2, 2]))))))
    for _ in range(10 * length):
        if len(draft.values) <= length:
            draft = _extended(draft, most) or draft
    results = [*dict.fromkeys([draft.values[-1], choose.choice([draft.values[-1], *draft.values[1:]])])]
    if choose.random() < 0.35:
        draft, gradients = _with_gradients(draft)
        results += gradients
    variables = choose.choice([None] * 5 + [(choose.randint(0, 4), BOUND), (choose.randint(0, 4), None)])
    if any(word in text for text in (*draft.lines, *draft.inputs.values()) for word in NEED_NUMBERS):
        variables = None
    least, greatest = variables or (0, None)
    calls = _calls(draft, most, range(least, (greatest or max(SIZES)) + 1))
    case = _case_of(draft, results)._replace(calls=calls, settings=settings, variables=variables)
    is_plain = variables is None and draft.dtype != "int32" and "x0" not in draft.captured
    return case._replace(is_differentiated=is_plain and choose.random() < 0.1)
