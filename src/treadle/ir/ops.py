"""The operations of the graph, each with its facts."""

from __future__ import annotations

from enum import Enum, auto
from typing import Any, NamedTuple

from treadle.ir.dtype import Constant, DType
from treadle.ir.index import Index
from treadle.support import errors
from treadle.support.enums import quick_members


@quick_members
class Kind(Enum):
    LEAF = auto()
    ELEMENTWISE = auto()
    """Sources and result have one shape."""
    IDENTITY = auto()
    """The same values as the source. Such an op matters to gradients alone."""
    VIEW = auto()
    """Each element is some element of a source, or a constant."""
    REDUCTION = auto()
    BARRIER = auto()
    """The result is always stored."""
    CALL = auto()
    """A program of its own with several results, whose types its `arg` lists. The node itself has no value."""
    OUTPUT = auto()
    """One result of a call."""

    __hash__ = object.__hash__


@quick_members
class Op(Enum):
    """An operation. `cost` is about how many vector instructions it takes; the comments give its `arg`."""

    kind: Kind
    arity: int | None
    cost: int

    def __new__(cls, kind: Kind, arity: int | None, cost: int = 0) -> Op:
        member = object.__new__(cls)
        member._value_ = object()  # Not a number, which would change when an op is added before this one.
        member.kind, member.arity, member.cost = kind, arity, cost
        return member

    __hash__ = object.__hash__

    def __repr__(self) -> str:
        return self.name

    def __reduce_ex__(self, protocol: object) -> tuple[object, ...]:
        return getattr, (Op, self.name)

    @classmethod
    def _missing_(cls, number: object) -> Op | None:
        """Commit e3792bf pickled the ops of a tensor's views by these numbers."""
        numbered: dict[object, Op] = {44: cls.DETACH, 46: cls.RESHAPE, 47: cls.PERMUTE}
        return numbered.get(number)

    BUFFER = Kind.LEAF, 0  # Data that is at hand. In a graph, a PARAMETER stands for it.
    PARAMETER = Kind.LEAF, 0  # The number of the input.
    CONSTANT = Kind.LEAF, 0  # A Constant.
    IOTA = Kind.LEAF, 0  # 0, 1, 2, ... along its one axis.
    SIZE = Kind.LEAF, 0  # An Index, whose value every element has.

    CAST = Kind.ELEMENTWISE, 1, 1  # The dtype. Floats saturate to integers, and NaN becomes 0.
    BITCAST = Kind.ELEMENTWISE, 1, 0  # The dtype, of the same width.
    NEG = Kind.ELEMENTWISE, 1, 1
    ABS = Kind.ELEMENTWISE, 1, 1
    FLOOR = Kind.ELEMENTWISE, 1, 1
    TRUNC = Kind.ELEMENTWISE, 1, 1
    ROUND = Kind.ELEMENTWISE, 1, 1  # Halves go to the even neighbour.
    ROUND_TO = Kind.ELEMENTWISE, 1, 2  # A 16-bit dtype. A cast there and back, which a gradient passes unrounded.
    SQRT = Kind.ELEMENTWISE, 1, 8
    EXP = Kind.ELEMENTWISE, 1, 16
    EXPM1 = Kind.ELEMENTWISE, 1, 20
    LOG = Kind.ELEMENTWISE, 1, 24
    LOG1P = Kind.ELEMENTWISE, 1, 32
    SIN = Kind.ELEMENTWISE, 1, 60
    COS = Kind.ELEMENTWISE, 1, 60
    ATAN = Kind.ELEMENTWISE, 1, 24
    TANH = Kind.ELEMENTWISE, 1, 20
    SIGMOID = Kind.ELEMENTWISE, 1, 22
    ERF = Kind.ELEMENTWISE, 1, 30
    ERFC = Kind.ELEMENTWISE, 1, 56
    ADD = Kind.ELEMENTWISE, 2, 1
    SUB = Kind.ELEMENTWISE, 2, 1
    MUL = Kind.ELEMENTWISE, 2, 1
    DIV = Kind.ELEMENTWISE, 2, 6  # Floats divide exactly; integers truncate, and give 0 for a zero divisor.
    SCALE = Kind.ELEMENTWISE, 2, 6  # A float division that may multiply by the reciprocal.
    REM = Kind.ELEMENTWISE, 2, 30  # Has the dividend's sign, as in C. Integers give 0 for a zero divisor.
    POW = Kind.ELEMENTWISE, 2, 90
    MAX = Kind.ELEMENTWISE, 2, 2  # NaN wins.
    MIN = Kind.ELEMENTWISE, 2, 2
    AND = Kind.ELEMENTWISE, 2, 1
    OR = Kind.ELEMENTWISE, 2, 1
    XOR = Kind.ELEMENTWISE, 2, 1
    SHL = Kind.ELEMENTWISE, 2, 1  # A count that is negative, or the width or more, shifts everything out.
    SHR = Kind.ELEMENTWISE, 2, 1
    LT = Kind.ELEMENTWISE, 2, 1
    LE = Kind.ELEMENTWISE, 2, 1
    EQ = Kind.ELEMENTWISE, 2, 1
    NE = Kind.ELEMENTWISE, 2, 1
    WHERE = Kind.ELEMENTWISE, 3, 1
    FMA = Kind.ELEMENTWISE, 3, 1  # a * b + c, rounded once or twice. Only the compiler makes it.
    LDEXP = Kind.ELEMENTWISE, 2, 1  # A float times 2 to the power of an int32. Only the expansion of EXP makes it.

    # The arg of these, and of REINTERPRET, is the result's dtype. They are gone before a graph is planned.
    REAL = Kind.ELEMENTWISE, 1
    IMAG = Kind.ELEMENTWISE, 1
    COMPLEX = Kind.ELEMENTWISE, 2

    ALIAS = Kind.IDENTITY, 1
    DETACH = Kind.IDENTITY, 1
    CONTIGUOUS_BACKWARD = Kind.IDENTITY, 1
    ROUND_GRADIENT_TO = Kind.IDENTITY, 1  # A 16-bit dtype.

    RESHAPE = Kind.VIEW, 1  # The shape.
    PERMUTE = Kind.VIEW, 1  # The source's axis for each axis.
    EXPAND = Kind.VIEW, 1  # The shape, of the same rank.
    SLICE = Kind.VIEW, 1  # A Span for each axis.
    PAD = Kind.VIEW, 1  # A Padding.
    WINDOW = Kind.VIEW, 1  # A tuple of Windows, on distinct axes.
    CONCATENATE = Kind.VIEW, None  # The axis.
    GATHER = Kind.VIEW, 2  # The axis. (source, positions): positions are in range, and broadcast on other axes.
    REINTERPRET = Kind.VIEW, 1  # Complex numbers as floats with a last axis of two, or back.

    REDUCE = Kind.REDUCTION, 1  # A Reduction. Reduced axes keep a size of 1.

    PREFIX = Kind.BARRIER, 1  # A Reduction over one axis: the running result, each element included.
    BLOCK_PREFIX = Kind.BARRIER, 2  # A BlockedScan. (values, starts). Only the compiler makes it.
    UPDATE = Kind.BARRIER, 2  # A Span for each axis. (base, values): the base with that slice replaced.
    SCATTER = Kind.BARRIER, 3  # A Scattering. (base, positions, values): the adjoint of GATHER.
    SORT = Kind.BARRIER, 1  # An Ordering. The positions that put the source in order. A pass lowers it.
    SEARCH = Kind.BARRIER, 2  # A Searching. (rows, values): where each value would go in its sorted row. Likewise.
    CHECK = Kind.BARRIER, 1  # A size or a Failure. The source as int64 positions, negatives wrapped; others fail.
    CONTIGUOUS = Kind.BARRIER, 1  # The opts of its kernel, or None.
    AFTER = Kind.BARRIER, None  # The first source, once the others are computed. It is removed before fusion.
    PRINT = Kind.BARRIER, None  # A Message. (turn, *values): the next turn. The runtime cuts a graph at these.
    COPY = Kind.BARRIER, 1  # The device, or a group of them.
    SHARD = Kind.BARRIER, 1  # A Placement on the source's group. Partitioning removes this op and the next.
    SHARD_LIKE = Kind.BARRIER, 2  # (values, other): the values, placed as the other is.

    CUSTOM = Kind.CALL, None  # A kernel that the user wrote.
    LOOP = Kind.CALL, None  # A Loop. The sources are the carries at the start, then the captured values.
    CUSTOM_GRADIENT = Kind.CALL, None  # A CustomGradient.
    CHECKPOINT = Kind.CALL, None  # A Checkpoint.
    ALLREDUCE = Kind.CALL, None  # A Collective. Only partitioning makes it.
    OUTPUT = Kind.OUTPUT, 1  # The number of one of a call's results.


