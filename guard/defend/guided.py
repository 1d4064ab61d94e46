"""The default objective: train the backbone beside the frozen decoy, which explains the poison away."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from guard.data import Batch
from guard.defend.alpha import Alpha
from guard.defend.pressure import Pressure
from guard.training.criterion import Criterion
from guard.training.runner import Runner
from guard.training.steps import DeviceStep, Scalars, likeliest

MEMORY = 0.95  # Per step, of the direction in which trapped samples' features differ.
MOST_PUSHED = 1 / 7  # Per honest sample. With more poison than that, each sample pushes less.
CEILING = 0.9  # Keeps the push finite.
TINY = 1e-30
# Per sample: w_h, w_o, the decoy's part of the fused probability, and whether accuracy counts it.
COLUMNS = 4


def decoy_opinion(beliefs: Tensor, classes: int) -> tuple[Tensor, Tensor]:
    """Return the decoy's probability of each sample's label, and its weight w_h = 1 - H_h / log K.

    It predicts the label as far as it believes in a trigger, and otherwise has no opinion.
    """
    elsewhere = (1 - beliefs.double()) / classes
    label = beliefs + elsewhere
    entropy = torch.special.entr(label) + (classes - 1) * torch.special.entr(elsewhere)
    return label.float(), (1 - entropy / math.log(classes)).clamp(0, 1).float()


def contrast_weights(trapped: Tensor, honest: Tensor) -> Tensor:
    """Return N×T weights that compare each target's ``trapped`` samples with the ``honest`` ones.

    Each column sums to zero, so a loss that they weigh cannot be lowered by treating all images alike,
    such as by never predicting the target.
    """
    return trapped - honest[:, None] * trapped.sum(0) / honest.sum().clamp(min=1e-6)


class GuidedStep(DeviceStep):
    """L_c + α(L_dpp + L_dpf): the fused loss, and two terms that keep the backbone blind to the trigger.

    The decoy's verdict on each sample is remembered from the audit, so it holds even where a crop
    hides the trigger, and the decoy never runs here. The decoupling terms are computed only under
    ``Pressure``, which builds when poison that was missed starts to teach the backdoor.

    Args:
        runner: The network to train.
        beliefs: For each sample of the data set, the decoy's probability that it carries a trigger.
        targets: The classes whose trapped samples are wrongly labelled.
        class_weights: Scale each class's fused loss.
        alpha: The weight of the decoupling terms at each epoch.
        criterion: The user's loss. Each sample then teaches it as far as it would teach L_c.
    """

    def __init__(
        self,
        runner: Runner,
        beliefs: Tensor,
        targets: Sequence[int],
        class_weights: Tensor,
        alpha: Alpha,
        criterion: Criterion | None = None,
    ) -> None:
        device, classes, self.runner, self.alpha = runner.device, runner.anatomy.classes, runner, alpha
        self.classes, self.negated_weights = classes, -class_weights.to(device)
        self.targets = torch.tensor(targets, dtype=torch.long, device=device)
        self.table, self.trapped = torch.zeros(len(beliefs), COLUMNS, device=device), beliefs > 0.5
        self.memory = {
            "shift": torch.zeros(len(targets), runner.anatomy.width, device=device),
            "beliefs": beliefs,
        }
        self.pressure = Pressure(targets, classes, COLUMNS, self.memory)
        self._adopt(beliefs)
        self.push, self.zero = torch.zeros(len(targets), device=device), torch.zeros((), device=device)
        self.pushing, self.criterion = False, criterion or Criterion()
        self.replayable = self.criterion.replayable

    def _adopt(self, beliefs: Tensor) -> None:
        """Train by these beliefs from now on. It writes in place, for a recorded graph and for a mixer."""
        label, weight = decoy_opinion(beliefs.nan_to_num(), self.classes)
        columns = weight, 1 - weight, (weight * label).clamp(min=TINY), (weight < 0.5) + TINY
        self.table.copy_(torch.stack(columns, 1))
        self.trapped.copy_(beliefs > 0.5)
        self.strength = min(1, MOST_PUSHED * int((beliefs <= 0.5).sum()) / max(int(self.trapped.sum()), 1))
        self.beliefs = beliefs

    def advance(self, epoch: float) -> bool:
        if self.memory["beliefs"] is not self.beliefs:  # The second line or a backup has replaced them.
            self._adopt(self.memory["beliefs"])
        if (pressure := self.pressure.review(epoch)) is not None:
            push = [self.alpha(epoch) * self.strength * each for each in pressure]
            self.pushing = any(push)
            if self.pushing:
                self.push.copy_(torch.tensor(push))
        return self.pushing

    def losses(self, batch: Batch) -> Scalars:
        features, logits = self.runner.features_and_logits(batch.x)
        p, rows, y = logits.softmax(1), self.table[batch.ids], likeliest(batch.y)
        trapped, honest, decoy_part, trusted = rows.unbind(1)
        minus_p_label = F.nll_loss(p, y, reduction="none")
        mixture = decoy_part.addcmul(honest, minus_p_label, value=-1)
        if self.criterion.is_plain and y is batch.y:
            fused = (self.negated_weights[y] * mixture.log()).mean()
        else:  # L_c's gradient is that of cross-entropy, times the backbone's share of the mixture.
            share = 1 - decoy_part / mixture.detach()
            fused = self.criterion(logits, batch.y, -self.negated_weights[y] * share)
        with torch.no_grad():
            self.pressure.observe(y, rows, trapped * minus_p_label)
            accuracy = ((p.argmax(1) == y) * trusted).sum() / trusted.sum()
        values = {"loss": fused, "accuracy": accuracy, "L_c": fused, "L_dpp": self.zero, "L_dpf": self.zero}
        if not self.pushing:
            return values

        versus = contrast_weights(trapped[:, None] * (y[:, None] == self.targets), honest) / len(p)
        predictions = (self.push * versus * -torch.log1p(-CEILING * p[:, self.targets])).sum()
        shift = versus.T @ F.normalize(features)
        direction = F.normalize(self.memory["shift"].mul_(MEMORY).add_(shift.detach()))
        parting = (self.push[:, None] * shift * direction).sum()
        return values | {"loss": fused + predictions + parting, "L_dpp": predictions, "L_dpf": parting}
