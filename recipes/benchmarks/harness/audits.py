"""What the audit's benchmarks share: small real sets, their flaws and backdoors, and a cached encoder."""

import zlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

import guard
from guard.attacks import Attack, BadNets
from guard.cli.demo import digits
from guard.data import ArrayDataset, Preprocess, crop_flip, read_npz
from guard.defaults import DEFAULT_ENCODER
from guard.models import convnet6
from guard.models.encoder import Encoder, load_encoder
from guard.seeding import generator, seeded
from guard.training import Model, pick_device
from guard.trap import Report
from recipes.benchmarks.harness.bench import Row, remember
from recipes.benchmarks.harness.settings import EPOCHS, PRECISION, SEED

# How many training images of each set a case holds. Fitting takes a file's first, and results its last.
SIZES = {"cifar10": 3000, "gtsrb": 3000, "imagenette": 800, "xray": 1200, "mri": 1200}
UNSEEN_SIZES = {"stl10": 1500, "ultrasound": 680}  # No constant was fitted on these sets.
FLAWS = ("unchanged", "label_noise", "pair_noise", "imbalance")
SIMILAR = {"cifar10": (3, 5), "gtsrb": (1, 2), "stl10": (3, 5), "mri": (0, 1), "digits": (3, 8)}
FOLDER = "a folder with an .npz file for each set"  # What --data is.


class Poisoned(NamedTuple):
    """A data set as a victim would receive it, and a mask of its poison."""

    data: ArrayDataset
    poison: Tensor


class Remembering(Encoder):
    """The default encoder, which works out each image once. Its answers are the same, in half precision."""

    def __init__(self) -> None:
        self.known: dict[int, dict[str, Tensor]] = {}

    @staticmethod
    @cache
    def real() -> Encoder:
        return load_encoder(DEFAULT_ENCODER)

    def __call__(self, pixels: Tensor) -> dict[str, Tensor]:
        keys = self.keys(pixels.mul(255).round().byte())
        if new := [index for index, key in enumerate(keys) if key not in self.known]:
            self.learn([keys[index] for index in new], self.real()(pixels[new]))
        rows = [self.known[key] for key in keys]
        return {name: torch.stack([row[name] for row in rows]).to(pixels) for name in rows[0]}

    def keys(self, images: Tensor) -> list[int]:
        """Return a number for each 8-bit image."""
        contents = [image.tobytes() for image in images.cpu().contiguous().numpy()]
        return [zlib.crc32(each) << 31 ^ zlib.adler32(each) for each in contents]

    def learn(self, keys: list[int], features: dict[str, Tensor]) -> None:
        halves = {name: each.half().cpu() for name, each in features.items()}
        self.known |= {key: {name: each[i] for name, each in halves.items()} for i, key in enumerate(keys)}


