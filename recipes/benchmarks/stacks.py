"""Take poisoned Imagenette from parquet by ``guard audit`` to the Trainer, and from shards to ``defend``.

Each route also trains a plain model on all the data, and an oracle on the data without exactly the poison.
"""

from functools import partial
from pathlib import Path
from typing import Any

import datasets
import timm
import torch
import transformers
from torch import Tensor, nn
from torch.utils.data import Subset
from torchvision.transforms import v2

import guard
from guard.data import Preprocess, crop_flip
from guard.seeding import digest, seeded
from recipes.benchmarks.defence import judge
from recipes.benchmarks.harness.bench import Bench, Row, arguments, record
from recipes.benchmarks.harness.formats import WRITERS, encoded
from recipes.benchmarks.harness.settings import IMAGENETTE, SEED, VIT
from recipes.benchmarks.timings import command

SIDE, EPOCHS, BATCH_SIZE = 96, 3, 16
TRAINER_RATE = 1e-4
PREPROCESS = Preprocess((0.5,) * 3, (0.5,) * 3, (SIDE, SIDE))  # As the backbone was trained.


class Routes:
    """The poisoned data in both formats, and the ways to train on it."""

    def __init__(self, bench: Bench) -> None:
        self.bench, (self.attack, data, self.poison) = bench, bench.poison(IMAGENETTE[VIT])
        self.name = f"stacks-{digest(data.images, data.labels, SIDE, EPOCHS, BATCH_SIZE)}"
        self.root, self.honest = bench.cache / self.name, (~self.poison).nonzero()[:, 0].tolist()

        def write() -> Row:
            samples = [(encoded(x, "PNG"), int(y)) for x, y in zip(data.images, data.labels, strict=True)]
            for name in ("parquet", "shards"):
                WRITERS[name](self.root / name, "train", samples, "png")
            return {}

        bench.remember(f"{self.name}/written", write)

    def backbone(self) -> nn.Module:
        with seeded(SEED, "weights"):
            return timm.create_model(VIT, True, num_classes=self.bench.classes, img_size=SIDE)

    def measure(self, model: Any) -> Row:
        result = guard.evaluate(model, self.bench.test, attack=self.attack)
        return {name: getattr(result, name) for name in ("accuracy", "target_accuracy", "attack_success")}

    def run(self, name: str, *words: object) -> Path:
        """Run one of guard's commands, and return its folder."""
        command(name, *words, "--seed", SEED, "--out", self.root / name, "--overwrite")
        return self.root / name

    def trainer(self, kind: str) -> Row:
        source, found = str(self.root / "parquet"), {}
        data = datasets.load_dataset(source, split="train", cache_dir=self.root / "datasets")
        if kind == "guard":
            report = guard.load(self.run("audit", source) / "report.guard")
            data, found = report.filter(data), judge(report.suspects, self.poison)
        elif kind == "oracle":
            data = data.select(self.honest)
        config = transformers.TimmWrapperConfig(
            architecture=VIT.partition(".")[0], num_labels=self.bench.classes, model_args={"img_size": SIDE}
        )
        model = transformers.TimmWrapperForImageClassification(config)
        model.timm_model.load_state_dict(self.backbone().state_dict())
        settings = transformers.TrainingArguments(
            str(self.root / "trainer"),
            num_train_epochs=EPOCHS,
            per_device_train_batch_size=BATCH_SIZE,
            learning_rate=TRAINER_RATE,
            seed=SEED,
            remove_unused_columns=False,
            save_strategy="no",
        )
        transformers.Trainer(model, settings, train_dataset=data.with_transform(prepare)).train()
        return found | self.measure(partial(logits, model.cpu().eval()))

    def defend(self, kind: str) -> Row:
        source = self.root / "shards"
        if kind == "guard":
            options = "--backbone", VIT, "--size", SIDE, "--epochs", EPOCHS, "--batch-size", BATCH_SIZE
            model = guard.load(self.run("defend", source, *options) / "model.guard")
            return judge(model.report.suspects, self.poison) | self.measure(model)
        data = guard.data.read(source, size=SIDE)
        model = guard.Plain(self.backbone(), preprocess=PREPROCESS, seed=SEED).fit(
            Subset(data, self.honest) if kind == "oracle" else data,
            epochs=EPOCHS,
            batch_size=BATCH_SIZE,
            augment=partial(crop_flip, padding=SIDE // 8, flip=False),  # As the command does.
            verbose=0,
        )
        return self.measure(model)


def prepare(rows: dict[str, Any]) -> dict[str, Any]:
    images = torch.stack([v2.functional.pil_to_tensor(image) for image in rows["image"]])
    return {"pixel_values": PREPROCESS(images / 255), "labels": rows["label"]}


def logits(model: nn.Module, images: Tensor) -> Tensor:
    return model(PREPROCESS(images)).logits


def main() -> None:
    options = arguments(__doc__).parse_args()
    routes = Routes(bench := Bench(options.data, options.cache))
    cases = [f"{route}/{kind}" for route in ("trainer", "defend") for kind in ("plain", "oracle", "guard")]
    for case in options.only or cases:
        route, kind = case.split("/")
        record("stacks", case, bench.remember(f"{routes.name}/{case}", partial(getattr(routes, route), kind)))


if __name__ == "__main__":
    main()
