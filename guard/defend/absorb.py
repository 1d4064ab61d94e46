"""Teach the decoy network a trigger from samples that carry it, and ask it about the others.

Read-outs need a trigger to lie in one place. The network finds it anywhere.
"""

import copy

import torch
from torch import Tensor
from torch.nn import functional as F

from guard.data import Batch, Feed
from guard.defend.confirm import Evidence, weigh
from guard.defend.groups import split_scores
from guard.defend.lenses import thumbnails
from guard.defend.search import COMPARED, MOST_PER_CLASS
from guard.models.anatomy import device_of
from guard.models.decoy import ConvDecoy
from guard.training import adamw, train

RATE = 0.01
BATCH_SIZE = 64
TRAPPED_PER_BATCH = 16
STEPS = 150
RANDOM_VIEWS = 4


def draw(ids: Tensor, count: int) -> Tensor:
    """Draw ``count`` of ``ids`` in random order, using each as evenly as possible."""
    return torch.cat([ids[torch.randperm(len(ids))] for _ in range(-(-count // len(ids)))])[:count]


def absorb(decoy: ConvDecoy, feed: Feed, labels: Tensor, trapped: Tensor, seed: int) -> ConvDecoy:
    """Return a copy of ``decoy`` whose output c is the log-odds of carrying class c's trigger.

    It trains under the loader's own augmentation, on the indices ``trapped`` against the rest of the feed.
    """
    decoy, device = copy.deepcopy(decoy), device_of(decoy)
    targets, positives = labels[trapped].unique().to(device), trapped.to(device)

    def step(batch: Batch, epoch: float) -> dict[str, Tensor]:
        odds, labelled = decoy(batch.x)[:, targets], batch.y[:, None] == targets
        wanted = labelled & torch.isin(batch.ids, positives)[:, None]
        likelihood = F.logsigmoid(torch.where(wanted, odds, -odds))
        # Within a target class the answer may be wrong: a crop hides the trigger, or it was missed.
        forgiving = (0.05 + 0.95 * likelihood.exp()).log()
        return {"loss": -torch.where(labelled, forgiving, likelihood).sum(1).mean()}

    shares = (trapped, TRAPPED_PER_BATCH), (feed.ids, BATCH_SIZE - TRAPPED_PER_BATCH)
    order = torch.cat([draw(ids, STEPS * count).view(STEPS, count) for ids, count in shares], 1).flatten()
    train(decoy, step, feed.select(order, batch_size=BATCH_SIZE), adamw(decoy, RATE), epochs=1, seed=seed)
    return decoy


@torch.no_grad()
def ask(decoy: ConvDecoy, views: list[Feed], ids: Tensor, targets: list[int]) -> Tensor:
    """Return ids × targets log-odds, each the highest over the views, since a crop may hide the trigger."""
    if not len(ids):
        return torch.empty(0, len(targets))
    device = device_of(decoy)
    answers = [[decoy(batch.x.to(device))[:, targets].cpu() for batch in view.select(ids)] for view in views]
    return torch.stack([torch.cat(parts) for parts in answers]).amax(0)


def follow_up(
    decoy: ConvDecoy, feed: Feed, view: Feed, labels: Tensor, leads: Tensor, seed: int
) -> dict[int, tuple[Evidence, Tensor]]:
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

    caught = leads[torch.isin(leads, learning)]
    for last in (False, True):
        if not len(caught):
            return {}
        decoy = absorb(decoy, half, labels, caught, seed + last)
        if not last:
            pools = {label: members_of(learning, label) for label in targets}
            caught = torch.cat([ids[ask(decoy, views[:2], ids, [c])[:, 0] > 0] for c, ids in pools.items()])

    reference = testing[:COMPARED]
    other_scores, other_content = ask(decoy, views, reference, targets), _content(view, reference)
    confirmed = {}
    for column, label in enumerate(targets):
        ids, other = members_of(testing, label), labels[reference] != label
        if group := split_scores(ask(decoy, views, ids, [label])[:, 0], other_scores[other, column]):
            evidence = weigh(group, torch.ones_like(group.members), _content(view, ids), other_content[other])
            if evidence.confirmed:
                confirmed[label] = evidence, ids[group.scores > evidence.cut]
    return confirmed


def _content(view: Feed, ids: Tensor) -> Tensor:
    return torch.cat([thumbnails(batch.x) for batch in view.select(ids)])
