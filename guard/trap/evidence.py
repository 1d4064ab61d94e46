"""Measure what sets poison apart from honest images that are merely easy to tell from the rest.

A trigger is something that an image has or has not, that is tied to a label, and that has nothing to do
with what the image shows. Honest look-alikes fade into their class with no gap, or, like one style of
road sign, show the same thing as each other.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from guard.trap.groups import mean_of

NEIGHBOURS = 5
MOST_COMPARED = 400


class GroupEvidence(NamedTuple):
    """What is known about a group. The higher any figure, the more it looks like poison.

    Attributes:
        size: Its members.
        separation: Their mean score, in deviations of the other classes' scores.
        gap: By how many deviations the valley between it and its class is emptier than its peak.
        depth: The share of its peak that the valley lacks.
        enrichment: How many times more often it occurs under its label than elsewhere.
        foreign: How often a classifier that never saw the group rejects its labels: 0 is as often as in
            the rest of the class, and 1 as often as for images drawn from all of the data.
        surplus: By how many deviations those rejections exceed the rest's.
        excess: By how many deviations its class has more plainly wrong labels than the other classes do.
        variety: The entropy of that classifier's guesses, as a share of the entropy of all labels.
        breadth: The variance of that classifier's logits, as a share of their variance in all of the data.
        scatter: How seldom its members resemble each other more than they do the rest of their class,
            by their thumbnails: 0 is always, and 1 is no more often than chance.
        edge_scatter: The same, by their edges.
    """

    size: float
    separation: float
    gap: float
    depth: float
    enrichment: float
    foreign: float
    surplus: float
    excess: float
    variety: float
    breadth: float
    scatter: float
    edge_scatter: float


class Experiment(NamedTuple):
    """What a classifier says of N samples, after it has been refitted without each of T groups.

    Attributes:
        margins: N×T, by how much each label beats its best rival.
        wrong_margins: M×T, the same for samples whose labels are known to be wrong.
        guesses: N×T, the class that it would choose.
        logits: N×K, before the refit, scaled so that their variances in all of the data sum to 1.
        shares: Each class's share of the data.
        excess: As in ``GroupEvidence``.
        chance: The share of images, drawn from all of the data, for which the group's label is wrong.
    """

    margins: Tensor
    wrong_margins: Tensor
    guesses: Tensor
    logits: Tensor
    shares: Tensor
    excess: Tensor
    chance: float

    def wrongness(self, members: Tensor) -> Tensor:
        """N×T, from 0, as is usual in the rest of the class, to 1, as is usual for a wrong label."""
        return self.scaled(self.margins, members)

    def scaled(self, margins: Tensor, members: Tensor) -> Tensor:
        right, wrong = _median(self.margins, ~members), self.wrong_margins.median(0).values
        return (right - margins) / (right - wrong).clamp(min=1e-6)


def valleys(scores: Tensor, members: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return each group's median score, the count around it, and the start and count of the valley below."""
    top, bottom = _median(scores, members), _median(scores, ~members)
    window = (top - bottom) / 8
    places = bottom + window * torch.linspace(2, 6, 17, device=scores.device)[:, None]
    counts = ((scores - places[:, None]).abs() < window).sum(1)
    valley = counts.amin(0)
    first = (counts <= valley + valley.sqrt() + 1).byte().argmax(0, keepdim=True)
    return top, ((scores - top).abs() < window).sum(0), places.gather(0, first)[0], valley


def neighbours(descriptions: Tensor) -> Tensor:
    """Return the indices of each sample's nearest others."""
    unit = F.normalize(descriptions - descriptions.mean(0))
    return (unit @ unit.T).fill_diagonal_(-2).topk(min(NEIGHBOURS, len(unit) - 1)).indices


def weigh(
    scores: Tensor, members: Tensor, other_scores: Tensor, experiment: Experiment, nearest: list[Tensor]
) -> Tensor:
    """Return T rows of ``GroupEvidence``.

    Args:
        scores: N×T, of the class's samples.
        members: N×T.
        other_scores: M×T, of the samples that it is compared with.
        experiment: The second opinion.
        nearest: The ``neighbours`` of the class's samples, by their thumbnails and by their edges.
    """
    size, rest = members.sum(0), (~members).sum(0)
    top, peak, _, valley = valleys(scores, members)
    halfway = (top + _median(scores, ~members).clamp(min=0)) / 2
    elsewhere = ((other_scores > halfway).sum(0) + 1) / (len(other_scores) + 1)

    rejected = experiment.wrongness(members) > 0.5
    usual = ((rejected & ~members).sum(0) + 0.5) / (rest + 2)
    if_wrong = (experiment.scaled(experiment.wrong_margins, members) > 0.5).float().mean(0)
    more, pooled = mean_of(rejected, members) - usual, (rejected.sum(0) + 1) / (len(members) + 2)
    guessed = torch.zeros_like(experiment.shares)[:, None].repeat(1, len(size))
    guessed = guessed.scatter_add(0, experiment.guesses, members.float()) / size
    entropy = torch.special.entr(experiment.shares).sum()

    chance = (size - 1) / (len(members) - 1)
    clumping = [(mean_of(members[n].float().mean(1), members) - chance) / (1 - chance) for n in nearest]
    figures = (
        size,
        top,
        (peak - valley) / (peak + valley + 1).sqrt(),
        1 - (valley + 0.5) / (peak + 0.5),
        size / len(members) / elsewhere,
        more / (experiment.chance * (if_wrong - usual)).clamp(min=0.1),
        more / (pooled * (1 - pooled) * (1 / size + 1 / rest.clamp(min=1))).sqrt(),
        experiment.excess.expand(len(size)),
        torch.special.entr(guessed).sum(0) / size.log().minimum(entropy),
        _variance(experiment.logits, members),
        1 - clumping[0].clamp(min=0),
        1 - clumping[1].clamp(min=0),
    )
    return torch.stack([figure.float() for figure in figures], 1).nan_to_num(0, 0, 0)


def _variance(rows: Tensor, members: Tensor) -> Tensor:
    shares = members / members.sum(0)
    return shares.T @ rows.square().sum(1) - (shares.T @ rows).square().sum(1)


def _median(values: Tensor, mask: Tensor) -> Tensor:
    return values.masked_fill(~mask, torch.nan).nanmedian(0).values.nan_to_num()


def unlikeness(first: Tensor, second: Tensor) -> float:
    """Return how well nearest neighbours tell two sets of thumbnails apart: 0 is never, and 1 is always.

    It ignores the direction in which their means differ, which a trigger may cause.
    """
    count = min(len(first), len(second), MOST_COMPARED)
    if count <= NEIGHBOURS:
        return 1.0
    both, shift = (
        torch.cat([first[:count], second[:count]]),
        F.normalize(first.mean(0) - second.mean(0), dim=0),
    )
    in_first = torch.arange(2 * count, device=both.device) < count
    nearest = neighbours(both - (both @ shift)[:, None] * shift)
    return max(0.0, 2 * float((in_first[nearest] == in_first[:, None]).float().mean()) - 1)
