"""Build the population of suspects that zoo/manifest.json describes, and scan it.

Weights, shadows and every scan's answers are cached, so a change to the meta-classifier costs no query.
"""

from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path

from torch import Tensor, nn

import guard
from guard.blackbox import BlackBox
from guard.blackbox.journal import Journal
from guard.data import read_npz
from guard.detect import Meta
from guard.detect.forest import Forest
from guard.detect.study import Studies
from guard.seeding import derive
from recipes.benchmarks.bench import Bench, Row, arguments, record
from recipes.benchmarks.mm_bd import mm_bd
from recipes.benchmarks.suspects import ZOO, build, manifest

CLEAN_IMAGES = 1000
FEWER_SHADOWS = (5, 10)
VARIED = 20  # The first suspects of the manifest are also scanned under other conditions.
PARTS = ("build", "scan", "mm_bd", "rounded", "few_images", "drawn_external")


class Auditor:
    """A detector, with what its shadows showed."""

    def __init__(self, bench: Bench, images: int, external: Path | None) -> None:
        self.clean, self.cache = (bench.test.images[:images], bench.test.labels[:images]), bench.cache
        self.external = external and read_npz(external)

    @cached_property
    def detector(self) -> guard.Detect:
        return guard.Detect().fit(self.clean, self.external, cache=self.cache / "shadows")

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

    def scan(self, query_fn: Callable[[Tensor], Tensor], answers: Path) -> Row:
        verdict = self.detector.scan(query_fn, answers=answers, verbose=0)
        return {
            "score": verdict.score,
            "flagged": verdict.backdoored,
            "inconclusive": verdict.inconclusive,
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


def rounded(model: nn.Module, images: Tensor) -> Tensor:
    return model(images).softmax(1).round(decimals=2)


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--external", type=Path, required=True, help="an .npz of unrelated images")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    options = parser.parse_args()
    bench, entries = Bench(options.data, options.cache), manifest()
    usual = Auditor(bench, CLEAN_IMAGES, options.external)
    others = {
        "few_images": Auditor(bench, 200, options.external),
        "drawn_external": Auditor(bench, CLEAN_IMAGES, None),
    }
    for name in options.only or [name for name, entry in entries.items() if entry["data"] == bench.name]:
        model, key, truth = build(bench, entries[name])
        answers, varied = bench.cache / f"{key}.answers", name in list(entries)[:VARIED]
        row: Row = {"truth": truth}
        if "scan" in options.parts:
            row |= {"guard": usual.scan(model, answers)} | usual.dissect(answers)
        if "mm_bd" in options.parts:
            row["mm_bd"] = bench.remember(f"{key}-mm-bd", partial(mm_bd, model, (3, 32, 32), bench.classes))
        if varied and "rounded" in options.parts:
            row["rounded"] = usual.scan(partial(rounded, model), bench.cache / f"{key}-rounded.answers")
        if varied and "few_images" in options.parts:
            row["few_images"] = others["few_images"].scan(model, bench.cache / f"{key}-few.answers")
        if varied and "drawn_external" in options.parts:
            row["drawn_external"] = others["drawn_external"].scan(model, answers)
        record("results", name, row, ZOO, merge=True)


if __name__ == "__main__":
    main()
