"""Seeded random tensor programs, each with the results that NumPy gives. `fuzz.programs` runs them.

Floats hold whole numbers for as long as they can, so most results must be exact whatever the order of summation. The
others carry a bound on their error, and never reach a discontinuous op.
"""

import math
import random
from dataclasses import dataclass

import ml_dtypes
import numpy as np

HEADER = "import numpy as np\nimport treadle as td\nfrom treadle import Tensor, Variable\n"
BFLOAT16, FLOAT32, FLOAT64 = map(np.dtype, (ml_dtypes.bfloat16, "float32", "float64"))
BOOL, INT32, UINT32 = map(np.dtype, ("bool", "int32", "uint32"))
DTYPES = [FLOAT32] * 9 + [INT32] * 2 + [BFLOAT16, FLOAT64, BOOL, UINT32]
DTYPES += map(np.dtype, ["float16", "int8", "int16", "int64", "uint8", "uint16"])
SMALL_SIZES = [1, 2, 2, 3, 3, 4, 5, 6, 7, 8, 12, 16, 17, 24, 33]
LARGE_SHAPES = [(100_003,), (317, 331), (256, 512), (3, 40_001), (25_013, 5), (7, 129, 130), (4, 6, 70, 64)]
WHOLE_LIMIT = 2**24
"""float32 holds every whole number up to this."""
ROUNDING = 4e-6
"""What one inexact statement may add to the error, relative to the size of its terms."""
MOST_ELEMENTS, MOST_PRODUCTS = 600_000, 12_000_000


class Unsuitable(Exception):
    """The statement that was drawn has no single right answer, or does not fit its operands. Another is drawn."""


def need(condition):
    if not condition:
        raise Unsuitable


def is_float(dtype):
    return dtype.kind in "fV"


def promote(first, second):
    if is_float(first) != is_float(second):
        return first if is_float(first) else second
    if is_float(first):
        return first if first == second else FLOAT64 if FLOAT64 in (first, second) else FLOAT32
    return np.promote_types(first, second)


def widened(dtype):
    return dtype if is_float(dtype) or dtype.itemsize >= 4 else UINT32 if dtype.kind == "u" else INT32


def magnitude(values):
    return float(np.abs(values.astype(np.float64)).max(initial=0))


@dataclass
class Storage:
    elements: np.ndarray
    error: float = 0.0


@dataclass(eq=False)
class Value:
    """A tensor, as the places in a storage that it shows. Unlike NumPy's own views, these survive any reshape."""

    name: str
    storage: Storage
    places: np.ndarray
    is_writable: bool = True

    shape = property(lambda self: self.places.shape)
    ndim = property(lambda self: self.places.ndim)
    dtype = property(lambda self: self.storage.elements.dtype)
    error = property(lambda self: self.storage.error)
    array = property(lambda self: np.asarray(self.storage.elements[self.places]))

    def __str__(self):
        return self.name

    def to(self, dtype):
        """The values converted to `dtype`, which must not round or saturate them. Floats come as float64."""
        values = self.array
        if is_float(dtype):
            need(not self.error or dtype.itemsize >= 4)
            values = values.astype(np.float64)
            need(self.error or np.array_equal(values, values.astype(dtype).astype(np.float64)))
            return values
        need(not self.error)
        if is_float(self.dtype):
            values = values.astype(np.float64)
            need(dtype == BOOL or np.array_equal(values, values.astype(dtype)))
        return values.astype(dtype)


