"""Loads and stores. The stride along the lanes picks the instruction."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from treadle.backends.llvm.arithmetic import element_type
from treadle.backends.llvm.builder import FALSE, TRUE, IrBuilder, IrValue, integer, integers, vector_type
from treadle.backends.llvm.indices import VectorPoint
from treadle.ir.dtype import dtypes
from treadle.ir.index import Index, offset, run_time_stride, stride, symbols
from treadle.kernel.ir.counts import pieces, power_above
from treadle.kernel.ir.expression import Guards, Load, Space, Storage, lookups, never_hold, open_guards
from treadle.kernel.ir.nest import Prefetch
from treadle.kernel.ir.stages import COPIES, Axis
from treadle.support.memory import ALIGNMENT
from treadle.targets.target import Target

SHUFFLED_BYTES = 16
"""AVX2 shuffles the elements of two vectors only within pieces of this size."""
WIDEST_VECTOR_BYTES = 1024
ZEROS = f"@zeros = private constant [{WIDEST_VECTOR_BYTES} x i8] zeroinitializer, align 64"
_AT_ZEROS = IrValue("@zeros", "ptr")
"""Where a load reads when its guards fail in all lanes alike."""


def stored_type(storage: Storage) -> str:
    return "i8" if storage.dtype is dtypes.bool else element_type(storage.dtype)


def transposing_axis(address: Index, tile: Sequence[Axis], point: VectorPoint) -> Axis | None:
    """The axis of register copies that is contiguous in memory, when the lanes are not."""
    lanes = point.lanes
    step = run_time_stride(address, point.lane.symbol) if point.lane else 0
    if step in (None, 0, 1, -1) or lanes.bit_count() > 1 or lookups([address]):
        return None
    # Two loads and a shuffle give every other element.
    longest = min(2, lanes) if point.lane_stride(address) == 2 else lanes
    copies = (axis for axis in tile if axis.type in COPIES and 1 < axis.size <= longest)
    return next((axis for axis in copies if stride(address, axis.symbol) == 1), None)


def transposing_load_axis(source: Load, tile: Sequence[Axis], point: VectorPoint) -> Axis | None:
    """As `transposing_axis`. Each lane reads a row, so a guard may rule out only whole rows."""
    if source.storage.space is Space.REGISTER or lookups(source.guards):
        return None
    axis = transposing_axis(source.address, tile, point)
    return axis if axis and not any(axis.symbol in symbols(guard) for guard in source.guards) else None


def _first_lanes(count: int, width: int) -> IrValue:
    return integers([int(lane < count) for lane in range(width)], "i1")


def _unzipped(builder: IrBuilder, vectors: list[IrValue]) -> list[IrValue]:
    """Sorts the elements of n vectors, a power of two, by their position modulo n."""
    picks = range(2 * vectors[0].lanes)
    for _ in range(len(vectors).bit_length() - 1):
        pairs = list(zip(vectors[::2], vectors[1::2]))
        vectors = [builder.shuffle(*pair, picks[parity::2]) for parity in (0, 1) for pair in pairs]
    return vectors


def _zipped(builder: IrBuilder, vectors: list[IrValue], span: int, unit: int = 1) -> list[IrValue]:
    """The inverse of `_unzipped`, done within each `span` of lanes, and with each `unit` of lanes as one element."""
    lanes, half = vectors[0].lanes, len(vectors) // 2
    starts = [start + side for start in range(lanes)[::unit] if start % span < span // 2 for side in (0, lanes)]
    lower = [start + lane for start in starts for lane in range(unit)]
    upper = [pick + span // 2 for pick in lower]
    for _ in range(len(vectors).bit_length() - 1):
        pairs = zip(vectors[:half], vectors[half:])
        vectors = [builder.shuffle(*pair, picks) for pair in pairs for picks in (lower, upper)]
    return vectors


def _transposed(builder: IrBuilder, square: list[IrValue], itemsize: int) -> list[IrValue]:
    """Transposes each small block of the square, and then exchanges whole blocks. Each shuffle is one instruction."""
    lanes = len(square)
    side = min(SHUFFLED_BYTES // itemsize, lanes)
    rows = [row for start in range(0, lanes, side) for row in _zipped(builder, square[start : start + side], side)]
    for first in range(side):
        rows[first::side] = _zipped(builder, rows[first::side], lanes, side)
    return rows


def _fenced(builder: IrBuilder, value: IrValue, itemsize: int) -> IrValue:
    """The same bits, behind a fence that takes no instruction.

    For AVX-512, LLVM 22 folds a masked load into an instruction with the same mask. It may then unfold the load
    without its mask, which reads outside the buffer. For AVX2, it may change the zeros of lanes that are never used,
    and then find no instruction for the load.
    """
    if value.element in ("float", "double"):
        return builder.call("llvm.arithmetic.fence", value)
    count = pieces(value.lanes * itemsize, 4)  # Only floats can be fenced.
    whole = builder.shuffle(value, None, [min(lane, value.lanes) for lane in range(count * 4 // itemsize)])
    floats = builder.emit(f"bitcast {whole} to <{count} x float>", "float", count, [whole])
    floats = builder.call("llvm.arithmetic.fence", floats)
    whole = builder.emit(f"bitcast {floats} to {whole.type}", whole.element, whole.lanes, [floats])
    return builder.shuffle(whole, None, range(value.lanes))


class VectorMemory:
    def __init__(self, builder: IrBuilder, target: Target) -> None:
        self.builder, self._has_mask_registers = builder, "+avx512f" in target.features.split(",")
        self.bases: dict[Storage, IrValue] = {}
        self.versions: Counter[Storage] = Counter()
        """Loads of one address are the same value only while the version stays."""
        self._registers: dict[tuple[Storage, Index], IrValue] = {}

    def allocate(self, kind: str) -> IrValue:
        name = f"%{self.builder.fresh('slot')}"
        self.builder.scopes[0].lines.insert(0, f"{name} = alloca {kind}")
        return IrValue(name, "ptr")

    def pointer(self, storage: Storage, address: Index, point: VectorPoint) -> IrValue:
        """The constant is added last, so that the copies of a tile share one register."""
        pointer, address = self.bases[storage], point.fixed(address)
        constant = offset(address)
        for step in (point.value(address - constant), integer(constant)):
            if step.name != "0":
                text = f"getelementptr {stored_type(storage)}, {pointer}, {step}"
                pointer = self.builder.emit(text, "ptr", max(pointer.lanes, step.lanes), (pointer, step))
        return pointer

    def _lane_pointer(self, storage: Storage, address: Index, point: VectorPoint, lane: int) -> IrValue:
        return self.pointer(storage, address, point.at(point.lane.symbol, lane) if point.lane else point)

    def _register(self, storage: Storage, address: Index, point: VectorPoint) -> tuple[IrValue, int]:
        lanes = point.lanes if point.lane_stride(address) else 0
        key = (storage, offset(point.fixed(address)))
        if key not in self._registers:
            self._registers[key] = self.allocate(vector_type(element_type(storage.dtype), lanes))
        return self._registers[key], lanes

    def _read(self, source: Load, text: str, lanes: int, operands: Sequence[IrValue]) -> IrValue:
        """A load leaves no loop that writes its buffer, and only one that cannot fault leaves its conditions."""
        storage, is_safe = source.storage, source.storage.contains(source.address)
        floor = 0
        for level, scope in enumerate(self.builder.scopes):
            if storage in scope.written or (scope.may_be_skipped and not is_safe):
                floor = level
        return self.builder.emit(text, stored_type(storage), lanes, operands, floor, self.versions[storage])

    def _read_at(self, source: Load, pointer: IrValue, lanes: int) -> IrValue:
        kind = vector_type(stored_type(source.storage), lanes)
        return self._read(source, f"load {kind}, {pointer}, align {source.dtype.itemsize}", lanes, [pointer])

    def _from_memory(self, storage: Storage, value: IrValue) -> IrValue:
        return self.builder.binary("icmp ne", value, integer(0, "i8")) if storage.dtype is dtypes.bool else value

    def _to_memory(self, storage: Storage, value: IrValue, lanes: int) -> IrValue:
        return self.builder.splat(self.builder.convert("zext", value, stored_type(storage)), lanes)

    def _reversed(self, value: IrValue) -> IrValue:
        return self.builder.shuffle(value, None, range(value.lanes)[::-1])

    def _single_lanes(self, address: Index, guards: Guards, point: VectorPoint) -> list[int] | None:
        """The lanes to move one by one, if they lie a constant step apart and it is known where the guards hold.

        Only AVX-512 has a quick gather or scatter. Elsewhere LLVM works out a vector of addresses and takes it apart.
        """
        if self._has_mask_registers or point.lane is None or not point.lane_stride(point.fixed(address)):
            return None
        by_lane = [open_guards(map(point.at(point.lane.symbol, lane).fixed, guards)) for lane in range(point.lanes)]
        if any(own and not never_hold(own) for own in by_lane):
            return None
        return [lane for lane, own in enumerate(by_lane) if not own]

    def load(self, source: Load, point: VectorPoint) -> IrValue:
        builder, storage, address = self.builder, source.storage, source.address
        if storage.space is Space.REGISTER:
            slot, lanes = self._register(storage, address, point)
            text = f"load {vector_type(element_type(storage.dtype), lanes)}, {slot}"
            return builder.emit(text, element_type(storage.dtype), lanes, (), builder.level, builder.fresh())
        mask, step, lanes = point.mask(source.guards), point.lane_stride(point.fixed(address)), point.lanes
        is_masked_by_lane = mask is not None and mask.lanes > 0
        if step in (1, -1) or (step == 0 and not is_masked_by_lane):
            value = self._read_dense(source, mask, step, point)
        elif step == 2 and lanes % 2 == 0:
            value = self._read_every_other(source, mask, point)
        elif (wanted := self._single_lanes(address, source.guards, point)) is not None:
            value = IrValue("zeroinitializer", stored_type(storage), lanes)
            for lane in wanted:
                one = self._read_at(source, self._lane_pointer(storage, address, point, lane), 0)
                value = builder.with_lane(value, lane, one)
        else:
            pointers = builder.splat(self.pointer(storage, address, point), lanes)
            value = self._masked_read(source, "gather", pointers, builder.splat(mask or TRUE, lanes))
        return self._from_memory(storage, value)

    def _read_dense(self, source: Load, mask: IrValue | None, step: int, point: VectorPoint) -> IrValue:
        """One load: of a vector, which a `step` of -1 reverses, or of a scalar for a `step` of 0."""
        pointer = self._lane_pointer(source.storage, source.address, point, point.lanes - 1 if step == -1 else 0)
        if mask is not None and mask.lanes:
            value = self._masked_read(source, "load", pointer, self._reversed(mask) if step == -1 else mask)
        else:
            pointer = pointer if mask is None else self.builder.select(mask, pointer, _AT_ZEROS)
            value = self._read_at(source, pointer, point.lanes if step else 0)
        return self._reversed(value) if step == -1 else value

    def _read_every_other(self, source: Load, mask: IrValue | None, point: VectorPoint) -> IrValue:
        """Two loads and a shuffle. The second starts one element early, so that it ends on the last that is wanted."""
        builder, lanes = self.builder, point.lanes
        halves = [self._lane_pointer(source.storage, source.address + skip, point, 0) for skip in (0, lanes - 1)]
        if mask is None:
            first, second = (self._read_at(source, pointer, lanes) for pointer in halves)
        else:
            wide, never = builder.splat(mask, lanes), builder.splat(FALSE, lanes)
            picks = [lanes] * (2 * lanes)  # Elements that are not wanted take their mask from `never`.
            picks[:lanes:2], picks[lanes + 1 :: 2] = range(lanes // 2), range(lanes // 2, lanes)
            masks = (builder.shuffle(wide, never, each) for each in (picks[:lanes], picks[lanes:]))
            first, second = (self._masked_read(source, "load", *pair) for pair in zip(halves, masks))
        return builder.shuffle(first, second, [*range(0, lanes, 2), *range(lanes + 1, 2 * lanes, 2)])

    def prefetch(self, hint: Prefetch, point: VectorPoint) -> None:
        storage, address, is_soon = hint
        locality = 3 if is_soon else 2  # LLVM's numbers for the first cache and the second.
        for lane in range(0, point.lanes or 1, ALIGNMENT // storage.dtype.itemsize):
            pointer = self._lane_pointer(storage, address, point, lane)
            self.builder.line(f"call void @llvm.prefetch.p0({pointer}, i32 0, i32 {locality}, i32 1)")

    def _masked_read(self, source: Load, how: str, pointer: IrValue, mask: IrValue) -> IrValue:
        kind = vector_type(stored_type(source.storage), mask.lanes)
        arguments = f"{pointer.type} align {source.dtype.itemsize} {pointer.name}, {mask}, {kind} zeroinitializer"
        value = self._read(source, f"call {kind} @llvm.masked.{how}({arguments})", mask.lanes, (pointer, mask))
        return _fenced(self.builder, value, source.dtype.itemsize)

    def store(self, storage: Storage, address: Index, value: IrValue, guards: Guards, point: VectorPoint) -> None:
        builder, mask = self.builder, point.mask(guards)
        self.versions[storage] += 1
        if storage.space is Space.REGISTER:
            slot, lanes = self._register(storage, address, point)
            if mask is not None:
                value = builder.select(mask, value, self.load(Load(storage, address, ()), point))
            return builder.line(f"store {builder.splat(value, lanes)}, {slot}")
        step, lanes = point.lane_stride(point.fixed(address)), point.lanes
        if step == 1 and mask is not None and mask.lanes and (cut := point.only_cut(guards)):
            return self._store_in_parts(storage, address, self._to_memory(storage, value, lanes), guards, point, cut)
        is_scalar = step == 0 and not value.lanes and not (mask and mask.lanes)
        value = self._to_memory(storage, value, 0 if is_scalar else lanes)
        if step not in (1, -1) and not is_scalar:
            return self._scatter(storage, address, value, guards, mask, point)
        pointer = self._lane_pointer(storage, address, point, lanes - 1 if step == -1 else 0)
        value = self._reversed(value) if step == -1 else value
        if mask is not None and mask.lanes:
            return self._masked_write(storage, "store", value, pointer, self._reversed(mask) if step == -1 else mask)
        return self._write_at(storage, value, pointer, mask)

    def _scatter(
        self, storage: Storage, address: Index, value: IrValue, guards: Guards, mask: IrValue | None, point: VectorPoint
    ) -> None:
        builder, lanes = self.builder, point.lanes
        if (wanted := self._single_lanes(address, guards, point)) is not None:
            for lane in wanted:
                self._write_at(storage, builder.lane(value, lane), self._lane_pointer(storage, address, point, lane))
        else:
            pointers = builder.splat(self.pointer(storage, address, point), lanes)
            self._masked_write(storage, "scatter", value, pointers, builder.splat(mask or TRUE, lanes))

    def _store_in_parts(
        self, storage: Storage, address: Index, value: IrValue, guards: Guards, point: VectorPoint, cut: int
    ) -> None:
        """A masked store takes tens of cycles on some cores, and two short ones take a few."""
        assert point.lane is not None
        for part in (range(cut), range(cut, point.lanes)):
            first = point.at(point.lane.symbol, part.start)
            if not never_hold(tuple(map(first.fixed, guards))):
                piece = self.builder.shuffle(value, None, part)
                self._write_at(storage, piece, self.pointer(storage, address, first), first.mask(guards))

    def _write_at(self, storage: Storage, value: IrValue, pointer: IrValue, condition: IrValue | None = None) -> None:
        if condition is not None:  # Where it fails, the value goes to a slot that nothing reads.
            pointer = self.builder.select(condition, pointer, self.allocate(value.type))
        self.builder.line(f"store {value}, {pointer}, align {storage.dtype.itemsize}")

    def _masked_write(self, storage: Storage, how: str, value: IrValue, pointer: IrValue, mask: IrValue) -> None:
        place = f"{pointer.type} align {storage.dtype.itemsize} {pointer.name}"
        self.builder.line(f"call void @llvm.masked.{how}({value}, {place}, {mask})")

    def _row_pointer(self, source: Load, point: VectorPoint, lane: int) -> IrValue:
        assert point.lane is not None
        own = point.at(point.lane.symbol, lane)
        pointer, mask = self.pointer(source.storage, source.address, own), own.mask(source.guards)
        return pointer if mask is None else self.builder.select(mask, pointer, _AT_ZEROS)

    def load_transposed(self, source: Load, axis: Axis, point: VectorPoint) -> list[IrValue]:
        """The value for every copy along `axis`, from one short row of memory for each lane."""
        builder, lanes, point = self.builder, point.lanes, point.at(axis.symbol, 0)
        width = power_above(axis.size)
        is_dense = point.lane_stride(source.address) == axis.size == width and not source.guards
        starts = range(0, lanes, lanes // width if is_dense else 1)
        pointers = [self._row_pointer(source, point, lane) for lane in starts]
        if axis.size < width and self._has_mask_registers:
            rows = [self._masked_read(source, "load", pointer, _first_lanes(axis.size, width)) for pointer in pointers]
        else:
            rows = [self._read_at(source, pointer, lanes if is_dense else axis.size) for pointer in pointers]
        if rows[0].lanes < width:
            rows = [builder.shuffle(row, None, [min(each, axis.size) for each in range(width)]) for row in rows]
        while len(rows) > width:
            rows = builder.joined_in_pairs(rows)
        columns = _transposed(builder, rows, source.dtype.itemsize) if width == lanes else _unzipped(builder, rows)
        return [self._from_memory(source.storage, column) for column in columns[: axis.size]]

    def store_transposed(self, storage: Storage, address: Index, columns: list[IrValue], point: VectorPoint) -> None:
        """For each lane, its elements of `columns` go side by side from `address` on."""
        builder, lanes, count = self.builder, point.lanes, len(columns)
        self.versions[storage] += 1
        width = power_above(count)
        columns = [self._to_memory(storage, column, lanes) for column in columns]
        columns += [IrValue("poison", columns[0].element, lanes)] * (width - count)
        if width == lanes:
            vectors = _transposed(builder, columns, storage.dtype.itemsize)
        else:
            vectors = _zipped(builder, columns, lanes)
        is_dense = point.lane_stride(address) == count == width
        for lane in range(0, lanes, lanes // width if is_dense else 1):
            number, start = divmod(lane * width, lanes)
            pointer = self._lane_pointer(storage, address, point, lane)
            if count < width and self._has_mask_registers:
                row = builder.shuffle(vectors[number], None, range(start, start + width))
                self._masked_write(storage, "store", row, pointer, _first_lanes(count, width))
            else:
                row = builder.shuffle(vectors[number], None, range(start, start + (lanes if is_dense else count)))
                self._write_at(storage, row, pointer)
