"""Random programs whose shapes are formulas in the sizes n, m and k."""

import re
from typing import NamedTuple

SYMBOLS = ("n", "m", "k")
WIDTHS = ["1", "2", "3", "4", "5", "8", "16", "17", "24", "32", "64", "100"]
DERIVED = ["({} + 1)", "({} - 1)", "({} // 2)", "(2 * {})", "(4 * {})"]
STEPS = []


def step(weight):
    """`make(draft, a)` gives the text and the shape of a new value, or None if `a` does not suit it."""

    def register(make):
        STEPS.extend([make] * weight)
        return make

    return register


class Named(NamedTuple):
    name: str
    shape: tuple[str, ...]
    """A size that depends on data is written `measured(its bound)`."""

    def __str__(self):
        return self.name

    def size(self, axis):
        """As the program reads it."""
        return f"{self.name}.shape[{axis}]"

    def resized(self, axis, *sizes):
        return (*self.shape[:axis], *sizes, *self.shape[axis + 1 :])

    def at(self, axis, key):
        return f"{self.name}[{':, ' * axis}{key}]"


def is_measured(shape):
    return any("measured" in size for size in shape)


def _is_fixed(shape):
    return not any(re.search("[a-z]", size) for size in shape)


def shape_text(shape):
    return f"({''.join(f'{size}, ' for size in shape).strip()})"


def _times(shape):
    return f"({' * '.join(shape) or 1})"


class Draft:
    def __init__(self, choose):
        self.choose, self.dtype = choose, choose.choice(["float32"] * 8 + ["float64", "int32"])
        self.inputs, self.captured, self.lines, self.values = {}, [], [], []
        self.extents = []
        """The shapes of all values, and of the loops that compute them."""
        self.trips = []
        """The lengths of the program's own loops and maps."""
        self._symbols = SYMBOLS[: choose.choice([1, 2, 2, 3])]

    def copy(self):
        other = object.__new__(Draft)
        vars(other).update(
            {name: each.copy() if type(each) in (list, dict) else each for name, each in vars(self).items()}
        )
        return other

    def size(self):
        choose, symbol = self.choose, self.choose.choice(self._symbols)
        return choose.choice([symbol] * 5 + [choose.choice(WIDTHS)] * 2 + [choose.choice(DERIVED).format(symbol)])

    def axis(self, a):
        return self.choose.randrange(len(a.shape))

    def input(self, shape, dtype=None, options="", may_capture=True):
        name, dtype = f"x{len(self.inputs)}", dtype or self.dtype
        options += ", requires_grad=True" * (dtype != "int32" and may_capture)
        self.inputs[name] = f"data({self.choose.randrange(1000)}, {shape_text(shape)}, {dtype!r}{options})"
        if may_capture and _is_fixed(shape) and self.choose.random() < 0.8:
            self.captured.append(name)
        self.extents.append(shape)
        return Named(name, tuple(shape))

    def operand(self, *shape):
        """An earlier value of this shape, or a new input that may lie transposed. None if the shape depends on data."""
        earlier = [each for each in self.values if each.shape == shape]
        if earlier and (is_measured(shape) or self.choose.random() < 0.4):
            return self.choose.choice(earlier).name
        if is_measured(shape):
            return None
        if self.choose.random() < 0.05:
            shape = [f"min({size}, 24)" for size in shape]  # At larger sizes it no longer fits.
        if len(shape) > 1 and self.choose.random() < 0.3:
            return f"{self.input((*shape[:-2], shape[-1], shape[-2]))}.transpose(-1, -2)"
        return self.input(shape).name

    def indices(self, a, axis, *shape):
        """Places along an axis of `a`."""
        return f"({self.input(shape, 'int32', ', 0, 5000')} % {a.size(axis)})"

    def line(self, text, shape):
        value = Named(f"t{len(self.lines)}", tuple(shape))
        self.lines.append(f"{value} = {text}" + ("" if is_measured(shape) else f"  # {self.dtype}{shape_text(shape)}"))
        self.values.append(value)
        self.extents.append(shape)
        return value


@step(3)
def _unary(draft, a):
    forms = ["{}.relu()", "{} * 2 + 1", "{}.abs()", "{}.tanh()", "{}.contiguous()", "({} + 1).contiguous()"]
    return draft.choose.choice(forms).format(a), a.shape


@step(4)
def _broadcast(draft, a):
    choose = draft.choose
    shape = [choose.choice([size, size, "1"]) for size in a.shape][
        choose.randrange(len(a.shape)) * choose.randint(0, 1) :
    ]
    b = draft.operand(*shape)
    return b and (choose.choice(["{0} + {1}", "{1} * {0}", "({0} < {1}).where({0}, {1} * 2)"]).format(a, b), a.shape)


