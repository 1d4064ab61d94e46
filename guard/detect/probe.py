"""The questions that are put to every model, shadow or suspect, and what its answers show."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from itertools import accumulate

import torch
from torch import Tensor

from guard.blackbox.forms import Sureness
from guard.data.convert import resize
from guard.detect.border import QUERIES_PER_GENERATION, Border, External, inner_size, learn_border
from guard.detect.families import FAMILIES, Family
from guard.detect.search import Effort, Finding, Search, guide_count
from guard.detect.templates import Grid, Templates
from guard.seeding import generator


@dataclass(frozen=True)
class Stage:
    """One instalment of a scan.

    Attributes:
        efforts: How far each family, by its key, is searched.
        generations: How many generations of CMA-ES learn BProm's border. With none, the stage has no border.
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


BPROM_STAGES = (Stage(generations=40),)


def for_shape(stages: tuple[Stage, ...], shape: tuple[int, int, int]) -> tuple[Stage, ...]:
    """Open with blots too, where the images are so large that the other families' cells span pixels."""
    if Grid(shape).cell == 1:
        return stages
    first, *rest = stages
    return replace(first, efforts=first.efforts | {"blot": Effort(500, 4, contenders=3)}), *rest


@dataclass(frozen=True)
class Evidence:
    """What a model's answers have shown by the end of a stage. It is all that a decision rests on.

    Attributes:
        stages: How many stages have been completed.
        accuracy: The model's accuracy on the clean images.
        findings: For each family searched, by its key, the best prompt so far and how far it gets.
        confidences: BProm's features: the prompted model's probabilities for each question, joined.
            None until the border has been learned.
        doubts: Why the answers cannot clear the model, whatever was found.
        sureness: How much they show of how sure the model is.
    """

    stages: int
    accuracy: float
    findings: dict[str, Finding]
    confidences: Tensor | None = None
    doubts: tuple[str, ...] = ()
    sureness: Sureness = Sureness.SHOWN

    @property
    def reach(self) -> Tensor:
        """Families × classes: the share of held-out images that each family moves to each class."""
        return torch.stack([finding.reach for finding in self.findings.values()])


@dataclass(frozen=True)
class Probe:
    """The questions that a detector puts to every model.

    Attributes:
        images: N×C×H×W clean images in [0, 1], on which no shadow trained.
        labels: Their classes.
        external: The unrelated images that BProm's border frames.
        classes: The number of scores in each answer.
        stages: What to search, in order.
    """

    images: Tensor
    labels: Tensor
    external: External
    classes: int
    stages: tuple[Stage, ...]

    @property
    def shape(self) -> tuple[int, int, int]:
        """The C×H×W of the images that a model is sent."""
        _, channels, height, width = self.images.shape
        return channels, height, width

    @property
    def families(self) -> dict[str, Family]:
        """Every family that a whole scan covers, by its key."""
        return self.searched(len(self.stages))

    def searched(self, stages: int) -> dict[str, Family]:
        """The families that this many stages cover."""
        return {name: FAMILIES[name](self.shape) for stage in self.stages[:stages] for name in stage.efforts}

    def blank_border(self) -> Border:
        """The grey border from which prompting starts."""
        return Border(self.shape, self.external.images.shape[2:])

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
            name: Search(ask, family, self.images, answers, generator(seed, name))
            for name, family in self.families.items()
        }
        accuracy = float((answers.argmax(1) == self.labels).float().mean())
        evidence, templates, grid = Evidence(0, accuracy, {}), None, Grid(self.shape)
        for stage in self.stages:
            if stage.pairs:
                guides, random = self.images[: guide_count(len(self.images))], generator(seed, "templates")
                templates = Templates.estimate(ask, grid, guides, grid.pairs(stage.pairs), random)
            found = {
                name: searches[name].advance(effort, *_leads(searches[name].family, templates))
                for name, effort in stage.efforts.items()
            }
            evidence = replace(evidence, stages=evidence.stages + 1, findings=evidence.findings | found)
            if stage.generations:
                border = learn_border(ask, self.external, self.blank_border(), stage.generations, seed)
                evidence = replace(evidence, confidences=ask(border(self.external.questions)).exp().flatten())
            yield evidence


def _leads(family: Family, templates: Templates | None) -> list[Tensor]:
    return [family.suggest(templates)] if templates else []
