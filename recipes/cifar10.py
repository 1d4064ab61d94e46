"""Poison CIFAR-10, train a plain and a defended model on it, and scan both by queries alone.

python recipes/cifar10.py                       # downloads CIFAR-10 into ./data
python recipes/cifar10.py --data cifar10.npz    # or reads a Keras-style .npz
"""

import argparse
from pathlib import Path

import timm
import torch
from torch.utils.data import DataLoader, Subset
from torchvision import datasets, transforms

import guard
import guard.models
from guard.reports import comparison


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "--data", type=Path, default=Path("data"), help="an .npz file, or torchvision's folder"
    )
    parser.add_argument("--backbone", default="convnet6", help="any timm model that takes 32-pixel images")
    parser.add_argument(
        "--attack", default="badnets", choices=sorted(set(guard.attacks.names()) - {"custom"})
    )
    parser.add_argument("--target", type=int, default=3)
    parser.add_argument("--rate", type=float, default=0.1, help="the share of all training images to poison")
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--shadows", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()

    if options.data.suffix.lower() == ".npz":
        train, test = (guard.data.read_npz(options.data, part) for part in ("train", "test"))
    else:
        train, test = (datasets.CIFAR10(options.data, train=part, download=True) for part in (True, False))

    # The trigger goes on first. Augmentation and normalisation follow, as in any victim's pipeline.
    normalise = transforms.Normalize((0.49, 0.48, 0.45), (0.25, 0.24, 0.26))
    augment = transforms.Compose([transforms.RandomCrop(32, 4), transforms.RandomHorizontalFlip(), normalise])
    attack = guard.attacks.get(options.attack, target=options.target, seed=options.seed)
    poisoned = attack.poison(train, options.rate, transform=augment)
    loader = DataLoader(poisoned, batch_size=64, shuffle=True)

    # Both models start from the same weights, and see the same batches.
    models = {}
    for name, kind in (("Plain", guard.Plain), ("Defended", guard.Defend)):
        torch.manual_seed(options.seed)
        backbone = timm.create_model(options.backbone, num_classes=10)
        models[name] = kind(backbone, seed=options.seed).fit(loader, epochs=options.epochs)

    # An auditor has a few clean images, and no more than a query function for each model.
    clean = Subset(test, range(min(1000, len(test))))
    detector = guard.Detect(shadows=options.shadows, seed=options.seed).fit(clean)

    columns = {}
    for name, model in models.items():
        result = model.evaluate(test, attack=attack, transform=normalise)
        verdict = detector.scan(guard.blackbox.from_torch(model, preprocess=normalise))
        columns[name] = {
            "Accuracy": result.accuracy,
            "Target class's accuracy": result.target_accuracy,
            "Attack success": result.attack_success,
            "Recovery": result.recovery,
            "Scan": verdict.outcome,
            "Scan's target": verdict.target,
        }
    suspects, poison = set(models["Defended"].report.suspects), set(poisoned.indices)
    columns["Defended"]["Poison named"] = f"{len(suspects & poison)} of {len(poison)}"
    columns["Defended"]["Honest samples named"] = len(suspects - poison)
    print(comparison(f"{options.attack} on CIFAR-10, target {options.target}", columns))


if __name__ == "__main__":
    main()
