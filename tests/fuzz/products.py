"""Matrix products, convolutions and reductions of random shapes, under the default heuristics, against PyTorch.

The data are small whole numbers, so a result without a smooth function is exact in any order of summation.
"""

import math
import random

from fuzz.script import Script, random_settings

EDGES = [1, 2, 3, 4, 5, 6, 7, 8, 9, 12, 14, 15, 16, 17, 24, 28, 31, 32, 33, 48, 49, 56, 63, 64, 65, 96, 112, 127,
         128, 129, 192, 255, 256, 257, 384, 511, 512, 513, 576, 768, 1000, 1024, 1025, 1536, 2048, 4099]  # fmt: skip
MOST_PRODUCTS, MOST_ELEMENTS = 60_000_000, 1_500_000
PROLOGUES = ["{}"] * 6 + ["{}.relu()", "({} + 1)", "{}.flip(-1)", "({} * 2).contiguous()"]
EPILOGUES = ["{}"] * 4 + [
    "{}.relu()", "{} * 2 + 1", "{}.transpose(0, -1)", "({} / 64).silu()", "({} / 16).softmax(-1)", "{}.max(-1)",
    "{}.sum(0)", "{}.reshape((-1,))", "{}.pad((1, 2))", "{}[..., ::2] * 2",
]  # fmt: skip


class _Draft:
    def __init__(self, choose):
        self.choose, self.sizes, self.inputs, self.lines = choose, {}, {}, []
        self.dtype = choose.choice(["float32"] * 8 + ["float64", "int32"])
        self.has_gradients = self.dtype != "int32" and choose.random() < 0.4
        self.differentiable = []

    def size(self, name, most):
        choose = self.choose
        edges = [each for each in EDGES if each <= most]
        self.sizes[name] = choose.choice(edges) if choose.random() < 0.7 else choose.randint(1, most)

    def count(self, text):
        return math.prod(eval(f"[{text}]", dict(self.sizes)))

    def operand(self, name, *shape):
        """Text for a tensor of this shape, which may lie transposed in memory, or in 16 bits."""
        choose, text, dtype, options = self.choose, name, self.dtype, ""
        if len(shape) > 1 and choose.random() < (0.35 if len(shape) < 4 else 0.1):
            shape, text = (*shape[:-2], shape[-1], shape[-2]), f"{name}.transpose(-1, -2)"
        if self.has_gradients and choose.random() < 0.8:
            options = ", requires_grad=True"
            self.differentiable.append(name)
        elif choose.random() < 0.15:
            dtype, text = choose.choice(["float16", "bfloat16", "int8"]), f"{text}.cast({dtype!r})"
        self.inputs[name] = f"data({choose.randrange(1000)}, ({', '.join(shape)},), {dtype!r}{options})"
        return choose.choice(PROLOGUES).format(text)

    def line(self, text):
        self.lines.append(f"t{len(self.lines)} = {text}")
        return f"t{len(self.lines) - 1}"


def _matmul(draft):
    choose = draft.choose
    draft.size("M", choose.choice([1, 8, 70, 600]))
    draft.size("N", choose.choice([20, 300, 4099]))
    draft.size("K", choose.choice([20, 300, 4099]))
    draft.size("B", 6)
    left, right = choose.choice([((), ())] * 3 + [(("B",), ()), (("B",), ("B",)), (("B", "1"), ("2",)), ((), ("B",))])
    batch = "B, " * bool(left or right)
    y = draft.line(f"{draft.operand('x', *left, 'M', 'K')} @ {draft.operand('w', *right, 'K', 'N')}")
    if choose.random() < 0.4:
        y = draft.line(f"{y} + {draft.operand('b', *choose.choice([['N'], ['M', '1'], ['M', 'N']]))}")
    if choose.random() < 0.2:
        draft.size("P", 70)
        y = draft.line(f"{y}.relu() @ {draft.operand('w2', 'N', 'P')}")
    return y, draft.count(f"{batch}M, N, K"), max(draft.count(batch + each) for each in ("M, N", "M, K", "N, K"))


