"""Two ways in which confirmed poison leads to more: its trigger under other labels, and its wrong labels."""

from collections.abc import Iterator

import torch
from torch import Tensor

from guard.trap.bank import Bank
from guard.trap.experiment import Reference, Trial
from guard.trap.opinion import margins, wrong_labels
from guard.trap.search import CLEAR, Candidate, Search

SIGNIFICANCE = 3.0  # Standard deviations.
REJECTED = 0.5  # The wrongness from which a straggler is counted.
FOREIGN = 0.25  # Enough, for a group whose trigger is known.
LEAST_SHARE = 0.03  # Of any class's honest labels, this many may be rejected.
ONE_SIDED = 0.4  # The largest share of stragglers that may be taken for any one class.
ROUNDS = 4


def further_targets(group: Candidate, search: Search, known: set[int]) -> Iterator[tuple[Candidate, Bank]]:
    """Yield the groups that carry a confirmed group's trigger under a few other labels, not ``known`` yet.

    They may be too small to be confirmed by themselves. A trigger under many labels is left to the search
    across classes, since it is either all-to-all or on cover samples.
    """
    reference = search.reference
    scores = group.probe(reference.bank.vectors)[:, None]
    classes = set(
        (reference.bank.labels[scores[:, 0] > group.level].bincount() >= 3).nonzero()[:, 0].tolist()
    )
    if len(classes - known) > max(1, (len(search.sizes) - 1) // 3):
        return
    for label, own in search.classes(classes - known):
        inside = group.probe(own.vectors)[:, None]
        for found in search.judge(label, own, inside, inside > group.level, scores[reference.others(label)]):
            if found.evidence.foreign >= FOREIGN and found.evidence.depth >= CLEAR:
                yield found, own


def stragglers(trial: Trial, caught: Tensor) -> Tensor:
    """Mark the wrong labels that are left in a target class, if they are far more than other classes have.

    A trigger may not show in every image: solarising leaves a dark one as it was.
    """
    reference, rejected = trial.reference, torch.zeros_like(caught)
    labels = reference.bank.labels
    right, wrong = (margins(reference.logits, each).median() for each in (labels, wrong_labels(labels)))
    least = (right + REJECTED * (wrong - right)).clamp(max=0)
    for _ in range(ROUNDS):
        experiment = trial((caught | rejected)[:, None])
        rejected = (experiment.given.margins[:, 0] < least) & ~caught
    # The hard images of an honest class are mostly taken for one class that is like it.
    varied = experiment.guesses[rejected, 0].bincount(minlength=1).max() <= ONE_SIDED * rejected.sum()
    expected = _highest_share(reference, trial.others, least).clamp(min=LEAST_SHARE) * (~caught).sum()
    enough = rejected.sum() >= (2 * expected).maximum(expected + SIGNIFICANCE * (expected + 1).sqrt())
    return rejected & enough & varied & (~(caught | rejected)).sum().ge(3)


def _highest_share(reference: Reference, rows: Tensor, least: Tensor) -> Tensor:
    """Return the share of margins below ``least`` that nine classes in ten stay under."""
    labels = reference.bank.labels[rows]
    low = margins(reference.logits[rows], labels) < least
    sizes = labels.bincount()
    shares = (labels[low].bincount(minlength=len(sizes)) + 10 * low.float().mean()) / (sizes + 10)
    return shares[sizes > 0].quantile(0.9)