@step(1)
def _outer(draft, a):
    axis, size = draft.axis(a), draft.size()
    b = draft.operand(size, *["1"] * (len(a.shape) - axis))
    return f"{a}.unsqueeze({axis}) - {b}", a.resized(axis, size, a.shape[axis])


@step(2)
def _size_as_a_value(draft, a):
    axis, size = draft.axis(a), a.size(draft.axis(a))
    counted = f"Tensor.arange({a.size(axis)}).cast({draft.dtype!r}).reshape({(-1,) + (1,) * (len(a.shape) - axis - 1)})"
    return draft.choose.choice([f"{a} + {size} % 5", f"{a} + {counted}", f"{a} - {size} // 3"]), a.shape


@step(5)
def _reduction(draft, a):
    choose = draft.choose
    axes, keeps = tuple(sorted({draft.axis(a), draft.axis(a)})), choose.random() < 0.5 or len(a.shape) < 3
    shape = [size if axis not in axes else "1" for axis, size in enumerate(a.shape) if keeps or axis not in axes]
    return f"{a}.{choose.choice(['sum', 'sum', 'sum', 'max', 'min', 'mean', 'logsumexp'])}({axes}, {keeps})", shape


@step(4)
def _along_an_axis(draft, a):
    forms = ["{0}.softmax({1})", "{0}.log_softmax({1})", "{0}.layernorm({1}, 1.0)", "{0}.cumsum({1})",
             "{0}.flip({1})", "{0}.sort({1})[0]", "{0}.roll(2, {1})", "{0} - {0}.max({1}, True)",
             "{0} + {0}.argmax({1}).unsqueeze({1}).cast({0}.dtype)"]  # fmt: skip
    return draft.choose.choice(forms).format(a, draft.axis(a)), a.shape


@step(6)
def _product(draft, a):
    if len(a.shape) < 2:
        return None
    (*batch, rows, columns), size, kind = a.shape, draft.size(), draft.choose.randrange(5)
    others = draft.choose.choice([[], batch])
    if kind == 4 and draft.dtype == "float32":
        halves = (f"{each}.cast('float16').contiguous().cast('float32')" for each in (a, draft.operand(columns, size)))
        text, shape = " @ ".join(halves), (rows, size)
    elif kind == 0:
        text, shape = f"{a} @ {a}.transpose(-1, -2)", (rows, rows)
    elif kind == 1:
        text, shape = f"{draft.operand(*others, size, rows)} @ {a}", (size, columns)
    else:
        text, shape = f"{a} @ {draft.operand(*others, columns, size)}", (rows, size)
    draft.extents.append((*a.shape, f"({rows if kind == 0 else size} // 64)"))
    return text, (*batch, *shape)


@step(3)
def _permute(draft, a):
    order = tuple(draft.choose.sample(range(len(a.shape)), len(a.shape)))
    return f"{a}.permute({order}){draft.choose.choice(['', '.contiguous()'])}", [a.shape[axis] for axis in order]


@step(5)
def _reshape(draft, a):
    choose, axis, sizes = draft.choose, draft.axis(a), [*map(a.size, range(len(a.shape)))]
    if axis + 1 == len(sizes):
        width = choose.choice([2, 3, 4, 8])
        whole = a.at(axis, f":{sizes[axis]} // {width} * {width}") if choose.random() < 0.8 else a
        split = shape_text([*sizes[:axis], f"{sizes[axis]} // {width}", str(width)])
        return f"{whole}.reshape({split})", a.resized(axis, f"({a.shape[axis]} // {width})", str(width))
    shape = list(a.shape)
    if choose.random() < 0.4:
        sizes[axis : axis + 2], shape[axis : axis + 2] = sizes[axis : axis + 2][::-1], shape[axis : axis + 2][::-1]
    else:
        sizes[axis : axis + 2] = [choose.choice([_times(sizes[axis : axis + 2]), "-1"])]
        shape[axis : axis + 2] = [_times(shape[axis : axis + 2])]
    return f"{a}.reshape({shape_text(sizes)})", shape


SLICES = {
    "1:": "({} - 1)", ":-1": "({} - 1)", "1:-2": "({} - 3)", "::2": "(({} + 1) // 2)", "1::3": "(({} + 1) // 3)",
    ":{} // 2": "({} // 2)", "{} // 2:": "({0} - {0} // 2)", "-1:": "1", ":3": "min({}, 3)", "-20:": "min({}, 20)",
}  # fmt: skip


