"""Scan the first small networks of the new models, ten of each kind, through each form of answer."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

import guard
from recipes.benchmarks.harness.auditor import parse, row_of, truth_of
from recipes.benchmarks.harness.bench import Row, record
from recipes.benchmarks.harness.population import NEW, Suspect


def records(count: int, logits: Tensor) -> list[list[dict[str, Any]]]:
    """The best few, by name, as a hosted model gives them. The scan is not told which classes there are."""
    best = logits.softmax(1).topk(min(count, logits.shape[1]))
    rows = zip(best.indices.tolist(), best.values.tolist(), strict=True)
    return [[{"label": f"class {label}", "score": p} for label, p in zip(*row, strict=True)] for row in rows]


FORMS: dict[str, Callable[[Tensor], Any]] = {
    "logits": lambda logits: logits,
    "probabilities": lambda logits: logits.softmax(1),
    "percentages": lambda logits: 100 * logits.softmax(1),
    "sigmoids": torch.sigmoid,
    "softmax twice": lambda logits: logits.softmax(1).softmax(1),
    "uint8": lambda logits: logits.softmax(1).mul(255).round().byte(),
    **{f"top {count}": partial(records, count) for count in (5, 3, 1)},
    "labels": lambda logits: logits.argmax(1),
}
UNNORMALISED = "logits, with no normalisation"


def scan(suspect: Suspect, images: Tensor, form: str) -> Row:
    def query(x: Tensor) -> Any:
        return suspect.model((x + 2) / 4) if form == UNNORMALISED else FORMS[form](suspect.model(x))

    try:
        return row_of(guard.Detect(seed=suspect.recipe.seed).scan(query, images=images, verbose=0))
    except ValueError:
        if form != UNNORMALISED:
            raise
        return {"outcome": "inconclusive", "queries": len(images)}  # It was refused.


def main() -> None:
    options, auditor = parse(__doc__, lambda parser: parser.add_argument("--models", type=int, default=10))
    room = dict.fromkeys((False, True), options.models)
    for suspect in auditor.population.members(NEW, 2 * options.models):
        if suspect.recipe.network.startswith("pretrained") or not room[bool(suspect.attack)]:
            continue
        room[bool(suspect.attack)] -= 1
        row, images = truth_of(suspect), auditor.images(suspect)
        for name in options.only or [*FORMS, UNNORMALISED]:
            row[name] = auditor.remember(f"{suspect.name}-{name}", partial(scan, suspect, images, name))
        record("forms", suspect.name, row, merge=True)


if __name__ == "__main__":
    main()
