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

    a_part, b_part = k.registers((repeat, element)), k.registers((repeat, element))
    sums = k.registers((repeat, element, repeat, element))
    a_part[rm, em] = a_tile[ek, rm, tm, em]
    b_part[rn, en] = b_tile[ek, rn, tn, en]
    (a_part[rm, em] * b_part[rn, en]).reduce_into(sums[rm, em, rn, en], over=(bk, ek))
    out.reshape(-1, *tile, columns // side, *tile)[bm, rm, tm, em, bn, rn, tn, en] = sums[rm, em, rn, en]
    return out


if __name__ == "__main__":
    a, b = np.random.default_rng(0).standard_normal((2, 64, 64), np.float32)
    with td.Context(DEV="SIM", TARGET="sm_80"):
        print(td.plan(gemm(Tensor(a), Tensor(b))).calls[0])
        print("GPU error, simulated:", abs(gemm(Tensor(a), Tensor(b)).numpy() - a @ b).max())
