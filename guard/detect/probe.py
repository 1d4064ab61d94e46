"""The questions that are put to every model, shadow or suspect."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from guard.data.convert import resize
from guard.detect import border
from guard.detect.border import Border, External, inner_size, learn_border
from guard.detect.evidence import Evidence, Finding, held_out, looks
from guard.detect.families import FAMILIES
from guard.detect.plan import Stage
from guard.detect.search import Ask, Search
from guard.detect.templates import MOST_CLASSES, Grid, Templates
from guard.seeding import generator

DRAWN = 200  # External images, where the user has given none.


@dataclass(frozen=True)
class Probe:
    """The images that a model is questioned with.

    Attributes:
        images: N×C×H×W clean images in [0, 1], on which no shadow trained.
        labels: Their classes, if known.
        external: The unrelated images that BProm's border frames. With none, a scan draws some.
        classes: The number of scores in each answer, if known.
    """

    images: Tensor
    labels: Tensor | None = None
    external: External | None = None
    classes: int | None = None

    @property
    def shape(self) -> tuple[int, int, int]:
        """The C×H×W of the images that a model is sent."""
        _, channels, height, width = self.images.shape
        return channels, height, width

    def blank_border(self) -> Border:
        """The grey border from which prompting starts."""
        return Border(self.shape, inner_size(self.shape[1:]))

    def resized(self, size: tuple[int, int]) -> "Probe":
        """The same questions, for a model that takes images of another size."""
        external = self.external and External(
            resize(self.external.images, inner_size(size)), self.external.labels
        )
        return replace(self, images=resize(self.images, size), external=external)

    def most_queries(self, stages: tuple[Stage, ...], care: int = 1) -> int:
        """Return a bound on the images that these stages send, counting the clean ones."""
        total = len(self.images) * (1 + (self.labels is None))
        for stage in stages:
            leads = 2 * MOST_CLASSES * bool(stage.pairs)
            costs = sorted(effort.most_queries(leads, care) for effort in stage.efforts.values())
            total += sum(costs[::-1][: stage.focus]) + 2 * Grid(self.shape).pairs(stage.pairs)
            total += (
                bool(stage.generations) * border.QUESTIONS + stage.generations * border.QUERIES_PER_GENERATION
            )
        return total

    def examine(
        self, ask: Ask, answers: Tensor, stages: tuple[Stage, ...], seed: int, care: int = 1
    ) -> Iterator[Evidence]:
        """Question a model, stage by stage. ``ask`` returns log-probabilities, as it did in ``answers``."""
        searches = {
            key: Search(ask, FAMILIES[key](self.shape), self.images, answers, generator(seed, key), care)
            for stage in stages
            for key in stage.efforts
        }
        evidence, grid = Evidence(answers, looks(self.images)), Grid(self.shape)
        for stage in stages:
            if stage.generations:
                confidences = self.prompt(ask, answers.shape[1], stage.generations, seed)
                evidence = replace(evidence, confidences=confidences)
            templates, found = None, []
            if stage.pairs:
                guides, random = self.images[: held_out(len(self.images))[0]], generator(seed, "templates")
                templates = Templates.estimate(ask, grid, guides, grid.pairs(stage.pairs), random)
            for key in _most_promising(evidence, stage) if stage.focus else stage.efforts:
                search = searches[key]
                found += search.advance(
                    stage.efforts[key], search.family.suggest(templates) if templates else None
                )
            evidence = replace(evidence, stages=evidence.stages + 1, findings=(*evidence.findings, *found))
            evidence = replace(evidence, opening=evidence.opening or len(found))
            yield evidence

    def prompt(self, ask: Ask, classes: int, generations: int, seed: int) -> Tensor:
        """Learn BProm's border, and return the answers for the external questions inside it."""
        external = self.external or External.prepare(None, self.shape, classes, seed, DRAWN)
        return ask(learn_border(ask, external, self.blank_border(), generations, seed)(external.questions))


def _most_promising(evidence: Evidence, stage: Stage) -> list[str]:
    """Return the families whose best class is furthest ahead of their next best."""

    def lead(finding: Finding) -> float:
        best = finding.answers.exp()[:, finding.target].mean()
        return float(best - finding.rival.exp()[:, finding.rival_target].mean())

    leads = {each.family: lead(each) for each in evidence.findings if each.target is not None}
    return sorted(stage.efforts, key=lambda key: -leads.get(key, -torch.inf))[: stage.focus]
