"""The handle that users hold: its properties, reading it, and writing to it."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, Self, TypeAlias

import numpy as np

from treadle.ir.dimensions import are_equal, are_same_shape, hints_in, number_of
from treadle.ir.dtype import DType, DTypeLike, dtypes, require_real, to_dtype
from treadle.ir.graph import symbols_in
from treadle.ir.index import Affine, Index, Shape, product
from treadle.ir.node import inverse_order, type_text
from treadle.ir.ops import Op
from treadle.ir.opt import Opt
from treadle.ir.shape import actual_shape
from treadle.ir.sharding import is_group, members, moved
from treadle.lazy.cell import Cell, GradientSlot, ViewStep, active_trace
from treadle.lazy.evaluation import buffers_of, compute, compute_apart
from treadle.lazy.trace import visible
from treadle.lazy.transaction import bookkeeping
from treadle.lazy.value import Value, pending_order, trace_error, unshared
from treadle.runtime.distributed.sharded import placement_of
from treadle.support.errors import DTypeError, KernelOptError, ShapeError, TraceError
from treadle.support.memory import Array
from treadle.support.settings import settings
from treadle.tensor.arguments import as_size
from treadle.tensor.data import value_from_data
from treadle.tensor.device import DeviceLike, resolve_device
from treadle.tensor.operands import Operand, Scalar, own_type, resized, scalar_value
from treadle.tensor.size import Size, shown
from treadle.tensor.text import tensor_text


def _unshared(value: Value) -> Value:
    """`value`, or a copy of it if another library can write to its memory."""
    if (buffer := value.buffer) is not None and buffer.sharer:
        value = value.alias()
        value.fill(unshared(buffer))
    return value


def _is_known(value: Value) -> bool:
    """Whether `value` can be computed while a function is traced, and so is the same in every call."""
    for each in pending_order([value]):
        if each.op is Op.PARAMETER and each.buffer is None:
            return False
        if any(symbol.value is None for symbol in symbols_in((each.arg, each.shape))):
            return False
    return True


class TensorBase:
    """A cell, and which view of it this tensor is. Each family of methods derives from it, and `Tensor` from all."""

    __slots__ = ("__weakref__", "_cell", "_requires_grad", "_view")
    __array_ufunc__ = None  # Makes an array on the left defer to the reflected operators.
    _cell: Cell
    _view: ViewStep | None
    _requires_grad: bool | None

    def __init__(
        self,
        data: Any,
        device: DeviceLike | None = None,
        dtype: DTypeLike | None = None,
        requires_grad: bool | None = None,
    ) -> None:
        wanted = None if dtype is None else to_dtype(dtype)
        if isinstance(data, TensorBase):
            value = data.detach().clone(device)._value.cast(wanted or data.dtype)
        elif isinstance(data, Affine | Size):
            data = as_size(data)
            value = scalar_value(data, (), wanted or own_type(data), resolve_device(device))
        else:
            value = value_from_data(data, wanted, resolve_device(device))
        self._cell, self._view = Cell(value, active_trace.get()), None
        self.requires_grad = requires_grad

    @classmethod
    def _of(cls, value: Value) -> Self:
        """A new tensor, with a cell of its own, that holds `value`."""
        if value.buffer is not None:
            value = _unshared(value)
        if value.sources and settings().NO_GRAD and value.dtype.is_inexact:
            value = value.detached()
        tensor = object.__new__(cls)
        tensor._cell, tensor._view = Cell(value, active_trace.get()), None
        return tensor

    @classmethod
    def _handle(cls, cell: Cell, view: ViewStep | None) -> Self:
        """Another handle to `cell`."""
        tensor = object.__new__(cls)
        tensor._cell, tensor._view = cell, view
        return tensor

    def _new(self, value: Value) -> Self:
        """As `_of`, for an op that may have done nothing: its result still needs an identity of its own."""
        return self._of(value.alias() if value is self._value else value)

    def _operand(self, name: str, given: Any) -> Operand:
        """What the user gave the method `name` to combine with this tensor."""
        if isinstance(given, TensorBase):
            return given._value
        if isinstance(given := as_size(given), np.generic):
            given = given.item()
        if isinstance(given, (int, float, complex, Affine)):
            return given
        if isinstance(given, list | tuple | np.ndarray):
            is_weak = self.dtype.is_inexact and not isinstance(given, np.ndarray)
            return value_from_data(given, None, self._device, self.dtype if is_weak else None)
        raise DTypeError(f"{name} needs a tensor, an array or a number, got {type(given).__name__}.")

    def _viewed(self, op: Op, arg: Any) -> Self:
        """A view of this tensor: it sees later writes, and writing to it writes here."""
        tensor = object.__new__(type(self))
        parent = ViewStep(self._view, Op.DETACH, None) if settings().NO_GRAD else self._view
        tensor._cell, tensor._view = self._cell, ViewStep(parent, op, arg)
        return tensor

    @property
    def _value(self) -> Value:
        """The value as it is now."""
        cell = self._cell
        if cell.trace is not active_trace.get():
            cell = visible(cell)
        return cell.value if self._view is None else cell.read(self._view)

    def _write(self, value: Value, keeps_placement: bool = True) -> None:
        """Replaces the value by `value`, which has this tensor's shape, dtype and device."""
        value = _unshared(value)
        visible(self._cell).write(self._view, value.detached() if settings().NO_GRAD else value, keeps_placement)

    @property
    def _shape(self) -> Shape:
        return self._value.shape

    @property
    def shape(self) -> Shape:
        """The size of each axis: an integer, an expression of bound `Variable`s, or in `jit` a size that varies."""
        shape = self._value.shape
        return tuple(map(shown, shape)) if Affine in map(type, shape) else shape

    @property
    def dtype(self) -> DType:
        """The type of the elements."""
        view = self._view
        return view.dtype if view and view.dtype else self._cell.value.dtype

    @property
    def device(self) -> str | tuple[str, ...]:
        """The name of the device; for a sharded tensor, a tuple of names."""
        return members(self._device) if is_group(self._device) else self._device

    @property
    def _device(self) -> str:
        return self._cell.value.device

    @property
    def requires_grad(self) -> bool | None:
        """Whether gradients flow to this tensor or through it; None if not, and nothing was said.

        Setting it to True makes `backward` fill `.grad`. Optimisers leave alone a tensor for which it is False.
        """
        return True if self._value.is_tracked else getattr(self, "_requires_grad", None)

    @requires_grad.setter
    def requires_grad(self, wanted: bool | None) -> None:
        if wanted and not self.dtype.is_inexact:
            raise DTypeError(f"only a float or complex tensor can require a gradient, got {self.dtype}.")
        self._requires_grad = wanted
        if wanted or self._cell.wanted:
            shadow, slot = visible(self._cell), self._slot
            shadow.slot = self._cell.slot
            for cell in (self._cell, shadow):
                cell.want_gradient(self._view, slot, bool(wanted))

    @property
    def _slot(self) -> GradientSlot:
        holder = self._view or self._cell
        if holder.slot is None:
            holder.slot = GradientSlot(self._cell.trace)
        return holder.slot

    @property
    def _is_leaf(self) -> bool:
        return (self._view or self._cell).slot in self._cell.wanted

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self._shape)

    def numel(self) -> Index:
        """The number of elements."""
        return shown(product(self._shape))  # type: ignore[no-any-return]

    def element_size(self) -> int:
        """The size of one element in bytes."""
        return self.dtype.itemsize

    def nbytes(self) -> Index:
        """The size of all elements in bytes."""
        return self.numel() * self.dtype.itemsize

    def is_floating_point(self) -> bool:
        """Whether the elements are floats."""
        return self.dtype.is_float

    def __repr__(self) -> str:
        return f"<Tensor {type_text(self.dtype, hints_in(self._shape))} on {self._device}>"

    def __str__(self) -> str:
        """With the values, unless a function is being traced. `repr` never computes, so errors and debuggers use it."""
        if active_trace.get() is not None or (self._cell.trace is not None and not _is_known(self._cell.value)):
            return repr(self)
        value = self._value
        return tensor_text(value, lambda part: (self if part is value else self._of(part)).numpy())

    def __len__(self) -> int:
        if not self._shape:
            raise TypeError("a 0-d tensor has no len().")
        return number_of(self._shape[0])

    def _value_to_compute(self) -> Value:
        """A view of stored data needs no work; a view of a pending write needs that write."""
        base = visible(self._cell).value
        return base if base.buffer is not None or base.is_kept or base.transaction else self._value

    def realize(self, *others: TensorBase) -> Self:
        """Computes this tensor and `others` together. In a jitted function it does nothing."""
        tensors: tuple[TensorBase, ...] = (self, *others)
        for tensor in tensors:
            if not isinstance(tensor, TensorBase):
                raise DTypeError(f"realize needs tensors as separate arguments, got {tensors!r:.80}.")
        if active_trace.get() is None:
            compute_apart([*map(TensorBase._value_to_compute, tensors)])
        return self

    def numpy(self) -> Array:
        """A copy of the values as a NumPy array."""
        value = self._value
        if value.op is Op.CONSTANT and value.buffer is None:
            value = value.alias()  # A constant stays lazy, so saving an optimiser's unused zeros leaves them unstored.
        held = compute([value], views=[value]) if self._view else compute_apart([value])
        if placement_of(buffers_of(held)[0].memory):  # A sharded value is gathered first.
            host = "REF" if members(value.device)[0].startswith("REF") else "CPU"
            held = compute([value.detached().apply(Op.COPY, arg=host)])
        return np.array(buffers_of(held)[0].memory.array(value.dtype.numpy, actual_shape(value.shape)))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise ValueError("a tensor cannot become an array without a copy.")
        return np.asarray(self.numpy(), dtype)

    def data(self) -> memoryview:
        """A copy of the values as a memoryview; bfloat16 comes as its 16-bit patterns."""
        values = self.numpy()
        return (values.view(np.uint16) if values.dtype.kind == "V" else values).data

    def tolist(self) -> Any:
        """The values as nested lists of Python numbers."""
        return self.numpy().tolist()

    def item(self) -> Any:
        """The only element, as a Python number."""
        if number_of(product(self._shape)) != 1:
            raise ShapeError(f"only a tensor of one element can be read as a number, got shape {self.shape}.")
        return self.numpy().item()

    def as_size(self) -> Index:
        """The only element, an integer, as a size. A jitted function finds it anew on each call."""
        if not self.dtype.is_integer or not are_equal(product(self._shape), 1):
            raise DTypeError(f"as_size needs a tensor of one integer, got {self!r}.")
        return shown(self._measured())  # type: ignore[no-any-return]

    def _measured(self) -> Index:
        """The only element as a number; or in a trace, as a size that each call finds."""
        if (trace := active_trace.get()) is None or _is_known(self._value):
            return int(self.item())
        if trace.measure is None:
            raise trace_error(
                "a size that depends on data cannot be found in a loop's body or a vmap, whose results have one shape. "
                "Use where() or a mask.",
                self._value,
            )
        return trace.measure(resized(self._value.cast(dtypes.int64), (1,) * self.ndim).reshape(()))

    def __bool__(self) -> bool:
        return bool(self.item())

    def __int__(self) -> int:
        require_real(self.dtype, "int")
        return int(self.item())

    def __float__(self) -> float:
        require_real(self.dtype, "float")
        return float(self.item())

    def __complex__(self) -> complex:
        return complex(self.item())

    def __index__(self) -> int:
        if self.dtype.is_inexact or self.numel() != 1:
            raise DTypeError(f"only a tensor of one integer can serve as a Python integer, got {self!r}.")
        return int(self.item())

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if spec else str(self)

    def replace(self, x: TensorBase) -> Self:
        """Makes this handle hold the value of `x`, whatever its dtype, device and placement."""
        if not are_same_shape(x._shape, self._shape):
            raise ShapeError(f"replace needs equal shapes, got {self.shape} and {x.shape}.")
        if x._shape != self._shape:
            x = x._of(resized(x._value, self._shape))
        if self._view is None and (x.dtype, x._device) == (self.dtype, self._device):
            self._write(x._value, keeps_placement=False)
        elif active_trace.get() not in (None, self._cell.trace):
            raise TraceError(
                "a jitted function cannot change the dtype or device of a tensor made outside it. Change it before the "
                "call, or return a new tensor."
            )
        elif self._view is None:
            value = _unshared(x._value)
            with bookkeeping:
                self._cell.set(self._cell.version(value))
        else:
            self._leave_base(x)
        self._move_gradients()
        return self

    def _leave_base(self, x: TensorBase) -> None:
        """Gives this view a cell of its own, which holds the value of `x`. It keeps its `.grad`."""
        is_leaf, gradient = self._is_leaf, self._slot.cell
        self._cell.partings += 1
        self._cell, self._view = (x.detach() if is_leaf else x.clone())._cell, None
        self.requires_grad = True if is_leaf else getattr(self, "_requires_grad", None)
        self._slot.cell = gradient

    def _move_gradients(self) -> None:
        """Brings the gradients of the cell and its views to the cell's device."""
        for slot in {self._cell.slot, *self._cell.wanted}:
            if slot is not None and slot.cell is not None and slot.cell.value.device != self._device:
                slot.cell = Cell(moved(slot.cell.value, self._device), slot.cell.trace)

    def _move(self, arrived: TensorBase) -> None:
        """Makes this tensor lie where its copy `arrived` does. A transpose takes its base along, to stay tied to it."""
        view, value = self._view, arrived._value
        while view is not None and view.op in (Op.PERMUTE, Op.DETACH):
            if view.op is Op.PERMUTE:
                value = value.permute(inverse_order(view.arg))
            view = view.parent
        if view is None:
            self._handle(self._cell, None).replace(self._of(value))
        else:
            self.replace(arrived)

    def clone(self, device: DeviceLike | None = None) -> Self:
        """A tensor with the same values, which later writes to this one do not change."""
        value = self._value
        target = value.device if device is None else resolve_device(device)
        return self._of(value.alias() if target == value.device else value.apply(Op.COPY, arg=target))

    def detach(self) -> Self:
        """The same values, with no gradient flowing back through them."""
        return self._of(self._value.detached())

    def to(self, device: DeviceLike | None) -> Self:
        """The same values on `device`. It gathers a sharded tensor, and on a new group it replicates."""
        return self.clone(resolve_device(device))

    def to_(self, device: DeviceLike | None) -> Self:
        """Moves this tensor, and its `.grad`, to `device`."""
        if resolve_device(device) != self._device:
            self._move(self.to(device))
        return self

    def contiguous(self, opts: Iterable[Opt] | None = None) -> Self:
        """The same values, stored densely by a kernel of their own. That kernel uses exactly `opts`, if given."""
        if opts is not None:
            chosen = tuple(opts) if isinstance(opts, Iterable) else None
            if chosen is None or not all(isinstance(opt, Opt) for opt in chosen):
                raise KernelOptError(f"opts must be a list of Opt, got {opts!r}.")
            return self._of(self._value.apply(Op.CONTIGUOUS, arg=chosen).located())
        return self._of(self._value.apply(Op.CONTIGUOUS))


TensorLike: TypeAlias = TensorBase | Scalar | complex | Array | np.generic | Sequence[Any]
"""Whatever can stand beside a tensor in arithmetic."""
