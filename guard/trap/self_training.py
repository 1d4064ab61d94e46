"""Teach the decoy network a trigger from samples that carry it, and ask it about the others.

Linear probes need a trigger to lie in one place. The network finds it anywhere.
"""

import copy

import torch
from torch import Tensor
from torch.nn import functional as F

from guard.data import Batch, Feed
from guard.models.decoy import ConvDecoy
from guard.training.steps import DeviceStep
from guard.trap.context import BATCH_SIZE, Context

TRAPPED_PER_BATCH = 16
STEPS = 150
RANDOM_VIEWS = 4


def draw(ids: Tensor, count: int) -> Tensor:
    """Draw ``count`` of ``ids`` in random order, using each as evenly as possible."""
    return torch.cat([ids[torch.randperm(len(ids))] for _ in range(-(-count // len(ids)))])[:count]


class _TriggerStep(DeviceStep):
    """One yes or no for each target class: does this image carry its trigger?"""

    def __init__(self, decoy: ConvDecoy, labels: Tensor, trapped: Tensor, device: torch.device) -> None:
        self.decoy, self.targets = decoy, labels[trapped].unique().to(device)
        self.trapped = torch.zeros(len(labels), dtype=torch.bool).index_fill(0, trapped, True).to(device)

    def losses(self, batch: Batch) -> dict[str, Tensor]:
        odds, labelled = self.decoy(batch.x).index_select(1, self.targets), batch.y[:, None] == self.targets
        likelihood = F.logsigmoid(torch.where(labelled & self.trapped[batch.ids, None], odds, -odds))
        # Within a target class the answer may be wrong: a crop hides the trigger, or it was missed.
        forgiving = (0.05 + 0.95 * likelihood.exp()).log()
        return {"loss": -torch.where(labelled, forgiving, likelihood).sum(1).mean()}


def learn_triggers(
    decoy: ConvDecoy, feed: Feed, labels: Tensor, trapped: Tensor, seed: int, context: Context
) -> ConvDecoy:
    """Return a copy of ``decoy`` whose output c is the log-odds of carrying class c's trigger.

    It trains under the loader's own augmentation, on the indices ``trapped`` against the rest of the feed.
    """
    decoy = copy.deepcopy(decoy).to(context.device)
    step = _TriggerStep(decoy, labels, trapped, context.device)
    shares = (trapped, TRAPPED_PER_BATCH), (feed.ids, BATCH_SIZE - TRAPPED_PER_BATCH)
    order = torch.cat([draw(ids, STEPS * count).view(STEPS, count) for ids, count in shares], 1).flatten()
    context.train(decoy, step, feed.select(order), seed)
    return decoy


def trigger_odds(
    decoy: ConvDecoy, views: list[Feed], ids: Tensor, targets: list[int], context: Context
) -> Tensor:
    """Return ids × targets log-odds, each the highest over the views, since a crop may hide the trigger."""
    if not len(ids):
        return torch.empty(0, len(targets))
    answers = [context.collect(view.select(ids), lambda batch: decoy(batch.x)[:, targets]) for view in views]
    return torch.stack(answers).amax(0)
