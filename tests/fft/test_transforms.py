"""`td.fft` against NumPy's values and PyTorch's gradients."""

import numpy as np
import pytest
import torch

import treadle as td
from treadle import ArgumentError, DTypeError, OutOfRangeError, Tensor

ONE_AXIS = ["fft", "ifft", "rfft", "irfft", "hfft", "ihfft"]
SEVERAL_AXES = [name + form for name in ONE_AXIS[:4] for form in "2n"]
REAL_INPUT = ("rfft", "ihfft")


def signal(name, *shape, bits=64):
    parts = np.random.default_rng(sum(shape)).standard_normal((2, *shape))
    return (
        parts[0].astype(f"float{bits}")
        if name.startswith(REAL_INPUT)
        else (parts[0] + 1j * parts[1]).astype(f"complex{2 * bits}")
    )


def assert_close(actual, expected):
    """Within a few roundings of the largest element, as the error of a fast transform is."""
    actual, expected = np.asarray(actual), np.asarray(expected)
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    np.testing.assert_allclose(actual, expected, 0, 16 * np.finfo(actual.dtype).eps * np.abs(expected).max(initial=0))


@pytest.mark.parametrize("name", ["fft", "rfft", "irfft"])
@pytest.mark.parametrize("length", [1, 2, 33, 65, 131, 143, 210, 256])
def test_every_kind_of_length(on_ref, name, length):
    x = signal(name, 2, length)
    assert_close(getattr(td.fft, name)(Tensor(x), length), getattr(np.fft, name)(x, length))


def with_gradient(name, x, *arguments):
    theirs = torch.tensor(x, requires_grad=True)
    expected = getattr(torch.fft, name)(theirs, *arguments)
    seed = torch.randn(expected.shape, dtype=expected.dtype, generator=torch.manual_seed(0))
    expected.backward(seed)
    ours = Tensor(x, requires_grad=True)
    actual = getattr(td.fft, name)(ours, *arguments).backward(Tensor(seed.numpy()))
    assert_close(actual, expected.detach().resolve_conj())
    assert_close(ours.grad, theirs.grad.resolve_conj())


@pytest.mark.parametrize("name", ONE_AXIS)
@pytest.mark.parametrize("arguments", [(9, 0, "ortho"), (68, -2, "forward")], ids=str)
def test_one_axis_with_gradients(on_ref, name, arguments):
    with_gradient(name, signal(name, 3, 70, 4), *arguments)


@pytest.mark.parametrize("name", SEVERAL_AXES)
@pytest.mark.parametrize("arguments", [(), ((5, 3),), ((-1, 7), (2, 0), "ortho")], ids=str)
def test_several_axes_with_gradients(on_ref, name, arguments):
    with_gradient(name, signal(name, 3, 6, 4), *arguments)


@pytest.mark.parametrize(("name", "length"), [("rfft", 320), ("irfft", 129)])
def test_compiled_in_float32(name, length):
    x = signal(name, 5, length, bits=32)
    assert_close(td.jit(getattr(td.fft, name))(Tensor(x)), getattr(np.fft, name)(x))


@pytest.mark.parametrize("shape", [(64, 128, 1), (1, 128, 64)], ids=["rows", "columns"])
def test_each_pass_is_one_kernel(shape):
    """There are three passes, and one more kernel interleaves the parts."""
    z, seed = (Tensor.empty(shape, dtype="complex64") for _ in range(2))
    spectrum = td.fft.fft(z, dim=1)
    assert len(td.plan(spectrum).calls) == len(td.plan(*spectrum.gradient(z, gradient=seed)).calls) == 4


def test_a_large_prime_takes_linear_memory():
    length = 2053
    x = signal("fft", length, bits=32)
    spectrum = td.fft.fft(Tensor(x))
    assert td.plan(spectrum).scratch_bytes < 16 * x.nbytes
    assert_close(spectrum, np.fft.fft(x))


