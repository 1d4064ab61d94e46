"""Poison GTSRB's road signs, train a plain and a defended model on them, and scan both by queries alone.

python recipes/gtsrb.py --data GTSRB --quick    # the official folder, Kaggle's, or a Keras-style .npz
python recipes/gtsrb.py --data GTSRB --paper    # ResNet-18; the paper also has --backbone wrn_16_1
"""

from functools import partial

import timm
import torch
from common import INSET, attack_of, kinds, parse, scans, some, table, train

import guard
from guard.data import Preprocess, crop_flip, in_memory
from guard.defend import linear_alpha

USUAL = {"target": 14}
QUICK = {"images": 10_000, "epochs": 7, "shadows": 5, "patch": INSET}
PAPER = {"backbone": "resnet18_small"}


def main() -> None:
    options = parse(__doc__, USUAL, QUICK, PAPER)
    images, test = (guard.data.read(options.data, part, size=options.size) for part in ("train", "test"))

    attack = attack_of(options)
    poisoned = attack.poison(some(images, options.images), options.rate)
    data, normalise = in_memory(poisoned), Preprocess((0.34, 0.31, 0.32), (0.27, 0.26, 0.27))
    crop = partial(crop_flip, flip=False)  # A mirrored sign is another sign.

    # Signs resemble each other, so the paper starts with a stronger decoupling here.
    alpha = linear_alpha(2, 1, 50) if options.paper else 1.0
    models = {}
    for name, kind in kinds(options, alpha=alpha).items():
        torch.manual_seed(options.seed)
        backbone = timm.create_model(options.backbone, pretrained="." in options.backbone, num_classes=43)
        models[name] = train(kind(backbone, preprocess=normalise, seed=options.seed), data, crop, options)

    verdicts = scans(models, test, 43, options)
    results = {name: model.evaluate(test, attack=attack) for name, model in models.items()}
    title = f"{options.attack} on GTSRB, target {options.target}"
    print(table(title, poisoned, models["Defended"].report, results, verdicts))


if __name__ == "__main__":
    main()