STORED = frozenset([Kind.BARRIER, Kind.CALL, Kind.OUTPUT])
"""The kinds whose results always lie in memory."""
ANNOTATIONS = frozenset([Op.CUSTOM_GRADIENT, Op.CHECKPOINT])
"""Calls whose results are their first sources. They matter to gradients alone."""
REARRANGING = frozenset([Op.RESHAPE, Op.PERMUTE, Op.EXPAND, Op.SLICE, Op.WINDOW])
"""Views that are only index arithmetic: each element is one of their one source's, found without reading data."""
SCANS = frozenset([Op.PREFIX, Op.BLOCK_PREFIX])
COMPARISONS = frozenset([Op.LT, Op.LE, Op.EQ, Op.NE])
CONVERTING_COMPLEX = frozenset([Op.REAL, Op.IMAG, Op.COMPLEX, Op.REINTERPRET])
_ON_COMPLEX = CONVERTING_COMPLEX | {Op.NEG, Op.ADD, Op.SUB, Op.MUL, Op.DIV, Op.EQ, Op.NE}


def takes_complex(op: Op, arg: Any) -> bool:
    """Complex values can be moved, summed, tested for equality and used in + - * /. The rest works on their parts."""
    if op in (Op.REDUCE, Op.PREFIX, Op.SCATTER):
        return arg.combine in (Op.ADD, None)
    if op.kind is Kind.ELEMENTWISE:
        return op in _ON_COMPLEX
    return op not in (Op.SORT, Op.SEARCH, Op.CHECK)


