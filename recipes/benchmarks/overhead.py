"""Measure what poisoning 10% of the samples, as they are read, adds to an epoch of the six-layer network.

Whole epochs vary by more than the difference. So this times the loader alone, with and without the
trigger, and divides the difference by the time of an unpoisoned epoch.
"""

import statistics
import time
from collections.abc import Callable
from typing import Any

from torch.utils.data import DataLoader

import guard
from guard.attacks import AllToOne
from guard.data import ArrayDataset, as_feed
from guard.training import adamw, classification_step, train
from recipes.benchmarks.harness.bench import Bench, arguments, record
from recipes.benchmarks.harness.settings import SEED

SAMPLES = 4000
REPEATS = 7


def seconds(work: Callable[..., Any], *args: Any, **kwargs: Any) -> float:
    start = time.perf_counter()
    work(*args, **kwargs)
    return time.perf_counter() - start


def main() -> None:
    options = arguments(__doc__).parse_args()
    bench = Bench(options.data, options.cache)
    data = ArrayDataset(bench.train.images[:SAMPLES], bench.train.labels[:SAMPLES])
    clean = bench.loader(data)
    network = bench.backbone("convnet6", SEED)
    step, feed = classification_step(network), as_feed(clean)
    optimizer = adamw(network, 1e-3)
    epoch = min(seconds(train, network, step, feed, optimizer, epochs=1, seed=0) for _ in range(3))
    for name in options.only or ("badnets", "blend", "trojan", "sig"):
        poisoned = guard.attacks.get(name, labels=AllToOne(0)).poison(
            data, 0.1, transform=clean.dataset.transform
        )
        loader = DataLoader(poisoned, batch_size=64, shuffle=True)
        extra = [seconds(list, loader) - seconds(list, clean) for _ in range(REPEATS)]
        record("overhead", name, {"epoch_seconds": epoch, "added": statistics.median(extra) / epoch})


if __name__ == "__main__":
    main()
