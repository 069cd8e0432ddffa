"""Guard pages around all memory that CPU kernels touch, so that a stray access ends the process.

A plan keeps its real layout. Each call is diverted to Python, which copies the kernel's buffers to pages of their own
and runs it twice: with every buffer starting right after a page that may not be touched, and then ending right before
one. Staged buffers in a thread's scratch end before such a page. The rest of each page is a red zone, which reads as
NaN and is checked for writes. New memory reads as NaN too. A block whose size varies gets exactly the bytes
that the run needs, and a buffer in it ends where the block does.

`install` cannot be undone and changes the code of kernels, so it needs a process and a cache folder of its own.
"""

import ctypes
import mmap
import os
import sys
import traceback
from unittest import mock

import numpy as np

from treadle.backends.interface import Host
from treadle.backends.llvm import pool
from treadle.kernel.ir.expression import Space
from treadle.kernel.ir.nest import Nest, written_in
from treadle.kernel.lower.lowering import lower
from treadle.planner import planning
from treadle.runtime import compiling, loaded
from treadle.runtime.kernels import name_of, optimised
from treadle.runtime.search import bench
from treadle.support import memory
from treadle.support.settings import settings

POISON = 0xFF
"""NaN in every float type."""
GUARD_BYTES = 64 * mmap.PAGESIZE
"""Wide, since an access that is one row out lands far from the end."""
_NO_ACCESS = 0
_KERNEL = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.POINTER(ctypes.c_int64), *[ctypes.c_int64] * 3)
_mprotect = ctypes.CDLL(None).mprotect
_mprotect.argtypes = ctypes.c_size_t, ctypes.c_size_t, ctypes.c_int
_block_bytes = {}
"""The size of the block that was last given each address."""


def _layout(sizes, at_end):
    """For each block, where it starts and the range of its pages. Then the size of the whole."""
    places, top = [], GUARD_BYTES
    for size in sizes:
        stop = top + size + -size % mmap.PAGESIZE
        places.append((stop - size if at_end else top, top, stop))
        top = stop + GUARD_BYTES
    return places, top


class Fenced:
    """Poisoned blocks of the given sizes, in one mapping whose other pages may not be touched."""

    def __init__(self, sizes, at_end=True):
        self._sizes, (self._places, total) = sizes, _layout(sizes, at_end)
        self.bytes = np.frombuffer(mmap.mmap(-1, total, mmap.MAP_PRIVATE), np.uint8)
        self.base = self.bytes.ctypes.data
        self._protect(0, total, _NO_ACCESS)
        for _, first, stop in self._places:
            self._protect(first, stop, mmap.PROT_READ | mmap.PROT_WRITE)
            self.bytes[first:stop] = POISON
        self.addresses = [self.base + start for start, _, _ in self._places]

    def _protect(self, first, stop, access):
        if _mprotect(self.base + first, stop - first, access):
            raise OSError("mprotect failed")

    def forbid_writes(self, number):
        self._protect(*self._places[number][1:], mmap.PROT_READ)

    def check_red_zones(self):
        for size, (start, first, stop) in zip(self._sizes, self._places):
            for zone in (self.bytes[first:start], self.bytes[start + size : stop]):
                assert (zone == POISON).all(), f"a write landed in the red zone of a buffer of {size} bytes"


def _allocate(nbytes):
    fenced = Fenced([nbytes])
    _block_bytes[fenced.addresses[0]] = nbytes
    return fenced.bytes[fenced.addresses[0] - fenced.base :][:nbytes], fenced.addresses[0]


def _bytes_in_run(storage, address, offset):
    """Those of a kernel's buffer that starts at `address`, which is `offset` bytes into its block."""
    if not storage.shortfall:
        return storage.nbytes
    return min(storage.nbytes, max(_block_bytes[address - offset] - offset, 0))


def _scratch_offsets(nest):
    staged = [storage for storage in written_in(nest.body) if storage.space is Space.LOCAL]
    places, _ = _layout([each.nbytes for each in staged], at_end=True)
    return {storage: start for storage, (start, _, _) in zip(staged, places)}


def _guard_search():
    """Search runs its candidates itself, on buffers that then end at a guard page, and on unguarded scratch."""
    plain = bench.CpuBench.build
    spread = property(lambda nest: _layout([each.nbytes for each in nest.scratch_offsets], at_end=True)[1])

    def build(own, kernel):
        with mock.patch.object(Nest, "scratch_bytes", spread):
            return plain(own, kernel)

    bench.CpuBench.build, bench.allocate = build, _allocate