@step(4)
def _slice(draft, a):
    axis, key = draft.axis(a), draft.choose.choice(list(SLICES))
    if len(a.shape) > 1 and draft.choose.random() < 0.2:
        return a.at(axis, draft.choose.choice([0, -1, f"{a.size(axis)} // 2"])), a.resized(axis)
    return a.at(axis, key.format(a.size(axis))), a.resized(axis, SLICES[key].format(a.shape[axis]))


@step(2)
def _pad(draft, a):
    choose, axis, other = draft.choose, draft.axis(a), draft.axis(a)
    before, (after, added) = (
        choose.randint(0, 3),
        choose.choice([("2", "2"), ("0", "0"), (a.size(other), a.shape[other])]),
    )
    widths = shape_text(["0", "0"] * (len(a.shape) - 1 - axis) + [str(before), after])
    return f"{a}.pad({widths}, value={choose.choice([0, 0, 1])})", a.resized(
        axis, f"({a.shape[axis]} + {before} + {added})"
    )


@step(3)
def _join(draft, a):
    axis = draft.axis(a)
    if draft.choose.random() < 0.25:
        counts = tuple(2 if each == axis else 1 for each in range(len(a.shape)))
        return f"{a}.repeat({counts})", a.resized(axis, f"(2 * {a.shape[axis]})")
    size = draft.choose.choice([a.shape[axis], draft.size()])
    first, second = draft.choose.sample([a, draft.operand(*a.resized(axis, size))], 2)
    return f"{first}.cat({second}, dim={axis})", a.resized(axis, f"({a.shape[axis]} + {size})")


@step(1)
def _triangle(draft, a):
    return (f"{a}.tril({draft.choose.randint(-2, 2)})", a.shape) if len(a.shape) > 1 else None


def _windows(size, taps, stride, padding):
    return f"(({size} + {2 * padding - taps}) // {stride} + 1)"


@step(1)
def _unfold(draft, a):
    axis, taps, stride = draft.axis(a), draft.choose.randint(1, 4), draft.choose.randint(1, 3)
    return f"{a}.unfold({axis}, {taps}, {stride})", (
        *a.resized(axis, _windows(a.shape[axis], taps, stride, 0)),
        str(taps),
    )


