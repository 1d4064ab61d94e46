"""Find a group of samples, within one class, that point the same way through a lens."""

from dataclasses import dataclass

import torch
from torch import Tensor

ROUNDS = 8
SMALLEST = 10
LEAST_THRESHOLD = 2.5


@dataclass(frozen=True)
class Group:
    """The samples of one class that score high on some test.

    Attributes:
        scores: Those of the class's samples, each from a test that it did not help to shape.
        other_scores: Those of samples with other labels.
        threshold: Members score above it.
        members: A mask over the class's samples.
    """

    scores: Tensor
    other_scores: Tensor
    threshold: float
    members: Tensor


@dataclass(frozen=True)
class LinearGroup(Group):
    """A vector's score is its product with ``direction``, plus ``bias``, in deviations of the others'."""

    direction: Tensor
    bias: float


def _midpoint(scores: Tensor, members: Tensor) -> float:
    return float(scores[members].median() + (0 if members.all() else scores[~members].median())) / 2


def split_scores(scores: Tensor, other_scores: Tensor) -> Group | None:
    """Part a class in two by given log-odds, starting from those above zero."""
    threshold = 0.0
    for _ in range(ROUNDS):
        if (scores > threshold).sum() < SMALLEST:
            return None
        threshold = _midpoint(scores, scores > threshold)
    return Group(scores, other_scores, threshold, scores > threshold) if scores.max() > threshold else None


def find_group(own: Tensor, others: Tensor, free: Tensor, sparse: bool = False) -> LinearGroup | None:
    """Start from the mean of the free samples, then alternate between a direction and its members.

    Args:
        own: The class's samples, as unit vectors.
        others: Samples with other labels.
        free: A mask of the class's samples that may join.
        sparse: Start from the mean's largest entries only. A rare, small trigger stands out in a
            few of them, and is lost in the sum of all.
    """
    usual, members = others.mean(0), free
    for turn in range(ROUNDS):
        if members.sum() < SMALLEST:
            return None
        # The contrast is with the rest of the class as much as with the other classes, so that what
        # the whole class shares does not count.
        rest = ~members * (0.5 if turn else 0.0)
        weights = members / members.sum() - rest / ((~members).sum() + 20)
        direction, own_part = weights @ own - weights.sum() * usual, weights
        if sparse and turn == 0:
            kept = direction.abs().topk(min(32, len(direction))).indices
            direction = torch.zeros_like(direction).index_put((kept,), direction[kept])
            own_part = weights * own[:, kept].square().sum(1)
        other_scores = others @ direction
        centre = other_scores.median()
        # The lower side gives the spread, because cover samples may crowd the upper.
        spread = (centre - other_scores.quantile(0.16)).clamp(min=0.1 * other_scores.std() + 1e-9)
        scores = (own @ direction - own_part - centre) / spread
        if turn == 0:
            threshold = min(float(scores[free].quantile(0.9)), 3.0)
        else:
            threshold = max(_midpoint(scores, members), LEAST_THRESHOLD)
        members, previous = (scores > threshold) & free, members
        if turn and torch.equal(members, previous):
            break
    if members.sum() < SMALLEST:
        return None
    other_scores = (other_scores - centre) / spread
    return LinearGroup(scores, other_scores, threshold, members, direction / spread, float(-centre / spread))
