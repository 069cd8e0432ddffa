"""Random bodies give what the written-out Python loop gives: values, writes and gradients."""

import random
from typing import NamedTuple

import numpy as np

import treadle as td
from fuzz.shrinking import call_of
from treadle import Context, Tensor, Variable

WIDTH, ROWS = 4, 6


def python_scan(step, carry, xs, reverse=False, checkpoint=False):
    ys = {}
    for k in reversed(range(len(xs))) if reverse else range(len(xs)):
        carry, ys[k] = step(carry, xs[k].clone())
    return carry, Tensor.stack(*(ys[k] for k in sorted(ys)))


def python_loop(n, body, reduce=None):
    stack = Tensor.stack(*(body(k).clone() for k in range(n)))
    return stack.sum(0) if reduce else stack


def run_body(seed, scan, loop, tensors, pool, i, depth):
    """Draws the same statements for the same seed. `pool` holds vectors, and the result is a larger pool."""
    draw, (matrix, stacked, cache, state), pool = random.Random(seed), tensors, list(pool)
    for _ in range(draw.randint(2, 6)):
        a, b, inner = draw.choice(pool), draw.choice(pool), draw.random()
        at = draw.choice([i, ROWS - 1 - i, i // 2, (i + 2) % ROWS, 1])
        match draw.randrange(16 if depth else 14):
            case 0:
                pool.append(a * 0.5 + b)
            case 1:
                pool.append((a @ matrix).tanh())
            case 2:
                pool.append((a @ stacked[at]).tanh())
            case 3:
                pool.append(a.flip(0).clone() if inner < 0.5 else a.reshape(2, 2).T.reshape(WIDTH).clone())
            case 4:
                cache[at] = a
            case 5:
                pool.append(cache[at].clone())
            case 6:
                cache[at] += a.sin()
            case 7:
                pool.append(cache.mean(0) * b.cos())
            case 8:
                state.assign(state.flip(0) * 0.5 + a)
            case 9:
                pool.append(state.clone())
            case 10:
                pool.append(a + (matrix @ matrix).sum(0) * 0.1 * i)
            case 11:
                cache.T[1:3, at] = a[:2]
            case 12:
                changed = a.clone()
                changed[i % WIDTH] = b.sum()
                pool.append(changed)
            case 13:
                pool.append(stacked[:, 1][at] * stacked.permute(2, 0, 1)[:, at, 0])
            case 14:
                pool.append(
                    loop(2, lambda j: run_body(inner, scan, loop, tensors, pool, j, 0)[-1] * 0.5, reduce="sum")  # noqa: B023
                )
            case 15:

                def step(carry, x, inner=inner):
                    more = run_body(inner, scan, loop, tensors, [*carry, x], i, 0)
                    return (more[-1].tanh(), carry[0]), more[-2]

                carry, ys = scan(step, (a, b), matrix, reverse=inner < 0.5)
                pool += [carry[1], ys.mean(0)]
    return pool


def program(seed, scan, loop, count, is_checkpointed, first, second, matrix, stacked, cache, state):
    tensors, draw = (matrix, stacked, cache, state), random.Random(-seed)
    if seed % 2:
        carries = [first.clone(), second.clone(), first.clone()]

        def body(i):
            pool = run_body(seed, scan, loop, tensors, [each.clone() for each in carries], i, 1)
            choices = random.Random(-seed).choices(pool, k=4)
            for carry, value in zip(carries, choices):
                carry.assign(value)
            return choices[-1]

        ys = loop(count, body)
    else:

        def step(carry, x):
            pool = run_body(seed, scan, loop, tensors, [*carry, x], 2, 1)
            *carry, y = random.Random(-seed).choices(pool, k=4)
            return carry, y

        rows = stacked[:count, 0]
        carries, ys = scan(step, [first, second, first], rows, reverse=draw.random() < 0.5, checkpoint=is_checkpointed)
    values = [*carries, (ys * ys.cos()).sum(0), ys[0], cache.clone(), state.clone()]
    loss = sum(value.sin().sum() for value in (*values, first, second, matrix, stacked))
    return values + loss.gradient(first, second, matrix, stacked)


def results(seed, device, is_written_out):
    draw, generator = random.Random(seed + 0.5), np.random.default_rng(seed)
    count, mode = draw.randint(1, ROWS), draw.choice(["plain", "checkpoint", "variable", "jit", "jit variable"])
    shapes = [(WIDTH,), (WIDTH,), (WIDTH, WIDTH), (ROWS, WIDTH, WIDTH), (ROWS, WIDTH), (WIDTH,)]
    with Context(DEV=device):
        tensors = [
            Tensor(generator.standard_normal(shape) * 0.5, dtype="float64", requires_grad=number < 4)
            for number, shape in enumerate(shapes)
        ]
        if is_written_out:
            found = program(seed, python_scan, python_loop, count, False, *tensors)
        else:

            def function(n):
                return program(seed, td.scan, td.loop, n, mode == "checkpoint", *tensors)

            function = td.jit(function) if "jit" in mode else function
            found = function(Variable("n", 1, ROWS).bind(count) if "variable" in mode else count)
        Tensor.realize(*found)
        return [each.numpy() for each in (*found, *tensors)]


class Case(NamedTuple):
    seed: int
    device: str

    def check(self):
        for found, expected in zip(results(*self, False), results(self.seed, "REF", True), strict=True):
            np.testing.assert_allclose(found, expected, rtol=1e-8, atol=1e-10)

    def simpler(self):
        return [self._replace(device="REF")] if self.device != "REF" else []

    source = call_of


def draw(seed):
    return Case(seed, "CPU" if seed % 3 == 0 else "REF")