def _window_options(choose, taps):
    stride = choose.choice([1, 1, 2, 2, 2, 3, tuple(choose.randint(1, 3) for _ in taps)])
    dilation = choose.choice([1] * 5 + [2, tuple(choose.randint(1, 3) for _ in taps)])
    same, uneven = tuple(each // 2 for each in taps), tuple(choose.randint(0, 3) for _ in 2 * taps)
    return {"stride": stride, "dilation": dilation, "padding": choose.choice([0, 1, same, same, same, uneven])}


def _convolution(draft):
    choose = draft.choose
    places = choose.choice([["H", "W"]] * 8 + [["W"], ["D", "H", "W"]])
    draft.size("B", choose.choice([1, 2, 9]))
    for name in places:
        draft.size(name, {"D": 6, "H": choose.choice([9, 33, 65]), "W": choose.choice([16, 65, 129])}[name])
    draft.size("C0", choose.choice([4, 33, 129]))
    y, channels, products, elements = None, "C0", 0, 0
    for layer in range(choose.choice([1, 1, 1, 2, 2, 3])):
        taps = choose.choice([(choose.choice([1, 2, 3, 3, 3, 3, 5, 7]),) * len(places)] * 3 + [None])
        taps = taps or tuple(choose.randint(1, 5) for _ in places)
        options, outputs = _window_options(choose, taps), f"C{layer + 1}"
        kind = choose.choice(["dense"] * 3 + ["depthwise"] * 4 + ["grouped"] * (not layer) + ["transposed"])
        if kind == "depthwise":
            groups, inputs, outputs = channels, "1", channels + choose.choice([""] * 5 + [" * 2"])
        elif kind == "grouped":
            draft.size("G", 8)
            draft.size(outputs, 20)
            groups, inputs, channels, outputs = "G", channels, f"G * {channels}", f"G * {outputs}"
        else:
            draft.size(outputs, choose.choice([8, 65, 129]))
            groups, inputs = "1", channels
        y, method, shape = y or draft.operand("x", "B", channels, *places), "conv2d", (outputs, inputs)
        if kind == "transposed":
            method, shape, options["padding"] = "conv_transpose2d", shape[::-1], choose.randint(0, 1)
        weight = draft.operand(f"w{layer}", *shape, *map(str, taps))
        bias = draft.operand(f"b{layer}", outputs) if choose.random() < 0.4 else None
        written = ", ".join(f"{name}={value}" for name, value in options.items())
        y = draft.line(f"{y}.{method}({weight}, {bias}, groups={groups}, {written})")
        if choose.random() < 0.4:
            y = draft.line(f"{y}.relu()")
        area = draft.count(", ".join(["B", *places])) * (3 ** len(places) if kind == "transposed" else 1)
        products += area * draft.count(f"{outputs}, {inputs}") * math.prod(taps)
        elements, channels = max(elements, area * draft.count(outputs), area * draft.count(channels)), outputs
    if len(places) == 2 and choose.random() < 0.2:
        size, name = choose.choice([2, 3]), choose.choice(["max", "avg"])
        y = draft.line(f"{y}.{name}_pool2d(({size}, {size}), {choose.randint(1, 2)}, padding={choose.randint(0, 1)})")
    return y, products, elements


BETWEEN = ["{y}.relu()"] * 3 + [
    "{y}", "{y}.max_pool2d((3, 3), 2, padding=1)", "{y}.max_pool2d((2, 2), 1, padding=0).relu()",
    "{y} * {scale}", "{y} - {y}.max((2, 3), True)", "{y} - {y}.max(1, True)", "{y}.pad((1, 0, 0, 2))", "{y}[:, :, 1:]",
    "{y}.flip(1)", "{y}.flip(-1)", "{y}.transpose(2, 3)", "({y} + {y}.conv2d({square}, padding=1)).relu()",
]  # fmt: skip


def _network(draft):
    """Channels that fill whole vectors, so that they may stay in blocks from one convolution to the next."""
    choose = draft.choose
    draft.sizes |= {"B": choose.randint(1, 3), "H": choose.randint(4, 20), "W": choose.randint(4, 20)}
    draft.sizes["C0"] = choose.choice([3, 16])
    y, products = draft.operand("x", "B", "C0", "H", "W"), 0
    for layer in range(layers := choose.randint(2, 3)):
        inputs, outputs, taps = f"C{layer}", f"C{layer + 1}", choose.choice([1, 3])
        draft.sizes[outputs] = choose.choice([8, 16, 16, 32, 48])
        weight = draft.operand(f"w{layer}", outputs, inputs, str(taps), str(taps))
        y = draft.line(f"{y}.conv2d({weight}, stride={choose.choice([1, 1, 2])}, padding={taps // 2})")
        products += draft.count(f"B, H, W, {inputs}, {outputs}") * taps**2
        between = choose.choice(BETWEEN) if layer + 1 < layers else "{y}"
        shapes = {"scale": (outputs, "1", "1"), "square": (outputs, outputs, "3", "3")}
        operands = {name: draft.operand(f"{name}{layer}", *shape) for name, shape in shapes.items() if name in between}
        y = draft.line(between.format(y=y, **operands))
    return y, products, 0


def _reduction(draft):
    choose = draft.choose
    shape = "ABCD"[: choose.randint(1, 4)]
    for name in shape:
        draft.size(name, choose.choice([5, 70, 4099, 300_000 if len(shape) < 3 else 300]))
    x, axis = draft.operand("x", *shape), choose.randrange(len(shape))
    if choose.random() < 0.4:
        x = f"({x} * {draft.operand('w', *(choose.choice([name, '1']) for name in shape))})"
    if choose.random() < 0.3:
        x = choose.choice(["{}[..., ::2]", "{}.pad((1, 1))[..., ::2]", "{}.pad((2, 1), value=1)[..., 1::2]"]).format(x)
    axes = tuple(sorted({axis, *(each for each in range(len(shape)) if choose.random() < 0.3)}))
    call = choose.choice(
        [f"{name}({axes}, True)" for name in ("sum", "sum", "max", "min", "mean", "logsumexp")]
        + [f"softmax({axis})", f"layernorm({axis}, 1.0)", f"argmax({axis})", f"cumsum({axis})"]
    )
    return draft.line(f"{x}.{call}"), 0, draft.count(", ".join(shape))


def _script(choose, dynamic):
    draft = _Draft(choose)
    y, products, elements = choose.choice([_matmul] * 3 + [_convolution] * 5 + [_network] * 3 + [_reduction] * 2)(draft)
    if products > MOST_PRODUCTS or elements > MOST_ELEMENTS:
        return None
    results = [y := draft.line(choose.choice(EPILOGUES).format(y))]
    if draft.differentiable:
        # Data of the result's shape would make the trace take its sizes as numbers.
        counted = f"(Tensor.arange({y}.shape[-1]) % 5 - 2).cast({draft.dtype!r})"
        weights = counted if dynamic else f"data(7, {y}.shape, {draft.dtype!r})"
        loss = f"({y} * {weights}).sum()"
        results = [*results[: choose.randint(0, 1)], *(f"gradients[{n}]" for n in range(len(draft.differentiable)))]
        draft.lines.append(f"gradients = {loss}.gradient({', '.join(draft.differentiable)})")
    jit = choose.random() < 0.55 or dynamic
    share = choose.choice([0, 0.5, 1]) if dynamic else 0.85
    captured = [name for name in draft.inputs if name != "x" and jit and choose.random() < share]
    steady = [name for name in captured if name not in draft.differentiable]
    between = "if call: {0}.assign(-{0}.flip(0))".format(choose.choice(steady)) if steady else ""
    settings = random_settings(choose)
    lines, results = tuple(draft.lines), tuple(results)
    return Script(draft.sizes, draft.inputs, frozenset(captured), lines, results, settings, jit, between, dynamic)


def draw(seed):
    choose = random.Random(seed)
    while True:
        try:
            if (script := _script(choose, dynamic=seed % 3 == 2)) and script._replace(jit=False).is_suitable():
                return script
        except (RuntimeError, IndexError):  # PyTorch refuses it, as when a window is larger than its input.
            continue
