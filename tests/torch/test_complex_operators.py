"""Complex numbers and Fourier transforms under `torch.compile`, against eager mode."""

import pytest
import torch

from treadle.torch import FallbackWarning


def compare(function, *inputs, **options):
    found = []
    for each in function, torch.compile(function, backend="treadle", fullgraph=True, **options):
        leaves = [x.detach().requires_grad_() for x in inputs]
        result = each(*leaves)
        seed = torch.randn(result.shape, dtype=result.dtype, generator=torch.manual_seed(0))
        found.append([result, *torch.autograd.grad(result, leaves, seed)])
    torch.testing.assert_close(found[1], found[0], rtol=1e-4, atol=1e-4)


def test_a_spectral_layer_needs_no_fallback():
    def layer(x, weights):
        mixed = torch.einsum("bik,iok->bok", torch.fft.rfft(x)[..., :5], weights)
        return torch.fft.irfft(mixed * 0.5j + mixed.abs(), 12, norm="ortho")

    compare(layer, torch.randn(2, 3, 12), torch.randn(3, 4, 5, dtype=torch.cfloat), options={"fallback": False})


def test_inputs_that_are_only_marked_as_conjugates(on_ref):
    z = torch.randn(3, 200, 50, dtype=torch.cfloat)
    compare(lambda a, b, c: a * b.sin() * c, z[0].conj(), z[1].conj(), z[2].conj().imag, options={"fallback": False})


def test_other_operators_leave_complex_numbers_to_pytorch(on_ref):
    with pytest.warns(FallbackWarning, match="logcumsumexp.*complex64"):
        compare(lambda z: (z * 1j).logcumsumexp(0) + 1, torch.randn(5, dtype=torch.cfloat))
