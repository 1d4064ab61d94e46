"""A detector for the benchmarks, whose shadows and answers are cached."""

from functools import cached_property
from pathlib import Path
from typing import Any

from torch import Tensor

import guard
from guard.blackbox import QueryFn
from guard.data import ArrayDataset, read_npz
from guard.detect import Evidence, p_value
from recipes.benchmarks.harness.bench import Bench, Row

CLEAN_IMAGES = 1000
FEWER_SHADOWS = (5, 10)


class Auditor:
    """A detector that is fitted on first use, on the first ``images`` of ``source`` or of the test set."""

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

    def fit(self, shadows: int) -> guard.Detect:
        return guard.Detect(shadows=shadows).fit(self.clean, self.external, cache=self.cache / "shadows")

    @cached_property
    def detector(self) -> guard.Detect:
        return self.fit(self.shadows)

    @cached_property
    def smaller(self) -> dict[int, guard.Detect]:
        """Detectors with only the first few shadows, which the cache already holds."""
        return {count: self.fit(count) for count in FEWER_SHADOWS}

    @cached_property
    def clean_bprom_scores(self) -> Tensor:
        results = self.detector.shadow_results
        return results.fit_forest(self.detector.seed)[1][~results.backdoored]

    def scan(self, query_fn: QueryFn, answers: Path, **options: Any) -> Row:
        """Scan a model. No other detector may share ``answers``, since a budget counts all that it holds."""
        verdict = self.detector.scan(query_fn, answers=answers, verbose=0, **options)
        return {
            "score": verdict.score,
            "flagged": verdict.backdoored,
            "inconclusive": verdict.inconclusive,
            "p_value": verdict.p_value,
            "target": verdict.target,
            "reach": verdict.reach,
            "queries": verdict.queries,
        }

    def dissect(self, answers: Path) -> Row:
        """Judge saved answers by BProm's features alone, after each stage, and with fewer shadows."""

        def judged(detector: guard.Detect, evidence: Evidence) -> Row:
            verdict = detector.decide(evidence)
            return {"score": verdict.score, "flagged": verdict.backdoored}

        meta, stages = self.detector.meta, self.detector.evidence(answers)
        bprom = meta.bprom_score(stages[-1])
        flagged = p_value(bprom, self.clean_bprom_scores) <= meta.false_alarm_rate(None)
        costs = zip(meta.probe.costs(), stages, strict=True)
        return {
            "bprom": {"score": bprom, "flagged": flagged},
            "budgets": {cost: judged(self.detector, evidence) for cost, evidence in costs},
            "shadows": {count: judged(smaller, stages[-1]) for count, smaller in self.smaller.items()},
        }
