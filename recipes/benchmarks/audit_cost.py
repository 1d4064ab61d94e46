"""Time the audit of 160-pixel images, against an epoch of ResNet-18 on as many. Times are the CPU's."""

import time
from collections.abc import Callable
from functools import partial

import timm
from torch.nn import functional as F

import guard
from guard.attacks import BadNets
from guard.data import ArrayDataset
from recipes.benchmarks.harness.audits import FOLDER, Sets, poisoned, score
from recipes.benchmarks.harness.bench import Row, arguments, record

SIDE, TRAINED = 160, 512  # An epoch's time is scaled up from this many images.


def seconds(work: Callable[[], object]) -> tuple[float, object]:
    start, result = time.process_time(), work()
    return time.process_time() - start, result


def run(sets: Sets, count: int) -> Row:
    small = sets.train("cifar10", count)
    large = ArrayDataset(F.interpolate(small.images, SIDE, mode="bilinear"), small.labels)
    data, poison = poisoned(large, BadNets(target=3), 0.1)
    audit, report = seconds(lambda: guard.audit(data, device="cpu", verbose=0))
    model, some = guard.Plain(timm.create_model("resnet18", num_classes=10), device="cpu"), slice(TRAINED)
    epoch = seconds(lambda: model.fit((data.images[some], data.labels[some]), epochs=1, verbose=0))[0]
    return score(report, poison) | {"audit": audit, "epoch": epoch * count / len(data.labels[some])}


def main() -> None:
    options = arguments(__doc__, FOLDER).parse_args()
    sets = Sets(options.data, options.cache)
    for count in options.only or ["5000"]:
        record("audit_cost", count, sets.remember(f"cost/{count}", partial(run, sets, int(count))))


if __name__ == "__main__":
    main()
