"""The parts of a format-4 detector that only its saved answers need, and the questions that they put."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import accumulate

from torch import Tensor

from guard.detect import border
from guard.detect.forest import Forest
from guard.detect.format4.calibration import Calibrator
from guard.detect.format4.families import FAMILIES, Family
from guard.detect.format4.search import Effort, Finding, Search, guide_count
from guard.detect.probe import Probe
from guard.detect.search import Ask
from guard.detect.templates import Grid, Templates
from guard.seeding import generator

Found = tuple[dict[str, Finding], Tensor | None]  # Each family's finding so far, and BProm's confidences.


@dataclass(frozen=True)
class Stage:
    """One instalment of a scan: each family's effort, the border's generations, and the templates' pairs."""

    efforts: dict[str, Effort] = field(default_factory=dict)
    generations: int = 0
    pairs: int = 0


@dataclass(frozen=True)
class Format4:
    """A scan's stages, a calibrator for each, and BProm's forest."""

    stages: tuple[Stage, ...]
    calibrators: tuple[Calibrator, ...]
    forest: Forest

    def costs(self, probe: Probe) -> list[int]:
        """The number of queries made by the end of each stage, counting the clean images."""
        assert probe.external and probe.classes
        count, grid, templates, costs = len(probe.images), Grid(probe.shape), None, []
        for stage in self.stages:
            cost = 2 * grid.pairs(stage.pairs) + stage.generations * border.QUERIES_PER_GENERATION
            cost += len(probe.external.questions) if stage.generations else 0
            templates = Templates.blank(grid, probe.classes) if stage.pairs else templates
            for key, effort in stage.efforts.items():
                family = FAMILIES[key](probe.shape)
                cost += effort.queries(family, probe.classes, count, sum(map(len, _leads(family, templates))))
            costs.append(cost)
        return list(accumulate(costs, initial=count))[1:]

    def examine(self, probe: Probe, ask: Ask, answers: Tensor, seed: int) -> Iterator[Found]:
        """Question a model, stage by stage."""
        searches = {
            key: Search(ask, FAMILIES[key](probe.shape), probe.images, answers, generator(seed, key))
            for stage in self.stages
            for key in stage.efforts
        }
        findings: dict[str, Finding] = {}
        templates, confidences, grid = None, None, Grid(probe.shape)
        for stage in self.stages:
            if stage.pairs:
                guides, random = probe.images[: guide_count(len(probe.images))], generator(seed, "templates")
                templates = Templates.estimate(ask, grid, guides, grid.pairs(stage.pairs), random)
            findings = findings | {
                key: searches[key].advance(effort, *_leads(searches[key].family, templates))
                for key, effort in stage.efforts.items()
            }
            if stage.generations:
                confidences = probe.prompt(ask, answers.shape[1], stage.generations, seed)
            yield findings, confidences


def _leads(family: Family, templates: Templates | None) -> list[Tensor]:
    return [family.suggest(templates)] if templates else []
