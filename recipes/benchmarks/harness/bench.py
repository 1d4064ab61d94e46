"""What the benchmarks share: data, training, and a cache that makes every command resumable."""

import argparse
import json
import tempfile
import time
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import timm
import torch
from filelock import FileLock
from torch import nn
from torch.utils.data import DataLoader
from torchvision import datasets, transforms

import guard
import guard.models
from guard.attacks import Attack, CleanLabel
from guard.data import ArrayDataset, as_tensors, in_memory, read_npz
from guard.seeding import digest, seeded
from guard.storage import write_atomically
from guard.training import Model, pick_device
from recipes.benchmarks.harness.methods import METHODS
from recipes.benchmarks.harness.settings import EPOCHS, SEED, Case

RESULTS = Path(__file__).parents[1] / "results"
NORMALISE = transforms.Normalize((0.49, 0.48, 0.45), (0.25, 0.24, 0.26))
SMALL_VIT = {"img_size": 32, "patch_size": 8, "embed_dim": 64, "depth": 4, "num_heads": 2, "mlp_ratio": 2}
FOLDER_SIDE = 160

Row = dict[str, Any]


def arguments(
    description: str | None, data: str = "an .npz file, or train/ and val/ folders"
) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--data", type=Path, required=True, help=data)
    parser.add_argument("--cache", type=Path, default=Path("runs"), help="where finished runs are kept")
    parser.add_argument("--only", nargs="+", metavar="CASE", help="run just these cases")
    return parser


def record(table: str, name: str, row: Row, folder: Path | None = None, merge: bool = False) -> None:
    """Print a row, and put it in the table of that name. With ``merge``, its other columns stay."""
    path = (folder or RESULTS) / f"{table}.json"
    with FileLock(Path(tempfile.gettempdir()) / "guard-results.lock"):  # Commands run side by side.
        rows = json.loads(path.read_text()) if path.exists() else {}
        row = rows.get(name, {}) | row if merge else row
        rounded = json.loads(json.dumps(row), parse_float=lambda text: round(float(text), 4))
        lines = [f" {json.dumps(k)}: {json.dumps(v)}" for k, v in sorted((rows | {name: rounded}).items())]
        write_atomically(path, ("{\n" + ",\n".join(lines) + "\n}\n").encode())
    print(name, json.dumps(rounded), flush=True)


def remember(cache: Path, key: str, measure: Callable[[], Row]) -> Row:
    """Return ``measure()``, from the cache if it has been run before."""
    if not (path := cache / f"{key}.json").exists():
        write_atomically(path, json.dumps(measure()).encode())
    return json.loads(path.read_text())


def is_pretrained(name: str) -> bool:
    """Whether a timm name has a tag, such as ".a1_in1k", that picks trained weights."""
    return "." in name


def read_folder(path: Path) -> ArrayDataset:
    square = transforms.Compose([transforms.Resize(FOLDER_SIDE), transforms.CenterCrop(FOLDER_SIDE)])
    data = in_memory(datasets.ImageFolder(path, square))
    return ArrayDataset(data.images, data.labels)


