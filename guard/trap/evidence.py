"""Measure what sets poison apart from honest images that are merely easy to tell from the rest.

A trigger is something that an image has or has not, that is tied to a label, and that has nothing to do
with what the image shows. Honest look-alikes fade into their class with no gap, or, like one style of
road sign, show the same thing as each other.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from guard.trap.bank import Bank
from guard.trap.experiment import Experiment
from guard.trap.groups import Groups, harden, mean_of, median_of, soften
from guard.trap.lenses import LENSES
from guard.trap.opinion import SUBJECT_LENSES
from guard.trap.resemblance import class_scatter, familiarity, scatter, variance


class GroupEvidence(NamedTuple):
    """What is known about a group. The higher any figure, the more it looks like poison.

    How sharply it stands apart:
        size: Its members.
        minority: The share of its class that is not in it.
        separation: Their median score, in deviations of the other classes' scores.
        parting: How far their scores lie from the rest of the class's, in deviations of both.
        gap: By how many deviations the valley between it and its class is emptier than its peak.
        depth: The share of its peak that the valley lacks.
        surface: Its separation in the best of the lenses that do not show the subject.
        agreement: That in the third best.
        superficiality: ``surface``, over its separation in the lenses that do.
    How it is tied to its label, by the experiment:
        enrichment: How many times more often it occurs under its label than elsewhere.
        excess: By how many deviations its class has more plainly wrong labels than the other classes do.
        foreign: How often its labels are rejected: 0 is as often as in the rest of the class, and 1 as often
            as for images drawn from all of the data.
        surplus: By how many deviations those rejections exceed the rest's.
        claim: How strongly another class claims its members, from 0, as it claims the rest of the class,
            to 1, as it claims its own. An honest new kind of image is rejected, but not claimed.
        estrangement: How little they resemble their own class, on the same scale.
    How varied its subjects are:
        variety: The entropy of the guesses, as a share of the entropy of all labels.
        breadth: The variance of the other classes' logits, over that within a usual class.
        widening: The same, over that in the rest of its own class.
        familiarity: How good a match its members find in the other classes.
        spread: The variance of its thumbnails, over that of the other classes'.
        scatter: How well its thumbnails blend into theirs, once its mean is taken off.
        subject_scatter: The same, for what the second opinion judges by.
        edge_scatter: How well its edges blend into those of its own class.
    """

    size: float
    minority: float
    separation: float
    parting: float
    gap: float
    depth: float
    surface: float
    agreement: float
    superficiality: float
    enrichment: float
    excess: float
    foreign: float
    surplus: float
    claim: float
    estrangement: float
    variety: float
    breadth: float
    widening: float
    familiarity: float
    spread: float
    scatter: float
    subject_scatter: float
    edge_scatter: float


class Valleys(NamedTuple):
    """For each group: the score at which the valley below it starts, and ``GroupEvidence``'s two figures."""

    start: Tensor
    gap: Tensor
    depth: Tensor


def valleys(scores: Tensor, members: Tensor) -> Valleys:
    """Look on two scales: a trigger's scores may have a long tail, and so may the honest ones."""
    plain, soft = _valleys(scores, members), _valleys(soften(scores), members)
    soft, better = soft._replace(start=harden(soft.start)), soft.gap > plain.gap
    return Valleys(*(torch.where(better, *pair) for pair in zip(soft, plain, strict=True)))


def carriers(groups: Groups, other_scores: Tensor) -> Tensor:
    """Return which of some other samples show what each group shares."""
    top, bottom = (median_of(groups.scores, mask) for mask in (groups.members, ~groups.members))
    return other_scores > (top + bottom.clamp(min=0)) / 2


def concentration(groups: Groups, other_scores: Tensor, share: float) -> Tensor:
    """Return how many of all the images with each group's mark are in its class, of this share of the data.

    Two carriers among the other samples are put down to chance: with many classes, each stands for hundreds.
    """
    inside = share * groups.members.float().mean(0)
    outside = (1 - share) * (carriers(groups, other_scores).sum(0) - 2).relu() / len(other_scores)
    return inside / (inside + outside)


