"""Fourier transforms. PyTorch writes all of `torch.fft`, and its gradients, with these three."""

from treadle import Tensor, fft
from treadle.torch.registry import Size, operator

# PyTorch's `normalization` is 0 for no division, 1 for one by the root of the length, and 2 for one by the length.
_FORWARD_NORMS = ("backward", "ortho", "forward")
_INVERSE_NORMS = ("forward", "ortho", "backward")


@operator("_fft_c2c")
def complex_to_complex(x: Tensor, dims: list[int], normalization: int, forward: bool) -> Tensor:
    if forward:
        return fft.fftn(x, dim=dims, norm=_FORWARD_NORMS[normalization])
    return fft.ifftn(x, dim=dims, norm=_INVERSE_NORMS[normalization])


@operator("_fft_r2c")
def real_to_complex(x: Tensor, dims: list[int], normalization: int, onesided: bool) -> Tensor:
    return (fft.rfftn if onesided else fft.fftn)(x, dim=dims, norm=_FORWARD_NORMS[normalization])


@operator("_fft_c2r")
def complex_to_real(x: Tensor, dims: list[int], normalization: int, last_size: Size) -> Tensor:
    return fft.irfftn(x, [*[-1] * (len(dims) - 1), last_size], dims, _INVERSE_NORMS[normalization])
