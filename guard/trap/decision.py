"""The one decision: how much a group's evidence looks like poison, and how much is enough.

A group must pass two tests: that it looks like poison at all, and that it is tied to a label or to wrong
labels. Each test is the highest of a few weighted sums, which stand for the ways in which poison shows. No
weight is negative, so more evidence never lowers the score. ``python -m recipes.benchmarks.fitting.decision``
fits the weights and the thresholds, and writes ``weights.py``.
"""

from functools import cache

import torch
from torch import Tensor

from guard.trap.evidence import GroupEvidence
from guard.trap.weights import BIASES, CONFIRMED, DOUBTFUL, EXCESS, LEFT_OUT, WEIGHTS

__all__ = ["CONFIRMED", "DOUBTFUL", "LEFT_OUT"]

TESTS = 2
# A group is only doubtful if it has fewer members: so few look alike too easily, as shots of a scene do.
FEWEST_CONFIRMED = 15
# Or if its class has no excess of wrong labels, and less than this share of all the images with its mark: any
# large set holds odd kinds, such as framed pictures, in every class, and they teach no one label. The lower
# share is for a group that is foreign to its class, since an attacker may add cover samples.
LEAST_CONCENTRATION, LEAST_WITH_COVER, LEAST_EXCESS = 1 / 2, 1 / 3, 3.0
FOREIGN = 0.4

# Each figure counts between these bounds. So none can make up for the lack of all others, and an honest
# group does not turn into poison by being larger.
LINEAR = {
    "minority": (0, 0.9),
    "gap": (0, 10),
    "depth": (0, 1),
    "agreement": (0, 10),
    "excess": (0, 10),
    "foreign": (0, 1.1),
    "surplus": (0, 14),
    "claim": (-0.3, 1),
    "estrangement": (0, 1.1),
    "variety": (0.2, 1),
    "familiarity": (0.3, 1.1),
    "spread": (0.1, 1),
    "scatter": (0.2, 1),
    "subject_scatter": (0.2, 1),
    "edge_scatter": (0, 1),
}
LOGARITHMIC = {
    "size": (10, 60),
    "separation": (3, 40),
    "parting": (2, 14),
    "surface": (1, 25),
    "superficiality": (0.4, 4),
    "enrichment": (1, 300),
    "breadth": (0.2, 3),
    "widening": (0.3, 3),
}
BOUNDS = torch.tensor([(LINEAR | LOGARITHMIC)[name] for name in GroupEvidence._fields]).T


def terms(evidence: Tensor) -> Tensor:
    """Map rows of ``GroupEvidence`` to [0, 1], in order. Each figure gives three terms, ever sooner spent."""
    logarithmic = torch.tensor([name in LOGARITHMIC for name in GroupEvidence._fields])
    floor, ceiling, value = (
        torch.where(logarithmic, each.log(), each) for each in (*BOUNDS, evidence.clamp(*BOUNDS))
    )
    lack = (ceiling - value) / (ceiling - floor)
    return torch.cat([1 - lack**power for power in (1, 2, 4)], -1)


def combine(sums: Tensor) -> Tensor:
    """Return the softly lowest of the tests, of which each is the softly highest of its sums."""
    return -sums.unflatten(-1, (TESTS, -1)).logsumexp(-1).neg().logsumexp(-1)


def suspicion(evidence: Tensor, concentration: Tensor | float = 1.0) -> Tensor:
    """Score rows of ``GroupEvidence``. A group is ``DOUBTFUL`` or ``CONFIRMED`` from those scores up."""
    score, figures = combine(terms(evidence) @ _weights() + torch.tensor(BIASES)), _by_name(evidence)
    least = torch.where(figures["foreign"] >= FOREIGN, LEAST_WITH_COVER, LEAST_CONCENTRATION)
    tied = (figures["excess"] >= LEAST_EXCESS) | (concentration >= least)
    return score.where(tied & (figures["size"] >= FEWEST_CONFIRMED), score.clamp(max=CONFIRMED - 0.01))


def _by_name(evidence: Tensor) -> dict[str, Tensor]:
    return dict(zip(GroupEvidence._fields, evidence.unbind(-1), strict=True))


@cache
def _weights() -> Tensor:
    return torch.tensor([WEIGHTS[name] for name in GroupEvidence._fields]).transpose(0, 1).flatten(0, 1)


def looks_mislabelled(evidence: GroupEvidence, classes: int, likeness: float = 0) -> bool:
    """Whether it shares a mark, and its subjects seem to come from other classes. It is not trained on.

    Much of a class, taken for one other class, is more likely an honest kind that the rest does not show.
    """
    varied = classes > 2 and evidence.variety >= 0.6
    # A trigger can spoil the subjects so far that no other class claims them, though their own does not.
    spoiled = varied and evidence.variety >= 0.75 and evidence.estrangement >= 0.6
    foreign = evidence.foreign >= FOREIGN and (varied or evidence.minority >= 2 / 3)
    marked = evidence.separation >= 4.5 and evidence.surplus >= 3
    return marked and (foreign or spoiled) and not _like_its_class(evidence, likeness)


def wrong_labels(evidence: Tensor) -> Tensor:
    """Return by how many deviations each group gives its class too many wrong labels, from all sides."""
    figures = _by_name(evidence)
    return figures["excess"].minimum(figures["surplus"]) * (figures["variety"] >= 0.75)


def unexplained(evidence: GroupEvidence, classes: int) -> bool:
    """Whether its class has more wrong labels than noise gives. It is doubtful though no trigger shows."""
    return classes > 2 and float(wrong_labels(torch.tensor(evidence))) >= EXCESS


def rightly_labelled(evidence: GroupEvidence, likeness: float = 0) -> bool:
    """Whether its subjects are those of its class, as in a clean-label attack.

    ``likeness`` is by how much its thumbnails are more like its class's than like the others'.
    """
    return _like_its_class(evidence, likeness) or (evidence.foreign < FOREIGN and evidence.variety < 0.8)


def is_remainder(evidence: GroupEvidence) -> bool:
    """Whether it is the honest part of a class whose other samples come from all over the data.

    The experiment judges such a group by the poison, and so says nothing about it.
    """
    return evidence.widening < 0.5 and evidence.breadth > 2 * evidence.widening


def _like_its_class(evidence: GroupEvidence, likeness: float) -> bool:
    return likeness >= max(0.05, 0.6 / evidence.size**0.5)  # Chance alone gives a small group some.