def _separate_temporaries():
    """With an odd number of threads, each temporary whose size varies has a block to itself, which ends with it.

    The other plans keep their real layout, so that it is checked too.
    """
    has_own_block, share_blocks = planning.has_own_block, planning.share_blocks

    def is_separate():
        return settings().THREADS % 2 == 1

    planning.has_own_block = lambda nbytes: not isinstance(nbytes, int) if is_separate() else has_own_block(nbytes)
    planning.share_blocks = lambda lives: [[key] for key in lives] if is_separate() else share_blocks(lives)


def _spans(addresses, sizes):
    """Ranges of memory, as (start, stop, the arguments in it). Arguments that overlap must go on doing so."""
    spans = []
    for number in sorted(range(len(sizes)), key=addresses.__getitem__):
        start, stop, members = addresses[number], addresses[number] + sizes[number], [number]
        if spans and start < spans[-1][1]:
            start, earlier_stop, earlier = spans.pop()
            stop, members = max(stop, earlier_stop), earlier + members
        spans.append((start, stop, members))
    return spans


class _GuardedCall:
    """Stands in a plan's table for a kernel."""

    def __init__(self, native, kernel, nest, threads):
        self._kernel, self._threads = kernel, threads if native.is_threaded else 1
        self._staged = [each.nbytes for each in nest.scratch_offsets]
        self._offsets = [offset for _, offset in native.arguments]
        self._call = native._replace(arguments=tuple((slot, 0) for slot in range(len(native.arguments))), fault=None)
        self._callback = _KERNEL(self._run_or_abort)
        self.address = ctypes.cast(self._callback, ctypes.c_void_p).value

    def _run_or_abort(self, arguments, *_):
        try:
            for at_end in (False, True):
                self._run(arguments[: len(self._call.arguments)], at_end)
        except BaseException:  # No exception can pass through native code.
            print(f"In {self._kernel.name}: {traceback.format_exc(-1)}", file=sys.stderr, flush=True)
            os.abort()
        return 1

    def _run(self, slots, at_end):
        buffers, written = self._kernel.buffers, self._kernel.written
        spans = _spans(slots, [*map(_bytes_in_run, buffers, slots, self._offsets)])
        fenced, results = Fenced([stop - start for start, stop, _ in spans], at_end), []
        for number, ((start, stop, members), address) in enumerate(zip(spans, fenced.addresses)):
            ctypes.memmove(address, start, stop - start)
            for member in members:
                slots[member] += address - start
            if any(buffers[member] in written for member in members):
                results.append((start, address, stop - start))
            else:
                fenced.forbid_writes(number)
        scratches = [Fenced(self._staged) for _ in range(self._threads)]
        with mock.patch.object(pool, "_scratch", lambda _, seat, __: (None, scratches[seat].base)):
            pool.Runner([self._call], 1, self._threads).run(slots)
        for each in (fenced, *scratches):
            each.check_red_zones()
        for result in results if at_end else ():
            ctypes.memmove(*result)


def install():
    plain, requests = loaded.LoadedProgram._native, {}

    def noted(request):
        requests[name_of(request)] = request
        return name_of(request)

    def guarded(program, launch):
        native, request = plain(program, launch), requests[launch.kernel]
        stand_in = _GuardedCall(native, request.kernel, lower(optimised(request)), program._settings.THREADS)
        vars(program).setdefault("stand_ins", []).append(stand_in)
        diverted = native._replace(function=stand_in.address, is_threaded=False)
        program._checks[diverted] = launch
        return diverted

    compiling.name_of, loaded.LoadedProgram._native = noted, guarded
    dense = Nest.scratch_offsets._make
    # A GPU's shared memory has no room for guard pages.
    Nest.scratch_offsets = property(
        lambda nest: (dense if settings().DEV in ("CUDA", "CL") else _scratch_offsets)(nest)
    )
    _guard_search()
    _separate_temporaries()
    memory.allocate = _allocate
    Host.allocate_result = Host.allocate_temporary = memory.Memory
    memory.Memory._pool.blocks.clear()
    memory.Memory._pool.most_bytes = 0  # A block from the pool would hold plausible numbers.