@step(4)
def _convolution(draft, a):
    choose = draft.choose
    if len(a.shape) < 3:
        a = draft.input((choose.choice(["1", "2", "n"]), choose.choice(["1", "3", "8", "16"]), *a.shape))
    batch, channels, *places = a.shape
    taps, stride = choose.choice([1, 2, 3, 3, 3, 5]), choose.choice([1, 1, 2])
    padding, kind = (
        choose.choice([0, taps // 2, taps // 2]),
        choose.choice(["dense"] * 3 + ["depthwise", "back", "pool"]),
    )
    outputs, window = choose.choice(["1", "4", "8", "16", draft.size()]), [str(taps)] * len(places)
    options, sizes = f"stride={stride}, padding={padding}", [_windows(each, taps, stride, padding) for each in places]
    draft.extents.append((*a.shape, f"({outputs} // 4)"))
    if kind == "pool" and len(places) == 2:
        return f"{a}.{choose.choice(['max', 'avg'])}_pool2d({taps, taps}, {stride}, padding={padding})", (
            batch,
            channels,
            *sizes,
        )
    if kind == "depthwise":
        return f"{a}.conv2d({draft.operand(channels, '1', *window)}, groups={a.size(1)}, {options})", (
            batch,
            channels,
            *sizes,
        )
    if kind == "back":
        sizes = [f"(({each} - 1) * {stride} + {taps - 2 * padding})" for each in places]
        return f"{a}.conv_transpose2d({draft.operand(channels, outputs, *window)}, {options})", (batch, outputs, *sizes)
    return f"{a}.conv2d({draft.operand(outputs, channels, *window)}, {options})", (batch, outputs, *sizes)


@step(2)
def _attention(draft, a):
    if len(a.shape) < 2:
        return None
    (*batch, rows, depth), width = a.shape, draft.size()
    length = draft.choose.choice([rows, draft.size()])
    keys, values = draft.operand(*batch, length, depth), draft.operand(*batch, length, width)
    draft.extents.append((*batch, rows, length))
    if draft.choose.random() < 0.4:
        return f"({a} @ {keys}.transpose(-1, -2) / 8).softmax(-1) @ {values}", (*batch, rows, width)
    is_causal = length == rows and draft.choose.random() < 0.6
    return f"{a}.scaled_dot_product_attention({keys}, {values}, is_causal={is_causal})", (*batch, rows, width)


@step(3)
def _indexed(draft, a):
    axis, size = draft.axis(a), draft.size()
    shape, kind = a.resized(axis, size), draft.choose.randrange(3)
    if kind == 0 or is_measured(shape):
        return a.at(axis, draft.indices(a, axis, size)), shape
    if kind == 1:
        return f"{a}.gather({axis}, {draft.indices(a, axis, *shape)})", shape
    return f"{a}.scatter_reduce({axis}, {draft.indices(a, axis, *shape)}, {draft.operand(*shape)}, 'sum')", a.shape


@step(3)
def _write(draft, a):
    choose, axis, key = draft.choose, draft.axis(a), draft.choose.choice([*SLICES, ":"])
    if choose.random() < 0.5 or is_measured(a.shape):
        target = draft.line(f"{a}.clone()", a.shape)
    else:
        target = draft.input(a.shape, may_capture=False)
    key = key.format(target.size(axis))
    place, given = target.at(axis, key), a.at(axis, key)
    source = choose.choice(
        [given, f"{place} + {given}", f"{place}.flip({axis}) * 2", f"{place} - {given}.sum({axis}, True)"]
    )
    draft.lines.append(f"{place} = {source}")
    return f"{target} + 1", a.shape


@step(3)
def _loop(draft, a):
    choose, count, rest = draft.choose, a.size(0), a.shape[1:]
    if not rest:
        return None
    draft.trips.append(a.shape[0])
    forms = [
        (f"td.loop({count}, lambda i: {a}[i] * 2 + {a}[{count} - 1 - i])", a.shape),
        (f"td.loop({count}, lambda i: {a}[i] * {a}[i // 2], reduce={choose.choice(['sum', 'max'])!r})", rest),
        (f"td.loop({count}, lambda i: {a}[: i + 1].sum(0))", a.shape),
        (f"td.loop(3, lambda i: ({a} + i).relu().contiguous().flip(0), reduce='sum')", a.shape),
        (
            f"td.scan(lambda c, row: (c.flip(0) + row, c - row), {a}.sum(0), {a}, reverse={choose.random() < 0.3})[1]",
            a.shape,
        ),
    ]
    return choose.choice(forms)


@step(2)
def _map(draft, a):
    if len(a.shape) < 2:
        return None
    axis, bodies = draft.axis(a), ["v.cumsum(0)", "v - v.sum(-1, True)", "v.flip(0) * v", "v[:1].cat(v[1:] * 2, dim=0)"]
    draft.trips.append(a.shape[axis])
    return f"td.vmap(lambda v: {draft.choose.choice(bodies)}, {axis}, 0)({a})", (a.shape[axis], *a.resized(axis))


@step(2)
def _derivative(draft, a):
    body = draft.choose.choice(
        ["v.cumsum(0) * v", "(v * v).flip(0) - v.sum(-1, True)", "v[:1].cat(v[1:] * v[:-1], dim=0)"]
    )
    forms = ["td.checkpoint(lambda v: {0})({1})"]
    if draft.dtype != "int32":
        forms += ["td.jvp(lambda v: {0}, ({1},), ({1} + 1,))[1]", "td.vjp(lambda v: {0}, {1})[1]({1} + 1)[0]"]
    return draft.choose.choice(forms).format(body, a), a.shape


@step(2)
def _selection(draft, a):
    bound, total = draft.choose.choice([-9, -1, 0, 1, 99]), f"measured{_times(a.shape)}"
    first_column = f"{a}[:{', 0' * (len(a.shape) - 1)}]"
    forms = [
        (f"{a}.masked_select({a} < {bound})", (total,)),
        (f"{a}[{first_column} < {bound}]", a.resized(0, f"measured({a.shape[0]})")),
        (f"({a} < {bound}).nonzero().cast({draft.dtype!r})", (total, str(len(a.shape)))),
    ]
    return draft.choose.choice(forms)


@step(2)
def _branch(draft, a):
    first, second = a.size(draft.axis(a)), draft.choose.choice(draft.values).size(0)
    conditions = [f"{first} > 9", f"{first} % 2", f"{first} % 3 == 1", f"{first} == {second}", f"{first} < {second}",
                  f"{first} == 2 * {second}", f"{first} + {second} == 12", f"{first} * {second} > 40"]  # fmt: skip
    return f"{a} + 1 if {draft.choose.choice(conditions)} else {a}.flip(0) * 2", a.shape
