"""Question a population's suspects, and keep the evidence, so that a new meta-classifier costs no query."""

import argparse
import json
from collections.abc import Callable
from dataclasses import asdict
from random import Random
from typing import Any

import torch
from torch import Tensor

import guard
from guard.blackbox.forms import Resolution
from guard.detect import Evidence, Verdict, plan
from guard.detect.classifier import shipped
from guard.detect.evidence import Finding
from guard.seeding import digest, generator
from guard.storage import write_atomically
from recipes.benchmarks.harness.bench import Row, arguments
from recipes.benchmarks.harness.population import Population, Suspect

IMAGE_COUNTS = (50, 100, 128, 128)
SHADOW_IMAGES = 1000


def parse(
    description: str | None, add: Callable[[argparse.ArgumentParser], Any] = id
) -> tuple[Any, "Auditor"]:
    """Read a command line whose ``--data`` is a folder of each task's .npz file."""
    add(parser := arguments(description))
    options = parser.parse_args()
    return options, Auditor(Population(options.data, options.cache))


class Auditor:
    def __init__(self, population: Population) -> None:
        self.population, self.cache = population, population.cache

    def images(self, suspect: Suspect) -> Tensor:
        """Return some of the task's test images, with no labels. Their number differs by suspect."""
        seed, images = suspect.recipe.seed, self.population.images(suspect.recipe.task, "test")[0]
        return images[
            torch.randperm(len(images), generator=generator(seed))[: Random(seed).choice(IMAGE_COUNTS)]
        ]

    def evidence(self, suspect: Suspect) -> list[Evidence]:
        """Return what a whole scan shows after each stage."""
        path = self.cache / f"{suspect.name}-{digest(plan.STAGES)}.evidence"
        if not path.exists():
            stages = guard.Detect(seed=suspect.recipe.seed).examine(
                suspect.model, images=self.images(suspect)
            )
            torch.save([asdict(each) | {"resolution": int(each.resolution)} for each in stages], path)
        return [
            Evidence(
                **each
                | {
                    "findings": tuple(Finding(**one) for one in each["findings"]),
                    "resolution": Resolution(each["resolution"]),
                }
            )
            for each in torch.load(path)
        ]

    def remember(self, name: str, measure: Callable[[], Row], any_classifier: bool = False) -> Row:
        """Return ``measure()``, from the cache if it has been run with this plan and meta-classifier."""
        path = self.cache / f"{name}-{digest(plan.STAGES, any_classifier or shipped())}.verdict"
        if not path.exists():
            write_atomically(path, json.dumps(measure()).encode())
        return json.loads(path.read_text())

    def with_shadows(self, task: str, shadows: int) -> guard.Detect:
        """Return a detector that is fitted on the task's first test images."""
        clean = tuple(part[:SHADOW_IMAGES] for part in self.population.images(task, "test"))
        return guard.Detect(shadows=shadows).fit(clean, cache=self.cache / "shadows", jobs=1, verbose=0)


def row_of(verdict: Verdict) -> Row:
    names = "outcome", "score", "p_value", "target", "queries"
    return {name: getattr(verdict, name) for name in names} | {
        "family": verdict.trigger and verdict.trigger.family
    }


def truth_of(suspect: Suspect) -> Row:
    names = "task", "network", "kinds", "rule", "targets", "accuracy", "target_accuracy", "attack_success"
    return {name: suspect.truth[name] for name in names if suspect.truth.get(name) is not None}
