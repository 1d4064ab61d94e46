"""Give a promising group that showed no gap a second hearing."""

import torch
from torch import Tensor

from guard.data import Feed
from guard.models.decoy import ConvDecoy
from guard.trap.confirm import GroupEvidence, weigh
from guard.trap.context import Context
from guard.trap.groups import split_scores
from guard.trap.lenses import thumbnails
from guard.trap.search import COMPARED, MOST_PER_CLASS
from guard.trap.self_training import RANDOM_VIEWS, learn_triggers, trigger_odds


def follow_up(
    decoy: ConvDecoy, feed: Feed, view: Feed, labels: Tensor, leads: Tensor, context: Context
) -> dict[int, tuple[GroupEvidence, Tensor]]:
    """Give groups that look mislabelled, but showed no gap, a second hearing.

    The network learns the ``leads`` in one half of the data, and then its own catch there. The gap is
    sought in the other half, where memorising cannot fake one. The leads must hold most of a class's
    poison: what they miss is taught as honest.

    Returns:
        For each class that is now confirmed, the evidence and the indices of the members.
    """
    learning, testing = feed.ids[torch.randperm(len(feed.ids))].chunk(2)
    targets, half = labels[leads].unique().tolist(), feed.select(learning)
    views = [view] + [feed] * RANDOM_VIEWS

    def members_of(ids: Tensor, label: int) -> Tensor:
        return ids[labels[ids] == label][:MOST_PER_CLASS]

    def ask(views: list[Feed], ids: Tensor, classes: list[int]) -> Tensor:
        return trigger_odds(decoy, views, ids, classes, context)

    def content(ids: Tensor) -> Tensor:
        return context.collect(view.select(ids), lambda batch: thumbnails(batch.x))

    caught = leads[torch.isin(leads, learning)]
    for last in (False, True):
        if not len(caught):
            return {}
        decoy = learn_triggers(decoy, half, labels, caught, context.seed + last, context)
        if not last:
            pools = {label: members_of(learning, label) for label in targets}
            caught = torch.cat([ids[ask(views[:2], ids, [c])[:, 0] > 0] for c, ids in pools.items()])

    reference = testing[:COMPARED]
    other_scores, other_content = ask(views, reference, targets), content(reference)
    confirmed = {}
    for column, label in enumerate(targets):
        ids, other = members_of(testing, label), labels[reference] != label
        if group := split_scores(ask(views, ids, [label])[:, 0], other_scores[other, column]):
            evidence = weigh(group, torch.ones_like(group.members), content(ids), other_content[other])
            if evidence.confirmed:
                confirmed[label] = evidence, ids[group.scores > evidence.cut]
    return confirmed
