"""Trains a small convolutional network on scikit-learn's 8x8 digits: python examples/train_digits.py"""

import argparse

from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import treadle as td
from treadle import Tensor, nn

STEPS, BATCH = 400, 64

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--autocast", choices=["bfloat16", "float16"], help="train in mixed precision")
parser.add_argument("--export", metavar="PATH", help="export the trained model, as to examples/digits/digits.wasm")
arguments = parser.parse_args()


class Network:
    def __init__(self) -> None:
        self.layers = [
            nn.Conv2d(1, 16, 3, padding="same", bias=False), nn.BatchNorm2d(16), Tensor.relu,
            nn.Conv2d(16, 32, 3, padding="same", bias=False), nn.BatchNorm2d(32), Tensor.relu, Tensor.max_pool2d,
        ]  # fmt: skip
        self.head = nn.Linear(32 * 4 * 4, 10)

    def __call__(self, images: Tensor) -> Tensor:
        return self.head(images.sequential(self.layers).flatten(1).dropout(0.25))


digits = load_digits()
pixels = (digits.images[:, None] / 16).astype("float32")
train_images, test_images, train_labels, test_labels = map(
    Tensor, train_test_split(pixels, digits.target, test_size=0.25, random_state=0)
)

Tensor.manual_seed(0)
model = Network()
optimizer = nn.optim.AdamW(nn.state.get_parameters(model), lr=nn.optim.schedules.one_cycle(0.01, STEPS))


@td.jit
@Tensor.train()
@td.autocast(arguments.autocast)
def train_step() -> Tensor:
    """Choosing the batch, both passes and the update are one native call."""
    batch = Tensor.randint(BATCH, high=len(train_images))
    optimizer.zero_grad()
    loss = model(train_images[batch]).cross_entropy(train_labels[batch]).backward()
    optimizer.step()
    return loss


for step in range(1, STEPS + 1):
    loss = train_step()
    if step % 100 == 0:
        print(f"step {step}: loss {loss.item():.4f}")

accuracy = (model(test_images).argmax(-1) == test_labels).mean().item()
print(f"accuracy on {len(test_images)} held-out digits: {accuracy:.1%}")

if arguments.export:
    td.export(lambda image: model(image.reshape(1, 1, 8, 8))[0].softmax(-1), Tensor.empty(8, 8), path=arguments.export)
