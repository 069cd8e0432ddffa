"""Treadle's interface, modelled in eager PyTorch, so that one program text runs on both.

A tensor shows places in a cell, which a write replaces. That gives Treadle's views and lets autograd see every write.
Loops and maps are written out in Python. The model raises `Unsuitable` where the numerical contract allows results
that are far apart, such as a comparison of rounded values. For that, each cell carries doubts from its sources.
"""

import contextlib
import enum
import functools
import operator
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import torch
from torch.nn import functional

from fuzz.program_generator import need

FLOATS = {"float16": 2**11, "bfloat16": 2**8, "float32": 2**24, "float64": 2**24}
"""Up to where whole numbers are exact. float64 is held to float32's limit, since the model runs in either."""
state = SimpleNamespace(precision=torch.float64)


class Doubt(enum.Flag):
    NONE = 0
    ROUNDED = enum.auto()
    MASKED = enum.auto()
    """It has zeros from a mask on indices, which a sum may skip along with the NaN that they multiply."""
    INFINITE = enum.auto()
    """Where a sum then gives NaN, one whose factor was moved out may give an infinity."""
    SPECIAL = enum.auto()
    """A NaN or an infinity came before it."""
    KINKED = enum.auto()
    """Its gradient is left open, as when it depends on how something was rounded."""
    LOOSE = enum.auto()
    """Only its finite elements are certain."""


@dataclass(eq=False)
class Cell:
    elements: torch.Tensor
    dtype: str
    doubts: Doubt
    scale: float
    """The largest magnitude that it was computed from, and so what its error is relative to."""
    earlier_scale: float = 0.0


def magnitude(values):
    return values.detach().double().nan_to_num(0, 0, 0).abs().max().item() if values.numel() else 0.0


def _is_finite(values):
    return bool(values.isfinite().all())


def _stored_type(dtype):
    return state.precision if dtype in FLOATS else getattr(torch, dtype)


def _doubts_of(tensors):
    return functools.reduce(operator.or_, (each.cell.doubts for each in tensors), Doubt.NONE)


def _made(values, dtype, sources=(), doubts=Doubt.NONE, scale=0.0):
    values, doubts = values.to(_stored_type(dtype)), doubts | _doubts_of(sources)
    earlier = max((each.cell.scale for each in sources), default=0.0)
    if dtype in FLOATS:
        scale = max(scale, magnitude(values))
        need(scale <= FLOATS[dtype])
        if not _is_finite(values):
            need(not sources or Doubt.SPECIAL in doubts)
            doubts |= Doubt.SPECIAL | (Doubt.INFINITE if values.isinf().any() else Doubt.NONE)
        if FLOATS[dtype] < FLOATS["float32"]:
            need(Doubt.ROUNDED not in doubts)
            doubts |= Doubt.KINKED if values.requires_grad else Doubt.NONE
    need(Doubt.ROUNDED not in doubts or max(scale, earlier) < 30_000)
    cell = Cell(values.reshape(-1), dtype, doubts, max(scale, earlier), earlier)
    return Tensor.view_of(cell, torch.arange(values.numel()).reshape(values.shape))


def _plain(argument):
    if isinstance(argument, tuple):
        return tuple(map(_plain, argument))
    return argument.values if isinstance(argument, Tensor) else argument


