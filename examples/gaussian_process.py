"""Fits a Gaussian process to noisy data by its marginal likelihood: python examples/gaussian_process.py"""

import math

import treadle as td
from treadle import Tensor, linalg, nn

POINTS, NOISE, STEPS = 256, 0.1, 100


def truth(x: Tensor) -> Tensor:
    """It ignores the second feature, which the fit should find out."""
    return (3 * x[:, :1]).sin()


Tensor.manual_seed(0)
x = Tensor.uniform(POINTS, 2, low=-2, high=2)
y = truth(x) + NOISE * Tensor.randn(POINTS, 1)
log_lengths, log_amplitude, log_noise = (Tensor.zeros(shape, requires_grad=True) for shape in [(2,), (), ()])
optimizer = nn.optim.Adam([log_lengths, log_amplitude, log_noise], lr=0.1)


def kernel(a: Tensor, b: Tensor) -> Tensor:
    distances = ((a[:, None] - b) / log_lengths.exp()).square().sum(-1)
    return (2 * log_amplitude - distances / 2).exp()


def whitened(*columns: Tensor) -> tuple[Tensor, Tensor]:
    """L⁻¹ times the columns, and L itself, where L Lᵀ is the covariance of the observations."""
    lower = linalg.cholesky(kernel(x, x) + (2 * log_noise).exp() * Tensor.eye(POINTS))
    return linalg.solve_triangular(lower, Tensor.cat(*columns, dim=1), upper=False), lower


@td.jit
def train_step() -> Tensor:
    """The loss is the negative logarithm of the likelihood, for each point."""
    optimizer.zero_grad()
    z, lower = whitened(y)
    loss = (z.square().mean() / 2 + lower.diagonal().log().mean() + math.log(2 * math.pi) / 2).backward()
    optimizer.step()
    return loss


@td.jit
def predict(points: Tensor) -> tuple[Tensor, Tensor]:
    """The posterior's mean and standard deviation."""
    z, weights = whitened(y, kernel(x, points))[0].split([1, points.shape[0]], 1)
    variance = (2 * log_amplitude).exp() - weights.square().sum(0)
    return weights.T @ z, variance.relu().sqrt()


for step in range(1, STEPS + 1):
    loss = train_step()
    if step % 25 == 0:
        print(f"step {step}: loss {loss.item():.3f}")

held_out = Tensor.uniform(200, 2, low=-2, high=2)
mean, deviation = predict(held_out)
error = (mean - truth(held_out)).square().mean().sqrt()
first, second = log_lengths.exp().tolist()
print(f"lengths {first:.2f} and {second:.2f}, noise {log_noise.exp().item():.3f}")
print(f"held-out error {error.item():.3f}, predicted {deviation.mean().item():.3f}")
