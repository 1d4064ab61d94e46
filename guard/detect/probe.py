"""The questions that are put to every model, shadow or suspect, and what its answers show."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from itertools import accumulate

import torch
from torch import Tensor

from guard.data.convert import resize
from guard.detect.border import QUERIES_PER_GENERATION, External, inner_size, learn_border
from guard.detect.families import FAMILIES, Family, Suggesting
from guard.detect.search import Effort, Finding, Search
from guard.detect.templates import Grid, Templates
from guard.seeding import generator


@dataclass(frozen=True)
class Stage:
    """One instalment of a scan.

    Attributes:
        efforts: That for each family.
        generations: Those of CMA-ES for the border.
        pairs: The most pairs of noisy images for the templates, which this and later stages draw on.
    """

    efforts: dict[str, Effort] = field(default_factory=dict)
    generations: int = 0
    pairs: int = 0


# A scan can stop after any stage, so the first gives a short search to every family that needs no templates.
STAGES = (
    Stage(
        {
            "patch": Effort(700, 3),
            "wave": Effort(150, 0),
            "noise": Effort(40, 0),
            "warp": Effort(100, 0),
            "levels": Effort(20, 0),
            "overlay": Effort(100, 0),
            "scatter": Effort(300, 6),
            "bend": Effort(100, 0),
        }
    ),
    Stage(
        {
            "patch": Effort(1200, 8),
            "wave": Effort(150, 3),
            "scatter": Effort(600, 15),
            "bend": Effort(300, 8, contenders=5),
        }
    ),
    Stage(dict.fromkeys(("stamp", "veil", "fringe"), Effort(0, 0, contenders=5)), pairs=9216),
    Stage(
        {
            "patch": Effort(1500, 14),
            "overlay": Effort(200, 5),
            "scatter": Effort(1000, 25),
            "bend": Effort(20, 12, contenders=4, pairs=1500),
        }
    ),
    Stage(generations=12),
)


def for_shape(stages: tuple[Stage, ...], shape: tuple[int, int, int]) -> tuple[Stage, ...]:
    """Open with blots too, where the images are so large that the other families' cells span pixels."""
    if Grid(shape).cell == 1:
        return stages
    first, *rest = stages
    return replace(first, efforts=first.efforts | {"blot": Effort(500, 4, contenders=3)}), *rest


@dataclass(frozen=True)
class Evidence:
    """What a model has shown by the end of a stage.

    Attributes:
        findings: The latest of each family.
        confidences: BProm's features: the prompted model's probabilities for each question, joined.
            None until the border has been learned.
    """

    findings: dict[str, Finding]
    confidences: Tensor | None = None

    @property
    def reach(self) -> Tensor:
        """Families × classes."""
        return torch.stack([finding.reach for finding in self.findings.values()])


@dataclass(frozen=True)
class Probe:
    """Clean images that no shadow trained on, the external images, and what to ask with them."""

    images: Tensor
    labels: Tensor
    external: External
    classes: int
    stages: tuple[Stage, ...]
    ranked: bool = False  # See ``sureness``.

    @property
    def shape(self) -> tuple[int, int, int]:
        _, channels, height, width = self.images.shape
        return channels, height, width

    @property
    def families(self) -> dict[str, Family]:
        return self.searched(len(self.stages))

    def searched(self, stages: int) -> dict[str, Family]:
        """The families that this many stages cover."""
        return {name: FAMILIES[name](self.shape) for stage in self.stages[:stages] for name in stage.efforts}

    def resized(self, size: tuple[int, int]) -> "Probe":
        """The same questions, for a model that takes images of another size."""
        external = External(resize(self.external.images, inner_size(size)), self.external.labels)
        return replace(self, images=resize(self.images, size), external=external)

    def costs(self) -> list[int]:
        """The number of queries made by the end of each stage, counting the clean images."""
        count, families, grid = len(self.images), self.families, Grid(self.shape)
        templates, costs = None, []
        for stage in self.stages:
            questions = len(self.external.questions) if stage.generations else 0
            cost = 2 * grid.pairs(stage.pairs) + stage.generations * QUERIES_PER_GENERATION + questions
            templates = Templates.blank(grid, self.classes) if stage.pairs else templates
            for name, effort in stage.efforts.items():
                leads = sum(map(len, _leads(families[name], templates)))
                cost += effort.queries(families[name], self.classes, count, leads)
            costs.append(cost)
        return list(accumulate(costs, initial=count))[1:]

    def examine(self, ask: Callable[[Tensor], Tensor], answers: Tensor, seed: int) -> Iterator[Evidence]:
        """Question a model, stage by stage. ``ask`` returns log-probabilities, as it did in ``answers``."""
        searches = {
            name: Search(ask, family, self.images, answers, generator(seed, name), self.ranked)
            for name, family in self.families.items()
        }
        evidence, templates, grid = Evidence({}), None, Grid(self.shape)
        for stage in self.stages:
            if stage.pairs:
                guides, random = self.images[: len(self.images) // 3], generator(seed, "templates")
                templates = Templates.estimate(ask, grid, guides, grid.pairs(stage.pairs), random)
            found = {
                name: searches[name].advance(effort, *_leads(searches[name].family, templates))
                for name, effort in stage.efforts.items()
            }
            evidence = replace(evidence, findings=evidence.findings | found)
            if stage.generations:
                border = learn_border(ask, self.external, self.shape, stage.generations, seed)
                evidence = replace(evidence, confidences=ask(border(self.external.questions)).exp().flatten())
            yield evidence


def _leads(family: Family, templates: Templates | None) -> list[Tensor]:
    return [family.suggest(templates)] if templates and isinstance(family, Suggesting) else []
