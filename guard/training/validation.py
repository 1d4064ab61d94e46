"""Measure a model on held-out data after each epoch."""

import torch
from torch import nn

from guard.data import Feed
from guard.models.anatomy import device_of
from guard.seeding import seeded
from guard.training.criterion import Criterion
from guard.training.loop import Logs
from guard.training.ranks import Ranks


def validate(model: nn.Module, feed: Feed, criterion: Criterion, seed: int, ranks: Ranks) -> Logs:
    """Return the loss and the accuracy. Each rank measures a share, and all get the same result."""
    if not len(feed.ids):
        raise ValueError("Every validation sample carries the trigger, so there is nothing to measure.")
    device = device_of(model)
    sums = torch.zeros(2, device=device)
    with seeded(seed, "validation"), torch.no_grad():
        for batch in feed.select(feed.ids[ranks.index :: ranks.size]):
            x, y, _ = batch.to(device)
            logits = model(x)
            sums += torch.stack([len(y) * criterion(logits, y), (logits.argmax(1) == y).sum()])
    totals = ranks.total(dict(zip(("loss", "accuracy"), sums.tolist(), strict=True)))
    return {name: total / len(feed.ids) for name, total in totals.items()}
