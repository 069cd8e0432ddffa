"""A matrix product for a CPU, written as a custom kernel. The columns of `b` must be a multiple of 64."""

import numpy as np

import treadle as td
from treadle import AxisType, Tensor


@td.custom_kernel
def gemm(k, a, b, lanes=8, height=6, panels=4):
    """Each task packs some columns of `b`, and passes every strip of rows by them in a register tile."""
    (rows, inner), (_, columns), block = a.shape, b.shape, (panels, 2, lanes)
    out, strips = k.output((rows, columns)), -(-rows // height)
    task = k.axis(columns // (panels * 2 * lanes), AxisType.THREAD, "task")
    strip, panel, term = k.axes(strip=strips, panel=panels, term=inner)
    row, column = k.axes(AxisType.UPCAST, row=height, column=2)
    lane, edge = k.axis(lanes, AxisType.VECTOR, "lane"), ((0, strips * height - rows), None)

    packed = k.local((panels, inner, 2, lanes))
    packed[panel, term, column, lane] = b.reshape(inner, -1, *block)[term, task, panel, column, lane]
    products = a.pad(*edge)[strip * height + row, term] * packed[panel, term, column, lane]
    products.reduce_into(
        out.pad(*edge).reshape(strips, height, -1, *block)[strip, row, task, panel, column, lane], term
    )
    return out


if __name__ == "__main__":
    a, b = np.random.default_rng(0).standard_normal((2, 64, 64), np.float32)
    print("error:", abs(gemm(Tensor(a), Tensor(b)).numpy() - a @ b).max())
