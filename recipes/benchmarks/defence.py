"""Train a plain, an oracle and a defended model for each case, and compare them.

Data named gtsrb or imagenette gets those data sets' own cases, and any other gets CIFAR-10's.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from guard.data import ArrayDataset, as_images
from guard.seeding import digest
from guard.training import Model
from recipes.benchmarks.baselines.art_filters import FILTERS, flag
from recipes.benchmarks.harness.bench import NORMALISE, Bench, Row, arguments, record
from recipes.benchmarks.harness.settings import ATTACKS, GTSRB, IMAGENETTE, RESNET, SEED, VARIANTS, VIT, Case


@dataclass(frozen=True)
class Trial:
    """One row of the table that ``table`` names."""

    case: Case
    backbone: str = "convnet6"
    method: str = "guided"
    crop: bool = True
    epochs: int | None = None
    table: str = "defence"


def crossed(table: str, attacks: tuple[str, ...], methods: tuple[str, ...]) -> dict[str, Trial]:
    return {f"{a}:{m}": Trial(ATTACKS[a], method=m, table=table) for a in attacks for m in methods}


CIFAR_TRIALS = {
    **{name: Trial(case) for name, case in (ATTACKS | VARIANTS).items()},
    # Under random crops, a ViT of about this size did not learn the backdoor in ten epochs.
    "badnets_vit": Trial(ATTACKS["badnets"], "small_vit", crop=False),
    "badnets_wrn": Trial(ATTACKS["badnets"], "wrn_16_1"),
    **crossed("comparison", ("badnets", "sig", "wanet"), ("guided", "abl", *FILTERS)),
}
OTHER_TRIALS = {
    "gtsrb": {name: Trial(case) for name, case in GTSRB.items()}
    | {"wanet_20_epochs": Trial(GTSRB["wanet"], epochs=20)},
    "imagenette": {
        "resnet18_corner": Trial(ATTACKS["badnets"], RESNET, epochs=5),
        "resnet18": Trial(IMAGENETTE[RESNET], RESNET, epochs=8),
        "vit_tiny": Trial(IMAGENETTE[VIT], VIT, epochs=5),
    },
}


def judge(suspects: list[int], poison: Tensor) -> Row:
    caught = int(poison[suspects].sum())
    return {"precision": caught / len(suspects) if suspects else None, "recall": caught / int(poison.sum())}


def run(bench: Bench, trial: Trial, seed: int) -> Row:
    attack, data, poison = bench.poison(trial.case, seed)

    def fit(method: str, images: ArrayDataset) -> Model:
        return bench.fit(method, images, trial.backbone, seed, trial.epochs)[0]

    models = {"oracle": fit("plain", bench.oracle_data(attack, data, poison))}
    report: Row = {"precision": None, "recall": None}
    if trial.method in FILTERS:

        def sift() -> Row:
            images = NORMALISE(as_images(data.images))
            return {
                "suspects": flag(
                    trial.method, fit("plain", data).backbone, images, data.labels, trial.case.rate
                )
            }

        found = bench.remember(f"{trial.method}-{digest(data.images, data.labels, seed)}", sift)
        kept = ~torch.isin(torch.arange(len(poison)), torch.tensor(found["suspects"]))
        model = fit("plain", ArrayDataset(data.images[kept], data.labels[kept]))
        report = judge(found["suspects"], poison)
    else:
        model = fit(trial.method, data)
        if found := getattr(model, "report", None):
            report = {"targets": found.targets, "doubtful": found.doubtful} | judge(found.suspects, poison)
    models["defended"] = model
    if seed == SEED:  # Further seeds settle near misses, in which the undefended model plays no part.
        models["plain"] = fit("plain", data)
    figures = {name: bench.measure(each, attack) for name, each in models.items()}
    return {"target": trial.case.target, "seed": seed, **figures, "report": report}


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[SEED])
    options = parser.parse_args()
    trials = OTHER_TRIALS.get(options.data.stem, CIFAR_TRIALS)
    for name in options.only or trials:
        trial = trials[name]
        bench = Bench(options.data, options.cache, crop=trial.crop)
        for seed in options.seeds:
            record(f"{trial.table}-{bench.name}", f"{name}/{seed}", run(bench, trial, seed))


if __name__ == "__main__":
    main()
