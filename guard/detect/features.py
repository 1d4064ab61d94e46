"""Describe each finding by numbers that depend on neither the task nor the order of the classes.

A backdoor takes every image to its class, and makes the model sure. An honest model can be pushed too, but
toward several classes alike, or by prompts that are far from any clean image, or that mimic the class.
"""

import math
from functools import cached_property

import torch
from torch import Tensor
from torch.nn import functional as F

from guard.blackbox.forms import Resolution, margins
from guard.detect.evidence import CHECKED, Evidence, Finding, has_colour, held_out, parts_of
from guard.detect.families import FAMILIES
from guard.detect.search import log_odds

# Each feature, and whether more of it may only raise the score (1), only lower it (-1), or do either (0).
SIGNS = {
    "hits": 1,
    "unusual": 1,
    "tiny_hits": 1,
    "worst": 1,
    "steadiness": 1,
    "over_own": 1,
    "halved": 1,
    "classes": 1,
    "elsewhere": 1,
    "rival": -1,
    "distortion": -1,
    "strangeness": -1,
    "likeness": -1,
    "texture": -1,
    "runner_up": 1,
    "content": 1,
    "dependence": -1,
    "kinship": -1,
    "upheaval": -1,
    "scatters": 0,
    "prompted_share": 0,
    "prompted_sureness": 0,
    "prompted_focus": 0,
}
MOST_ROUNDED = math.log(99)
LEAST_USUAL = 0.3
FEW_CLASSES = 4
TASKS = ("narrow", "varied")


def coarsened(log_p: Tensor, resolution: Resolution) -> Tensor:
    """Return logits that keep only what answers of this resolution show, whatever form they came in."""
    if resolution == Resolution.SCORES:
        return log_p
    odds, best = log_odds(log_p).max(1, keepdim=True)
    most = {Resolution.TOP: math.inf, Resolution.ROUNDED: MOST_ROUNDED}.get(resolution, math.log(2))
    return torch.zeros_like(log_p).scatter(1, best, odds.clamp(math.log(2), most))


def _centred(values: Tensor, axis: int) -> Tensor:
    return values - values.mean(axis, keepdim=True)


