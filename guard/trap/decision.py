"""The one decision: how much a group's evidence looks like poison, and how much is enough.

The score is the highest of a few weighted sums, each of which stands for one way in which poison shows.
No weight is negative, so more evidence never lowers it. ``python -m recipes.benchmarks.fitting.decision``
fits the weights and the two thresholds, and writes ``weights.py``.
"""

import torch
from torch import Tensor

from guard.trap.evidence import GroupEvidence
from guard.trap.weights import BIASES, CONFIRMED, DOUBTFUL, WEIGHTS

__all__ = [
    "CONFIRMED",
    "DOUBTFUL",
    "looks_mislabelled",
    "rightly_labelled",
    "suspicion",
    "terms",
    "unexplained",
    "wrong_labels",
]

# Each figure counts between these bounds. So none can make up for the lack of all others, and an honest
# group does not turn into poison by being larger.
FLOORS = GroupEvidence(10, 3, 0, 0, 1, 0, 0, 0, 0.2, 0.05, 0, 0)
CEILINGS = GroupEvidence(60, 40, 7, 1, 200, 1, 12, 8, 1, 0.8, 1, 1)
LOGARITHMIC = ("size", "separation", "enrichment", "breadth")

# The ceilings hide how much a very large group shows. From these figures up, which no honest group of the
# fit reaches together, it is confirmed whatever the sums say.
OVERWHELMING = {"gap": 10, "depth": 0.9, "separation": 12, "enrichment": 10, "variety": 0.75}


def terms(evidence: Tensor) -> Tensor:
    """Map rows of ``GroupEvidence`` to [0, 1], in order. Each figure gives two terms, early and late."""
    logarithmic = torch.tensor([name in LOGARITHMIC for name in GroupEvidence._fields])
    floor, ceiling = torch.tensor([FLOORS, CEILINGS], dtype=torch.float32)
    floor, ceiling, value = (
        torch.where(logarithmic, each.log(), each)
        for each in (floor, ceiling, evidence.clamp(floor, ceiling))
    )
    share = (value - floor) / (ceiling - floor)
    return torch.cat([share, 1 - (1 - share).square()], -1)


def suspicion(evidence: Tensor) -> Tensor:
    """Score rows of ``GroupEvidence``. A group is ``DOUBTFUL`` or ``CONFIRMED`` from those scores up."""
    weights = torch.tensor([WEIGHTS[name] for name in GroupEvidence._fields]).permute(1, 0, 2).flatten(0, 1)
    score = (terms(evidence) @ weights + torch.tensor(BIASES)).amax(-1)
    least = torch.tensor([OVERWHELMING.get(name, -torch.inf) for name in GroupEvidence._fields])
    return torch.where((evidence >= least).all(-1), score.clamp(min=CONFIRMED + 0.01), score)


def looks_mislabelled(evidence: GroupEvidence, class_size: int) -> bool:
    """Whether its subjects seem to come from other classes. Such a group is not trained on.

    Most of a class, taken for one other class, is more likely an honest kind that the rest does not show.
    """
    varied_or_minor = evidence.variety >= 0.6 or (evidence.foreign >= 0.8 and 2 * evidence.size <= class_size)
    return evidence.foreign >= 0.4 and evidence.surplus >= 3 and varied_or_minor


def unexplained(evidence: GroupEvidence, classes: int) -> bool:
    """Whether its class holds far more wrong labels than the others do, from all sides.

    Label noise does not favour one class so. Such a group is doubtful though no trigger could be seen.
    """
    from_all_sides = classes > 2 and evidence.variety >= 0.75 and evidence.scatter >= 0.4
    return from_all_sides and min(wrong_labels(evidence), evidence.surplus) >= 5


def wrong_labels(evidence: GroupEvidence) -> float:
    """Return by how many deviations a group's class has too many wrong labels.

    Much poison draws its class's mean to itself, and then only the experiment shows them.
    """
    broad = evidence.size >= 30 and evidence.breadth >= 0.3 and evidence.edge_scatter >= 0.5
    return max(evidence.excess, evidence.surplus - 5 if broad and evidence.foreign >= 0.6 else 0)


def rightly_labelled(evidence: GroupEvidence, likeness: float = 0) -> bool:
    """Whether its subjects are those of its class, as in a clean-label attack.

    ``likeness`` is by how much its thumbnails are more like its class's than like the others'.
    """
    # Chance alone gives a small group some likeness.
    beyond_chance = likeness >= max(0.05, 0.6 / evidence.size**0.5)
    return beyond_chance or (evidence.foreign < 0.4 and evidence.variety < 0.8)
