"""Run Defend's trap on data with no poison in it, and record whether it raises an alarm.

Training stops after one batch: with nothing confirmed, the rest is plain training.
"""

from functools import partial

import torch

import guard
from guard.data import ArrayDataset
from guard.seeding import digest, generator
from recipes.benchmarks.harness.bench import Bench, Row, arguments, record


class StopAtOnce(guard.callbacks.Callback):
    def on_train_batch_end(self, batch: int, logs: object = None) -> None:
        self.model.stop_training = True


def spoil(bench: Bench, flaw: str, seed: int) -> ArrayDataset:
    """Return the training data with an innocent flaw: 10% random labels, or a 100:1 imbalance."""
    images, labels, random = bench.train.images, bench.train.labels, generator(seed, flaw)
    draws = torch.rand(len(labels), generator=random)
    if flaw == "label_noise":
        labels = torch.where(
            draws < 0.1, torch.randint(bench.classes, labels.shape, generator=random), labels
        )
    elif flaw == "imbalance":
        shares = torch.logspace(0, -2, bench.classes)[torch.randperm(bench.classes, generator=random)]
        images, labels = images[draws < shares[labels]], labels[draws < shares[labels]]
    return ArrayDataset(images, labels)


def run(bench: Bench, data: ArrayDataset, seed: int) -> Row:
    model = guard.Defend(bench.backbone("convnet6", seed), seed=seed)
    report = model.fit(bench.loader(data), epochs=1, callbacks=[StopAtOnce()], verbose=0).report
    return {
        "poisoned": report.poisoned,
        "inconclusive": report.inconclusive,
        "suspects": len(report.suspects),
    }


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3, 4, 5])
    options = parser.parse_args()
    bench = Bench(options.data, options.cache)
    for flaw in options.only or ("unchanged", "label_noise", "imbalance"):
        for seed in options.seeds:
            data = spoil(bench, flaw, seed)
            row = bench.remember(
                f"trap-{digest(data.images, data.labels, seed)}", partial(run, bench, data, seed)
            )
            record("no_harm", f"{bench.name}/{flaw}/{seed}", row)


if __name__ == "__main__":
    main()
