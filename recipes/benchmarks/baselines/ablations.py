"""Defend, with one part changed or left out."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

import guard
from guard.data import Batch, Feed
from guard.training import classification_step
from guard.training.plan import Setting
from guard.training.steps import Step
from guard.trap import Report
from guard.trap.context import Context


class Terms(guard.Defend):
    """Trains on the sum of the named terms. "cross_entropy" is the loss with no fusion."""

    def __init__(self, backbone: nn.Module, terms: tuple[str, ...], **options: Any) -> None:
        super().__init__(backbone, **options)
        self.terms = terms

    def _guide(self, *arguments: Any) -> tuple[Feed, Step]:
        feed, whole = super()._guide(*arguments)

        def step(batch: Batch, epoch: float) -> dict[str, Tensor]:
            logits: list[Tensor] = []
            with self.backbone.register_forward_hook(lambda module, x, output: logits.append(output)):
                values = whole(batch, epoch)
            values["cross_entropy"] = F.cross_entropy(logits[0], batch.y)
            return {"loss": sum(values[name] for name in self.terms)}

        return feed, step


class Dropping(guard.Defend):
    """Trains as usual on what the report does not name."""

    def _guide(self, setting: Setting, report: Report, context: Context) -> tuple[Feed, Step]:
        return setting.feed.select(torch.tensor(report.keep), shuffle=True), classification_step(
            setting.runner
        )


ABLATIONS = {
    "no_fusion": partial(Terms, terms=("cross_entropy", "L_dpp", "L_dpf")),
    "no_L_dpp": partial(Terms, terms=("L_c", "L_dpf")),
    "no_L_dpf": partial(Terms, terms=("L_c", "L_dpp")),
    "dropped": Dropping,
}
