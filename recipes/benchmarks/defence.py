"""Train a plain, an oracle and a defended model for each case, and compare them.

A file named gtsrb.npz gets the GTSRB cases, and no flips.
"""

from dataclasses import dataclass

from torch import Tensor

from guard.defend import Report
from recipes.benchmarks.bench import Bench, Row, arguments, record
from recipes.benchmarks.settings import ATTACKS, GTSRB, RATES, SEED, Case


@dataclass(frozen=True)
class Trial:
    case: Case
    backbone: str = "convnet6"
    objective: str = "guided"
    crop: bool = True


CIFAR_TRIALS = {name: Trial(case) for name, case in (ATTACKS | RATES).items()} | {
    # Under random crops so small a ViT does not learn the backdoor in ten epochs.
    "badnets_vit": Trial(ATTACKS["badnets"], "small_vit", crop=False),
    "badnets_wrn": Trial(ATTACKS["badnets"], "wrn_16_1"),
    "badnets_paper": Trial(ATTACKS["badnets"], objective="paper"),
    "blend_paper": Trial(ATTACKS["blend"], objective="paper"),
}
GTSRB_TRIALS = {name: Trial(case) for name, case in GTSRB.items()}


def judge_report(report: Report, poison: Tensor) -> Row:
    caught = int(poison[report.suspects].sum())
    return {
        "targets": report.targets,
        "doubtful": report.doubtful,
        "precision": caught / len(report.suspects) if report.suspects else None,
        "recall": caught / int(poison.sum()),
    }


def run(bench: Bench, trial: Trial, seed: int) -> Row:
    attack, data, poison = bench.poison(trial.case, seed)
    row: Row = {"target": trial.case.target, "seed": seed}
    for name, method, images in (
        ("plain", "plain", data),
        ("oracle", "plain", bench.oracle_data(attack, data, poison)),
        ("defended", trial.objective, data),
    ):
        model, _ = bench.fit(method, images, trial.backbone, seed)
        row[name] = bench.measure(model, attack)
    return row | {"report": judge_report(model.report, poison)}


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--seed", type=int, default=SEED)
    options = parser.parse_args()
    trials = GTSRB_TRIALS if options.data.stem == "gtsrb" else CIFAR_TRIALS
    for name in options.only or trials:
        bench = Bench(options.data, options.cache, crop=trials[name].crop)
        record(f"defence-{bench.name}", f"{name}/{options.seed}", run(bench, trials[name], options.seed))


if __name__ == "__main__":
    main()