class Bench:
    """One data set, and the models trained on it."""

    def __init__(self, path: Path, cache: Path, crop: bool = True) -> None:
        self.name, self.cache, self.crop = path.stem, cache, crop
        self.flip = self.name != "gtsrb"  # A mirrored road sign is another sign.
        if path.is_dir():
            self.train, self.test = read_folder(path / "train"), read_folder(path / "val")
        else:
            self.train, self.test = read_npz(path, "train"), read_npz(path, "test")
        self.side = self.train.images.shape[-1]
        self.classes = int(self.train.labels.max()) + 1
        self._identity = digest(self.train.images, self.train.labels)

    def remember(self, key: str, measure: Callable[[], Row]) -> Row:
        """Return ``measure()``, from the cache if it has been run before."""
        return remember(self.cache, key, measure)

    def poison_stem(self, case: Case, seed: int) -> Path:
        return self.cache / f"{case.attack}-{digest(self._identity, asdict(case), seed)}"

    def poison(self, case: Case, seed: int = SEED) -> tuple[Attack, ArrayDataset, torch.Tensor]:
        """Return the attack, the data as a victim would receive it, and a mask of the poison."""
        stem = self.poison_stem(case, seed)
        if not stem.with_suffix(".attack").exists():
            attack = guard.attacks.get(case.attack, target=case.target, seed=seed, **case.options)
            poisoned = attack.poison(self.train, case.rate, cover_rate=case.cover_rate)
            images, labels = as_tensors(poisoned)
            mask = np.isin(np.arange(len(labels)), poisoned.indices)
            self.cache.mkdir(parents=True, exist_ok=True)
            np.savez(stem, x_train=images.mul(255).round().byte(), y_train=labels, poison=mask)
            attack.save(stem.with_suffix(".attack"))
        mask = torch.from_numpy(np.load(stem.with_suffix(".npz"))["poison"])
        return guard.attacks.load(stem.with_suffix(".attack")), read_npz(stem.with_suffix(".npz")), mask

    def oracle_data(self, attack: Attack, data: ArrayDataset, poison: torch.Tensor) -> ArrayDataset:
        """The data without exactly the poisoned samples; for a clean-label attack, the unpoisoned data."""
        if isinstance(attack.labels, CleanLabel):
            return self.train
        return ArrayDataset(data.images[~poison], data.labels[~poison])

    def loader(self, data: ArrayDataset) -> DataLoader[Any]:
        """An ordinary loader that crops, flips and normalises."""
        flips = [transforms.RandomHorizontalFlip()] if self.flip else []
        crops = [transforms.RandomCrop(self.side, padding=self.side // 8)] if self.crop else []
        augment = transforms.Compose([*crops, *flips, NORMALISE])
        return DataLoader(ArrayDataset(data.images, data.labels, augment), batch_size=64, shuffle=True)

    def backbone(self, name: str, seed: int) -> nn.Module:
        with seeded(seed, "weights"):
            if name == "small_vit":
                return timm.create_model("vit_tiny_patch16_224", num_classes=self.classes, **SMALL_VIT)
            if name == "small_mobilenet":  # A MobileNetV2 with one block per stage.
                network = timm.create_model(
                    "mobilenetv2_035", num_classes=self.classes, depth_multiplier=0.25
                )
                network.classifier.reset_parameters()  # timm's start is too wide for so few classes.
                return network
            size = {"img_size": self.side} if name.startswith("vit") else {}
            return timm.create_model(name, is_pretrained(name), num_classes=self.classes, **size)

    def fit(
        self,
        method: str,
        data: ArrayDataset,
        backbone: str = "convnet6",
        seed: int = SEED,
        epochs: int | None = None,
    ) -> tuple[Model, float]:
        """Train by one of ``METHODS``. Returns the model and the seconds that it took."""
        epochs = epochs or EPOCHS
        variant = backbone if self.crop else f"{backbone}-uncropped"
        key = f"{method}-{variant}-{digest(data.images, data.labels, self.flip, seed, epochs)}"
        path = self.cache / f"{key}.guard"

        def run() -> Row:
            model = METHODS[method](self.backbone(backbone, seed), seed=seed)
            start = time.perf_counter()
            model.fit(self.loader(data), epochs=epochs, verbose=0)
            seconds = time.perf_counter() - start
            model.save(path)
            return {"seconds": seconds}

        seconds = self.remember(key, run)["seconds"]
        return guard.load(path), seconds

    def measure(self, model: nn.Module, attack: Attack) -> Row:
        device = pick_device(None)
        model.to(device)
        result = guard.evaluate(lambda x: model(NORMALISE(x.to(device))), self.test, attack=attack)
        names = ("accuracy", "target_accuracy", "attack_success", "recovery")
        return {name: getattr(result, name) for name in names} | {"warnings": result.warnings}
