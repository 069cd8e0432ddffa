"""Programs that mix views, writes, dtypes, NaN, derivatives, jit, loops, vmap, sharding and opts, against PyTorch.

Each piece of text is tried on the model as it is drawn, and is dropped if it has no single right answer.
"""

import math
import random

from fuzz import model
from fuzz.model import FLOATS
from fuzz.opts import random_opts
from fuzz.program_generator import Unsuitable, need
from fuzz.script import DATA, GATED, IMPORTS, Script, random_settings, words
from fuzz.shardings import ALGORITHMS, group, random_placement

DTYPES = ["float32"] * 12 + ["float64", "float64", "float16", "bfloat16", "int32", "int32", "int8", "int64", "bool"]
SIZES = [1, 2, 2, 3, 3, 4, 4, 5, 6, 7, 8, 9, 16, 17, 33]
LONG_SIZES = [64, 70, 129, 257, 300, 1031]
MOST_ELEMENTS, MOST_TRIPS, MOST_ROWS, DEEPEST = 100_000, 9, 24, 2
OPERATIONS = {}


def operation(weight):
    """`function(draft, text, value)` gives the text of an expression that uses `text`, whose model is `value`."""
    return lambda function: OPERATIONS.setdefault(function, weight)


class _Draft:
    def __init__(self, choose):
        self.choose, self.scope = choose, dict(model.NAMES)
        exec(DATA + GATED, self.scope)
        self.inputs, self.lines, self.visible, self.parameters = {}, [], [], []
        self.writable, self.written, self.depth, self.names = set(), [], 0, 0
        self.specials = choose.choice([[]] * 3 + [["nan"], ["inf", "-inf"], ["nan", "inf", "-inf"]])
        self.devices = group("CPU", choose.randint(2, 3)) if choose.random() < 0.2 else None
        self.long_sizes = LONG_SIZES if choose.random() < 0.35 else []

    def name(self, stem):
        self.names += 1
        return f"{stem}{self.names}"

    def value(self, text):
        found = eval(text, self.scope)
        need(math.prod(found.shape) <= MOST_ELEMENTS and found.ndim <= 5)
        return found

    def size(self):
        return 0 if self.choose.random() < 0.005 else self.choose.choice(SIZES + self.long_sizes)

    def axis(self, value):
        need(value.ndim)
        return self.choose.randrange(value.ndim)

    def new_input(self, shape, dtype, bounds=None):
        need(math.prod(shape) <= MOST_ELEMENTS)
        choose, name, options = self.choose, self.name("x"), f", {bounds[0]}, {bounds[1]}" if bounds else ""
        if dtype in FLOATS and self.specials and choose.random() < 0.4:
            options += f", special={choose.choice(self.specials)!r}"
        is_parameter = dtype in ("float32", "float64") and choose.random() < 0.5
        text = (
            f"data({choose.randrange(1000)}, {tuple(shape)}, {dtype!r}{options}{', requires_grad=True' * is_parameter})"
        )
        if self.devices:
            text += f".shard({self.devices}, *{random_placement(choose, shape, len(self.devices))})"
        self.inputs[name], self.scope[name] = text, eval(text, self.scope)
        if is_parameter:
            self.parameters.append(name)
        elif not bounds:
            self.writable.add(name)
        self.visible += [name] * (not bounds)
        return name

    def variable(self, value, low):
        name = self.name("n")
        self.inputs[name] = f"Variable({name!r}, {low}, {value + self.choose.choice([0, 1, 5])}).bind({value})"
        self.scope[name] = value
        return name

    def partner(self, shape, dtype, must_match=False):
        """Text for a value of `dtype` that broadcasts to `shape`."""

        def fits(own):
            return own == shape or (
                not must_match and len(own) <= len(shape) and all(a in (1, b) for a, b in zip(own[::-1], shape[::-1]))
            )

        choose, fitting = self.choose, [name for name in self.visible if fits(self.scope[name].shape)]
        if fitting and choose.random() < 0.7:
            name = choose.choice(fitting[-3:] if choose.random() < 0.5 else fitting)
        else:
            narrow = [1 if choose.random() < 0.2 else size for size in shape][choose.choice([0, 0, 1]) :]
            name = self.new_input(shape if must_match else narrow, choose.choice([dtype] * 60 + DTYPES))
        return name if self.scope[name].dtype == dtype else f"{name}.cast({dtype!r})"

    def attempt(self, action):
        """What `action` returns, or None and no change."""
        lists = {name: vars(self)[name].copy() for name in ("inputs", "visible", "parameters", "writable", "written")}
        cells = [(cell, vars(cell).copy()) for cell in (self.scope[name].cell for name in self.visible)]
        depth = self.depth
        try:
            return action()
        except (Unsuitable, RuntimeError, IndexError):  # The last two are PyTorch's refusals.
            vars(self).update(lists, depth=depth)
            for cell, fields in cells:
                vars(cell).update(fields)
            return None

    def extended(self, text):
        value = self.value(text)
        longer = self.choose.choices([*OPERATIONS], [*OPERATIONS.values()])[0](self, text, value)
        self.value(longer)
        return longer

    def body(self, text, keeps_type=False, **parameters):
        """An expression that starts from `text`, for a function with these parameters."""
        need(self.depth < DEEPEST)
        self.scope.update(parameters)
        self.visible += [name for name, value in parameters.items() if isinstance(value, model.Tensor)]
        self.depth, start = self.depth + 1, self.value(text)
        for _ in range(self.choose.randint(2, 5)):
            if (longer := self.attempt(lambda text=text: self.extended(text))) and len(longer) < 300:
                value = self.value(longer)
                text = longer if not keeps_type or (value.shape, value.dtype) == (start.shape, start.dtype) else text
        self.depth, self.visible = self.depth - 1, [name for name in self.visible if name not in parameters]
        return text

    def pick(self):
        computed = [name for name in self.visible if name not in self.inputs] or self.visible[:1]
        return self.choose.choice(self.choose.choice([computed[-1:], computed[-2:], computed, self.visible]))

    def bind(self, text, is_writable=True):
        name, value = self.name("t"), self.value(text)
        bases = [each for each in self.visible if self.scope[each].cell is value.cell]
        if (
            is_writable
            and all(each in self.writable for each in bases)
            and not {"expand", "unfold"} & {*text.replace("(", ".").split(".")}
        ):
            self.writable.add(name)
        self.scope[name] = value
        self.visible.append(name)
        self.lines.append(f"{name} = {text}  # {value.dtype}{value.shape}")

    def subscript(self, value):
        choose, items = self.choose, []
        for size in value.shape:
            draw, start, stop = choose.random(), choose.randint(0, size // 3), choose.randint(size - size // 3, size)
            if draw < 0.4 or size < 2:
                items.append(":")
            elif draw < 0.52:
                place = choose.randrange(size)
                items.append(self.variable(place, 0) if draw < 0.45 else str(place - choose.choice([0, size])))
            elif draw < 0.58:
                name = self.variable(start, 0)
                items.append(f"{name} : {name} + {stop - start}")
            else:
                items.append(f"{start}:{stop}:{choose.choice([1, 1, 2, 2, 3])}")
        return ", ".join(items) or "..."


@operation(8)
def _binary(draft, x, value):
    form = draft.choose.choice(
        ["({0} + {1})", "({0} + {1})", "({1} - {0})", "({0} * {1})", "({0} * {1})", "{0}.maximum({1})", "({0} < {1})",
         "({0} == {1})", "({0} / ({1} * {1} + 1))"]
    )  # fmt: skip
    return form.format(x, draft.partner(value.shape, value.dtype))


@operation(6)
def _unary(draft, x, value):
    forms = ["(-{})", "({} * 2)", "({} + 1)", "({} * 0)", "({0} - {0})", "{}.relu()", "{}.abs()", "{}.clone()",
             "{}.contiguous()", "{}.detach()"]  # fmt: skip
    smooth = ["{}.tanh()", "{}.tanh()", "{}.sin()", "{}.sigmoid()", "({} / 4)", "{}.isnan()"]
    return draft.choose.choice(forms + (smooth if value.dtype in FLOATS else ["({} // 2)", "({} % 3)"])).format(x)


@operation(3)
def _cast(draft, x, value):
    return f"{x}.cast({draft.choose.choice([each for each in DTYPES if each != value.dtype])!r})"


@operation(2)
def _where(draft, x, value):
    return f"{draft.partner(value.shape, 'bool')}.where({x}, {draft.partner(value.shape, value.dtype)})"


@operation(7)
def _view(draft, x, value):
    choose, axis, count = draft.choose, draft.axis(value), math.prod(value.shape)
    part, shape = choose.choice([each for each in range(1, 40) if count % each == 0]), value.shape
    return choose.choice(
        [
            lambda: f"{x}[{draft.subscript(value)}]",
            lambda: f"{x}[{draft.subscript(value)}]",
            lambda: f"{x}.permute({tuple(choose.sample(range(value.ndim), value.ndim))})",
            lambda: f"{x}.flip({axis})",
            lambda: f"{x}.reshape({choose.choice([(part, count // part), (count // part, part), (count,)])})",
            lambda: f"{x}.unsqueeze({axis}).expand({(*shape[:axis], choose.randint(2, 4), *shape[axis:])})",
            lambda: f"{x}.unfold({axis}, {choose.randint(2, 3)}, {choose.randint(1, 2)})",
        ]
    )()


@operation(4)
def _assembly(draft, x, value):
    choose, axis = draft.choose, draft.axis(value)
    widths, size = tuple(choose.choice([0, 1, 1, 2]) for _ in range(2 * (value.ndim - axis))), value.shape[axis]
    return choose.choice(
        [
            lambda: f"{x}.pad({widths}, value={choose.choice([0, 0, 1])})",
            lambda: f"{x}.cat({draft.partner(value.shape, value.dtype, must_match=True)}, dim={axis})",
            lambda: f"{x}.roll({choose.randint(-3, 3)}, {axis})",
            lambda: f"{x}.repeat({tuple(choose.randint(1, 2) for _ in value.shape)})",
            lambda: f"{x}.tril({choose.randint(-2, 2)})",
            lambda: need(size) or f"{x}[{':, ' * axis}{draft.new_input([draft.size()], 'int64', (-size, size))}]",
        ]
    )()


@operation(7)
def _reduction(draft, x, value):
    choose, axis = draft.choose, draft.axis(value)
    axes = tuple(sorted({axis, *(each for each in range(value.ndim) if choose.random() < 0.15)}))
    calls = [f"{name}({axes}, {choose.random() < 0.6})" for name in ("sum", "sum", "max", "min", "mean", "logsumexp")]
    calls += [f"{name}({axis})" for name in ("softmax", "softmax", "log_softmax", "cumsum", "argmax")]
    calls += [f"layernorm({axis}, 1.0)", *[f"sort({axis})[0]"] * (value.shape[axis] < 10)]
    if choose.random() < 0.08 and (size := value.shape[axis]) > 1:
        return (
            f"{x}[{':, ' * axis}:{draft.variable(choose.randint(1, size), 1)}].{choose.choice(['sum', 'max'])}({axis})"
        )
    return f"{x}.{choose.choice(calls)}"


@operation(5)
def _product(draft, x, value):
    need(value.ndim)
    choose, inner = draft.choose, value.shape[-1]
    if value.ndim in (3, 4) and value.dtype in FLOATS and all(value.shape) and choose.random() < 0.4:
        channels, taps = value.shape[1], [choose.randint(1, 3) for _ in value.shape[2:]]
        groups = choose.choice([1, channels])
        weight = draft.partner((groups * choose.randint(1, 3), channels // groups, *taps), value.dtype, must_match=True)
        return f"{x}.conv2d({weight}, groups={groups}, stride={choose.randint(1, 2)}, padding={choose.randint(0, 1)})"
    if value.ndim > 1 and choose.random() < 0.3:
        return f"({x} @ {draft.partner(value.shape, value.dtype, must_match=True)}.transpose(-1, -2))"
    return f"({x} @ {draft.partner((inner, choose.choice([inner, draft.size()])), value.dtype, must_match=True)})"


def _trips(value, axis=0):
    need(value.ndim and 0 < value.shape[axis] <= MOST_TRIPS)
    return value.shape[axis]


@operation(3)
def _vmap(draft, x, value):
    axis, row = draft.axis(value), draft.name("r")
    _trips(value, axis)
    body = draft.body(row, **{row: value[*[slice(None)] * axis, 0]})
    return f"td.vmap(lambda {row}: {body}, {axis}, {draft.choose.randint(0, draft.value(body).ndim)})({x})"


@operation(3)
def _scan(draft, x, value):
    _trips(value)
    carry, row, first = draft.name("c"), draft.name("r"), draft.partner(value.shape[1:], value.dtype, must_match=True)
    parameters = {carry: draft.value(first), row: value[0]}
    step, y = draft.body(f"({carry} + {row})", True, **parameters), draft.body(carry, **parameters)
    options = draft.choose.choice(["", "", ", reverse=True", ", checkpoint=True"])
    return f"td.scan(lambda {carry}, {row}: ({step}, {y}), {first}, {x}{options})[{draft.choose.randint(0, 1)}]"


@operation(2)
def _loop(draft, x, value):
    count, i, choose = _trips(value), draft.name("i"), draft.choose
    place = choose.choice([i, f"{count - 1} - {i}", f"{i} // 2", f"({i} + 1) % {count}"])
    body, reduce = draft.body(f"{x}[{place}]", **{i: 0}), choose.choice([None, None, "sum", "max"])
    need(not reduce or draft.value(body).dtype in ("float32", "float64", "int32"))
    trips = draft.variable(count, 1) if reduce and choose.random() < 0.3 else count
    return f"td.loop({trips}, lambda {i}: {body}, reduce={reduce!r})"


def _loss(draft, x):
    value = draft.value(x)
    need(value.dtype in FLOATS)
    return f"({x} * {draft.partner(value.shape, value.dtype)}).sum()"


@operation(3)
def _grad(draft, x, value):
    need(value.dtype in ("float32", "float64"))
    own = draft.name("g")
    return f"td.grad(lambda {own}: {_loss(draft, draft.body(own, **{own: value}))})({x})"


def _differentiable(draft, value):
    """The text of a function of one value like `value`, and the model of its result."""
    need(value.dtype in ("float32", "float64"))
    own = draft.name("g")
    body = draft.body(own, **{own: value})
    need((result := draft.value(body)).dtype in ("float32", "float64"))
    return f"lambda {own}: {body}", result


@operation(4)
def _jvp(draft, x, value):
    function, _ = _differentiable(draft, value)
    tangent = draft.partner(value.shape, value.dtype, must_match=True)
    return f"td.jvp({function}, ({x},), ({tangent},))[{draft.choose.choice([0, 1, 1, 1, 1])}]"


@operation(1)
def _vjp(draft, x, value):
    function, result = _differentiable(draft, value)
    return f"td.vjp({function}, {x})[1]({draft.partner(result.shape, result.dtype, must_match=True)})[0]"


@operation(3)
def _jacobian(draft, x, value):
    need(math.prod(value.shape) <= MOST_ROWS)
    function, result = _differentiable(draft, value)
    need(math.prod(result.shape) <= MOST_ROWS and result.dtype == value.dtype)
    if draft.choose.random() < 0.3:
        return f"td.hessian({function}.sin().sum())({x})"
    return f"td.{draft.choose.choice(['jacfwd', 'jacrev'])}({function})({x})"


@operation(3)
def _custom_vjp(draft, x, value):
    need(value.dtype in ("float32", "float64"))
    operands = draft.choose.sample([x, draft.partner(value.shape, value.dtype, must_match=True)], 2)
    return f"gated({', '.join(operands)})"


@operation(4)
def _jit_or_checkpoint(draft, x, value):
    own = draft.name("a")
    transform = draft.choose.choice(["jit", "checkpoint", "checkpoint", "checkpoint"])
    return f"td.{transform}(lambda {own}: {draft.body(own, **{own: value})}.clone())({x})"


def _compute(draft):
    draft.bind(draft.extended(draft.pick()))


def _gradient(draft):
    need(draft.parameters)
    draft.bind(f"{_loss(draft, draft.pick())}.gradient({draft.choose.choice(draft.parameters)})[0]")


def _write(draft):
    choose, target = draft.choose, draft.pick()
    need(target in draft.writable)
    value, draw = draft.scope[target], choose.random()
    if draw < 0.25:
        count, i = _trips(value), draft.name("i")
        body = draft.body(f"({target}[{i}] + {target}[{count - 1} - {i}])", True, **{i: 0})
        line = f"td.loop({count}, lambda {i}: {target}[{i}].assign({body}))"
    else:
        view = f"{target}[{draft.subscript(value)}]" if draw < 0.8 else target
        source = draft.partner(draft.value(view).shape, value.dtype)
        source = choose.choice(
            [source, f"{view} + {source}", f"{view}.flip(0) * {source}" if draft.value(view).ndim else source]
        )
        line = f"{view}.assign({source})" if view == target else f"{view} = {source}"
    exec(line, draft.scope)
    draft.lines.append(line)
    draft.written += [name for name in draft.visible if draft.scope[name].cell is value.cell]


def _realize(draft):
    draft.lines.append(f"{draft.pick()}.realize()")


def _with_opts(script, choose):
    """One line's value is stored, with opts that suit its kernel when the program ends there."""
    places = [number for number, line in enumerate(script.lines) if " = " in line and "  # " in line]
    place = choose.choice(places)
    name, text = script.lines[place].partition("  # ")[0].split(" = ", 1)
    name, text, stored = f"{name}s", f"{name}s = {text}.contiguous", script.lines[:place]
    start = script._replace(lines=(*stored, f"{text}(opts=[])"), results=(name,), jit=False)
    scope = {}
    exec(IMPORTS + start.code().replace("Tensor.realize(*results)", "pass"), scope)
    with scope["td"].Context(**script.settings):
        calls = scope["td"].plan(scope["results"][0]).calls
        opts = random_opts(choose, scope["results"][0]) if calls and calls[-1].kind == "kernel" else []
    return script._replace(
        lines=(*stored, f"{text}(opts={opts})", *script.lines[place:]), results=(*script.results, name)
    )


def _script(choose):
    draft, statements = _Draft(choose), [_compute] * 14 + [_write] * 5 + [_gradient] * 4 + [_realize]
    while not draft.visible:
        shape = [draft.size() for _ in range(choose.choice([1, 2, 2, 2, 3, 3, 4]))]
        draft.attempt(lambda shape=shape: draft.new_input(shape, choose.choice(DTYPES)))
    length = choose.randint(4, 14)
    while len(draft.lines) < length:
        draft.attempt(lambda: choose.choice(statements)(draft))
    read = {word for line in draft.lines for word in words(line.partition(" = ")[2])}
    computed = [name for name in draft.visible if name not in draft.inputs]
    results = [name for name in computed if name not in read or name in draft.written or choose.random() < 0.1]
    settings = {**random_settings(choose), "PCONTIG": choose.choice([0, 1, 1, 2, 2])}
    settings |= {"ALLREDUCE": choose.choice(ALGORITHMS)} if draft.devices else {}
    captured = frozenset(name for name in draft.inputs if name not in draft.written and choose.random() < 0.4)
    captured -= {name for name in captured if name.startswith("n")}
    script = Script({}, draft.inputs, captured, (*draft.lines,), (*results,), settings, choose.random() < 0.45)
    if not results or not script.is_suitable():
        return None
    if draft.devices or choose.random() >= 0.3:
        return script
    stored = _with_opts(script, choose)
    return stored if stored.is_suitable() else script  # The model makes nothing more of a value that is left open.


def draw(seed):
    choose = random.Random(seed)
    while not (script := _script(choose)):
        pass
    return script
