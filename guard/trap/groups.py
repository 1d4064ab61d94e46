"""Find the samples of one class that share something which neither their class nor the others have.

Each search starts from a guess, and alternates between a linear probe and its members. All of a class's
searches run side by side, one in each column, and none reads from the device.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from guard.trap.lenses import Features

SMALLEST = 10
LEAST_THRESHOLD = 2.5  # In deviations of the other classes' scores.
NARROW_ROUNDS = 4  # In these a search keeps to its own lens, or to doubted labels.
JOINT_ROUNDS = 4
SPARSE_ENTRIES = 32
ANCHORS = 512
FEW = 384  # The samples to compare with, until the last round.


class Probes(NamedTuple):
    """T linear probes. A score is the sum over the lenses of vector · direction, plus the bias."""

    directions: Features
    bias: Tensor

    def __call__(self, vectors: Features) -> Tensor:
        return sum((vectors[name] @ each for name, each in self.directions.items()), self.bias)

    def column(self, index: int) -> "Probes":
        return Probes({name: each[:, index] for name, each in self.directions.items()}, self.bias[index])

    def to(self, device: torch.device) -> "Probes":
        moved = {name: each.to(device).contiguous() for name, each in self.directions.items()}
        return Probes(moved, self.bias.to(device))


class Groups(NamedTuple):
    """T groups in a class of N samples.

    Attributes:
        probes: They score in deviations of the other classes' scores.
        scores: N×T, each from a probe that the sample did not help to shape.
        members: N×T.
    """

    probes: Probes
    scores: Tensor
    members: Tensor


def find_groups(own: Features, others: Features, maps: list[str], doubt: Tensor, known: Tensor) -> Groups:
    """Search from several starts in every lens, and from the samples whose labels look wrong.

    Args:
        own: The class's samples, as unit vectors.
        others: Samples with other labels.
        maps: The lenses that keep an image's layout.
        doubt: How wrong each of the class's labels looks, from about 0 to about 1.
        known: N×S further starts.
    """
    usual = {name: vectors.mean(0) for name, vectors in others.items()}
    few = {name: vectors[:FEW] for name, vectors in others.items()}
    doubted = torch.stack([_at_least(doubt, doubt > level) for level in (0.5, 0.8)], 1)
    starts = [known, _refine(own, few, usual, doubted, NARROW_ROUNDS, doubted[:, :1]).members]
    for name, vectors in own.items():
        lens = {name: vectors}
        members = torch.cat([_starts(vectors, few[name], usual[name], name in maps), doubted[:, :1]], 1)
        allowed = torch.cat([torch.ones_like(members[:, 1:]), doubted[:, :1]], 1)
        starts.append(_refine(lens, few, usual, members, NARROW_ROUNDS, allowed).members)
    members = _refine(own, few, usual, torch.cat(starts, 1), JOINT_ROUNDS).members
    return _refine(own, others, usual, members, 1)


def fit_probes(own: Features, others: Features, members: Tensor) -> Groups:
    """Return the probes that best pick out given groups."""
    usual = {name: vectors.mean(0) for name, vectors in others.items()}
    return Groups(*_fit(own, others, usual, members), members)


def _starts(own: Tensor, others: Tensor, usual: Tensor, is_map: bool) -> Tensor:
    """Return two guesses: the samples furthest along the class's mean, and a rarer kind of group."""
    direction = own.mean(0) - usual
    if is_map:  # A rare, small trigger stands out in a few entries of the mean, and is lost in their sum.
        kept = direction.abs().topk(min(SPARSE_ENTRIES, len(direction))).indices
        rare = _furthest(own[:, kept], others[:, kept], direction[kept])
    else:  # The tightest knot of samples that the other classes have no match for.
        anchors, count = own[:ANCHORS], min(SMALLEST, len(own), len(others))
        near, near_others = ((anchors @ vectors.T).topk(count) for vectors in (own, others))
        knot = near.indices[(near.values[:, 1:].mean(1) - near_others.values.mean(1)).argmax(0, True)]
        rare = torch.zeros_like(own[:, 0], dtype=torch.bool).scatter(0, knot[0], True)
    return torch.stack([_furthest(own, others, direction), rare], 1)


