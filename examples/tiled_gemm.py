"""A matrix product written as a custom kernel: from global to local memory to registers to an accumulator."""

import numpy as np

import treadle as td
from treadle import AxisType, Tensor


@td.custom_kernel
def gemm(k, a, b, repeat=2, threads=8, element=2, depth=8):
    """For a GPU. M and N are each split into block, repeat, thread and element, and K into block and element."""
    (rows, inner), (_, columns), side = a.shape, b.shape, repeat * threads * element
    out, tile = k.output((rows, columns)), (repeat, threads, element)
    bm, bn = k.axes(AxisType.GLOBAL, bm=rows // side, bn=columns // side)
    bk, ek = k.axes(AxisType.REDUCE, bk=inner // depth, ek=depth)
    tm, tn = k.axes(AxisType.LOCAL, tm=threads, tn=threads)
    rm, em, rn, en = k.axes(AxisType.UPCAST, rm=repeat, em=element, rn=repeat, en=element)
    (fk,) = k.axes(AxisType.LOCAL, fk=depth)

    a_tile, b_tile = k.local((depth, *tile)), k.local((depth, *tile))
    a_tile[fk, rm, tm, em] = a.reshape(-1, *tile, inner // depth, depth)[bm, rm, tm, em, bk, fk]
    b_tile[fk, rn, tn, en] = b.reshape(-1, depth, columns // side, *tile)[bk, fk, bn, rn, tn, en]

    a_part, b_part, sums = (
        k.registers((repeat, element)),
        k.registers((repeat, element)),
        k.registers((repeat, element) * 2),
    )
    a_part[rm, em] = a_tile[ek, rm, tm, em]
    b_part[rn, en] = b_tile[ek, rn, tn, en]
    (a_part[rm, em] * b_part[rn, en]).reduce_into(sums[rm, em, rn, en], over=(bk, ek))
    out.reshape(-1, *tile, columns // side, *tile)[bm, rm, tm, em, bn, rn, tn, en] = sums[rm, em, rn, en]
    return out


@td.custom_kernel
def gemm_cpu(k, a, b, lanes=8, height=6, panels=4):
    """For a CPU. Each task packs some columns of `b`, and passes every strip of rows by them in a register tile."""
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
    print("CPU error:", abs(gemm_cpu(Tensor(a), Tensor(b)).numpy() - a @ b).max())
    with td.Context(DEV="SIM", TARGET="sm_80"):
        print(td.plan(gemm(Tensor(a), Tensor(b))).calls[0])
        print("GPU error, simulated:", abs(gemm(Tensor(a), Tensor(b)).numpy() - a @ b).max())