def _method(function, *kinds, dtype=None):
    """A method that computes `function`. Each of `kinds` names a way in which it can be uncertain."""

    def method(*arguments, **options):
        sources = [each for each in (*arguments, *options.values()) if isinstance(each, Tensor)]
        own, before, doubts, scale = sources["chooses" in kinds].dtype, _doubts_of(sources), Doubt.NONE, 0.0
        arguments, options = _plain(arguments), {name: _plain(each) for name, each in options.items()}
        need(Doubt.LOOSE not in before and ("jumps" not in kinds or Doubt.ROUNDED not in before))
        need(own in FLOATS or "rounds" not in kinds)
        need(own != "bool" or dtype or {"moves", "widens"} & {*kinds})
        if "widens" in kinds and own in ("bool", "int8", "int16"):
            own = "int32"
        values = function(*arguments, **options)
        if "sums" in kinds and own in FLOATS:
            need(Doubt.INFINITE not in before or not values.isnan().any())
            need(Doubt.MASKED | Doubt.SPECIAL not in before)
            if "rounds" not in kinds:
                sizes = [
                    each.detach().nan_to_num(0, 0, 0).abs() if torch.is_tensor(each) else each for each in arguments
                ]
                scale = magnitude(function(*sizes, **options))
        if "pads" in kinds and values.requires_grad and Doubt.SPECIAL in sources[1].cell.doubts:
            doubts |= Doubt.KINKED  # Treadle's backward pass multiplies the weights by its padding.
        if "kinks" in kinds and values.requires_grad and before & (Doubt.ROUNDED | Doubt.SPECIAL):
            doubts |= Doubt.KINKED
        doubts |= Doubt.ROUNDED if "rounds" in kinds else Doubt.MASKED if "masks" in kinds else Doubt.NONE
        return _made(values, dtype or own, sources, doubts, scale)

    return method


def _view(function):
    return lambda self, *arguments: Tensor.view_of(self.cell, function(self.places, *arguments))


def _padded(x, padding, count, value=0):
    widths = [padding] * count if isinstance(padding, int) else list(padding)
    flat = widths if len(widths) == 2 * count else [each for width in widths[::-1] for each in (width, width)]
    return functional.pad(x, flat, value=value)


def _convolved(x, weight, bias=None, groups=1, stride=1, dilation=1, padding=0):
    count = weight.ndim - 2
    need(x.shape[1])  # With no channels to read, PyTorch gives none either.
    return getattr(functional, f"conv{count}d")(_padded(x, padding, count), weight, bias, stride, 0, dilation, groups)


def _convolved_back(x, weight, bias=None, groups=1, stride=1, dilation=1, padding=0):
    convolve = getattr(functional, f"conv_transpose{weight.ndim - 2}d")
    return convolve(x, weight, bias, stride, padding, 0, groups, dilation)


def _normalised(x, axis, eps):
    return (x - x.mean(axis, True)) / (x.var(axis, correction=0, keepdim=True) + eps).sqrt()