class Span(NamedTuple):
    """`size` elements from `start`, `step` apart. A negative step flips."""

    start: Index
    size: Index
    step: int = 1


class Padding(NamedTuple):
    """How many elements of `fill` go before and after each axis; none is negative."""

    widths: tuple[tuple[Index, Index], ...]
    fill: Constant


class Window(NamedTuple):
    """Windows of `size` taps, `dilation` apart, every `step` along `axis`. The taps become a new last axis."""

    axis: int
    size: int
    step: int
    dilation: int = 1

    def positions(self, length: Index) -> Index:
        """How many windows fit in `length`."""
        return (length - (self.size - 1) * self.dilation - 1) // self.step + 1


class Reduction(NamedTuple):
    """`combine` is ADD, MUL, MAX or MIN; `axes` ascend."""

    combine: Op
    axes: tuple[int, ...]
    pooled: tuple[tuple[Window, int], ...] = ()
    """In pooling, the window whose taps each of `axes` holds, and the padding before it.

    Of equal extremes, the first that is not padding then takes the whole gradient. Otherwise they share it.
    """


class BlockedScan(NamedTuple):
    """As PREFIX, but each block of `length` elements along the axis begins from its own element of the starts."""

    combine: Op
    axes: tuple[int]
    length: int


class Scattering(NamedTuple):
    """Values meet the base through `combine`. With None they replace it, and the last of equal positions wins."""

    combine: Op | None
    axis: int


class Ordering(NamedTuple):
    """Equal values keep their order along `axis`. NaN is greatest, and -0.0 equals 0.0."""

    axis: int
    is_descending: bool
    dtype: DType
    """The dtype of the positions."""


class Searching(NamedTuple):
    """Along the last axis, in the order of `Ordering`. The other axes of the rows and the values are the same."""

    is_right: bool
    """Whether a value goes after those that equal it."""
    dtype: DType
    """The dtype of the positions."""


class Message(NamedTuple):
    """The arguments of `str.format`, some of which are a graph's values."""

    format: str
    names: tuple[str, ...]
    """The keyword of each argument, or "" for one that is passed by position."""
    texts: tuple[str | None, ...]
    """Each argument itself, or None for the next value."""
    batchings: tuple[tuple[bool, ...], ...] = ()
    """For each `vmap` around the message, from the innermost, the values that it has given an axis."""


FAILURE_CODES = 1 << 32
"""How many codes a `Failure` can tell apart. The higher bits of its source give a place."""


class Failure(NamedTuple):
    """The `arg` of a check that lets a graph raise any error. Its source is unsigned, and any value but 0 fails."""

    error: str
    """The name of a class in `support/errors.py`, since a program is saved as text."""
    message: str
    """The message may hold `{place}` and `{code}`, for a source of `place * FAILURE_CODES + code`."""


def checked_size(check: Index | Failure) -> Index:
    """The limit that the values of a check must be below."""
    return 1 if isinstance(check, Failure) else check


class Fault(NamedTuple):
    """The `arg` of a check, with its size as a number, and the value that failed it."""

    check: Index | Failure
    found: int


def check_error(check: Index | Failure, found: int) -> Exception:
    """The error for a check that the value `found` has failed. `fault_of` gets both back from it."""
    error: Exception
    if isinstance(check, Failure):
        place, code = divmod(found, FAILURE_CODES)
        error = getattr(errors, check.error)(check.message.format(place=place, code=code))
    else:
        error = errors.index_out_of_range(found, check)
    vars(error)["_fault"] = Fault(check, found)
    return error


def fault_of(error: Exception) -> Fault | None:
    """What `check_error` made this error from, if it did."""
    return vars(error).get("_fault")


def identity_of(combine: Op, dtype: DType) -> Constant:
    """The value that a reduction starts from, and that changes nothing as one of its terms."""
    if combine in (Op.MAX, Op.MIN):
        return Constant.of(dtype.min if combine is Op.MAX else dtype.max, dtype)
    return Constant.of({Op.ADD: 0, Op.MUL: 1}[combine], dtype)
