"""Find poison that is spread over many labels, as where a trigger sends each class to the next.

No one label gives such a trigger away. But it is common among the samples whose label the decoy
rejects, and rare among the others, so those two sets take the place of a class and the rest.
"""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor
from torch.nn import functional as F

from guard.data import Batch, Feed
from guard.trap.confirm import NEIGHBOURS, GroupEvidence
from guard.trap.context import Context
from guard.trap.lenses import CONTENT, GUESS, Features, fit_whiteners, join
from guard.trap.screen import EVERY_CLASS
from guard.trap.search import MOST_PER_CLASS, Candidate, groups_in_turn

FEWEST = 100
MOST_AGREEMENT = 0.3


def search_all_to_all(
    view: Feed, labels: Tensor, extract: Callable[[Batch], Features], context: Context
) -> list[Candidate]:
    """Return each group of wrongly labelled samples that share a trigger.

    Where several lenses see one group, the sharpest keeps it.
    """
    kept, taken = [], view.ids[:0]
    for candidate in sorted(
        _confirmed(view, labels, extract, context), key=lambda candidate: -candidate.evidence.significance
    ):
        if torch.isin(candidate.members, taken).float().mean() < 0.5:
            kept.append(candidate)
            taken = torch.cat([taken, candidate.members])
    return kept


def _confirmed(
    view: Feed, labels: Tensor, extract: Callable[[Batch], Features], context: Context
) -> Iterator[Candidate]:
    ids = view.ids[torch.randperm(len(view.ids))[:MOST_PER_CLASS]]
    if len(ids) < FEWEST:
        return
    features = join(context.map(view.select(ids), extract), len(ids))
    content, y = features[CONTENT], labels[ids]
    rejected = features[GUESS] != y
    for whitener in fit_whiteners(features) if 0 < rejected.sum() < len(ids) else ():
        vectors = whitener(features.pop(whitener.lens), in_place=True)
        sets = vectors[rejected], vectors[~rejected], content[rejected], content[~rejected]
        for group, evidence in groups_in_turn(*sets, whitener.is_map):
            members = vectors @ group.direction + group.bias > evidence.cut
            if _stands_apart(evidence, y[members]) and agreement(content, y, members) <= MOST_AGREEMENT:
                yield Candidate(EVERY_CLASS, whitener, group, evidence, ids[members])
        del vectors, sets


def _stands_apart(evidence: GroupEvidence, labels: Tensor) -> bool:
    """Whether a group has a gap, shows all kinds of subject, and is not mostly of one label."""
    varied = evidence.unlike_others <= 0.65 and evidence.unlike_others_shifted <= 0.3
    spread = len(labels) > 0 and int(labels.bincount().max()) <= 0.7 * len(labels)
    return evidence.has_gap(5, 0.15) and evidence.enrichment >= 1.5 and varied and spread


def agreement(content: Tensor, labels: Tensor, members: Tensor) -> float:
    """How often members have the labels of the honest images that they resemble.

    It is 0 at chance, and 1 where they do so as often as honest images, as cover samples do.
    """
    honest, known = content[~members], labels[~members]
    if len(honest) <= NEIGHBOURS:
        return 1.0

    def above_chance(similarity: Tensor, given: Tensor) -> float:
        matches = (known[similarity.topk(NEIGHBOURS).indices] == given[:, None]).float().mean()
        return float(matches - (given[:, None] == known).float().mean())

    unshifted = F.normalize(content[members] - content[members].mean(0) + honest.mean(0))
    usual = above_chance((honest[:1024] @ honest.T).fill_diagonal_(-2), known[:1024])
    return above_chance(unshifted @ honest.T, labels[members]) / usual if usual > 0.02 else 1.0
