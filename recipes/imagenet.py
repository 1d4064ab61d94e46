"""Poison ImageNet-1k, Tiny-ImageNet or Imagenette, train a plain and a defended model, and scan both.

python recipes/imagenet.py --data imagenette --quick    # fine-tunes a ResNet-18 at 64 pixels
python recipes/imagenet.py --data imagenet --paper      # from scratch; train/ and val/ hold class folders
python recipes/imagenet.py --data tiny-imagenet-200 --paper --size 64
python recipes/imagenet.py --data imagenet --paper --vit    # fine-tunes ViT-T/16

For the paper's other ViTs, add --backbone vit_small_patch16_224.augreg_in21k_ft_in1k, or
--backbone vit_base_patch16_224.augreg_in21k_ft_in1k --rate 0.01.
"""

from functools import partial

import timm
import torch
from common import attack_of, kinds, parse, scans, some, table, train
from torch.utils.data import DataLoader

import guard
from guard.data import Preprocess, crop_flip

USUAL = {"backbone": "resnet18.a1_in1k", "size": 224}
# A short fine-tuning takes few steps, in which only plenty of poison and a large patch implant.
QUICK = {"images": 1000, "size": 64, "epochs": 8, "shadows": 5, "rate": 0.2}
QUICK |= {"patch": {"pattern": "random", "size": 12, "position": (42, 42)}}
PAPER = {"backbone": "resnet18", "batch_size": 64}
# The paper's appendix gives this case no schedule, so it has guard's own for pretrained weights.
VIT = {
    "usual": {"backbone": "vit_tiny_patch16_224.augreg_in21k_ft_in1k", "sgd": False, "epochs": 10},
    "quick": {"epochs": 5},
}


def main() -> None:
    options = parse(__doc__, USUAL, QUICK, PAPER, vit=VIT)
    images, test = (guard.data.read(options.data, part, size=options.size) for part in ("train", "val"))
    classes = int(images.labels.max()) + 1

    # ImageNet does not fit in memory, so workers decode and poison each file as it is needed.
    attack = attack_of(options)
    poisoned = attack.poison(some(images, options.images), options.rate)
    workers = 0 if options.quick else min(torch.get_num_threads(), 16)
    loader = DataLoader(poisoned, options.batch_size, shuffle=True, num_workers=workers)
    augment = partial(crop_flip, padding=options.size // 8)

    models = {}
    for name, kind in kinds(options).items():
        torch.manual_seed(options.seed)
        size = {"img_size": options.size} if options.backbone.startswith("vit") else {}
        backbone = timm.create_model(options.backbone, "." in options.backbone, num_classes=classes, **size)
        normalise = Preprocess(backbone.pretrained_cfg["mean"], backbone.pretrained_cfg["std"])
        models[name] = train(
            kind(backbone, preprocess=normalise, seed=options.seed), loader, augment, options
        )

    verdicts = scans(models, test, classes, options)
    results = {name: model.evaluate(test, attack=attack) for name, model in models.items()}
    title = f"{options.attack} on {options.data.name}, target {options.target}"
    print(table(title, poisoned, models["Defended"].report, results, verdicts))


if __name__ == "__main__":
    main()
