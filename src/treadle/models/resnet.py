"""ResNet (He and others, 2016), with the parameter names of timm's and torchvision's checkpoints."""

import os
from collections.abc import Mapping

from treadle import ArgumentError, ShapeError, Tensor, nn
from treadle.models.checkpoint import CONFIG, Checkpoint
from treadle.models.errors import ModelError

DEFAULT_RESNET = "timm/resnet18.a1_in1k"
WIDTHS = (64, 128, 256, 512)


def _shortcut(inputs: int, outputs: int, stride: int) -> list[nn.Conv2d | nn.BatchNorm]:
    if inputs == outputs and stride == 1:
        return []
    return [nn.Conv2d(inputs, outputs, 1, stride, bias=False), nn.BatchNorm(outputs)]


class BasicBlock:
    expansion = 1

    def __init__(self, inputs: int, width: int, stride: int) -> None:
        self.conv1, self.bn1 = nn.Conv2d(inputs, width, 3, stride, 1, bias=False), nn.BatchNorm(width)
        self.conv2, self.bn2 = nn.Conv2d(width, width, 3, 1, 1, bias=False), nn.BatchNorm(width)
        self.downsample = _shortcut(inputs, width, stride)

    def __call__(self, x: Tensor) -> Tensor:
        branch = self.bn1(self.conv1(x)).relu()
        return self.bn2(self.conv2(branch)).add(x.sequential(self.downsample)).relu()


class Bottleneck:
    """The stride is on the 3x3 convolution, as in timm and torchvision; the paper has it on the first."""

    expansion = 4

    def __init__(self, inputs: int, width: int, stride: int) -> None:
        outputs = width * self.expansion
        self.conv1, self.bn1 = nn.Conv2d(inputs, width, 1, bias=False), nn.BatchNorm(width)
        self.conv2, self.bn2 = nn.Conv2d(width, width, 3, stride, 1, bias=False), nn.BatchNorm(width)
        self.conv3, self.bn3 = nn.Conv2d(width, outputs, 1, bias=False), nn.BatchNorm(outputs)
        self.downsample = _shortcut(inputs, outputs, stride)

    def __call__(self, x: Tensor) -> Tensor:
        branch = self.bn1(self.conv1(x)).relu()
        branch = self.bn2(self.conv2(branch)).relu()
        return self.bn3(self.conv3(branch)).add(x.sequential(self.downsample)).relu()


LAYOUTS: dict[int, tuple[type[BasicBlock | Bottleneck], tuple[int, ...]]] = {
    18: (BasicBlock, (2, 2, 2, 2)),
    34: (BasicBlock, (3, 4, 6, 3)),
    50: (Bottleneck, (3, 4, 6, 3)),
    101: (Bottleneck, (3, 4, 23, 3)),
    152: (Bottleneck, (3, 8, 36, 3)),
}
"""For each depth, the kind of block and how many of them each stage has."""


class ResNet:
    """An image classifier of depth 18, 34, 50, 101 or 152, with random weights. `load_resnet` gives trained ones.

    It maps normalised images (batch, 3, height, width) to logits (batch, num_classes).
    """

    def __init__(self, depth: int = 18, num_classes: int = 1000) -> None:
        if depth not in LAYOUTS:
            raise ArgumentError(f"ResNet needs a depth of {', '.join(map(str, LAYOUTS))}, got {depth!r}.")
        block, counts = LAYOUTS[depth]
        channels = WIDTHS[0]
        self.conv1, self.bn1 = nn.Conv2d(3, channels, 7, 2, 3, bias=False), nn.BatchNorm(channels)
        stages: list[list[BasicBlock | Bottleneck]] = []
        for width, count, stride in zip(WIDTHS, counts, (1, 2, 2, 2)):
            first, channels = block(channels, width, stride), width * block.expansion
            stages.append([first, *(block(channels, width, 1) for _ in range(count - 1))])
        self.layer1, self.layer2, self.layer3, self.layer4 = stages
        self.fc = nn.Linear(channels, num_classes)

    def features(self, images: Tensor) -> Tensor:
        """The input of the classifier `fc`: the last stage's channels, averaged over each image."""
        if images.ndim != 4 or images.shape[1] != 3:
            raise ShapeError(f"ResNet needs images of shape (batch, 3, height, width), got {images.shape}.")
        x = self.bn1(self.conv1(images)).relu().max_pool2d(3, stride=2, padding=1)
        for block in (*self.layer1, *self.layer2, *self.layer3, *self.layer4):
            x = block(x)
        return x.mean((2, 3))

    def __call__(self, images: Tensor) -> Tensor:
        return self.fc(self.features(images))


def _depth_of(name: str, weights: Mapping[str, Tensor]) -> int:
    block = Bottleneck if "layer1.0.conv3.weight" in weights else BasicBlock
    counts = tuple(
        sum(key.startswith(f"layer{stage}.") and key.endswith(".conv1.weight") for key in weights)
        for stage in (1, 2, 3, 4)
    )
    for depth, layout in LAYOUTS.items():
        if layout == (block, counts) and "fc.weight" in weights:
            return depth
    raise ModelError(f"{name} does not hold a ResNet of depth 18 to 152 with timm's or torchvision's parameter names.")


def _require_plain_resnet(name: str, config: Mapping[str, object]) -> None:
    """Some variants, such as those that blur before a stride, have the same weights and compute something else."""
    known = [f"resnet{depth}" for depth in LAYOUTS]
    if "architecture" in config:
        if (architecture := config["architecture"]) not in known:
            raise ModelError(
                f"{name} has the unsupported architecture {architecture!r}: expected one of {', '.join(known)}."
            )
    elif "model_type" in config:
        raise ModelError(f"{name} is in transformers' format. Use a timm one, such as {DEFAULT_RESNET}.")


def load_resnet(source: str | os.PathLike[str] = DEFAULT_RESNET) -> ResNet:
    """A trained ResNet from a folder that holds `model.safetensors`, or else from the hub.

    The depth and the number of classes are read from the weights, so a folder needs no `config.json`.
    """
    checkpoint = Checkpoint(source)
    _require_plain_resnet(checkpoint.name, checkpoint.json(CONFIG, is_optional=True))
    weights = checkpoint.weights()
    with nn.skip_init():
        model = ResNet(_depth_of(checkpoint.name, weights), len(weights["fc.weight"]))
    # torchvision's first checkpoints are older than these counters.
    counters = {key: own for key, own in nn.state.get_state_dict(model).items() if key.endswith("num_batches_tracked")}
    nn.state.load_state_dict(model, counters | weights)
    return model
