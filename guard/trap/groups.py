"""Find the samples of one class that share something which neither their class nor the others have.

Each search starts from a guess, and alternates between a linear probe and its members. All of a class's
searches run side by side, one in each column, and none reads from the device.
"""

from collections.abc import Sequence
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
KNOT = 16  # Samples.
JOINT_KNOTS = 6
WIDENED = 3
FEW = 384  # The samples to compare with, until the last round.
KNEE = 3.0  # The score from which ``soften`` is logarithmic.

# How much of a probe's contrast is with the rest of its class, and not with the other classes. A rare group
# must not drift towards what its whole class shares. A wide one must take in the poison that is in that rest.
RARE, USUAL, WIDE = 1.0, 0.5, 0.25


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
        leads: For each lens, by how many deviations it alone sets each group apart.
    """

    probes: Probes
    scores: Tensor
    members: Tensor
    leads: Features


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
    found = _refine(own, few, usual, doubted, USUAL, NARROW_ROUNDS, doubted[:, :1]).members
    starts: list[tuple[Tensor, Tensor | float]] = [(known, USUAL), (found, USUAL)]
    near = near_others = torch.zeros(())
    for name, vectors in own.items():
        inside, outside = _likeness(vectors, few[name])
        near, near_others, direction = near + inside, near_others + outside, vectors.mean(0) - usual[name]
        guesses = [(doubted[:, :1], USUAL), (_furthest(vectors, few[name], direction), USUAL)]
        guesses.append((_knots(inside, outside, 1), RARE))
        if (
            name in maps
        ):  # A rare, small trigger stands out in a few entries of the mean, and not in their sum.
            kept = direction.abs().topk(min(SPARSE_ENTRIES, len(direction))).indices
            guesses.append((_furthest(vectors[:, kept], few[name][:, kept], direction[kept]), USUAL))
        members, contrasts = _side_by_side(guesses)
        allowed = torch.cat([doubted[:, :1], torch.ones_like(members[:, 1:])], 1)
        found = _refine({name: vectors}, few, usual, members, contrasts, NARROW_ROUNDS, allowed).members
        starts.append((found, contrasts))
    members, contrasts = _side_by_side([*starts, (_knots(near, near_others, JOINT_KNOTS), RARE)])
    _, scores, members, _ = _refine(own, few, usual, members, contrasts, JOINT_ROUNDS)
    strength = ((scores - KNEE) * members).sum(0)
    strongest = torch.cat(
        [each.topk(WIDENED).indices for each in (strength, strength / members.sum(0).sqrt())]
    )
    wide = _refine(own, few, usual, members[:, strongest], WIDE, JOINT_ROUNDS).members
    return _refine(own, others, usual, *_side_by_side([(members, contrasts), (wide, WIDE)]), 1)


def fit_probes(own: Features, others: Features, members: Tensor) -> Groups:
    """Return the probes that best pick out given groups."""
    usual = {name: vectors.mean(0) for name, vectors in others.items()}
    return _fit(own, others, usual, members, USUAL)


def regrow(own: Features, others: Features, members: Tensor) -> Groups:
    """Let groups that were found among some of the samples settle among all of them."""
    usual = {name: vectors.mean(0) for name, vectors in others.items()}
    return _refine(own, others, usual, members, USUAL, 2)


def _side_by_side(searches: Sequence[tuple[Tensor, Tensor | float]]) -> tuple[Tensor, Tensor]:
    """Join the members of several searches, and their contrasts."""
    contrasts = [each * torch.ones(members.shape[1], device=members.device) for members, each in searches]
    return torch.cat([members for members, _ in searches], 1), torch.cat(contrasts)


def _likeness(own: Tensor, others: Tensor) -> tuple[Tensor, Tensor]:
    """Return how like some of a class's samples are to all of them, and to the others, in deviations."""
    inside, outside = own[:ANCHORS] @ own.T, own[:ANCHORS] @ others.T
    spread = outside.square().mean().sqrt() + 1e-9
    return inside / spread, outside / spread


def _knots(inside: Tensor, outside: Tensor, count: int) -> Tensor:
    """Return the tightest knots of samples that the other classes have no match for."""
    size = min(KNOT, inside.shape[1] // 2, outside.shape[1])
    near, rivals = inside.topk(size), max(2, size * min(outside.shape[1], inside.shape[1]) // inside.shape[1])
    tightness = near.values[:, size // 2 :].mean(1) - outside.topk(min(rivals, size)).values.mean(1)
    knots = []
    for _ in range(count):
        knot = near.indices[tightness.argmax(0, True)][0]
        knots.append(torch.zeros_like(inside[0], dtype=torch.bool).scatter(0, knot, True))
        tightness = tightness.masked_fill(knots[-1][near.indices].float().mean(1) > 0.2, -torch.inf)
    return torch.stack(knots, 1)


def _furthest(own: Tensor, others: Tensor, direction: Tensor) -> Tensor:
    centre, spread = baseline(others @ direction)
    scores = (own @ direction - own.square().sum(1) / len(own) - centre) / spread
    return _at_least(scores, scores > scores.quantile(0.9).clamp(max=3))[:, None]


def _refine(
    own: Features,
    others: Features,
    usual: Features,
    members: Tensor,
    contrasts: Tensor | float,
    rounds: int,
    allowed: Tensor | None = None,
) -> Groups:
    allowed = torch.ones_like(members) if allowed is None else allowed
    for _ in range(rounds):
        probes, scores, _, leads = _fit(own, others, usual, members, contrasts)
        chosen = allowed & regroup(scores, members, contrasts == WIDE)
        members = _at_least(scores.masked_fill(~allowed, -torch.inf), chosen)
    return Groups(probes, scores, members, leads)


def soften(scores: Tensor) -> Tensor:
    """Draw high scores together. A trigger shows many times more strongly in some images than in others."""
    return KNEE * (scores / KNEE).asinh()


def harden(soft: Tensor) -> Tensor:
    """Undo ``soften``."""
    return KNEE * (soft / KNEE).sinh()


def regroup(scores: Tensor, members: Tensor, wide: Tensor | bool = False) -> Tensor:
    """Return the samples that are nearer in score to the members than to the rest.

    A ``wide`` group takes all that are nearer to them than to the other classes, on the softened scale.
    """
    midpoint = (mean_of(scores, members) + mean_of(scores, ~members).clamp(min=0)) / 2
    low = harden(mean_of(soften(scores), members) / 2)
    return scores > (midpoint + wide * (low - midpoint)).clamp(min=LEAST_THRESHOLD)


def _fit(
    own: Features, others: Features, usual: Features, members: Tensor, contrasts: Tensor | float
) -> Groups:
    """Find each lens's direction, and weigh the lenses by Fisher's discriminant."""
    weights = members / members.sum(0).clamp(min=1) - contrasts * ~members / ((~members).sum(0) + 20)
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
    scores = ((inside * shares).sum(-1) - joint_centre) / joint_spread
    return Groups(probes, scores, members, dict(zip(own, lead.T, strict=True)))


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


def median_of(values: Tensor, mask: Tensor) -> Tensor:
    """The same for the median."""
    return values.masked_fill(~mask, torch.nan).nanmedian(0).values.nan_to_num()
