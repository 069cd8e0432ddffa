"""Runs the LLVM IR of a kernel for AMX on any x86 processor, with each tile instruction a call into NumPy.

It takes the simulator's place. The instructions follow Intel's descriptions of them, and not Treadle's.
"""

import ctypes
import re

import ml_dtypes
import numpy as np

from treadle.backends.llvm.compiler import compile_object, load
from treadle.backends.llvm.render import SYMBOL, render
from treadle.targets.target import target_for

BYTE, POINTER, WIDE = ctypes.c_int8, ctypes.c_void_p, ctypes.c_int64
FIELDS = {"s": np.int8, "u": np.uint8}


def _memory(address, count):
    return np.ctypeslib.as_array((ctypes.c_uint8 * count).from_address(address))


class TileEmulator:
    def __init__(self):
        self.tiles, self.products = None, 0
        self._callbacks = {
            "ldtilecfg": ctypes.CFUNCTYPE(None, POINTER)(self._configure),
            "tilerelease": ctypes.CFUNCTYPE(None)(lambda: setattr(self, "tiles", None)),
            "tilezero": ctypes.CFUNCTYPE(None, BYTE)(lambda number: self.tiles[number].fill(0)),
            "tileloadd64": ctypes.CFUNCTYPE(None, BYTE, POINTER, WIDE)(self._load),
            "tilestored64": ctypes.CFUNCTYPE(None, BYTE, POINTER, WIDE)(self._store),
            "tdpbf16ps": self._product(ml_dtypes.bfloat16, ml_dtypes.bfloat16, np.float32),
            **{f"tdpb{a}{b}d": self._product(FIELDS[a], FIELDS[b], np.int32) for a in FIELDS for b in FIELDS},
        }

    def _configure(self, address):
        shapes = _memory(address, 64)
        is_valid = shapes[0] == 1 and not shapes[1:16].any() and not shapes[32:48].any() and not shapes[56:].any()
        widths = shapes[16:32].view(np.uint16)
        self.tiles = [np.zeros(shape, np.uint8) for shape in zip(shapes[48:56], widths)] if is_valid else None

    def _load(self, number, address, stride):
        for place, row in enumerate(self.tiles[number]):
            row[:] = _memory(address + place * stride, len(row))

    def _store(self, number, address, stride):
        for place, row in enumerate(self.tiles[number]):
            _memory(address + place * stride, len(row))[:] = row

    def _product(self, left, right, result):
        def run(sums, first, second):
            assert len({sums, first, second}) == 3
            a, b = self.tiles[first].view(left), self.tiles[second].view(right)
            b = b.reshape(len(b), 16, -1).swapaxes(1, 2).reshape(-1, 16)
            total = self.tiles[sums].view(result)
            with np.errstate(all="ignore"):  # The rows of padding hold anything.
                total += (a.astype(np.float64) @ b.astype(np.float64)).astype(result)
            self.products += 1

        return ctypes.CFUNCTYPE(None, BYTE, BYTE, BYTE)(run)

    def __call__(self, nest, arrays, values):
        def address(found):
            return f"inttoptr (i64 {ctypes.cast(self._callbacks[found[1]], POINTER).value} to ptr)"

        source = re.sub(r"@llvm\.x86\.(\w+)(?=\()", address, render(nest, target_for("amx", 2)))
        code = load(compile_object(source, target_for("host", 2)), SYMBOL)
        arguments = np.array([*(array.ctypes.data for array in arrays), *values], np.int64)
        # Not `scratch_bytes`, since the fuzzers' guard pages move the buffers apart.
        ends = [offset + storage.nbytes for storage, offset in nest.scratch_offsets.items()]
        scratch = np.full(max(ends, default=0), 0xFF, np.uint8)
        kernel = ctypes.CFUNCTYPE(WIDE, POINTER, WIDE, WIDE, POINTER)(code.address)
        kernel(arguments.ctypes.data, 0, 1 << 62, scratch.ctypes.data)
        assert self.tiles is None
