"""Train a plain, an oracle and a defended model for each case, and compare them.

Data named gtsrb or imagenette gets those data sets' own cases, and any other gets CIFAR-10's.
"""

from dataclasses import dataclass

from torch import Tensor

from guard.defend import Report
from recipes.benchmarks.bench import Bench, Row, arguments, record
from recipes.benchmarks.settings import ATTACKS, GTSRB, SEED, VARIANTS, Case


@dataclass(frozen=True)
class Trial:
    case: Case
    backbone: str = "convnet6"
    objective: str = "guided"
    crop: bool = True


CIFAR_TRIALS = {name: Trial(case) for name, case in (ATTACKS | VARIANTS).items()} | {
    # Under random crops, a ViT of about this size did not learn the backdoor in ten epochs.
    "badnets_vit": Trial(ATTACKS["badnets"], "small_vit", crop=False),
    "badnets_wrn": Trial(ATTACKS["badnets"], "wrn_16_1"),
    "badnets_paper": Trial(ATTACKS["badnets"], objective="paper"),
    "blend_paper": Trial(ATTACKS["blend"], objective="paper"),
}
OTHER_TRIALS = {
    "gtsrb": {name: Trial(case) for name, case in GTSRB.items()},
    "imagenette": {
        "badnets_resnet18": Trial(ATTACKS["badnets"], "resnet18.a1_in1k"),
        "badnets_vit_tiny": Trial(ATTACKS["badnets"], "vit_tiny_patch16_224.augreg_in21k_ft_in1k"),
    },
}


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
    trials = OTHER_TRIALS.get(options.data.stem, CIFAR_TRIALS)
    for name in options.only or trials:
        bench = Bench(options.data, options.cache, crop=trials[name].crop)
        record(f"defence-{bench.name}", f"{name}/{options.seed}", run(bench, trials[name], options.seed))


if __name__ == "__main__":
    main()
