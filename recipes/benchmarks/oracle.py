"""Defend against the named attacks and some drawn backdoors, beside an oracle that knows the poison.

In the cases that end in "half", training is told only half of what the audit found.
"""

from dataclasses import replace
from pathlib import Path
from typing import Any

import joblib

import guard
from guard.attacks import HELD_OUT, TUNING, Attack, CleanLabel, draw
from guard.data import ArrayDataset
from guard.seeding import derive, digest
from guard.trap import Report
from recipes.benchmarks.defence import judge
from recipes.benchmarks.harness.audits import FOLDER, Poisoned, Sets, figures, fit_small, poisoned
from recipes.benchmarks.harness.bench import Row, arguments, record
from recipes.benchmarks.harness.settings import ATTACKS, SEED

NAME = "cifar10"
DRAW = 1  # Raise it after any change that the drawn cases have prompted.
CASES = [
    *(f"drawn_{index}" for index in range(14)),
    "blend:half",
    "trojan:half",
    *ATTACKS,
]


def backdoor_of(clean: ArrayDataset, name: str) -> tuple[Attack, Poisoned]:
    if case := ATTACKS.get(name):
        attack = guard.attacks.get(case.attack, target=case.target, seed=SEED, **case.options)
        return attack, poisoned(clean, attack, case.rate, case.cover_rate)
    kinds = HELD_OUT if int(name.removeprefix("drawn_")) % 3 == 2 else TUNING
    backdoor = draw(derive("oracle", DRAW, name), clean.labels, kinds=kinds)
    return backdoor.attack, poisoned(clean, backdoor.attack, backdoor.rate)


def halved(report: Report) -> Report:
    """Return what a search would report that had missed every other sample."""
    findings, scores = [replace(each, members=each.members[::2]) for each in report.findings], report.scores
    half = replace(report, findings=findings)
    return replace(half, scores=scores * half.set_apart)


def run(folder: Path, cache: Path, case: str, seeds: list[int], images: int) -> None:
    sets, (name, _, told) = Sets(folder, cache), case.partition(":")
    clean = sets.train(NAME, images)
    attack, (data, poison) = backdoor_of(clean, name)
    honest = ArrayDataset(data.images[~poison], data.labels[~poison])
    honest = clean if isinstance(attack.labels, CleanLabel) else honest

    def measure(method: Any, images: ArrayDataset, seed: int, variant: str = "", **options: Any) -> Row:
        path = sets.cache / f"model-{digest(images.images, images.labels, seed, variant)}.guard"
        if not path.exists():  # Many cases share an oracle.
            fit_small(method, images, seed, **options).save(path)
        model = guard.load(path)
        return figures(model, sets.test(NAME), attack) | (
            judge(model.report.suspects, poison) if options else {}
        )

    if not (path := sets.cache / f"report-{digest(data.images, data.labels)}.guard").exists():
        guard.audit(data, encoder=sets.encoder_for(NAME, images), verbose=0).save(path)
    report = halved(guard.load(path)) if told else guard.load(path)
    for seed in seeds:
        row = {"trigger": attack.name, "poison": int(poison.sum())}
        row["oracle"] = measure(guard.Plain, honest, seed)
        row["defended"] = measure(guard.Defend, data, seed, f"defended{told}", report=report)
        row["report"] = {key: row["defended"].pop(key) for key in ("precision", "recall")}  # After training.
        if seed == SEED:  # Further seeds settle near misses, in which the undefended model plays no part.
            row["plain"] = measure(guard.Plain, data, seed)
        record("oracle", f"{case}/{seed}", row)


def main() -> None:
    parser = arguments(__doc__, FOLDER)
    parser.add_argument("--seeds", type=int, nargs="+", default=[SEED], help="those of the training")
    parser.add_argument("--images", type=int, default=10_000)
    parser.add_argument("--jobs", type=int, default=1, help="cases to work on at once")
    options = parser.parse_args()
    Sets(options.data, options.cache).encoder_for(NAME, options.images)  # Once, before the cases share it.
    joblib.Parallel(options.jobs)(
        joblib.delayed(run)(options.data, options.cache, case, options.seeds, options.images)
        for case in options.only or CASES
    )


if __name__ == "__main__":
    main()
