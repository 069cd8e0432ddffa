"""A shape without its axes of size 1, which no loop walks and no layout depends on."""

from treadle.ir.index import Index, Shape


def long_axes(shape: Shape) -> list[int]:
    return [axis for axis, size in enumerate(shape) if size != 1]


def long_sizes(shape: Shape) -> list[Index]:
    return [size for size in shape if size != 1]
