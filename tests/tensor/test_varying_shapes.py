"""Views, joins and new tensors under `jit(dynamic=True)`: plain code's results and errors, from few traces."""

import itertools

import numpy as np
import pytest
from tensor.varying import Varying, check, singles, vectors

import treadle as td
from treadle import Tensor, Variable

PLANES = singles((5, 5), (3, 7), (11, 2), (2, 2))


def written(x, key, value):
    x = x.clone()
    x[key] = value
    return x


CASES = {
    "clamped stop": Varying(lambda x: x[:5], vectors(7, 5, 3, 2, 11), 2),
    "huge ends": Varying(lambda x: (x[1 : 2**63 - 1], x[-(2**63) :], x[2**63 - 1 : -(2**63) : -1]), vectors(7, 2, 3)),
    "huge step": Varying(lambda x: (x[:: 2**63 - 1], x[2 :: -(2**63)]), vectors(7, 3, 5)),
    "stop past the end": Varying(lambda x, y: x[: y.shape[0]], [[(5,), (5,)], [(7,), (3,)], [(3,), (7,)]], 2),
    "negative bound": Varying(lambda x: (x[-(x.shape[0] // 2) :], x[: 3 - x.shape[0]]), vectors(7, 5, 3, 2), 2),
    "empty slice": Varying(lambda x: (x[2:], x[2:][::-1], x[2:].sum(), x[2:][::2]), vectors(7, 2, 3)),
    "index": Varying(lambda x: (x[x.shape[0] - 4], x[-1], x[2]), vectors(7, 4, 3, 2), 2),
    "list of sizes": Varying(lambda x: x[[0, x.shape[0] - 1, -2]], vectors(7, 2, 3)),
    "write": Varying(lambda x: written(x, np.s_[1:, -1], x[:-1, 0][None]), PLANES),
    "squeeze": Varying(lambda x: (x[1:].squeeze(), x[::2].squeeze(0)), singles((5, 3), (2, 3), (3, 4)), 2),
    "squeeze of a quotient": Varying(lambda x: x[::3].squeeze(), vectors(2, 3, 7, 4), 2),
    "expand": Varying(lambda x, y: x[1:].expand(2, y.shape[0]), [[(2,), (5,)], [(4,), (3,)], [(4,), (5,)]], 2),
    "reshape": Varying(lambda x: (x.reshape(-1), x.reshape(x.shape[1], -1), x.reshape(x.numel(), -1)), PLANES),
    "heads": Varying(lambda x: x.reshape(x.shape[0], 2, -1).transpose(), singles((3, 4), (5, 10), (2, 2), (3, 5))),
    "uneven reshape": Varying(lambda x: x.reshape(-1, 4) * 2, singles((2, 6), (4, 3), (3, 3), (2, 2))),
    "reshape of nothing": Varying(lambda x: x[2:].reshape(x.shape[0] - 2, -1), singles((3, 4), (2, 4), (5, 3))),
    "quotient of sizes": Varying(lambda x: x.reshape(x.numel() // x.shape[0], x.shape[0]), PLANES),
    "unflatten": Varying(lambda x: x.unflatten(1, (-1, 3)), singles((2, 6), (5, 3), (3, 7))),
    "split": Varying(lambda x: x.split(4), vectors(9, 11, 12, 3, 4), 2),
    "split by sizes": Varying(lambda x: x.split([2, x.shape[0] - 2]) + x.split(x.shape[0] - 1), vectors(9, 2, 5)),
    "chunk": Varying(lambda x: x.chunk(3), vectors(7, 9, 11, 4, 2), 2),
    "halves": Varying(lambda x: x.chunk(2)[0] * x.chunk(2)[1], vectors(4, 10, 2, 7)),
    "pad": Varying(lambda x: x.pad((1, 5 - x.shape[0]), value=2), vectors(3, 5, 7, 2, 11), 2),
    "pad to a multiple": Varying(lambda x: x.pad((0, -x.shape[0] % 4), "replicate"), vectors(3, 4, 9)),
    "reflect": Varying(lambda x: (x.pad((2, 1), "reflect"), x.pad((-1, 2), "circular")), vectors(3, 7, 2)),
    "crop": Varying(lambda x: x.pad((-2, -1)), vectors(7, 3, 2)),
    "repeat": Varying(lambda x: (x.repeat(2, x.shape[0] - 2), x.repeat_interleave(x.shape[1], 0)), PLANES),
    "roll": Varying(lambda x: (x.roll(3, 0), x.roll(x.shape[0] - 4), x[2:].roll(1, 0), x.flip(0, 1)), PLANES),
    "cat": Varying(lambda x, y: x.cat(y[2:]), [[(3, 3), (3, 3)], [(2, 5), (2, 5)], [(2, 5), (7, 4)]]),
    "stack": Varying(lambda x, y: x.stack(y, dim=1), [[(3,), (3,)], [(5,), (5,)], [(3,), (4,)], [(3,), (3, 2)]]),
    "triangles": Varying(lambda x: (x.triu(), x.tril(-1), x.triu(x.shape[0] - 4), x.tril(2**63 - 1)), PLANES),
    "diagonal": Varying(lambda x: (x.diagonal(), x.diagonal(-1), x[0].diag()), singles((3, 7), (5, 5), (7, 3)), 2),
    "far diagonal": Varying(lambda x: x.diagonal(3), singles((7, 5), (4, 3), (4, 2)), 2),
    "unfold": Varying(lambda x: x.unfold(0, 3, 2), vectors(7, 3, 4, 2)),
    "arange": Varying(lambda x: (Tensor.arange(n := x.shape[0]), Tensor.arange(n, 1, -2)), vectors(7, 2, 4)),
    "empty arange": Varying(lambda x: Tensor.arange(4, x.shape[0], dtype="uint8"), vectors(7, 4, 2, 300), 2),
    "arange of floats": Varying(lambda x: Tensor.arange(1.0, x.shape[0], 0.75), vectors(7, 2, 4)),
    "linspace": Varying(lambda x: Tensor.linspace(-1, x.shape[1], x.shape[0] - 2), PLANES),
    "eye": Varying(lambda x: (Tensor.eye(*x.shape), Tensor.full(x.shape, x.shape[0]), x.ones_like()), PLANES),
    "random": Varying(lambda x: (x.rand_like(), Tensor.randn(x.shape), Tensor.randint(9, high=x.shape[0])), PLANES),
    "permutation": Varying(lambda x: Tensor.randperm(x.shape[0]), vectors(7, 5, 2, 11)),
    "sizes as data": Varying(lambda x: (Tensor([[3, x.shape[0]], x.shape]), Tensor([x.shape[1], 0.5])), PLANES),
    "sizes in an array": Varying(lambda x: Tensor(np.array(x.shape)), PLANES),
    "comparison": Varying(lambda x: ((x * 3).int() == x.shape[0], (x * 3).int() != x.shape[0]), PLANES),
    "narrow dtype": Varying(lambda x: x.cast("int8").maximum(x.shape[0]), vectors(7, 127, 128)),
}


pytestmark = pytest.mark.usefixtures("on_ref")


@pytest.mark.parametrize("name", CASES)
def test_as_plain_code(name):
    check(CASES[name])


@pytest.mark.filterwarnings("ignore:jitted")
@pytest.mark.parametrize("step", [1, -1, 2, -3])
def test_slices_follow_python(step):
    """The sizes of two more arguments give the ends, from -6 to 6."""
    f = td.jit(lambda x, a, b: x[2:][a.shape[0] - 8 : b.shape[0] - 8 : step], dynamic=True)
    for size, start, stop in itertools.product((4, 0, 1), (-6, -2, 0, 1, 6), (-6, -1, 0, 3, 6)):
        result = f(Tensor(np.arange(-2, size)), Tensor.zeros(start + 8), Tensor.zeros(stop + 8))
        assert result.tolist() == list(range(size))[start:stop:step]


@pytest.mark.parametrize("variable", [Variable("n", 0, 9), Variable("n", 0)])
def test_a_variable_is_not_clamped(variable):
    f = td.jit(lambda x, n: x[:n], dynamic=True)
    assert f(Tensor.arange(5), variable.bind(3)).tolist() == [0, 1, 2]
    with pytest.raises(IndexError, match="slice :7 is out of range for an axis of size 5"):
        f(Tensor.arange(5), variable.bind(7))


@pytest.mark.parametrize("bound", [9, None])
def test_diagonal_of_variable_sizes(bound):
    values = np.random.default_rng(0).standard_normal((9, 9)).astype(np.float32)

    def diagonals(x, rows, columns):
        return [x[:rows, :columns].diagonal(offset) for offset in (0, 2, -1)] + [x[0, :rows].diag()]

    for f in (diagonals, td.jit(diagonals)):
        for rows, columns in [(3, 7), (9, 2), (0, 4), (5, 5)]:
            results = f(Tensor(values), Variable("r", 0, bound).bind(rows), Variable("c", 0, bound).bind(columns))
            expected = [values[:rows, :columns].diagonal(offset) for offset in (0, 2, -1)]
            for result, wanted in zip(results, [*expected, np.diag(values[0, :rows])], strict=True):
                np.testing.assert_array_equal(result.numpy(), wanted)
