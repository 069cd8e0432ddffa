"""What the threads of the `threads` fuzzer do. A scene holds shared tensors, and knows what may be seen of them.

Any thread may call any of a scene's `actions()` with its own random generator. `finish` runs once they have all ended.
Values are whole numbers, so every comparison is exact.
"""

import contextlib
import copy
import faulthandler
import os
import pickle
import signal
import sys
import threading
import traceback

import numpy as np

import treadle as td
from treadle import Tensor, nn

SHARDED = ("CPU", "CPU:1")
FORK_SECONDS = 60
BAD_INDEX = 1 << 20


class Ledger:
    """Counts the writes that have begun and those that have ended. What a reader sees must lie between the two."""

    def __init__(self):
        self.begun, self.ended, self._lock = 0, 0, threading.Lock()

    @contextlib.contextmanager
    def writing(self, count=1):
        with self._lock:
            self.begun += count
        yield
        with self._lock:
            self.ended += count

    def around(self, read):
        """What `read` returns, and the versions that it may have seen."""
        low = self.ended
        result = read()
        return result, range(low, self.begun + 1)


def version_of(values, allowed=None):
    """The one number that fills an array."""
    found = np.unique(values).tolist()
    assert len(found) == 1, f"a read saw parts of several writes: {found[:8]}"
    assert allowed is None or found[0] in allowed, f"a read saw {found[0]}, when the tensor was within {allowed}"
    return found[0]


@contextlib.contextmanager
def raising(error):
    try:
        yield
    except error:
        return
    raise AssertionError(f"no {error.__name__} was raised")


def in_a_fork(check):
    if not (child := os.fork()):
        faulthandler.register(signal.SIGALRM, sys.__stderr__, chain=True)  # A hang is rare, so it says where it is.
        signal.alarm(FORK_SECONDS)
        try:
            check()
        except BaseException:
            traceback.print_exc(-4)
            os._exit(1)
        os._exit(0)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert status == 0, "a forked child hung" if status == -signal.SIGALRM else f"a forked child ended with {status}"


class Scene:
    def __init__(self, device, size):
        self.device, self.size = device, size

    def tensor(self, values, dtype="int32", **options):
        tensor = Tensor(np.asarray(values, dtype), "CPU" if self.device == SHARDED else self.device, **options)
        if self.device == SHARDED:
            tensor.shard_(SHARDED, 0 if tensor.numel() > 1 else None)
        return tensor.realize()

    def zeros(self, *shape):
        return self.tensor(np.zeros(shape or self.size))

    def finish(self):
        pass


