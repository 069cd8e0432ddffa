"""A program as text, checked on DEV=REF and then compiled, against its model in PyTorch."""

import re
from typing import NamedTuple

import numpy as np
import torch

from fuzz import model
from fuzz.model import Doubt
from fuzz.program_generator import Unsuitable
from fuzz.shrinking import without_each
from treadle import AxisType, KernelOptError, OptOps
from treadle.targets.target import runs_here, target_for

torch.set_num_threads(1)

IMPORTS = "import numpy as np\nimport treadle as td\nfrom treadle import AxisType, Opt, OptOps, Tensor, Variable\n"
DATA = """
def data(seed, shape, dtype, low=-3, high=4, special=None, requires_grad=None):
    values = np.array(np.random.default_rng(seed).integers(low, high, shape), float)
    if special and values.size:
        values.flat[seed % values.size] = float(special)
    return Tensor(values, dtype=dtype, requires_grad=requires_grad)
"""
GATED = """
@td.custom_vjp
def gated(a, b):
    return (a * b.tanh()).detach()


gated.defvjp(
    lambda a, b: (a * b.tanh(), (a, b.tanh())), lambda kept, g: (g * kept[1], g * kept[0] * (1 - kept[1] * kept[1]))
)
"""
ROUNDING = 1e-5
"""The error allowed in a rounded result, relative to the largest magnitude on the way to it."""
_OPTS, _SHARD = re.compile(r"opts=\[.*?\](?=\))"), re.compile(r"\.shard\(.*")


def random_settings(choose):
    targets = [name for name in ("host", "host", "avx2", "sse2") if runs_here(target_for(name, 1))]
    return {"TARGET": choose.choice(targets), "THREADS": choose.choice([1, 2, 2, 3, 8])}


def words(text):
    return set(re.findall(r"\w+", text))


def on_model(code, precision):
    model.state.precision, scope = precision, {**model.NAMES, "AxisType": AxisType, "OptOps": OptOps}
    try:
        exec(code, scope)
    finally:
        model.state.precision = torch.float64
    return scope["results"]


def compare(found, wide, narrow, label):
    assert (found.dtype.name, found.shape) == (wide.dtype, wide.shape), f"{label}: {found.dtype} {found.shape}"
    expected, rounded = (each.values.detach().numpy() for each in (wide, narrow))
    if wide.dtype not in model.FLOATS:
        return np.testing.assert_array_equal(found, expected, err_msg=label)
    found, tolerance, is_finite = found.astype(float), 0, np.isfinite(expected) & np.isfinite(rounded)
    if Doubt.ROUNDED in wide.cell.doubts:
        # PyTorch's own error in float32 shows how much the program amplifies rounding.
        error = np.abs(rounded[is_finite] - expected[is_finite]).max(initial=0)
        tolerance = ROUNDING * max(wide.cell.scale, 1) + 30 * error
    if Doubt.LOOSE in wide.cell.doubts:
        found, expected = found[is_finite], expected[is_finite]
    np.testing.assert_allclose(found, expected, 0, tolerance, err_msg=label)


def without_line(script, place):
    """Lines that read what it defined go too, and what they read takes their place among the results."""
    lines, lost, read = list(script.lines[:place]), set(), set()
    for number, line in enumerate(script.lines[place:]):
        if number == 0 or lost & words(line):
            lost, read = lost | set(re.findall(r"^(\w+) = ", line)), read | words(line)
        else:
            lines.append(line)
    defined = [name for line in lines for name in re.findall(r"^(\w+) = ", line)]
    results = [each for each in script.results if not lost & words(each)]
    results += [name for name in defined if name in read and name not in results]
    return script._replace(lines=tuple(lines), results=tuple(results))


def with_input_for(script, place):
    """Fresh data stands for what the line computed, going by its comment."""
    match = re.fullmatch(r"(\w+) = .*  # (\w+)(\(.*\))", script.lines[place])
    if not match:
        return script
    name, dtype, shape = match.groups()
    inputs = {**script.inputs, name: f"data({place}, {shape}, {dtype!r})"}
    return script._replace(inputs=inputs, lines=script.lines[:place] + script.lines[place + 1 :])


