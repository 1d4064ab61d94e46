"""Anti-Backdoor Learning (Li et al., NeurIPS 2021), with its schedule scaled to these short runs."""

import copy
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn import functional as F

import guard
from guard.data import Batch, Data, as_feed
from guard.seeding import seeded
from guard.training import adamw, train
from guard.trap.views import steady_view

ISOLATION_EPOCHS = 2
FLOOR = 0.5
ISOLATED = 0.01
MOST_UNLEARNING_EPOCHS = 20


class AntiBackdoorLearning(guard.Plain):
    """Isolate the samples that are learned first, train on the rest, then unlearn the isolated ones.

    Gradient ascent ruins any model in the end, so it stops once the isolated samples are forgotten.
    """

    def fit(self, data: Data, **options: Any) -> Self:
        feed = as_feed(data)
        with seeded(self.seed, "abl"):
            view, early = steady_view(feed), copy.deepcopy(self.backbone)

            def hold(batch: Batch, epoch: float) -> dict[str, Tensor]:
                return {"loss": (F.cross_entropy(early(batch.x), batch.y) - FLOOR).abs()}

            train(early, hold, view, adamw(early, 5e-3), epochs=ISOLATION_EPOCHS, seed=self.seed)
            with torch.no_grad():
                losses = [F.cross_entropy(early(x), y, reduction="none") for x, y, _ in view.select(feed.ids)]
            isolated, rest = feed.ids[torch.cat(losses).argsort()].tensor_split(
                [int(ISOLATED * len(feed.ids))]
            )
            super().fit(feed.select(rest, shuffle=True), **options)

            def ascend(batch: Batch, epoch: float) -> dict[str, Tensor]:
                return {"loss": -F.cross_entropy(self(batch.x), batch.y)}

            optimizer = torch.optim.SGD(self.parameters(), 5e-4, momentum=0.9, weight_decay=1e-4)
            batches = view.select(isolated, shuffle=True)
            for epoch in range(MOST_UNLEARNING_EPOCHS):
                train(self.backbone, ascend, batches, optimizer, epochs=1, seed=epoch, schedule=None)
                if guard.evaluate(self, batches).accuracy < 0.1:
                    break
        return self
