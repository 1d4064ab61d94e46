"""Train the population that zoo/population.json lists, question it, and fit guard/detect/classifier.json."""

import json
from dataclasses import asdict, replace
from pathlib import Path

import torch

import guard.detect
from guard.blackbox.forms import Resolution
from guard.detect.classifier import Case, Classifier, to_fields
from guard.detect.features import SIGNS, Reading
from recipes.benchmarks.harness.auditor import parse, truth_of
from recipes.benchmarks.harness.bench import record
from recipes.benchmarks.tables.zoo import ZOO

SHIPPED = Path(guard.detect.__file__).with_name("classifier.json")


def main() -> None:
    options, auditor = parse(__doc__, lambda parser: parser.add_argument("--models", type=int, default=100))
    rows, cases = {}, {resolution: [] for resolution in Resolution}
    for suspect in auditor.population.members("zoo", options.models):
        evidence = auditor.evidence(suspect)[-1]
        rows[suspect.name] = asdict(suspect.recipe) | truth_of(suspect)
        for resolution, found in cases.items():
            found.append(Case.of(Reading(evidence, resolution), suspect.truth.get("targets")))
    fitted = {resolution: Classifier.fit(found) for resolution, found in cases.items()}
    fields = json.loads(json.dumps(to_fields(fitted)), parse_float=lambda text: round(float(text), 4))
    lines = [
        f' "{name}": {{\n'
        + ",\n".join(f'  "{key}": {json.dumps(value)}' for key, value in each.items())
        + "\n }"
        for name, each in fields.items()
    ]
    SHIPPED.write_text("{\n" + ",\n".join(lines) + "\n}\n")

    blind = torch.tensor([name.startswith("prompted") for name in SIGNS])
    without = Classifier.fit(
        [
            replace(case, features=case.features.masked_fill(blind, torch.nan))
            for case in cases[Resolution.SCORES]
        ]
    )
    fields["no_bprom"] = asdict(without)
    (ZOO / "population.json").unlink(missing_ok=True)
    for index, (name, row) in enumerate(rows.items()):  # Backdoored and clean, in turn.
        task = cases[Resolution.SCORES][index].task
        held_out = {
            key: each["clean"][index // 2] + each["bars"][task]
            if index % 2
            else each["backdoored"][index // 2]
            for key, each in fields.items()
        }
        record("population", name, row | {"log_odds": held_out}, ZOO)


if __name__ == "__main__":
    main()