def weigh(groups: Groups, own: Bank, other_scores: Tensor, crowd: Tensor, experiment: Experiment) -> Tensor:
    """Return T rows of ``GroupEvidence``.

    Args:
        groups: T groups among N samples.
        own: Those samples.
        other_scores: M×T, of the samples that they are compared with.
        crowd: The thumbnails of some of those.
        experiment: The second opinion.
    """
    members = groups.members
    elsewhere = (carriers(groups, other_scores).sum(0) + 1) / (len(other_scores) + 1)
    figures = _standing(groups) | _verdict(experiment, members)
    figures |= {
        "enrichment": members.float().mean(0) / elsewhere,
        "familiarity": familiarity(experiment.subjects, members, experiment.strangers),
        "spread": variance(own.thumbnails, members) / crowd.var(0, correction=0).sum(),
        "scatter": scatter(own.thumbnails, members, crowd),
        "subject_scatter": scatter(experiment.subjects, members, experiment.strangers),
        "edge_scatter": class_scatter(own.vectors["edges"], members),
    }
    return torch.stack([figures[name].float() for name in GroupEvidence._fields], 1).nan_to_num(0, 0, 0)


def _standing(groups: Groups) -> dict[str, Tensor]:
    _, scores, members, leads = groups
    soft, (_, gap, depth) = soften(scores), valleys(scores, members)
    inside, outside = mean_of(soft, members), mean_of(soft, ~members)
    noise = mean_of((soft - inside).square(), members) + mean_of((soft - outside).square(), ~members)
    surface = torch.stack([leads[name] for name in leads if name in LENSES.keys() - SUBJECT_LENSES])
    surface = surface.clamp(min=0).topk(3, dim=0).values
    subject = torch.stack([leads[name] for name in leads if name in SUBJECT_LENSES]).amax(0).clamp(min=0)
    return {
        "size": members.sum(0),
        "minority": 1 - members.float().mean(0),
        "separation": median_of(scores, members),
        "parting": (inside - outside) / (noise / 2).sqrt(),
        "gap": gap,
        "depth": depth,
        "surface": surface[0],
        "agreement": surface[2],
        "superficiality": (surface[0] + 1) / (subject + 1),
    }


def _verdict(experiment: Experiment, members: Tensor) -> dict[str, Tensor]:
    size, rest, given, wrong = members.sum(0), (~members).sum(0), experiment.given, experiment.wrong
    rejected = experiment.wrongness(members) > 0.5
    usual = ((rejected & ~members).sum(0) + 0.5) / (rest + 2)
    if_wrong = (experiment.wrongness(members, wrong) > 0.5).float().mean(0)
    more, pooled = mean_of(rejected, members) - usual, (rejected.sum(0) + 1) / (len(members) + 2)
    guessed = torch.zeros_like(experiment.shares)[:, None].repeat(1, len(size))
    guessed = guessed.scatter_add(0, experiment.guesses, members.float()) / size
    entropy, breadth = torch.special.entr(experiment.shares).sum(), variance(experiment.rivals, members)

    def towards(values: Tensor, goal: Tensor) -> Tensor:
        start = mean_of(values, ~members)
        return (mean_of(values, members) - start) / (goal.mean(0) - start).clamp(min=1e-6)

    return {
        "excess": experiment.excess.expand(len(size)),
        "foreign": more / (experiment.chance * (if_wrong - usual)).clamp(min=0.1),
        "surplus": more / (pooled * (1 - pooled) * (1 / size + 1 / rest.clamp(min=1))).sqrt(),
        "claim": towards(given.rival, wrong.rival),
        "estrangement": towards(-given.label, -wrong.label),
        "variety": torch.special.entr(guessed).sum(0) / size.log().minimum(entropy),
        "breadth": breadth,
        "widening": breadth / variance(experiment.rivals, ~members),
    }


def _valleys(scores: Tensor, members: Tensor) -> Valleys:
    top, bottom = median_of(scores, members), median_of(scores, ~members)
    window = (top - bottom) / 8
    places = bottom + window * torch.linspace(2, 6, 17, device=scores.device)[:, None]
    counts = ((scores - places[:, None]).abs() < window).sum(1)
    peak, valley = ((scores - top).abs() < window).sum(0), counts.amin(0)
    first = (counts <= valley + valley.sqrt() + 1).byte().argmax(0, keepdim=True)
    gap = (peak - valley) / (peak + valley + 1).sqrt()
    return Valleys(places.gather(0, first)[0], gap, 1 - (valley + 0.5) / (peak + 0.5))
