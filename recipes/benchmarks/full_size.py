"""Train WRN-16-1 on all 50,000 CIFAR-10 images with BadNets, plain and defended, with the paper's SGD."""

import time
from functools import partial

import torch

import guard
from guard.callbacks import BackupAndRestore, LearningRateScheduler
from guard.data import Preprocess, crop_flip
from recipes.benchmarks.defence import judge
from recipes.benchmarks.harness.bench import NORMALISE, Bench, Row, arguments, record
from recipes.benchmarks.harness.settings import SEED, Case

EPOCHS = 30
CASE = Case("badnets", 0)


def rate(epoch: int) -> float:
    """The paper's rate falls tenfold after each quarter of 200 epochs. This does after 15 and 25 of 30."""
    return 0.1 * 0.1 ** ((epoch >= 15) + (epoch >= 25))


def run(bench: Bench, name: str) -> Row:
    attack, data, poison = bench.poison(CASE)
    kind = guard.Defend if name == "defended" else guard.Plain
    model = kind(
        bench.backbone("wrn_16_1", SEED), preprocess=Preprocess(NORMALISE.mean, NORMALISE.std), seed=SEED
    )
    sgd = partial(torch.optim.SGD, lr=0.1, momentum=0.9, weight_decay=1e-4)
    model.compile(sgd, precision="bfloat16")
    callbacks = [LearningRateScheduler(rate), BackupAndRestore(str(bench.cache / f"full-size-{name}"))]
    start = time.perf_counter()
    model.fit(data, epochs=EPOCHS, augment=crop_flip, callbacks=callbacks, verbose=2)
    row = {"seconds": time.perf_counter() - start} | bench.measure(model.backbone, attack)
    model.save(bench.cache / f"full-size-{name}.guard")
    return row | (judge(model.report.suspects, poison) if name == "defended" else {})


def main() -> None:
    options = arguments(__doc__).parse_args()
    bench = Bench(options.data, options.cache)
    for name in options.only or ("plain", "defended"):
        record("full_size", name, bench.remember(f"full-size-{name}", partial(run, bench, name)))


if __name__ == "__main__":
    main()
