"""Poison CIFAR-100, train a plain and a defended model on it, and scan both by queries alone.

python recipes/cifar100.py --quick          # downloads CIFAR-100 into ./data
python recipes/cifar100.py --data FOLDER    # or reads class folders, or a Keras-style .npz
python recipes/cifar100.py --paper          # ResNet-18
"""

from pathlib import Path

import timm
import torch
from common import INSET, attack_of, kinds, parse, scans, some, table, train

import guard
from guard.data import Preprocess, crop_flip, in_memory

USUAL = {"data": Path("data"), "epochs": 20}
# With much less training, a scan refuses the models as near chance.
QUICK = {"images": 20_000, "epochs": 7, "shadows": 5, "patch": INSET}
PAPER = {"backbone": "resnet18_small"}


def main() -> None:
    options = parse(__doc__, USUAL, QUICK, PAPER)
    ours = options.data.is_file() or (options.data / "train").is_dir()
    source = options.data if ours else f"torchvision:CIFAR100:{options.data}"
    images, test = guard.data.read(source, "train"), guard.data.read(source, "test")

    # At 10%, the poison outnumbers the target class's own images ten to one.
    attack = attack_of(options)
    poisoned = attack.poison(some(images, options.images), options.rate)
    data, normalise = in_memory(poisoned), Preprocess((0.51, 0.49, 0.44), (0.27, 0.26, 0.28))

    models = {}
    for name, kind in kinds(options).items():
        torch.manual_seed(options.seed)
        backbone = timm.create_model(options.backbone, pretrained="." in options.backbone, num_classes=100)
        models[name] = train(
            kind(backbone, preprocess=normalise, seed=options.seed), data, crop_flip, options
        )

    verdicts = scans(models, test, 100, options)
    results = {name: model.evaluate(test, attack=attack) for name, model in models.items()}
    title = f"{options.attack} on CIFAR-100, target {options.target}"
    print(table(title, poisoned, models["Defended"].report, results, verdicts))


if __name__ == "__main__":
    main()
