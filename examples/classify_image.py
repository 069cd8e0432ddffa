"""Classifies a photograph with ResNet-18: python examples/classify_image.py [IMAGE]

Needs `treadle[models]` and pillow. With no argument it takes one of scikit-learn's photographs.
"""

import json
import sys
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from PIL import Image, ImageOps

from treadle import Tensor, models

MEAN, STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
SIZE, CROP = 224, 0.95


def prepared(photograph: Image.Image) -> Tensor:
    """The middle of the photograph, scaled and normalised as the model's training images were."""
    upright = ImageOps.exif_transpose(photograph).convert("RGB")
    square = ImageOps.fit(upright, (SIZE, SIZE), Image.Resampling.BICUBIC, bleed=(1 - CROP) / 2)
    return ((Tensor(np.asarray(square)) / 255 - MEAN) / STD).permute(2, 0, 1).unsqueeze(0)


def class_names() -> dict[str, str]:
    """timm's checkpoints do not name ImageNet's classes, but this config does."""
    return json.loads(Path(hf_hub_download("microsoft/resnet-50", "config.json")).read_bytes())["id2label"]


if len(sys.argv) > 1:
    photograph = Image.open(sys.argv[1])
else:
    from sklearn.datasets import load_sample_image

    photograph = Image.fromarray(load_sample_image("china.jpg"))

model = models.load_resnet("timm/resnet18.a1_in1k")
probabilities = model(prepared(photograph)).softmax()[0].numpy()
names = class_names()
for label in np.argsort(-probabilities)[:5]:
    print(f"{probabilities[label]:6.1%}  {names[str(label)]}")
