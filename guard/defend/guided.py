"""The default objective: train the backbone beside the frozen decoy, which explains the poison away."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from guard.data import Batch
from guard.defend.fusion import Alpha, entropy, fused_loss
from guard.defend.report import Report
from guard.models.anatomy import device_of, logits_of

MEMORY = 0.95
TOLERANCE = 0.9
GAIN = 4.0
MOST_WEIGHT = 4.0
MOST_PUSHED = 1 / 7  # Per honest sample. With more poison than that, each sample pushes less.


def decoy_prediction(scores: Tensor, labels: Tensor, classes: int) -> Tensor:
    """Return the decoy's log-probabilities: the label as far as it sees a trigger, and else no opinion."""
    p = scores[:, None] * F.one_hot(labels, classes) + (1 - scores[:, None]) / classes
    return p.clamp(min=1e-12).log()


def confidence_weight(log_p_decoy: Tensor) -> Tensor:
    """w_h = 1 - H_h / log K: 0 where the decoy has no opinion, and 1 where it is sure."""
    return (1 - entropy(log_p_decoy) / math.log(log_p_decoy.shape[1])).clamp(0, 1)


def decoupling_loss(log_p_backbone: Tensor, log_p_decoy: Tensor) -> Tensor:
    """-log(1 - p_o·p_h) for each sample: large where the backbone agrees with the decoy."""
    disagreement = (1 - log_p_decoy.exp()).clamp(min=1e-12).log()
    return -(log_p_backbone + disagreement).logsumexp(1)


def class_weights(labels: Tensor, report: Report, classes: int) -> Tensor:
    """Let the rest of a class stand in for rightly labelled samples that the decoy took from it."""
    weights = torch.ones(classes)
    for target in report.clean_label_targets:
        whole, taken = int((labels == target).sum()), int((labels[report.suspects] == target).sum())
        weights[target] = min(whole / max(whole - taken, 1), MOST_WEIGHT)
    return weights


class GuidedStep:
    """The fused loss, plus a push away from the target for as long as the backbone favours it.

    The decoy's verdict on each sample is remembered from the trap, so it holds even where a crop
    hides the trigger, and the decoy never runs here. A constant push would cost the target class its
    accuracy. So it acts only while trapped samples get more of the target's probability than other
    samples do, which happens when poison that was missed starts to teach the backdoor.
    """

    def __init__(
        self, backbone: nn.Module, report: Report, labels: Tensor, classes: int, alpha: Alpha
    ) -> None:
        device = device_of(backbone)
        self.backbone, self.classes, self.alpha = backbone, classes, alpha
        scores = torch.from_numpy(report.scores).nan_to_num()
        self.scores = (scores * torch.isin(labels, torch.tensor(report.targets))).to(device)
        self.weights = class_weights(labels, report, classes).to(device)
        # Rightly labelled poison does belong to the target, so nothing pushes it away.
        self.pushed = torch.zeros(classes, device=device)
        trapped = max(len(report.suspects), 1)
        strength = min(1, MOST_PUSHED * (int((labels >= 0).sum()) - trapped) / trapped)
        self.pushed[sorted(set(report.targets) - set(report.clean_label_targets))] = strength
        # Per class, running sums of its probability and of their weights: on trapped and on other samples.
        self.sums = torch.zeros(4, classes, device=device)

    def __call__(self, batch: Batch, epoch: float) -> dict[str, Tensor]:
        logits = logits_of(self.backbone(batch.x))
        log_p = logits.log_softmax(1)
        log_p_decoy = decoy_prediction(self.scores[batch.ids], batch.y, self.classes)
        weight = confidence_weight(log_p_decoy)
        fused = self.weights[batch.y] * fused_loss(log_p, log_p_decoy, weight, batch.y)
        push = self._pressure(log_p.detach().exp(), weight, batch.y) * decoupling_loss(log_p, log_p_decoy)
        trusted = weight < 0.5
        return {
            "loss": (fused + self.alpha(epoch) * weight * push).mean(),
            "accuracy": ((logits.argmax(1) == batch.y) & trusted).sum() / trusted.sum().clamp(min=1),
        }

    def _pressure(self, p: Tensor, weight: Tensor, labels: Tensor) -> Tensor:
        """Return, from 0 to 1 for each sample, how far the backbone leans to its label under the trigger."""
        trapped, other = weight[:, None] * F.one_hot(labels, self.classes), (1 - weight[:, None]).expand_as(p)
        self.sums = MEMORY * self.sums + torch.stack([trapped * p, trapped, other * p, other]).sum(1)
        with_trigger, without = self.sums[::2] / self.sums[1::2].clamp(min=1e-6)
        excess = with_trigger / without.clamp(min=1e-6) - TOLERANCE
        return (self.pushed * (GAIN * excess).clamp(0, 1))[labels]
