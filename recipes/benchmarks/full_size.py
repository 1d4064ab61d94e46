"""Train WRN-16-1 on CIFAR-10 with BadNets, plain and defended, with the paper's SGD."""

import time
from dataclasses import dataclass
from functools import partial

import torch

import guard
from guard.callbacks import BackupAndRestore, LearningRateScheduler
from guard.data import Preprocess, crop_flip
from recipes.benchmarks.bench import NORMALISE, Bench, Row, arguments, record
from recipes.benchmarks.defence import judge
from recipes.benchmarks.settings import SEED, Case

CASE = Case("badnets", 0)


@dataclass(frozen=True)
class Plan:
    table: str
    epochs: int
    batch_size: int
    cuts: tuple[int, ...]  # The epochs at which the rate falls tenfold.

    def rate(self, epoch: int) -> float:
        return 0.1 * 0.1 ** sum(epoch >= cut for cut in self.cuts)


SHORT = Plan("full_size", 30, 64, (15, 25))
PAPER = Plan("full_size-paper", 200, 128, (50, 100, 150))


def run(bench: Bench, name: str, plan: Plan) -> Row:
    attack, data, poison = bench.poison(CASE)
    kind = guard.Defend if name == "defended" else guard.Plain
    model = kind(
        bench.backbone("wrn_16_1", SEED), preprocess=Preprocess(NORMALISE.mean, NORMALISE.std), seed=SEED
    )
    sgd = partial(torch.optim.SGD, lr=0.1, momentum=0.9, weight_decay=1e-4)
    model.compile(sgd, precision="bfloat16")
    stem = bench.cache / f"{plan.table}-{name}"
    callbacks = [LearningRateScheduler(plan.rate), BackupAndRestore(str(stem))]
    start = time.perf_counter()
    model.fit(
        data,
        epochs=plan.epochs,
        batch_size=plan.batch_size,
        augment=crop_flip,
        callbacks=callbacks,
        verbose=2,
    )
    row = {"seconds": time.perf_counter() - start} | bench.measure(model.backbone, attack)
    model.save(stem.with_suffix(".guard"))
    return row | (judge(model.report.suspects, poison) if name == "defended" else {})


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--paper", action="store_true", help="the paper's whole schedule, for a GPU")
    options = parser.parse_args()
    bench, plan = Bench(options.data, options.cache), PAPER if options.paper else SHORT
    for name in options.only or ("plain", "defended"):
        record(plan.table, name, bench.remember(f"{plan.table}-{name}", partial(run, bench, name, plan)))


if __name__ == "__main__":
    main()