def test_one_trace_serves_every_batch(on_ref):
    traced = []

    @td.jit(dynamic=True)
    def filtered(x):
        traced.append(x)
        return td.fft.irfft(td.fft.rfft(x) * td.fft.rfftfreq(x.shape[-1], dtype=x.dtype))

    for shape in (2, 3, 80), (5, 4, 80), (5, 4, 12):
        x = signal("rfft", *shape)
        assert_close(filtered(Tensor(x)), np.fft.irfft(np.fft.rfft(x) * np.fft.rfftfreq(shape[-1])))
    assert len(traced) == 2


def test_vmap_loops_and_second_derivatives(on_ref):
    x = signal("fft", 3, 40)
    assert_close(td.vmap(td.fft.fft)(Tensor(x)), np.fft.fft(x))
    assert_close(td.scan(lambda z, _: (td.fft.fft(z, norm="ortho"), None), Tensor(x), length=4)[0], x)
    assert_close(td.jvp(td.fft.ifft, (x,), (x[::-1],))[1], np.fft.ifft(x[::-1]))
    # By Parseval's theorem, this is the sum of squares.
    slope = td.grad(lambda x: td.fft.fft(x, norm="ortho").abs().square().sum())
    assert_close(td.grad(lambda x: slope(x).square().sum())(Tensor(x.real)), 8 * x.real)


def test_autocast_rounds_nothing(on_ref):
    x = signal("rfft", 2, 96, bits=32)
    with td.autocast("bfloat16"):
        assert_close(td.fft.rfft(Tensor(x)), np.fft.rfft(x))


@pytest.mark.parametrize("dtype", ["bool", "int64", "float16"])
def test_narrow_types_become_complex64(on_ref, dtype):
    assert_close(td.fft.fft(Tensor([1, 0, 1], dtype=dtype)), np.fft.fft(np.float32([1, 0, 1])))


def test_no_rows_and_no_axes(on_ref):
    assert td.fft.rfft(Tensor.zeros(0, 100)).numpy().shape == (0, 51)
    assert td.fft.fft(Tensor.zeros(2, 0), 3).tolist() == [[0j] * 3] * 2
    assert td.fft.fftn(Tensor(2.0)).item() == 2


@pytest.mark.parametrize("length", [0, 1, 6, 7])
def test_frequencies_and_shifts(on_ref, length):
    for name in "fftfreq", "rfftfreq":
        if length:
            assert_close(getattr(td.fft, name)(length, 0.3, dtype="float64"), getattr(np.fft, name)(length, 0.3))
    x = signal("fft", length, 3)
    for name in "fftshift", "ifftshift":
        for axes in None, 0, (-1, 0):
            assert_close(getattr(td.fft, name)(Tensor(x), axes), getattr(np.fft, name)(x, axes))


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda x: td.fft.rfft(x * 1j), DTypeError, "rfft needs a real tensor"),
        (lambda x: td.fft.fft([1, 2]), DTypeError, "needs a tensor"),
        (lambda x: td.fft.fft(x, 2.5), DTypeError, "integers"),
        (lambda x: td.fft.fft(x, 0), ArgumentError, "length of 1 or more"),
        (lambda x: td.fft.irfft(x[:, :1]), ArgumentError, "length of 1 or more"),
        (lambda x: td.fft.fft(x, norm="unit"), ArgumentError, "norm"),
        (lambda x: td.fft.fftn(x, dim=(0, -2)), ArgumentError, "distinct"),
        (lambda x: td.fft.fft2(x, s=(2,)), ArgumentError, "a length for each"),
        (lambda x: td.fft.fft2(x[0]), OutOfRangeError, "axes"),
        (lambda x: td.fft.fftfreq(4, dtype="int32"), DTypeError, "float"),
    ],
)
def test_bad_arguments_are_named(call, error, words):
    with pytest.raises(error, match=words):
        call(Tensor.ones(2, 4))