class Tensor:
    def __init__(self, data, dtype, requires_grad=None):
        values = torch.from_numpy(np.array(data)).to(_stored_type(dtype))
        vars(self).update(vars(_made(values, dtype)))
        if requires_grad:
            self.cell.elements.requires_grad_()

    @staticmethod
    def view_of(cell, places):
        view = object.__new__(Tensor)
        view.cell, view.places = cell, places
        return view

    values = property(lambda self: self.cell.elements[self.places.reshape(-1)].reshape(self.shape))
    shape = property(lambda self: tuple(self.places.shape))
    ndim = property(lambda self: self.places.ndim)
    dtype = property(lambda self: self.cell.dtype)

    permute, flip, reshape = _view(torch.permute), _view(lambda x, axis: x.flip(axis)), _view(torch.reshape)
    transpose, unsqueeze = _view(torch.transpose), _view(torch.unsqueeze)
    expand, unfold = _view(torch.Tensor.expand), _view(torch.Tensor.unfold)

    __add__, __sub__, __mul__ = _method(operator.add), _method(operator.sub), _method(operator.mul)
    __neg__, __truediv__ = _method(operator.neg), _method(operator.truediv, "rounds")
    __floordiv__, __mod__ = _method(operator.floordiv, "jumps"), _method(operator.mod, "jumps")
    __lt__, __eq__ = _method(operator.lt, "jumps", dtype="bool"), _method(operator.eq, "jumps", dtype="bool")
    isnan, argmax = (
        _method(torch.isnan, dtype="bool"),
        _method(lambda x, axis: (x * 1).argmax(axis), "jumps", dtype="int32"),
    )
    relu, abs, maximum = (_method(each, "kinks") for each in (torch.relu, torch.abs, torch.maximum))
    max, min = _method(torch.amax, "kinks"), _method(torch.amin, "kinks")
    tanh, sin, sigmoid = (_method(each, "rounds") for each in (torch.tanh, torch.sin, torch.sigmoid))
    silu = _method(functional.silu, "rounds")
    sum, cumsum = _method(torch.sum, "sums", "widens"), _method(torch.cumsum, "sums", "widens")
    mean, softmax, log_softmax, logsumexp, layernorm = (
        _method(each, "sums", "rounds")
        for each in (torch.mean, torch.softmax, torch.log_softmax, torch.logsumexp, _normalised)
    )
    __matmul__, conv2d = _method(torch.matmul, "sums"), _method(_convolved, "sums", "pads")
    conv_transpose2d = _method(_convolved_back, "sums")
    max_pool2d = _method(lambda x, size, stride, padding: functional.max_pool2d(x, size, stride, padding), "kinks")
    avg_pool2d = _method(
        lambda x, size, stride, padding: functional.avg_pool2d(x, size, stride, padding), "sums", "rounds"
    )
    where = _method(torch.where, "chooses", "moves")
    clone, detach, roll, repeat = (
        _method(each, "moves") for each in (torch.clone, torch.detach, torch.roll, torch.Tensor.repeat)
    )
    contiguous = _method(lambda x, opts=None: x, "moves")
    cat = _method(lambda *parts, dim: torch.cat(parts, dim), "moves")
    pad, tril = _method(functional.pad, "moves", "masks"), _method(torch.tril, "moves", "masks")
    _gathered = _method(lambda x, *key: x[key], "moves")
    _sorted = _method(lambda x, axis: x.sort(dim=axis, stable=True).values, "kinks")

    gather, masked_select, diagonal = (
        _method(each, "moves")
        for each in (lambda x, axis, at: x.gather(axis, at.long()), torch.masked_select, torch.diagonal)
    )
    nonzero = _method(torch.nonzero, "jumps", dtype="int32")
    scatter_reduce = _method(lambda x, axis, at, source, how: x.scatter_reduce(axis, at.long(), source, how), "sums")
    scaled_dot_product_attention = _method(functional.scaled_dot_product_attention, "sums", "rounds")

    @staticmethod
    def arange(count):
        return Tensor(np.arange(count), "int32")

    def sort(self, axis):
        return [self._sorted(axis)]

    def realize(self, *others):
        return self

    def shard(self, *placement):
        return self

    def cast(self, dtype):
        values = self.values
        need(Doubt.LOOSE not in self.cell.doubts)
        if self.dtype in FLOATS and dtype not in FLOATS:
            need(Doubt.ROUNDED not in self.cell.doubts)
            need(dtype == "bool" or (_is_finite(values) and magnitude(values) < 128))
        return _made(values, dtype, [self])

    def __getitem__(self, key):
        key = key if isinstance(key, tuple) else (key,)
        if any(isinstance(each, Tensor) for each in key):
            return self._gathered(*key)
        return Tensor.view_of(self.cell, self.places[key])

    def __setitem__(self, key, source):
        self[key].assign(source)

    def assign(self, source):
        places, cell = self.places.reshape(-1), self.cell
        need(len(places.unique()) == len(places) and Doubt.LOOSE not in _doubts_of([self, source]))
        cell.elements = cell.elements.index_put((places,), source.values.expand(self.shape).reshape(-1))
        cell.doubts, cell.scale = cell.doubts | source.cell.doubts, max(cell.scale, source.cell.scale)
        return self

    def gradient(self, *targets):
        need(not self.cell.doubts & (Doubt.KINKED | Doubt.LOOSE) and self.values.requires_grad)
        found = torch.autograd.grad(
            self.values, [each.cell.elements for each in targets], create_graph=True, allow_unused=True
        )
        # Where a write replaced all that depended on a target, PyTorch gives zeros and Treadle finds no path.
        need(all(each is not None and (magnitude(each) > 0 or not each.numel()) for each in found))
        doubts = self.cell.doubts | Doubt.ROUNDED | (Doubt.LOOSE if Doubt.SPECIAL in self.cell.doubts else Doubt.MASKED)
        return [
            _made(each.reshape(target.shape), target.dtype, (), doubts, self.cell.earlier_scale)
            for each, target in zip(found, targets)
        ]


