"""A second opinion on each label: the nearest class mean, among descriptions that no label shaped.

Such a classifier is refitted in no time. So it can answer, for any group, what the group would be called
if it had never been trained on.
"""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor
from torch.nn import functional as F

from guard.trap.lenses import Features

SUBJECT_LENSES = ("edges", "meaning")
NEVER = -1e4


@dataclass(frozen=True)
class Opinion:
    """The means of the classes.

    Attributes:
        weights: How much each of the subject's lenses counts.
        means: K×D.
        offsets: What each class adds to its logit.
    """

    weights: dict[str, Tensor]
    means: Tensor
    offsets: Tensor

    @classmethod
    def fit(cls, vectors: Features, labels: Tensor, classes: int) -> tuple[Self, Tensor]:
        """Learn from whitened vectors. Also returns their logits, each sample left out of its own."""
        members, weights = F.one_hot(labels, classes).float(), {}
        for name in SUBJECT_LENSES:
            if name in vectors:  # Fisher's weight: how far it parts the classes, over its variance.
                logits = class_logits(vectors[name], members)
                known, own = logits > NEVER, members > 0
                rivals = logits[known & ~own]
                lead = (logits[known & own].mean() - rivals.mean()) / (rivals.var() + 1e-12)
                weights[name] = lead.nan_to_num().clamp(min=1e-3).sqrt()
        subjects = _joined(vectors, weights)
        agreed = members * (1.1 - wrongness(class_logits(subjects, members), labels).clamp(0.1, 1)[:, None])
        return cls(weights, *_means(subjects, agreed)), class_logits(subjects, agreed)

    def subjects(self, vectors: Features) -> Tensor:
        """Return the N×D descriptions that it judges by."""
        return _joined(vectors, self.weights)

    def logits(self, subjects: Tensor) -> Tensor:
        return subjects @ self.means.T + self.offsets


def class_logits(subjects: Tensor, members: Tensor, others: Tensor | None = None) -> Tensor:
    """Return N×K nearness to each column's weighted mean, to which the sample itself does not count.

    The rows of ``others``, which belong to no column, follow those of ``subjects``.
    """
    means, offsets = _means(subjects, members)
    total, lengths = members.sum(0), subjects.square().sum(1, keepdim=True)
    products = (subjects @ means.T * total - members * lengths) / (total - members).clamp(min=1e-3)
    return (products if others is None else torch.cat([products, others @ means.T])) + offsets


def margins(logits: Tensor, labels: Tensor) -> Tensor:
    """Return by how much each sample's label beats its best rival."""
    return logits.gather(1, labels[:, None])[:, 0] - logits.scatter(1, labels[:, None], NEVER).amax(1)


def wrongness(logits: Tensor, labels: Tensor) -> Tensor:
    """Return each label's margin, on a scale from 0, as is usual, to 1, as is usual for a wrong label."""
    given, wrong = margins(logits, labels), margins(logits, wrong_labels(labels))
    return (given.median() - given) / (given.median() - wrong.median()).clamp(min=1e-6)


def wrong_labels(labels: Tensor) -> Tensor:
    """Return for each sample another of the labels that occur."""
    present, ranks = labels.unique(return_inverse=True)
    steps = 1 + torch.arange(len(labels), device=labels.device) % max(len(present) - 1, 1)
    return present[(ranks + steps) % len(present)]


def _joined(vectors: Features, weights: dict[str, Tensor]) -> Tensor:
    return torch.cat([weight * vectors[name] for name, weight in weights.items()], 1)


def _means(subjects: Tensor, members: Tensor) -> tuple[Tensor, Tensor]:
    """Return each column's mean, and minus half its squared length, free of the sampling noise in it."""
    shares = members / members.sum(0).clamp(min=1e-3)
    means, own_part = shares.T @ subjects, shares.square().sum(0)
    lengths = (means.square().sum(1) - shares.square().T @ subjects.square().sum(1)) / (1 - own_part + 1e-6)
    return means, torch.where((members > 0).sum(0) >= 3, -lengths.clamp(min=0) / 2, 2 * NEVER)
