"""A Fourier neural operator (Li and others, 2021) learns Burgers' equation: python examples/fourier_operator.py

It maps a periodic function to what that becomes a moment later. It is trained on 32 points, and then run on 128.
"""

import math

import treadle as td
from treadle import Tensor, fft, nn

STEPS, BATCH, WIDTH, MODES = 300, 32, 16, 12
VISCOSITY, DURATION, TIME_STEPS = 0.1, 0.5, 200


def solutions(count: int, points: int) -> tuple[Tensor, Tensor]:
    """Random smooth functions, and where u_t + u u_x = VISCOSITY u_xx takes them, solved on their spectra."""
    k, dt = fft.rfftfreq(points, 1 / points), DURATION / TIME_STEPS
    start = Tensor.randn(count, len(k), dtype="complex64") * 0.5 * (-k * k / 8).exp() * (k > 0)

    def step(spectrum: Tensor, _: None) -> tuple[Tensor, None]:
        flux = fft.rfft(fft.irfft(spectrum, norm="forward").square() / 2, norm="forward")
        return (spectrum - dt * 1j * k * flux) * (-VISCOSITY * dt * k * k).exp(), None

    end, _ = td.scan(step, start, length=TIME_STEPS)
    return fft.irfft(start, norm="forward").realize(), fft.irfft(end, norm="forward").realize()


class FourierLayer:
    """Mixes the channels of each low frequency by a complex matrix of its own, and those of each point by one more."""

    def __init__(self) -> None:
        self.weights = Tensor.randn(MODES, WIDTH, WIDTH, dtype="complex64") / math.sqrt(4 * WIDTH)
        self.pointwise = nn.Linear(WIDTH, WIDTH)

    def __call__(self, x: Tensor) -> Tensor:
        mixed = Tensor.einsum("bki,kio->bko", fft.rfft(x, dim=1)[:, :MODES], self.weights)
        return (fft.irfft(mixed, x.shape[1], dim=1) + self.pointwise(x)).gelu()


class Operator:
    def __init__(self) -> None:
        self.layers = [nn.Linear(1, WIDTH), FourierLayer(), FourierLayer(), nn.Linear(WIDTH, 1)]

    def __call__(self, u: Tensor) -> Tensor:
        return u.unsqueeze(-1).sequential(self.layers).squeeze(-1)


def relative_error(predicted: Tensor, wanted: Tensor) -> Tensor:
    return ((predicted - wanted).square().sum() / wanted.square().sum()).sqrt()


Tensor.manual_seed(0)
starts, ends = solutions(1024, points=32)
model = Operator()
optimizer = nn.optim.Adam(nn.state.get_parameters(model), lr=nn.optim.schedules.one_cycle(0.02, STEPS))


@td.jit
def train_step() -> Tensor:
    batch = Tensor.randint(BATCH, high=len(starts))
    optimizer.zero_grad()
    loss = relative_error(model(starts[batch]), ends[batch]).backward()
    optimizer.step()
    return loss


for step in range(1, STEPS + 1):
    loss = train_step()
    if step % 100 == 0:
        print(f"step {step}: error {loss.item():.2%}")

fine_starts, fine_ends = solutions(64, points=128)
print(
    f"error on new functions, on a grid four times as fine: {relative_error(model(fine_starts), fine_ends).item():.2%}"
)
