"""Random products, convolutions and reductions beside PyTorch, to show that no speed is owed to a table's shapes."""

import argparse
import contextlib
import functools
import math
import random
import statistics
import sys
from typing import Any

from benchmarks.kernels import Kernel
from benchmarks.work import OURS, Row, flops

PRIMES = (2, 3, 5, 7, 13, 17, 31, 53, 97, 127, 251, 509, 769, 1021, 2039, 4093)
PRODUCTS = (1 << 18, 1 << 30)
"""Multiplications in one case. With fewer, the row `call-overhead` is what would be measured."""
ELEMENTS = (1 << 15, 1 << 23)


def _size(generator: random.Random, most: int) -> int:
    """A prime, a power of two or any number, equally often, and as often small as large."""
    size = round(most ** generator.random())
    nearest = min(PRIMES, key=lambda prime: abs(prime - size))
    return generator.choice([size, min(nearest, most), 1 << size.bit_length() - 1])


def _matmul(generator: random.Random) -> Kernel | None:
    m, k, n = (_size(generator, 4096) for _ in range(3))
    batch = (_size(generator, 64),) if generator.random() < 0.25 else ()
    layout = generator.choice(["NN", "NN", "NT", "NT", "TN", "TT"])
    work, largest = math.prod(batch) * m * k * n, math.prod(batch) * max(m * k, k * n, m * n)
    if not PRODUCTS[0] <= work <= PRODUCTS[1] or largest > ELEMENTS[1]:
        return None
    shapes = [(*batch, *pair[:: -1 if letter == "T" else 1]) for pair, letter in zip([(m, k), (k, n)], layout)]

    def product(ops: Any, *operands: Any) -> Any:
        a, b = (ops.swap(each, -2, -1) if letter == "T" else each for each, letter in zip(operands, layout))
        return a @ b

    return Kernel(f"matmul {'x'.join(map(str, (*batch, m, k, n)))} {layout}", shapes, product, flops(2 * work))


def _convolution(generator: random.Random) -> Kernel | None:
    batch, inputs, outputs = _size(generator, 16), _size(generator, 512), _size(generator, 512)
    side, taps, stride = generator.randint(5, 112), generator.choice([1, 3, 3, 3, 5, 7]), generator.choice([1, 1, 2])
    outputs, groups = (inputs, inputs) if generator.random() < 0.15 else (outputs, 1)
    work = batch * outputs * (inputs // groups) * (taps * math.ceil(side / stride)) ** 2
    if not PRODUCTS[0] <= work <= PRODUCTS[1] or batch * max(inputs, outputs) * side * side > ELEMENTS[1]:
        return None
    return Kernel(
        f"conv {batch}x{inputs}x{side}x{side} to {outputs}, {taps}x{taps}, stride {stride}, groups {groups}",
        [(batch, inputs, side, side), (outputs, inputs // groups, taps, taps)],
        lambda ops, x, w: ops.conv(x, w, None, stride=stride, padding=taps // 2, groups=groups),
        flops(2 * work),
    )


def _reduce(name: str, axes: tuple[int, ...], ops: Any, x: Any) -> Any:
    return getattr(x, "amax" if name == "max" and hasattr(x, "amax") else name)(axes)


def _reduction(generator: random.Random) -> Kernel | None:
    shape = tuple(_size(generator, 4096) for _ in range(generator.choice([2, 2, 3])))
    axes = tuple(sorted(generator.sample(range(len(shape)), generator.choice([1, 1, 1, 2]))))
    name = generator.choice(["sum", "mean", "max"])
    if not ELEMENTS[0] <= math.prod(shape) <= ELEMENTS[1]:
        return None
    return Kernel(f"{name} of {'x'.join(map(str, shape))} over {axes}", [shape], functools.partial(_reduce, name, axes))


def _cases(seed: int) -> list[Kernel]:
    generator, cases = random.Random(seed), []
    for draw, count in ((_matmul, 90), (_convolution, 60), (_reduction, 50)):
        wanted = len(cases) + count
        while len(cases) < wanted:
            cases += filter(None, [draw(generator)])
    return cases


@functools.cache
def sweep_row(name: str) -> Row:
    """Its name is "sweep" and a seed."""
    return Row(name, "Random shapes", _cases(int(name.removeprefix("sweep"))), 1.0, ("torch",), tolerance=1e-3)


def main() -> int:
    from benchmarks.measure import measure  # Its workers look rows up here.
    from benchmarks.worker import Worker

    parser = argparse.ArgumentParser(prog="python -m benchmarks.sweep", description=__doc__)
    parser.add_argument("--seed", type=int, default=0, help="of the 200 shapes (default 0)")
    row, ratios = sweep_row(f"sweep{parser.parse_args().seed}"), {}
    with contextlib.ExitStack() as stack:
        workers = {name: stack.enter_context(contextlib.closing(Worker(name, False))) for name in row.engines}
        for number, case in enumerate(row.cases):
            result = measure(row, number, workers, 0.15, 60)
            if result.failures:
                sys.exit(f"{case.label}: {result.failures}")
            ratios[number] = result.ratio()
            print(f"{ratios[number]:5.2f} {result.seconds[OURS] * 1e6:8.0f} us  {case.label}", file=sys.stderr)
    print("| Kind | Shapes | Median | Worst | Under 0.5 |\n|---|--:|--:|--:|--:|")
    for kind, words in {"matmul": "matmul", "conv": "conv", "reduction": ("sum", "mean", "max"), "all": ""}.items():
        own = [ratio for number, ratio in ratios.items() if row.cases[number].label.startswith(words)]
        slow = sum(ratio < 0.5 for ratio in own)
        print(f"| {kind} | {len(own)} | {statistics.median(own):.2f} | {min(own):.2f} | {slow} |")
    return 0


if __name__ == "__main__":
    sys.exit(main())