class Script(NamedTuple):
    sizes: dict[str, int]
    """Constants that the other texts use, and that shrinking lowers."""
    inputs: dict[str, str]
    captured: frozenset[str]
    """The inputs that are not arguments. The lines do not write to them."""
    lines: tuple[str, ...]
    results: tuple[str, ...]
    settings: dict[str, object]
    jit: bool
    between: str = ""
    """What runs after each call of a jitted program, of which there are then three."""
    dynamic: bool = False
    """Whether a jitted program takes the sizes of its arguments at run time."""

    def code(self):
        used = words(" ".join((*self.lines, *self.results)))
        inputs = {name: text for name, text in self.inputs.items() if name in used}
        arguments = [name for name in inputs if name not in self.captured]
        tensors = [name for name in arguments if inputs[name].startswith("data")]
        calls = 3 if self.between else 2
        lines = [
            DATA,
            *[GATED] * ("gated" in used),
            *(f"{name} = {size}" for name, size in self.sizes.items()),
            *["@td.jit(dynamic=True)" if self.dynamic else "@td.jit"] * self.jit,
            f"def program({', '.join(arguments)}):",
            *(f"    {line}" for line in self.lines),
            f"    return [{', '.join(self.results)}]\n",
            f"with td.Context({', '.join(f'{name}={value!r}' for name, value in self.settings.items())}):",
            *(f"    {name} = {text}" for name, text in inputs.items() if name in self.captured),
            "    results = []",
            f"    for call in range({calls if self.jit else 1}):",
            *(f"        {name} = {inputs[name]}" for name in arguments),
            f"        results += [*program({', '.join(arguments)}), {', '.join(tensors)}]",
            "        Tensor.realize(*results)",
            *[f"        {self.between}"] * bool(self.between and self.jit),
        ]
        return "\n".join(lines)

    def source(self):
        return f"{IMPORTS}{self.code()}\nprint([each.numpy() for each in results])"

    def expected(self):
        """The results in float64 and in float32."""
        return [on_model(self.code(), precision) for precision in (torch.float64, torch.float32)]

    def is_suitable(self):
        try:
            return bool(self.expected())
        except Unsuitable:
            return False

    def check(self):
        """Whether the results were compared, as they are unless shrinking broke the program or its opts are refused."""
        try:
            wide, narrow = self.expected()
        except Exception:
            return False
        plain = self._replace(
            lines=tuple(_OPTS.sub("", line) for line in self.lines), settings={**self.settings, "DEV": "REF"}
        )
        for device, code in (("REF", plain.code().replace("'CPU", "'REF")), ("CPU", self.code())):
            scope = {}
            try:
                exec(IMPORTS + code, scope)
            except KernelOptError:
                if _OPTS.search(code):
                    return False
                raise
            for number, (found, *expected) in enumerate(zip(scope["results"], wide, narrow, strict=True)):
                compare(found.numpy(), *expected, f"results[{number}] on {device}, against PyTorch")
        return True

    def _candidates(self):
        yield from (self._replace(results=fewer) for fewer in without_each(self.results))
        for change in (without_line, with_input_for):
            yield from (change(self, place) for place in reversed(range(len(self.lines))))
        yield self._replace(jit=False)
        yield self._replace(dynamic=False)
        yield self._replace(between="")
        yield self._replace(inputs={name: _SHARD.sub("", text) for name, text in self.inputs.items()})
        yield self._replace(inputs={name: re.sub(", special='.*?'", "", text) for name, text in self.inputs.items()})
        yield self._replace(lines=tuple(_OPTS.sub("", line) for line in self.lines))
        yield from (self._replace(settings=dict(fewer)) for fewer in without_each([*self.settings.items()]))
        for name, size in self.sizes.items():
            smaller = [each for each in dict.fromkeys([1, size // 2, size - 1]) if 0 < each < size]
            yield from (self._replace(sizes={**self.sizes, name: each}) for each in smaller)

    def simpler(self):
        return (each for each in self._candidates() if each.results and each.code() != self.code())
