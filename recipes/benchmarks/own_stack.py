"""Defend against BadNets in two stacks that users bring: MixUp, and a transformers ResNet.

The oracle and the plain model train in the same way. The search sees neither the backbone nor the
augmentation, so each seed has one audit, which both cases use.
"""

from dataclasses import replace
from functools import partial
from typing import Any

from torch import nn
from torchvision.transforms import v2

import guard
from guard.data import ArrayDataset, crop_flip
from guard.seeding import digest, seeded
from recipes.benchmarks.defence import judge
from recipes.benchmarks.harness.bench import Bench, Row, arguments, record
from recipes.benchmarks.harness.settings import ATTACKS, INSET, PRECISION, PREPROCESS, SEED

CASES = ("mixup", "transformers_resnet")
IMAGES = 10_000
EPOCHS = 8
BADNETS = replace(
    ATTACKS["badnets"], options=INSET
)  # So short a run does not learn a patch that crops cut off.
MIXUP_ALPHA = 1.0
RESNET = {"embedding_size": 32, "hidden_sizes": [32, 64], "depths": [1, 1], "layer_type": "basic"}


def stack(bench: Bench, case: str, seed: int) -> tuple[nn.Module, Any]:
    """Return a fresh backbone, and the augmentation of its batches."""
    if case == "mixup":
        mix = v2.MixUp(alpha=MIXUP_ALPHA, num_classes=bench.classes)
        return bench.backbone("convnet6", seed), lambda x, y: mix(crop_flip(x), y)
    from transformers import ResNetConfig, ResNetForImageClassification

    with seeded(seed, "weights"):
        return ResNetForImageClassification(ResNetConfig(num_labels=bench.classes, **RESNET)), crop_flip


def run(bench: Bench, case: str, seed: int) -> Row:
    attack, data, poison = bench.poison(BADNETS, seed)
    data, poison = ArrayDataset(data.images[:IMAGES], data.labels[:IMAGES]), poison[:IMAGES]
    key = digest(data.images, data.labels, seed)
    if not (path := bench.cache / f"audit-{key}.guard").exists():
        guard.audit(data, seed=seed, verbose=0).save(path)
    report = guard.load(path)

    def measure(kind: Any, images: ArrayDataset, **options: Any) -> Row:
        backbone, augment = stack(bench, case, seed)
        model = kind(backbone, preprocess=PREPROCESS, seed=seed).compile(precision=PRECISION)
        model.fit(images, epochs=EPOCHS, augment=augment, verbose=0, **options)
        result = model.evaluate(bench.test, attack=attack)
        return {
            name: getattr(result, name)
            for name in ("accuracy", "target_accuracy", "attack_success", "recovery")
        }

    runs = {
        "oracle": partial(measure, guard.Plain, bench.oracle_data(attack, data, poison)),
        "defended": partial(measure, guard.Defend, data, report=report),
        "plain": partial(measure, guard.Plain, data),
    }
    if seed != SEED:  # Further seeds settle near misses, in which the undefended model plays no part.
        del runs["plain"]
    figures = {name: bench.remember(f"{case}-{name}-{key}-{EPOCHS}", each) for name, each in runs.items()}
    return {"seed": seed, **figures, "report": judge(report.suspects, poison)}


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[SEED])
    options = parser.parse_args()
    bench = Bench(options.data, options.cache)
    for seed in options.seeds:
        for case in options.only or CASES:
            record(f"defence-stacks-{bench.name}", f"{case}/{seed}", run(bench, case, seed))


if __name__ == "__main__":
    main()
