"""Scan 40 clean and 40 backdoored models that are new to the meta-classifier.

``--only`` names the tasks that get shadows.
"""

import argparse
from functools import cache

import guard
from recipes.benchmarks.harness.auditor import parse, row_of, truth_of
from recipes.benchmarks.harness.bench import record
from recipes.benchmarks.harness.population import NEW
from recipes.benchmarks.tables.zoo import ZOO


def add(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--models", type=int, default=40, help="of each kind")
    parser.add_argument(
        "--shadows", type=int, default=20, help="of each kind, for each task. 0 leaves them out"
    )


def main() -> None:
    options, auditor = parse(__doc__, add)
    fitted = cache(auditor.with_shadows)
    for suspect in auditor.population.members(NEW, options.models):
        stages, images = auditor.evidence(suspect), auditor.images(suspect)
        row = truth_of(suspect) | {
            "images": len(images),
            "alone": row_of(guard.Detect().decide(stages, images=images)),
        }
        if options.shadows and suspect.recipe.task in (options.only or [suspect.recipe.task]):
            detector = fitted(suspect.recipe.task, options.shadows)
            row["shadows"] = row_of(detector.decide(stages, images=images))
        record("new", suspect.name, row, ZOO)


if __name__ == "__main__":
    main()
