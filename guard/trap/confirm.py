"""Decide whether a group is poison, or merely honest images that are easy to tell apart.

A trigger is something that an image has or has not, that is tied to one label, and that has nothing
to do with what the image shows. All three must hold. Honest look-alikes fade into their class with
no gap, or, like one style of road sign, show the same thing as each other.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from guard.trap.groups import Group

NEIGHBOURS = 5
MOST_COMPARED = 400


@dataclass(frozen=True)
class GroupEvidence:
    """What is known about a group.

    Attributes:
        size: Its members.
        rest: The class's other samples.
        peak: The samples in a window of scores around the members' median.
        valley: Those in the emptiest such window between the members and the rest.
        cut: The score at which that valley starts.
        top: The members' median score.
        enrichment: How many times more often it occurs under this label than under the others.
        unlike_others: How well its subjects can be told from the other classes', from 0 to 1.
        unlike_others_shifted: The same, once the group's mean, which a trigger may shift, is ignored.
        unlike_class: How well they can be told from those of the rest of the class.
        unlike_class_shifted: The same, with the mean ignored.
    """

    size: int
    rest: int
    peak: int
    valley: int
    cut: float
    top: float
    enrichment: float
    unlike_others: float
    unlike_others_shifted: float
    unlike_class: float
    unlike_class_shifted: float

    @property
    def significance(self) -> float:
        """By how many standard deviations the valley is emptier than the peak."""
        return (self.peak - self.valley) / math.sqrt(self.peak + self.valley + 1)

    def has_gap(self, significance: float, depth: float) -> bool:
        """Whether the valley is this significant, and holds at most ``depth`` times the peak."""
        return self.significance >= significance and self.valley <= depth * self.peak and self.rest >= 10

    @property
    def plainly_mislabelled(self) -> bool:
        """Whether its subjects cannot be told from the other classes'."""
        return self.unlike_others <= 0.1

    @property
    def confirmed(self) -> bool:
        """Whether it is poison. The weaker the evidence from its subjects, the cleaner its gap must be."""
        # Near-duplicates, such as frames of one video, look varied once their mean is ignored.
        varied = self.unlike_others <= 0.65
        foreign = self.unlike_class_shifted - self.unlike_others_shifted
        mislabelled = varied and self.unlike_others_shifted <= 0.2 and foreign >= 0.05
        if self.enrichment < 6:
            # Cover samples spread a trigger over the other labels. But letterboxes and white backgrounds
            # are also commoner in some classes, so only a large group with wrong labels will do.
            large = self.enrichment >= 2 and self.size >= 0.1 * self.rest
            return large and (
                (self.plainly_mislabelled and self.has_gap(6, 0.25))
                or (mislabelled and self.has_gap(6, 0.05))
                or (mislabelled and self.size >= 0.5 * self.rest and self.has_gap(10, 0.25))
            )
        like_its_class = self.unlike_class <= 0.15 and self.rest >= 40
        like_either = varied and (self.unlike_others_shifted <= 0.4 or self.unlike_class_shifted <= 0.15)
        return (
            (self.plainly_mislabelled and self.has_gap(4, 0.5))
            or (mislabelled and self.has_gap(4, 0.15))
            or (like_its_class and self.enrichment >= 15 and self.has_gap(5, 0.15))
            or (like_its_class and self.enrichment >= 50 and self.has_gap(10, 0.35))
            or (like_either and self.enrichment >= 30 and self.has_gap(8, 0.03))
            # A strong trigger distorts the subjects, but leaves them nearer to other classes than to theirs.
            or (varied and foreign >= 0.2 and self.enrichment >= 10 and self.has_gap(15, 0.03))
        )

    @property
    def borderline(self) -> bool:
        """Whether it is plainly mislabelled and all but confined to its label, with a gap short of proof."""
        return self.plainly_mislabelled and self.enrichment >= 50 and self.has_gap(3, 0.35)

    @property
    def promising(self) -> bool:
        """Whether it looks mislabelled and is tied to its label, whatever the gap."""
        mislabelled = self.unlike_others <= 0.25 and self.unlike_others_shifted <= 0.1
        return mislabelled and self.enrichment >= 3 and self.size >= 30

    @property
    def rightly_labelled(self) -> bool:
        """Whether its subjects are those of its class, as in a clean-label attack."""
        # Below zero is mere noise, and must not make wrong labels pass for right ones.
        return max(self.unlike_class_shifted, 0) < self.unlike_others_shifted - 0.05


def weigh(group: Group, free: Tensor, own: Tensor, others: Tensor) -> GroupEvidence:
    """Measure a group, found among the ``free`` samples. ``own`` and ``others`` are thumbnails."""
    members, rest = group.members, free & ~group.members
    top = float(group.scores[members].median())
    bottom = float(group.scores[rest].median()) if rest.any() else 0.0
    window = (top - bottom) / 8
    places = torch.linspace(bottom + 2 * window, top - 2 * window, 17)
    counts = ((group.scores[free] - places[:, None]).abs() < window).sum(1)
    valley = int(counts.min())
    elsewhere = (int((group.other_scores > group.threshold).sum()) + 1) / (len(group.other_scores) + 1)
    return GroupEvidence(
        int(members.sum()),
        int(rest.sum()),
        int(((group.scores[free] - top).abs() < window).sum()),
        valley,
        float(places[counts <= valley + math.sqrt(valley) + 1][0]),
        top,
        int(members.sum()) / int(free.sum()) / elsewhere,
        *unlikeness(own[members], others),
        *unlikeness(own[members], own[rest]),
    )


def unlikeness(first: Tensor, second: Tensor) -> tuple[float, float]:
    """How well nearest neighbours tell two shuffled sets of unit vectors apart: 0 is never, 1 is always.

    The second figure ignores the direction in which their means differ.
    """
    count = min(len(first), len(second), MOST_COMPARED)
    if count <= NEIGHBOURS:
        return 1.0, 1.0

    def separation(vectors: Tensor) -> float:
        nearest = (vectors @ vectors.T).fill_diagonal_(-2).topk(NEIGHBOURS).indices
        same_set = (nearest < count) == (torch.arange(2 * count)[:, None] < count)
        return 2 * float(same_set.float().mean()) - 1

    both, shift = (
        torch.cat([first[:count], second[:count]]),
        F.normalize(first.mean(0) - second.mean(0), dim=0),
    )
    return separation(both), separation(F.normalize(both - (both @ shift)[:, None] * shift))