class Program:
    """`source` defines `program` and `inputs`, and `expected` is what `program(*inputs())` must return."""

    def __init__(self, seed, steps=12, large=False):
        self.random, self.large = random.Random(seed), large
        self.inputs, self.lines, self.values, self.unread, self.written = {}, [], [], [], []
        self.new_input(self.random.choice(LARGE_SHAPES) if large else self.shape(), self.random.choice(DTYPES))
        while len(self.lines) < steps:
            before = dict(self.inputs), list(self.values), list(self.unread)
            try:
                with np.errstate(all="ignore"):
                    self.random.choices(list(STATEMENTS), list(STATEMENTS.values()))[0](self)
            except Unsuitable:
                self.inputs, self.values, self.unread = before
        results = list(dict.fromkeys([*self.unread, *self.written, self.random.choice(self.values)]))
        self.expected = [(value.name, value.array, value.error) for value in results]
        self.source = "\n".join(
            [
                HEADER,
                f"def program({', '.join(self.inputs)}):",
                *(f"    {line}" for line in self.lines),
                f"    return [{', '.join(map(str, results))}]",
                "\ndef inputs():\n    return [",
                *(f"        {text}," for text in self.inputs.values()),
                "    ]\n",
            ]
        )

    def size(self):
        return 0 if self.random.random() < 0.01 else self.random.choice(SMALL_SIZES)

    def shape(self):
        return tuple(self.size() for _ in range(self.random.choice([1, 2, 2, 2, 3, 3, 4])))

    def axis(self, value):
        need(value.ndim)
        return self.random.randrange(value.ndim)

    def pick(self):
        """An earlier value. Recent ones make deep programs, and old ones make values with several readers."""
        least = 20_000 if self.large else 6
        computed = [each for each in self.values[1:] if each.name not in self.inputs and each.places.size >= least]
        pool, draw = [self.values[0], *computed], self.random.random()
        return self.read(self.random.choice(pool[-2:] if draw < 0.65 else pool if draw < 0.9 else self.values))

    def read(self, value):
        self.unread = [each for each in self.unread if each is not value]
        return value

    def partner(self, shape, dtype):
        """A value that broadcasts to `shape`: an earlier one, or a new input that is likely to be of `dtype`."""
        fitting = [
            each for each in self.values
            if each.ndim <= len(shape) and all(own in (1, size) for own, size in zip(each.shape[::-1], shape[::-1]))
        ]  # fmt: skip
        if fitting and self.random.random() < 0.7:
            return self.read(self.random.choice(fitting))
        narrow = tuple(1 if self.random.random() < 0.25 else size for size in shape)
        return self.new_input(narrow[self.random.choice([0, 0, 1]) :], self.near(dtype))

    def near(self, dtype):
        return dtype if self.random.random() < 0.7 else self.random.choice(DTYPES)

    def new_input(self, shape, dtype, bounds=None):
        need(math.prod(shape) <= MOST_ELEMENTS or not self.values)
        low, high = bounds or {"b": (0, 2), "u": (0, 9)}.get(dtype.kind, (-6, 7))
        name, seed = f"x{len(self.inputs)}", self.random.randrange(1000)
        data = f"np.random.default_rng({seed}).integers({low}, {high}, {shape})"
        self.inputs[name] = f"Tensor({data}, dtype='{dtype.name}')"
        return self.store(name, np.random.default_rng(seed).integers(low, high, shape).astype(dtype))

    def variable(self, value, low):
        """A run-time integer, whose bounds are not tight."""
        name, high = f"n{len(self.inputs)}", value + self.random.choice([0, 1, 5])
        self.inputs[name] = f"Variable('{name}', {low}, {high}).bind({value})"
        return name

    def store(self, name, values, error=0.0):
        places = np.arange(values.size).reshape(values.shape)
        self.values.append(Value(name, Storage(values.flatten(), error), places))
        return self.values[-1]

    def rounded(self, values, dtype, error):
        values = np.asarray(values)
        need(values.size <= MOST_ELEMENTS)
        if is_float(dtype):
            need(magnitude(values) < WHOLE_LIMIT)
            need(error < 1e-2 * magnitude(values) if error else np.array_equal(values, values.astype(dtype)))
            need(not error or dtype.itemsize >= 4)
        return values.astype(dtype), error and error + ROUNDING * magnitude(values)

    def compute(self, text, values, dtype, error=0.0):
        self.bind(self.store(f"t{len(self.lines)}", *self.rounded(values, dtype, error)), text)

    def view(self, base, text, places, is_writable=True):
        need(places.size <= MOST_ELEMENTS)
        self.values.append(
            Value(f"t{len(self.lines)}", base.storage, np.asarray(places), base.is_writable & is_writable)
        )
        self.bind(self.values[-1], text)

    def bind(self, value, text):
        self.unread.append(value)
        self.lines.append(f"{value} = {text}  # {value.dtype.name}{list(value.shape)}")

    def write(self, target, key, text, values, error):
        need(target.is_writable)
        values, error = self.rounded(values, target.dtype, error)
        target.storage.elements[target.places[key]] = values
        target.storage.error = max(target.error, error)
        self.written.append(next(each for each in self.values if each.storage is target.storage))
        self.lines.append(text)

    def subscript(self, value):
        """A basic index, and its text."""
        key, texts = [], []
        for size in value.shape:
            draw = self.random.random()
            start, stop = self.random.randint(0, size // 3), self.random.randint(size - size // 3, size)
            if draw < 0.35 or size < 2:
                item, text = slice(None), ":"
            elif draw < 0.5:
                item = self.random.randrange(-size, size)
                text = self.variable(item, min(item, 0)) if draw < 0.4 else str(item)
            elif draw < 0.56:
                item, name = slice(start, stop), self.variable(start, 0)
                text = f"{name} : {name} + {stop - start}"
            elif draw < 0.62 and stop > 1:
                item, text = slice(stop), f":{self.variable(stop, self.random.randint(0, 2))}"
            else:
                step = self.random.choice([1, 1, 1, 2, 3, -1, -2])
                item = slice(start, stop, step) if step > 0 else slice(stop - 1, None, step)
                text = f"{item.start}:{'' if item.stop is None else item.stop}:{step}"
            key.append(item)
            texts.append(text)
        return (*key, ...), ", ".join(texts) or "..."

    def positions(self, size, shape):
        need(size)
        return self.new_input(shape, self.random.choice([INT32, np.dtype("int64")]), (-size, size))


STATEMENTS = {}


def statement(weight):
    return lambda function: STATEMENTS.setdefault(function, weight)


def _combine(symbol, first, second, dtype):
    """The values and the error of `first symbol second`."""
    left, right = first.to(dtype), second.to(dtype)
    if symbol in "+-*":
        need(dtype != BOOL)
        error = first.error * magnitude(right) + second.error * magnitude(left) + first.error * second.error
        result = {"+": np.add, "-": np.subtract, "*": np.multiply}[symbol](left, right)
        return result, error if symbol == "*" else first.error + second.error
    need(dtype.kind in "iu" or (dtype == BOOL and symbol in "&^"))
    return {"//": np.floor_divide, "%": np.mod, "&": np.bitwise_and, "^": np.bitwise_xor}[symbol](left, right), 0


@statement(9)
def binary(p):
    first = p.pick()
    first, second = p.random.sample([first, p.partner(first.shape, first.dtype)], 2)
    dtype, symbol = promote(first.dtype, second.dtype), p.random.choice([*"++--***%&^", "//", "maximum", "<", "=="])
    if symbol == "maximum":
        values = np.maximum(first.to(dtype), second.to(dtype))
        return p.compute(f"{first}.maximum({second})", values, dtype, max(first.error, second.error))
    if symbol in ("<", "=="):
        need(not first.error and not second.error)
        values = (np.less if symbol == "<" else np.equal)(first.to(dtype), second.to(dtype))
        return p.compute(f"{first} {symbol} {second}", values, BOOL)
    values, error = _combine(symbol, first, second, dtype)
    p.compute(f"{first} {symbol} {second}", values, dtype, error)


@statement(4)
def unary(p):
    x = p.pick()
    need(x.dtype != BOOL)
    text, function, gain = p.random.choice(
        [
            ("-{}", np.negative, 1), ("{}.abs()", np.abs, 1), ("{}.relu()", lambda a: np.maximum(a, 0), 1),
            ("{} * 3", lambda a: a * 3, 3), ("2 - {}", lambda a: 2 - a, 1), ("{}.clone()", np.copy, 1),
            ("{}.clip(1, 5)", lambda a: a.clip(1, 5), 1), ("{}.contiguous()", np.copy, 1),
        ]
    )  # fmt: skip
    p.compute(text.format(x), function(x.to(x.dtype)), x.dtype, x.error * gain)


@statement(6)
def smooth(p):
    x = p.pick()
    dtype = x.dtype if is_float(x.dtype) else FLOAT32
    values, axis = x.to(dtype), p.axis(x)
    need(values.size)
    weights = np.exp(values - values.max(axis, keepdims=True))
    spread = np.sqrt(values.var(axis, keepdims=True) + 1)
    text, result, gain = p.random.choices(
        [
            (f"{x}.tanh()", np.tanh(values), 1), (f"{x}.sin()", np.sin(values), 1), (f"{x} / 7", values / 7, 1),
            (f"{x}.sigmoid()", 1 / (1 + np.exp(-values)), 1), (f"{x}.mean({axis})", values.mean(axis), 1),
            (f"{x}.softmax({axis})", weights / weights.sum(axis, keepdims=True), 2),
            (f"{x}.layernorm({axis}, eps=1.0)", (values - values.mean(axis, keepdims=True)) / spread, 4),
        ],
        [1, 1, 1, 1, 1, 4, 2],
    )[0]  # fmt: skip
    terms = values if "mean" in text or "layernorm" in text else result
    p.compute(text, result, dtype, gain * x.error + ROUNDING * magnitude(terms))


@statement(2)
def cast(p):
    x, dtype = p.pick(), p.random.choice(DTYPES)
    p.compute(f"{x}.cast('{dtype.name}')", x.to(dtype), dtype, x.error)


@statement(2)
def where(p):
    x = p.pick()
    condition, other = p.partner(x.shape, BOOL), p.partner(x.shape, x.dtype)
    dtype = promote(x.dtype, other.dtype)
    values = np.where(condition.to(BOOL), x.to(dtype), other.to(dtype))
    p.compute(f"{condition}.where({x}, {other})", values, dtype, max(x.error, other.error))


@statement(3)
def subscript(p):
    x = p.pick()
    key, text = p.subscript(x)
    p.view(x, f"{x}[{text}]", x.places[key])


@statement(3)
def permute_or_flip(p):
    x = p.pick()
    order, axis = tuple(p.random.sample(range(x.ndim), x.ndim)), p.axis(x)
    if p.random.random() < 0.25:
        return p.view(x, f"{x}.flip({axis})", np.flip(x.places, axis))
    p.view(x, f"{x}.permute({order})", x.places.transpose(order))


@statement(3)
def reshape(p):
    x = p.pick()
    rest, shape = x.places.size, []
    for _ in range(p.random.randrange(4)):
        shape.append(p.random.choice([size for size in range(1, 400) if rest % size == 0][:12]))
        rest //= shape[-1]
    shape.insert(p.random.randint(0, len(shape)), rest)
    p.view(x, f"{x}.reshape({tuple(shape)})", x.places.reshape(shape))


@statement(1)
def expand_or_unfold(p):
    x = p.pick()
    axis, size, step = p.axis(x), p.random.randint(2, 4), p.random.randint(1, 3)
    need(x.ndim < 4)
    if p.random.random() < 0.5:
        shape = (*x.shape[:axis], size, *x.shape[axis:])
        places = np.broadcast_to(np.expand_dims(x.places, axis), shape)
        return p.view(x, f"{x}.unsqueeze({axis}).expand({shape})", places, is_writable=False)
    need(x.shape[axis] >= size + step)
    places = np.lib.stride_tricks.sliding_window_view(x.places, size, axis)
    places = places.take(range(0, places.shape[axis], step), axis)
    p.view(x, f"{x}.unfold({axis}, {size}, {step})", places, is_writable=False)


@statement(2)
def pad(p):
    x = p.pick()
    need(x.ndim)
    widths = [(p.random.choice([0, 0, 1, 3]), p.random.choice([0, 0, 1, 2])) for _ in x.shape]
    fill = p.random.choice([0, 0, 1])
    p.compute(f"{x}.pad({widths}, value={fill})", np.pad(x.to(x.dtype), widths, constant_values=fill), x.dtype, x.error)


@statement(2)
def concatenate(p):
    x = p.pick()
    axis, parts = p.axis(x), [x]
    for _ in range(p.random.randint(1, 2)):
        if p.random.random() < 0.6:
            parts.append(p.read(p.random.choice([each for each in p.values if each.shape == x.shape])))
        else:
            parts.append(p.new_input((*x.shape[:axis], p.size(), *x.shape[axis + 1 :]), p.near(x.dtype)))
    dtype = promote(promote(parts[0].dtype, parts[1].dtype), parts[-1].dtype)
    values = np.concatenate([part.to(dtype) for part in parts], axis)
    p.compute(f"Tensor.cat({', '.join(map(str, parts))}, dim={axis})", values, dtype, max(part.error for part in parts))


@statement(2)
def gather(p):
    x = p.pick()
    axis = p.axis(x)
    if p.random.random() < 0.5:
        index = p.positions(x.shape[axis], (*x.shape[:axis], p.size(), *x.shape[axis + 1 :]))
        text, values = f"{x}.gather({axis}, {index})", np.take_along_axis(x.to(x.dtype), index.array, axis)
    else:
        index = p.positions(x.shape[axis], (p.random.choice([p.size(), x.shape[axis]]),))
        text, values = f"{x}[{':, ' * axis}{index}]", x.to(x.dtype).take(index.array, axis)
    p.compute(text, values, x.dtype, x.error)


def _sum_error(dtype, carried, sizes):
    """The error of sums whose terms bring the error `carried`, and whose absolute values add up to `sizes`."""
    need(not is_float(dtype) or magnitude(sizes) < WHOLE_LIMIT)
    return carried and carried + ROUNDING * magnitude(sizes)


@statement(5)
def reduce(p):
    x = p.pick()
    axis, keepdim = p.axis(x), p.random.random() < 0.5
    axes = tuple(sorted({axis, *(each for each in range(x.ndim) if p.random.random() < 0.2)}))
    name, count = p.random.choice(["sum", "sum", "sum", "max", "min", "argmax", "cumsum"]), x.shape[axis]
    if name in ("sum", "cumsum"):
        dtype = widened(x.dtype)
        values = x.to(dtype)
        error = _sum_error(dtype, x.error * math.prod(x.shape[each] for each in axes), np.abs(values).sum(axes))
        if name == "cumsum":
            need(not x.error or count < 100)
            return p.compute(f"{x}.cumsum({axis})", values.cumsum(axis), dtype, error)
        return p.compute(f"{x}.sum({axes}, keepdim={keepdim})", values.sum(axes, keepdims=keepdim), dtype, error)
    need(x.places.size)
    if name == "argmax":
        need(not x.error)
        return p.compute(f"{x}.argmax({axis})", x.to(x.dtype).argmax(axis), INT32)
    values = getattr(x.to(x.dtype), name)(axes, keepdims=keepdim)
    p.compute(f"{x}.{name}({axes}, keepdim={keepdim})", values, x.dtype, x.error)


@statement(4)
def matmul(p):
    first = p.pick()
    need(first.ndim)
    inner = first.shape[-1]
    alike = [each for each in p.values if each.ndim > 1 and each.shape[-1] == inner]
    alike = [each for each in alike if each.shape[:-2] in ((), first.shape[:-2])]
    if is_transposed := bool(alike) and p.random.random() < 0.5:
        second = p.read(p.random.choice(alike))
    else:
        second = p.new_input((inner, p.random.choice([p.size(), 50])), p.near(first.dtype))
    dtype = promote(first.dtype, second.dtype)
    left, right = first.to(dtype), second.to(dtype).mT if is_transposed else second.to(dtype)
    need(dtype != BOOL and left.size * right.shape[-1] <= MOST_PRODUCTS)
    carried = inner * (first.error * magnitude(right) + second.error * (magnitude(left) + first.error))
    error = _sum_error(dtype, carried, np.abs(left) @ np.abs(right))
    p.compute(f"{first} @ {second}{'.transpose(-1, -2)' * is_transposed}", left @ right, dtype, error)


@statement(3)
def write_slice(p):
    x = p.pick()
    key, text = p.subscript(x)
    source = p.partner(x.places[key].shape, x.dtype)
    p.write(x, key, f"{x}[{text}] = {source}", source.to(x.dtype), source.error)


@statement(3)
def write_in_place(p):
    x = p.pick()
    source, symbol = p.partner(x.shape, x.dtype), p.random.choice("+-*")
    need(promote(x.dtype, source.dtype) == x.dtype)
    if p.random.random() < 0.25:
        return p.write(x, ..., f"{x}.assign({source})", source.to(x.dtype), source.error)
    p.write(x, ..., f"{x} {symbol}= {source}", *_combine(symbol, x, source, x.dtype))


@statement(1)
def write_scattered(p):
    x = p.pick()
    axis = p.axis(x)
    index = p.positions(x.shape[axis], (p.size(),))
    key = (*[slice(None)] * axis, index.array)
    source = p.partner(x.places[key].shape, x.dtype)
    p.write(x, key, f"{x}[{':, ' * axis}{index}] = {source}", source.to(x.dtype), source.error)


@statement(1)
def realize(p):
    p.lines.append(f"{p.random.choice(p.values)}.realize()")