class Watched(Scene):
    """`count` holds the number of writes so far, in every element. These are the ways to read it."""

    def __init__(self, device, size):
        super().__init__(device, size)
        self.count, self.ledger, self.unread, self.exports = self.zeros(), Ledger(), [], []
        self.view = self.count.reshape(4, -1).T
        self.copied = td.jit(lambda: self.count.clone())
        self.doubled = td.jit(lambda x: x + x.flip(0))

    def actions(self):
        exports = [self.export] if self.device == "CPU" else []
        return [self.read, self.read_by_jit, self.build, self.build, self.compute_built, self.write_a_copy, *exports]

    def read(self, draw):
        count = self.count
        reads = [count.numpy, self.view.numpy, lambda: count[3:].numpy(), lambda: count.realize().max().item()]
        reads += [lambda: pickle.loads(pickle.dumps(count)).numpy()]
        version_of(*self.ledger.around(draw.choice(reads)))

    def read_by_jit(self, draw):
        read = draw.choice([lambda: self.copied().numpy(), lambda: self.doubled(self.count).numpy() / 2])
        version_of(*self.ledger.around(read))

    def build(self, draw):
        """Each expression equals `count` as it is now, whenever and wherever it is computed."""
        count = self.count
        builds = [count.clone, count.detach, self.view.clone, lambda: copy.deepcopy(count), lambda: count.max()]
        builds += [lambda: (count * 3 + 1) // 3, lambda: self.view.contiguous(), lambda: count[2:9] * 1]
        self.unread.append(self.ledger.around(draw.choice(builds)))

    def compute_built(self, draw):
        for lazy, allowed in self.unread[-draw.randint(1, 3) :]:
            version_of(lazy.numpy(), allowed)

    def write_a_copy(self, draw):
        own, allowed = self.ledger.around(self.count.clone)
        if draw.random() < 0.5:
            own.realize()
        own += 1000
        version_of(own.numpy() - 1000, allowed)

    def export(self, draw):
        array, allowed = self.ledger.around(lambda: np.from_dlpack(self.count))
        self.exports.append((array, version_of(array, allowed)))

    def finish(self):
        version_of(self.count.numpy(), [self.ledger.ended])
        for lazy, allowed in self.unread:
            version_of(lazy.numpy(), allowed)
        for array, version in self.exports:
            assert (array == version).all(), "memory that was exported has been overwritten"


class JittedWrites(Watched):
    """Each call adds to `count` and to `twin`, or else fails and adds to neither."""

    def __init__(self, draw, device, size):
        super().__init__(device, size)
        self.twin, self.table, self.own = self.zeros(4, 4), self.tensor([1]), threading.local()
        self.shared, self.through_views = td.jit(self._add), td.jit(self._add_through_views)
        self.looped = td.jit(lambda: td.loop(3, lambda _: self._add()[0]))
        self.indexed, self.with_argument = td.jit(self._add_from_table), td.jit(self._add_to)
        self.both = td.jit(lambda: (self.count.clone(), self.twin.clone()))
        self.too_large = td.jit(lambda: (self._add(), self.count[:1].expand(1 << 55).contiguous()))
        self.has_forks = draw.random() < 0.3

    def _add_to(self, count, amount=1):
        count += amount
        self.twin += amount
        return count.min(), self.twin.max()

    def _add(self):
        return self._add_to(self.count)

    def _add_through_views(self):
        self.view += 1
        self.twin[:1] += 1
        self.twin.T[:, 1:] += 1
        return self.count.min(), self.twin.max()

    def _add_from_table(self, index):
        self.twin += 1
        self.count += self.table[index]
        return self.count.min(), self.twin.max()

    def actions(self):
        forks = [self.fork] if self.has_forks else []
        return [*super().actions(), *[self.write] * 5, self.write_in_a_loop, self.fail, self.read_both, *forks]

    def write(self, draw):
        if not hasattr(self.own, "add"):
            self.own.add = td.jit(self._add)
        writes = [self.shared, self.own.add, self.through_views, lambda: self.with_argument(self.count)]
        writes += [lambda: self.indexed(self.tensor([0]))]
        with self.ledger.writing():
            results, allowed = self.ledger.around(draw.choice(writes))
        version_of([each.item() for each in results], allowed[1:])

    def write_in_a_loop(self, draw):
        with self.ledger.writing(3):
            counts = self.looped().numpy()
        version_of(counts - np.arange(3))

    def fail(self, draw):
        with raising(IndexError):
            self.indexed(self.tensor([BAD_INDEX]))
        if self.device == "CPU":
            with raising(MemoryError):
                self.too_large()

    def read_both(self, draw):
        (count, twin), allowed = self.ledger.around(self.both)
        version_of(np.append(count.numpy(), twin.numpy()), allowed)

    def fork(self, draw):
        low = self.ledger.ended

        def check():
            before = version_of(np.append(self.count.numpy(), self.twin.numpy()), range(low, self.ledger.begun + 1))
            version_of([each.item() for each in self.shared()], [before + 1])
            for lazy, allowed in self.unread[-3:]:
                version_of(lazy.numpy(), allowed)

        if draw.random() < 0.2:
            in_a_fork(check)

    def finish(self):
        super().finish()
        version_of(self.twin.numpy(), [self.ledger.ended])


class PlainWrites(Watched):
    """Outside jit, `+=` is a read and then a write, so the writers take turns. The readers do not."""

    def __init__(self, draw, device, size):
        super().__init__(device, size)
        self.turn, self.jitted = threading.Lock(), td.jit(lambda: self.count.assign(self.count + 1).max())

    def actions(self):
        return [*super().actions(), *[self.write] * 5]

    def write(self, draw):
        with self.turn, self.ledger.writing():
            match draw.randrange(5):
                case 0:
                    self.jitted()
                case 1:
                    self.view += 1
                case 2:
                    self.count.assign(self.count.flip(0) + 1)
                case _:
                    self.count += 1
            # A long chain of pending writes would only make new kernels.
            if draw.random() < 0.5 or self.ledger.ended % 2:
                self.count.realize()


class FailingWrites(Scene):
    """A plain write that fails is taken back, with the later ones, by whichever thread meets the error first."""

    def __init__(self, draw, device, size):
        super().__init__(device, size)
        self.count, self.ledger, self.turn = self.zeros(), Ledger(), threading.Lock()
        self.pending = self.tensor(np.arange(size)) * 2
        self.failed = self.pending[self.tensor([BAD_INDEX])] + 1

    def actions(self):
        return [self.write, self.write, self.read, self.read, self.fail_alone, self.read_failed]

    def write(self, draw):
        with self.turn:
            with self.ledger.writing():
                self.count += 1
            self.count[self.tensor([BAD_INDEX])] = -1
            with contextlib.suppress(IndexError):
                self.count.realize()
            version_of(self.count.numpy(), [self.ledger.ended])

    def read(self, draw):
        with contextlib.suppress(IndexError):
            version_of(*self.ledger.around(draw.choice([self.count.numpy, lambda: (self.count * 1).numpy()])))

    def fail_alone(self, draw):
        own = self.pending.clone()
        own += 1
        own[self.tensor([BAD_INDEX])] = 0
        own += 1
        with raising(IndexError):
            own.realize()
        version_of(own.numpy() - 2 * np.arange(self.size), [1])

    def read_failed(self, draw):
        with raising(IndexError):
            Tensor.realize(self.pending, self.failed)
        version_of(self.pending.numpy() - 2 * np.arange(self.size), [0])

    def finish(self):
        version_of(self.count.numpy(), [self.ledger.ended])


class CrossedCalls(Scene):
    """Each of two functions adds one to its own tensor and reads the other's. In a serial order, no sum repeats."""

    def __init__(self, draw, device, size):
        super().__init__(device, size)
        self.left, self.right, self.sums = self.zeros(), self.zeros(), []
        self.functions = [self._crossed(self.left, self.right), self._crossed(self.right, self.left)]

    @staticmethod
    def _crossed(own, other):
        return td.jit(lambda: own.assign(own + 1) + other)

    def actions(self):
        return [self.call]

    def call(self, draw):
        self.sums.append(draw.choice(self.functions)())

    def finish(self):
        sums = sorted(version_of(each.numpy()) for each in self.sums)
        assert sums == list(range(1, len(sums) + 1)), f"the calls fit no serial order: {sums}"
        version_of((self.left + self.right).numpy(), [len(sums)])


class Gradients(Scene):
    def __init__(self, draw, device, size):
        super().__init__(device, size)
        self.values = np.arange(size) % 7
        self.weight, self.stepped, self.leaf = (self.tensor(self.values, "float32", requires_grad=True) for _ in "abc")
        self.ones, self.accumulations, self.steps = self.tensor(np.ones(size), "float32"), Ledger(), Ledger()
        self.weight.grad = self.tensor(np.zeros(size), "float32")
        self.optimiser = nn.optim.SGD([self.stepped], lr=1.0)
        self.accumulated = td.jit(lambda x: (self.weight * x).sum().backward())
        self.trained = td.jit(self._train)
        self.graphs = [self._graph()]

    def _train(self, x):
        self.optimiser.zero_grad()
        loss = (self.stepped * -x).sum().backward()
        self.optimiser.step()
        return loss

    def _graph(self):
        square = (self.leaf * self.leaf).contiguous()
        return square, (square * self.leaf).sum()

    def actions(self):
        return [self.accumulate, self.train, self.differentiate, self.compute_graph, self.without_gradients]

    def accumulate(self, draw):
        with self.accumulations.writing():
            self.accumulated(self.ones)

    def train(self, draw):
        with self.steps.writing():
            self.trained(self.ones)
        values, allowed = self.steps.around(self.stepped.numpy)
        version_of(values - self.values, allowed)

    def differentiate(self, draw):
        (gradient,) = self.graphs[-1][1].gradient(self.leaf)
        version_of(gradient.numpy() - 3 * self.values**2, [0])

    def compute_graph(self, draw):
        square, loss = self.graphs[-1]
        Tensor.realize(*draw.choice([[square], [loss], [square, loss]]))
        version_of(square.numpy() - self.values**2, [0])
        self.graphs.append(self._graph())

    def without_gradients(self, draw):
        with td.no_grad():
            assert not (self.leaf * 2).requires_grad
        assert (self.leaf * 2).requires_grad

    def finish(self):
        version_of(self.weight.grad.numpy(), [self.accumulations.ended])
        version_of(self.stepped.numpy() - self.values, [self.steps.ended])


class SharedExpressions(Scene):
    """Threads grow one graph of pending values, and compute overlapping parts of it. NumPy follows along."""

    def __init__(self, draw, device, size):
        super().__init__(device, size)
        values = np.random.default_rng(draw.randrange(1 << 32)).integers(-9, 9, size, np.int32)
        self.pairs, self.jitted = [(self.tensor(values), values)], td.jit(lambda x: x * 2 - 1)

    def _recent(self, draw):
        return self.pairs[-1 - min(draw.randrange(4), len(self.pairs) - 1)]

    def actions(self):
        return [self.grow, self.compute, self.compute_a_new_shape]

    def grow(self, draw):
        (x, x_values), (y, y_values) = self._recent(draw), self._recent(draw)
        match draw.randrange(6):
            case 0:
                pair = x + y, x_values + y_values
            case 1:
                pair = (x.flip(0) - y).contiguous(), x_values[::-1] - y_values
            case 2:
                pair = x - y.max(), x_values - y_values.max()
            case 3:
                pair = self.jitted(x), x_values * 2 - 1
            case 4:
                pair = td.loop(3, lambda i: x * y[i], reduce="max"), (x_values * y_values[:3, None]).max(0)
            case 5:
                pair = x.clone(), x_values.copy()
                for each in pair:
                    each[4:8] += 1
        self.pairs.append((pair[0] % 100, pair[1] % 100))
        if len(self.pairs) % 3 == 0:
            self.compute(draw)

    def compute(self, draw):
        pairs = [self._recent(draw) for _ in range(draw.randint(1, 2))]
        Tensor.realize(*(tensor for tensor, _ in pairs))
        for tensor, values in pairs:
            np.testing.assert_array_equal(tensor.numpy(), values)

    def compute_a_new_shape(self, draw):
        (x, values), length = self._recent(draw), draw.randint(1, 6)
        if draw.random() < 0.3:
            np.testing.assert_array_equal(self.jitted(x[:length] + 1).numpy(), values[:length] * 2 + 1)

    def finish(self):
        for tensor, values in self.pairs:
            np.testing.assert_array_equal(tensor.numpy(), values)


class RandomDraws(Scene):
    """The threads get between them just the draws that one thread would."""

    def __init__(self, draw, device, size):
        super().__init__(device, size)
        self.seed, self.draws, self.table = draw.randrange(1000), [], self.tensor([1], "float32")
        self.jitted, self.indexed = td.jit(self._draw), td.jit(lambda index: self._draw() * self.table[index])
        self.twice = td.jit(lambda: [self._draw(), self._draw()])
        Tensor.manual_seed(self.seed)

    def _draw(self):
        return Tensor.rand(4, device=self.device)

    def actions(self):
        return [self.take, self.take, self.take, self.fail]

    def take(self, draw):
        takes = [lambda: [self._draw()], lambda: [self.jitted()], self.twice, lambda: [self.indexed(self.tensor([0]))]]
        self.draws.extend(draw.choice(takes)())

    def fail(self, draw):
        with raising(IndexError):
            self.indexed(self.tensor([BAD_INDEX]))

    def finish(self):
        found = sorted(tuple(each.tolist()) for each in self.draws)
        assert len(set(found)) == len(found), "a draw was repeated"
        Tensor.manual_seed(self.seed)
        assert found == sorted(tuple(self._draw().tolist()) for _ in found), "a draw was skipped"


class PackedWeights(Scene):
    """A jitted product keeps a packed copy of its weight, which other threads change."""

    def __init__(self, draw, device, size):
        super().__init__(device, size)
        rows, side = (4, 8) if device == "SIM" else (64, 256)
        generator = np.random.default_rng(draw.randrange(1 << 32))
        x, weight = generator.integers(1, 4, (rows, side)), generator.integers(-3, 4, (side, side))
        self.x, self.weight = self.tensor(x, "float32"), self.tensor(weight, "float32")
        self.first, self.rise = x @ weight.T, x.sum(1, keepdims=True)
        self.product, self.add = td.jit(lambda x: x @ self.weight.T), td.jit(self._add)
        self.ledger, self.turn = Ledger(), threading.Lock()

    def _add(self):
        self.weight += 1

    def actions(self):
        return [self.multiply, self.multiply, self.change]

    def multiply(self, draw):
        product, allowed = self.ledger.around(lambda: self.product(self.x))
        version_of((product.numpy() - self.first) / self.rise, allowed)

    def change(self, draw):
        with self.turn, self.ledger.writing():
            draw.choice([self.add, self._add])()
            if self.ledger.ended % 2:
                self.weight.realize()

    def finish(self):
        self.multiply(None)


SCENES = {
    scene.__name__: scene
    for scene in (
        JittedWrites, PlainWrites, FailingWrites, CrossedCalls, Gradients, SharedExpressions, RandomDraws, PackedWeights
    )
}  # fmt: skip