def _furthest(own: Tensor, others: Tensor, direction: Tensor) -> Tensor:
    centre, spread = baseline(others @ direction)
    scores = (own @ direction - own.square().sum(1) / len(own) - centre) / spread
    return _at_least(scores, scores > scores.quantile(0.9).clamp(max=3))


def _refine(
    own: Features,
    others: Features,
    usual: Features,
    members: Tensor,
    rounds: int,
    allowed: Tensor | None = None,
) -> Groups:
    allowed = torch.ones_like(members) if allowed is None else allowed
    for _ in range(rounds):
        probes, scores = _fit(own, others, usual, members)
        members = _at_least(scores.masked_fill(~allowed, -torch.inf), allowed & regroup(scores, members))
    return Groups(probes, scores, members)


def regroup(scores: Tensor, members: Tensor) -> Tensor:
    """Return the samples that are nearer in score to the members than to the rest."""
    midpoint = (mean_of(scores, members) + mean_of(scores, ~members).clamp(min=0)) / 2
    return scores > midpoint.clamp(min=LEAST_THRESHOLD)


def _fit(own: Features, others: Features, usual: Features, members: Tensor) -> tuple[Probes, Tensor]:
    """Find each lens's direction, and weigh the lenses by Fisher's discriminant. Returns the scores too."""
    # The contrast is with the rest of the class as much as with the other classes, so that what the
    # whole class shares does not count.
    weights = members / members.sum(0).clamp(min=1) - 0.5 * ~members / ((~members).sum(0) + 20)
    directions = {
        name: weights.T @ each - weights.sum(0)[:, None] * usual[name] for name, each in own.items()
    }
    inside = torch.stack([own[name] @ each.T - weights for name, each in directions.items()], -1)
    outside = torch.stack([others[name] @ each.T for name, each in directions.items()], -1)
    centre, spread = baseline(outside)
    inside, outside = (inside - centre) / spread, (outside - centre) / spread

    masks = members[..., None], ~members[..., None]
    lead = mean_of(inside, masks[0]) - mean_of(inside, masks[1]).clamp(min=0)
    tame = F.normalize(outside.clamp(max=4), dim=0).transpose(0, 1)
    correlation = tame.mT @ tame + 0.3 * torch.eye(len(own), device=tame.device)
    shares = torch.linalg.solve_ex(correlation, lead).result.clamp(min=1e-3)
    joint_centre, joint_spread = baseline((outside * shares).sum(-1))
    scales = shares / spread / joint_spread[:, None]
    probes = Probes(
        {name: each.T * scales[:, index] for index, (name, each) in enumerate(directions.items())},
        -(centre * scales).sum(1) - joint_centre / joint_spread,
    )
    return probes, ((inside * shares).sum(-1) - joint_centre) / joint_spread


def baseline(scores: Tensor) -> tuple[Tensor, Tensor]:
    """The centre and the spread of honest scores, from the lower side: cover samples may crowd the upper."""
    centre = scores.mean(0)
    centre = mean_of(scores, scores <= centre + 2 * (scores - centre).square().mean(0).sqrt())
    return centre, (2 * (scores - centre).clamp(max=0).square().mean(0)).sqrt() + 1e-9


def _at_least(scores: Tensor, chosen: Tensor) -> Tensor:
    """Add the highest scores to a choice, so that it is never empty."""
    return chosen.scatter(0, scores.topk(min(SMALLEST, len(scores)), dim=0).indices, True)


def mean_of(values: Tensor, mask: Tensor) -> Tensor:
    """Average down each column where the mask is set."""
    return (values * mask).sum(0) / mask.sum(0).clamp(min=1)