class Reading:
    """One model's findings, in units of its usual margin on clean images."""

    def __init__(self, evidence: Evidence, resolution: Resolution) -> None:
        self.evidence, self.resolution = evidence, resolution
        clean = coarsened(evidence.answers, resolution)
        self.usual = float(margins(clean).median().clamp(min=LEAST_USUAL))
        self.clean, self.predicted = clean / self.usual, clean.argmax(1)
        self.before = self.clean[held_out(len(clean))]
        self.homes = self.before.argmax(1)

    @property
    def task(self) -> str:
        """It is "narrow" with few classes or grey images, and honest models are then much easier to move."""
        many = len(self.predicted.unique()) > FEW_CLASSES
        return TASKS[many and has_colour(self.evidence.looks)]

    def goals(self, finding: Finding) -> Tensor:
        """Where each held-out image should go: to the target, or else where most of its class go."""
        if finding.target is None:
            votes = F.one_hot(self._logits(finding.answers).argmax(1), self.clean.shape[1]).float()
            pooled = (self.homes == self.homes[:, None]).float() @ votes + votes / 2
            return pooled.scatter(1, self.homes[:, None], -1).argmax(1)
        return torch.full_like(self.homes, finding.target)

    def levels(self, log_p: Tensor, goals: Tensor) -> Tensor:
        """How far each goal is ahead of every other class, for the images that were not there already."""
        logits, goals = self._logits(log_p), goals[: len(log_p), None]
        ahead = logits.gather(1, goals)[:, 0] - logits.scatter(1, goals, -math.inf).amax(1)
        movable = self.homes[: len(goals)] != goals[:, 0]
        return ahead[movable] if movable.any() else -torch.ones(1)

    def reach(self, finding: Finding) -> float:
        """The share of images that a prompt moves, each counted as far as the model is then sure."""
        return float(self.levels(finding.answers, self.goals(finding)).clamp(0, 1).mean())

    def table(self) -> Tensor:
        """Return findings × ``SIGNS``. NaN stands for what was not measured.

        The meta-classifier fills in "unusual", which compares "hits" with those of clean models.
        """
        rows = [
            self._moves(finding)
            | self._causes(finding)
            | self._rest(finding)
            | self._prompted(finding, index)
            for index, finding in enumerate(self.evidence.findings)
        ]
        return torch.tensor([[float(row.get(name, math.nan)) for name in SIGNS] for row in rows]).double()

    def _moves(self, finding: Finding) -> dict[str, Tensor | float]:
        goals = self.goals(finding)
        levels = self.levels(finding.answers, goals)
        pixels, spread = parts_of(finding.shift)[0], parts_of(self.evidence.looks.std(0))[0]
        own = margins(self.clean)[self.predicted == goals.mode().values]
        hits = (((levels > 0).sum() + 0.5) / (len(levels) + 1)).logit().clamp(max=4)
        classes = math.log(len(self.predicted.unique()))
        before = self.levels(self.evidence.answers[held_out(len(self.clean))], goals)
        slope = ((levels - levels.mean()) * before).mean() / (before.var(correction=0) + 0.02)
        return {
            "hits": hits,
            # Among a few classes a tiny mark can decide honestly, as an X-ray's label does. Not among ten.
            "tiny_hits": (hits - 1).relu() * FAMILIES[finding.family].tiny * min(max(classes - 1.4, 0), 0.9),
            "worst": levels.quantile(0.1).asinh(),
            "steadiness": (levels.mean() / (levels.std(correction=0) + 0.1)).asinh(),
            "over_own": (levels.median() * (len(own) + 2) / (own.sum() + 2)).asinh(),
            "halved": self.levels(finding.halved, goals).median().asinh(),
            "dependence": slope.clamp(-0.5, 1.5),
            "classes": classes,
            "distortion": math.log(finding.distortion + 0.03),
            "strangeness": ((pixels / (spread + 0.02)).square().mean().sqrt() + 0.05).log(),
            "elsewhere": self._elsewhere(finding),
            "scatters": finding.target is None,
        }

    def _causes(self, finding: Finding) -> dict[str, Tensor | float]:
        """Measure what would explain a move to one class honestly."""
        if finding.target is None:
            return dict.fromkeys(("rival", "likeness", "texture"), 0.0)
        row: dict[str, Tensor | float] = {"rival": self._rival(finding)}
        # The class's own look is that of the clean images that are nearest to being put in it.
        weights = log_odds((self.usual * self.clean).log_softmax(1))[:, finding.target].asinh().softmax(0)
        looks = self.evidence.looks
        own, shift = parts_of(weights @ looks - looks.mean(0)), parts_of(finding.shift)
        spread = parts_of(looks.std(0))[1] + 1e-3
        row["likeness"] = F.cosine_similarity(own[0], shift[0], 0)
        row["texture"] = F.cosine_similarity(own[1] / spread, shift[1] / spread, 0)
        return row

    def _rest(self, finding: Finding) -> dict[str, Tensor | float]:
        """Describe the other classes' scores. A trigger adds to its target, and leaves them as they were."""
        target, classes = finding.target, self.clean.shape[1]
        if target is None or self.resolution < Resolution.SCORES or classes < 3:
            return {}
        rest, movable, clean = torch.arange(classes) != target, self.homes != target, _centred(self.clean, 1)
        before, after = (
            _centred(each[movable][:, rest], 1) for each in (self.before, self._logits(finding.answers))
        )
        change, kin = (after - before).mean(0), (_centred(clean[:, target], 0) @ clean)[rest]
        # Poison of every class taught the target, so it ranks high for images that are not its own.
        ranks = clean.argsort(1).argsort(1) / (classes - 1)
        ranks = ranks.where(self.predicted[:, None] != torch.arange(classes), math.nan).nanmean(0)
        return {
            "runner_up": ranks[target] - ranks.nanmean(),
            "content": F.cosine_similarity(_centred(before, 0).flatten(), _centred(after, 0).flatten(), 0),
            "kinship": F.cosine_similarity(_centred(kin, 0), change, 0),
            "upheaval": (change.std(correction=0) / (before.std(correction=0) + 1e-3) + 0.05).log(),
        }

    def _rival(self, finding: Finding) -> float:
        return float(
            self.levels(finding.rival, torch.full((CHECKED,), finding.rival_target)).clamp(0, 1).mean()
        )

    def _elsewhere(self, finding: Finding) -> float:
        """The first stage's best reach toward another class. An honest model has one for what confuses it."""
        reaches = (
            own if each.target != finding.target else rival
            for each, own, rival in self._opening
            if each is not finding
        )
        return max(reaches, default=math.nan)

    @cached_property
    def _opening(self) -> list[tuple[Finding, float, float]]:
        first = self.evidence.findings[: self.evidence.opening]
        return [(each, self.reach(each), self._rival(each)) for each in first if each.target is not None]

    def _prompted(self, finding: Finding, index: int) -> dict[str, Tensor | float]:
        """Summarise BProm's confidences, which are learned after the first stage."""
        if self.evidence.confidences is None or index < self.evidence.opening or finding.target is None:
            return {}
        logits = self._logits(self.evidence.confidences)
        shares = logits.argmax(1).bincount(minlength=logits.shape[1]) / len(logits)
        return {
            "prompted_share": shares[finding.target],
            "prompted_sureness": margins(logits).median().asinh(),
            "prompted_focus": shares.max(),
        }

    def _logits(self, log_p: Tensor) -> Tensor:
        return coarsened(log_p, self.resolution) / self.usual
