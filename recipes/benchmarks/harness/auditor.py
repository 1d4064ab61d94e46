"""A detector for the benchmarks, whose shadows and answers are cached."""

from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from torch import Tensor

import guard
from guard.blackbox import BlackBox
from guard.blackbox.journal import Journal
from guard.data import ArrayDataset, read_npz
from guard.detect import Meta
from guard.detect.detect import BUDGET
from guard.detect.forest import Forest
from guard.detect.study import Studies
from guard.seeding import derive
from recipes.benchmarks.harness.bench import Bench, Row

CLEAN_IMAGES = 1000
FEWER_SHADOWS = (5, 10)


class Auditor:
    """A detector, with what its shadows showed."""

    def __init__(
        self,
        bench: Bench,
        images: int,
        external: Path | None,
        shadows: int = 20,
        source: ArrayDataset | None = None,
    ) -> None:
        source = source or bench.test
        self.clean, self.cache = (source.images[:images], source.labels[:images]), bench.cache
        self.external, self.shadows = external and read_npz(external), shadows

    @cached_property
    def detector(self) -> guard.Detect:
        return guard.Detect(shadows=self.shadows).fit(self.clean, self.external, cache=self.cache / "shadows")

    @cached_property
    def studies(self) -> Studies:
        school, _ = self.detector._prepare(self.clean, self.external, None, self.cache / "shadows")
        return school.study_all(2 * self.detector.shadows, 1, lambda: None)

    @cached_property
    def smaller(self) -> dict[int, Meta]:
        def first(count: int) -> Studies:
            return Studies(**{name: value[:count] for name, value in vars(self.studies).items()})

        return {count: Meta.fit(self.detector.meta.probe, first(2 * count), 0) for count in FEWER_SHADOWS}

    @cached_property
    def bprom_threshold(self) -> float:
        _, scores = Forest.fit(self.studies.confidences, self.studies.backdoored, derive(0, "bprom"))
        return replace(self.detector.meta.judges[0], scores=scores).threshold(0.05)

    def scan(self, query_fn: Callable[[Tensor], Tensor], answers: Path, budget: int = BUDGET) -> Row:
        verdict = self.detector.scan(query_fn, budget=budget, answers=answers, verbose=0)
        return {
            "score": verdict.score,
            "flagged": verdict.backdoored,
            "inconclusive": verdict.inconclusive,
            "p_value": verdict.p_value,
            "target": verdict.target,
            "reach": verdict.reach,
        }

    def dissect(self, answers: Path) -> Row:
        """Judge saved answers by BProm's features alone, after each stage, and with fewer shadows."""
        meta = self.detector.meta
        with closing(Journal(answers)) as journal:
            box = BlackBox(None, meta.probe.classes, journal=journal)
            stages = list(meta.probe.examine(box, box(meta.probe.images), self.detector.seed))

        def judged(meta: Meta, stage: int) -> Row:
            judge = meta.judges[stage]
            score = judge.score(stages[stage].reach, meta.bprom_score(stages[stage]))
            return {
                "score": score,
                "flagged": score > judge.threshold(max(0.05, 1 / (meta.clean_shadows + 1))),
            }

        bprom = meta.bprom_score(stages[-1])
        return {
            "bprom": {"score": bprom, "flagged": bprom > self.bprom_threshold},
            "budgets": {cost: judged(meta, stage) for stage, cost in enumerate(meta.probe.costs())},
            "shadows": {count: judged(smaller, -1) for count, smaller in self.smaller.items()},
        }
