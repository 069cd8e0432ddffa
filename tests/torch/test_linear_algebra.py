"""What PyTorch's own samples leave out: matrices that fail, and gradients that depend on a matrix's strides."""

import pytest
import torch
from torch_checks import compiled


@pytest.mark.parametrize(
    ("function", "cause"),
    [(torch.linalg.inv, "singular"), (lambda a: torch.linalg.cholesky_ex(a, check_errors=True).L, "not positive")],
)
def test_a_bad_matrix_raises_as_in_eager_mode(function, cause, on_ref):
    with pytest.raises(torch.linalg.LinAlgError, match=cause):
        compiled(lambda a: function(a) * 2)(torch.tensor([[1.0, 2.0], [2.0, 4.0]]))


def test_gradients_of_determinants_in_both_layouts(on_ref):
    def loss(a):
        return torch.linalg.det(a) + torch.linalg.slogdet((a + 1).mT).logabsdet

    a = torch.randn(3, 3, generator=torch.Generator().manual_seed(0), requires_grad=True)
    torch.testing.assert_close(torch.autograd.grad(compiled(loss)(a), a), torch.autograd.grad(loss(a), a))