def _stacked(parts, axis=0):
    need(parts)
    return _made(torch.stack([each.values for each in parts], axis), parts[0].dtype, parts)


def _loop(count, body, reduce=None):
    stack = _stacked([body(i).clone() for i in range(count)])
    return getattr(stack, reduce)(0) if reduce else stack


def _scan(step, carry, xs, reverse=False, checkpoint=False):
    rows, ys = xs.clone(), []
    for i in range(xs.shape[0])[:: -1 if reverse else 1]:
        carry, y = step(carry.clone(), rows[i])
        ys.append(y.clone())
    stack = _stacked(ys[:: -1 if reverse else 1])
    if Doubt.SPECIAL in carry.cell.doubts and carry.values.requires_grad:
        stack.cell.doubts |= Doubt.KINKED  # An unused carry gets a gradient of zeros, which a NaN spoils.
    return carry.clone(), stack


def _vmap(function, in_axes, out_axes):
    before = (slice(None),) * in_axes
    return lambda x: _stacked([function(x[*before, i]) for i in range(x.shape[in_axes])], out_axes)


def _marked(x):
    own = x.clone()
    if not own.cell.elements.requires_grad:
        own.cell.elements.requires_grad_()
    return own


def _grad(function):
    def gradient(x):
        own = _marked(x)
        return function(own).gradient(own)[0]

    return gradient


def _vjp(function, x):
    y = function(own := _marked(x))
    return y, lambda gradient: (y * gradient).sum().gradient(own)


def _jvp(function, primals, tangents):
    """A gradient is linear in that of the result, so its own gradient for that is the tangent."""
    y, pull_back = _vjp(function, *primals)
    need(Doubt.SPECIAL not in _doubts_of([y, *tangents]))
    seed = Tensor(np.ones(y.shape), y.dtype, requires_grad=True)
    return y.clone(), (pull_back(seed)[0] * tangents[0]).sum().gradient(seed)[0]


def _jacobian(function):
    def jacobian(x):
        y, pull_back = _vjp(function, x)
        need(Doubt.SPECIAL not in y.cell.doubts)
        rows = [pull_back(Tensor(unit.reshape(y.shape), y.dtype))[0] for unit in np.eye(y.places.numel())]
        return _stacked(rows).reshape((*y.shape, *x.shape)).clone()

    return jacobian


class _CustomVjp:
    """The rules in a program are true ones, so the forward rule is differentiated in their place."""

    def __init__(self, function):
        self._forward = None

    def defvjp(self, forward, backward):
        self._forward = forward

    def __call__(self, *arguments):
        return self._forward(*arguments)[0]


def _jit(function=None, dynamic=False):
    if function is None:
        return _jit

    def jitted(*arguments):
        found = function(*arguments)
        return found.clone() if isinstance(found, Tensor) else found

    return jitted


NAMES = {
    "Tensor": Tensor,
    "Variable": lambda *bounds: SimpleNamespace(bind=lambda value: value),
    "td": SimpleNamespace(
        loop=_loop, scan=_scan, vmap=_vmap, grad=_grad, jit=_jit, Context=lambda **_: contextlib.nullcontext(),
        jvp=_jvp, vjp=_vjp, jacfwd=_jacobian, jacrev=_jacobian, hessian=lambda function: _jacobian(_jacobian(function)),
        checkpoint=_jit, custom_vjp=_CustomVjp,
    ),
    "np": np,
    "Opt": lambda *_, **__: None,
}  # fmt: skip
"""What stands for Treadle's names in a program."""
