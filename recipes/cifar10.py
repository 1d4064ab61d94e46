"""Poison CIFAR-10, train a plain and a defended model on it, and scan both by queries alone.

python recipes/cifar10.py --quick               # downloads CIFAR-10 into ./data
python recipes/cifar10.py --data cifar10.npz    # or reads a Keras-style .npz, or class folders
python recipes/cifar10.py --paper               # WRN-16-1
python recipes/cifar10.py --paper --published   # with the papers' own methods beside guard's
python recipes/cifar10.py --paper --backbone preact_resnet18_small    # or resnet18_small
python recipes/cifar10.py --paper --vgg16       # a white square; --pattern line for the black line
"""

from pathlib import Path

import timm
import torch
from common import INSET, attack_of, kinds, parse, scans, some, table, train

import guard
from guard.data import Preprocess, crop_flip, in_memory

USUAL = {"data": Path("data")}
QUICK = {"images": 10_000, "epochs": 6, "shadows": 5, "patch": INSET}
PAPER = {"backbone": "wrn_16_1"}
# The paper's appendix gives this case no schedule, so it has guard's own for pretrained weights.
VGG16 = {
    "usual": {"backbone": "vgg16.tv_in1k", "patch": {"pattern": "white"}, "sgd": False, "epochs": 10},
    "quick": {"images": 2000, "epochs": 2},
}


def main() -> None:
    options = parse(__doc__, USUAL, QUICK, PAPER, vgg16=VGG16)
    ours = options.data.is_file() or (options.data / "train").is_dir()
    source = options.data if ours else f"torchvision:CIFAR10:{options.data}"
    images, test = guard.data.read(source, "train"), guard.data.read(source, "test")

    # The trigger goes on first. Augmentation and normalisation follow, as in any victim's pipeline.
    attack = attack_of(options)
    poisoned = attack.poison(some(images, options.images), options.rate)
    data, normalise = in_memory(poisoned), Preprocess((0.49, 0.48, 0.45), (0.25, 0.24, 0.26))

    # All models start from the same weights, and see the same batches.
    models = {}
    for name, kind in kinds(options).items():
        torch.manual_seed(options.seed)
        backbone = timm.create_model(options.backbone, pretrained="." in options.backbone, num_classes=10)
        models[name] = train(
            kind(backbone, preprocess=normalise, seed=options.seed), data, crop_flip, options
        )

    verdicts = scans(models, test, 10, options)
    results = {name: model.evaluate(test, attack=attack) for name, model in models.items()}
    title = f"{options.attack} on CIFAR-10, target {options.target}"
    print(table(title, poisoned, models["Defended"].report, results, verdicts))


if __name__ == "__main__":
    main()
