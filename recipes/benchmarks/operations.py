"""Count the operations that one step of WRN-16-1 dispatches. On a GPU, nearly each is a kernel to launch."""

from collections.abc import Callable
from functools import partial
from typing import Any
from unittest.mock import patch

import timm
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import guard
from guard.data import crop_flip
from guard.defend.pressure import Pressure
from recipes.benchmarks.harness.bench import Bench, arguments, record
from recipes.benchmarks.harness.contenders import BATCH_SIZE, tight_loop
from recipes.benchmarks.harness.settings import ATTACKS, PREPROCESS

STEPS = 40


class Counter(TorchDispatchMode):
    """Counts every operation but ``detach``, which autograd calls on each tensor that it keeps."""

    count = 0

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.count += function is not torch.ops.aten.detach.default
        return function(*args, **kwargs or {})


def per_step(train: Callable[[int], Any]) -> float:
    """Return what a second epoch adds, per step. That leaves out the setting up, but not an epoch's own."""
    counts = []
    for epochs in (1, 2):
        with Counter() as counter:
            train(epochs)
        counts.append(counter.count)
    return (counts[1] - counts[0]) / STEPS


def main() -> None:
    options = arguments(__doc__).parse_args()
    _, poisoned, _ = Bench(options.data, options.cache).poison(ATTACKS["badnets"])
    data = poisoned.images[: STEPS * BATCH_SIZE], poisoned.labels[: STEPS * BATCH_SIZE]
    report, network = guard.audit(data, device="cpu"), partial(timm.create_model, "wrn_16_1")
    assert report.poisoned

    def fit(kind: Any, epochs: int, **given: Any) -> None:
        model = kind(network(), preprocess=PREPROCESS, device="cpu")
        model.fit(data, epochs=epochs, batch_size=BATCH_SIZE, augment=crop_flip, verbose=0, **given)

    job, defend = {"rate": 5e-3, "precision": "float32"}, partial(fit, guard.Defend, report=report)
    counts = {
        "loop": per_step(lambda epochs: tight_loop(network(), *data, job | {"epochs": epochs}, "cpu")),
        "plain": per_step(partial(fit, guard.Plain)),
        "defend": per_step(defend),
    }
    with patch.object(Pressure, "review", return_value=[1.0] * len(report.targets)):
        counts["defend_under_pressure"] = per_step(defend)
    record("operations", "wrn_16_1", counts)


if __name__ == "__main__":
    main()