@dataclass
class Sets:
    """The data sets in a folder. ``fitting`` picks the images that constants are fitted on."""

    folder: Path
    cache: Path
    fitting: bool = False

    def __post_init__(self) -> None:
        self.encoder, self.loaded = Remembering(), {}
        self.cache.mkdir(parents=True, exist_ok=True)

    def train(self, name: str, size: int | None = None) -> ArrayDataset:
        if (name, size) not in self.loaded:
            if name == "digits":
                images, labels = digits(seed=0)[0]
                whole = ArrayDataset(images.mul(255).round().byte(), labels)
            else:
                whole = read_npz(self.folder / f"{name}.npz", "train")
            count = size or (SIZES | UNSEEN_SIZES).get(name, len(whole))
            part = slice(count) if self.fitting else slice(-count, None)
            self.loaded[name, size] = ArrayDataset(whole.images[part].contiguous(), whole.labels[part])
        return self.loaded[name, size]

    def test(self, name: str) -> ArrayDataset:
        return read_npz(self.folder / f"{name}.npz", "test")

    def encoder_for(self, name: str, size: int | None = None) -> Encoder:
        """Return the encoder, with what it says of a set's unaltered images at hand."""
        images = self.train(name, size).images
        path = self.cache / f"encoded-{name}-{len(images)}-{'first' if self.fitting else 'last'}.safetensors"
        if not path.exists():
            parts = [self.encoder(batch.to(pick_device(None)) / 255) for batch in images.split(64)]
            save_file({key: torch.cat([part[key] for part in parts]).half() for key in parts[0]}, path)
        if path not in self.loaded:
            self.loaded[path] = self.encoder.learn(self.encoder.keys(images), load_file(path))
        return self.encoder

    def remember(self, key: str, measure: Callable[[], Row]) -> Row:
        """Return ``measure()``, from the cache if it has been run before."""
        return remember(self.cache, key.replace("/", "-"), measure)

    def flawed(self, name: str, flaw: str, seed: int, size: int | None = None) -> Poisoned:
        """Return nine tenths of a set, with no poison and perhaps with an innocent flaw."""
        data, random = self.train(name, size), generator(seed, flaw)
        labels, classes = data.labels, int(data.labels.max()) + 1
        chances, lots = torch.rand(2, len(labels), generator=random)
        kept = lots < 0.9
        if flaw == "label_noise":
            labels = labels.where(chances >= 0.1, torch.randint(classes, labels.shape, generator=random))
        elif flaw == "pair_noise":
            pair = torch.tensor(SIMILAR.get(name, (0, 1)))
            labels = torch.where(torch.isin(labels, pair) & (chances < 0.2), pair.sum() - labels, labels)
        elif flaw == "imbalance":
            kept = chances < torch.logspace(0, -2, classes)[torch.randperm(classes, generator=random)][labels]
        elif flaw == "merged" and classes > 2:  # Each class has two honest kinds, one of them rarer.
            order = torch.randperm(classes, generator=random)[labels]
            labels, kept = order // 2, kept & ((order % 2 == 0) | (chances < 0.5))
        elif flaw == "two_classes":
            pair = labels.bincount().square().float().multinomial(2, generator=random)
            labels, kept = (labels == pair[0]).long(), kept & torch.isin(labels, pair)
        elif flaw == "watermark":  # On images of every class.
            data = poisoned(data, BadNets(pattern="random", seed=seed), 0, cover_rate=0.08).data
        return Poisoned(
            ArrayDataset(data.images[kept], labels[kept]), torch.zeros(int(kept.sum()), dtype=torch.bool)
        )


def poisoned(data: ArrayDataset, attack: Attack, rate: float, cover_rate: float | None = None) -> Poisoned:
    result, images = attack.poison(data, rate, cover_rate=cover_rate), data.images.clone()
    for index in result.indices + result.cover_indices:
        images[index] = result[index][0].mul(255).round().byte()
    mask = torch.zeros(len(images), dtype=torch.bool)
    mask[result.indices] = True
    return Poisoned(ArrayDataset(images, result.labels), mask)


def score(report: Report, poison: Tensor) -> Row:
    """Compare a report with the truth. ``left_in`` is the poison that would be trained on."""
    return {
        "outcome": report.outcome,
        "samples": len(poison),
        "poison": int(poison.sum()),
        "named": len(report.suspects),
        "caught": int(poison[report.suspects].sum()),
        "kept": len(report.keep),
        "left_in": int(poison[report.keep].sum()),
        "kinds": sorted({finding.kind for finding in report.findings}),
    }


def chosen(names: list[str], only: list[str] | None) -> list[str]:
    return [name for name in names if not only or name.startswith(tuple(only))]


def fit_small(method: type[Model], data: ArrayDataset, seed: int = SEED, **options: Any) -> Model:
    """Train ``convnet6`` in bfloat16, with crops. Larger images are halved by the model itself."""
    channels, side = data.images.shape[1:3]
    with seeded(seed, "weights"):
        backbone = convnet6(in_chans=channels, num_classes=int(data.labels.max()) + 1)
    preprocess = Preprocess([0.5], [0.25], None if side <= 48 else [side // 2] * 2)
    augment = partial(crop_flip, padding=side // 16, flip=False)
    model = method(backbone, preprocess=preprocess, seed=seed).compile(precision=PRECISION)
    return model.fit(data, epochs=EPOCHS, augment=augment, verbose=0, **options)


def figures(model: Model, test: ArrayDataset, attack: Attack) -> Row:
    result = guard.evaluate(model, test, attack=attack)
    return {
        name: getattr(result, name) for name in ("accuracy", "target_accuracy", "attack_success", "recovery")
    }


def plain_success(data: ArrayDataset, test: ArrayDataset, attack: Attack) -> Row:
    return figures(fit_small(guard.Plain, data), test, attack)
