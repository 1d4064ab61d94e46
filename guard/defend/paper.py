"""A reconstruction of the joint training of Zhu, Wang, Jing and Zhong (arXiv 2608.00732).

Only the paper's appendix was available. It says what each term is for, but gives no equations, so
every formula here is a reading of its words. The backbone is "o" and the decoy "h".
"""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from guard.data import Batch
from guard.defend.fusion import Alpha, entropy, fused_loss
from guard.models.decoy import ConvDecoy
from guard.training.runner import Runner
from guard.training.steps import DeviceStep, Scalars, accuracy

# recipes/benchmarks/joint.py measures what these do.
WARM_UP_EPOCHS = 2
RIGHT, WRONG = 2.0, 20.0  # What the decoy gains by being sure of the label, and loses by any other class.
SHARPNESS = 4  # The power of p_h(y) that says how far the decoy holds a sample.
MEMORY = 0.8  # The share of that which lasts until the sample is seen again.
PUSH = 1.5  # At 1, L_dpp would only cancel what L_c teaches about a held sample.
FLOOR = 0.05  # The p_o(y) below which the push fades.
PARTING = 0.1  # The weight of L_dpf and L_g.
MASS_MEMORY = 0.99  # Per step, of each class's samples.
MOST_WEIGHT = 4.0


def entropy_weight(log_p_backbone: Tensor, log_p_decoy: Tensor) -> Tensor:
    """w_h = H_h / (H_o + H_h), which favours the less confident branch. No gradient flows through it."""
    backbone, decoy = entropy(log_p_backbone.detach()) + 1e-6, entropy(log_p_decoy.detach()) + 1e-6
    return decoy / (backbone + decoy)


def decoy_persistence(log_p_decoy: Tensor, labels: Tensor) -> Tensor:
    """L_h: it pays the decoy to be sure only of what nearly never fails, as a trigger does."""
    squares = (2 * log_p_decoy).exp()
    right = squares.gather(1, labels[:, None])[:, 0]
    return (RIGHT * (1 - right) + WRONG * (squares.sum(1) - right)).mean()


def prediction_decoupling(log_p_label: Tensor, held: Tensor) -> Tensor:
    """L_dpp: the backbone's log-probability of the label, where the decoy holds the sample."""
    return PUSH * (held * F.softplus(log_p_label - math.log(FLOOR))).mean()


def feature_decoupling(features_backbone: Tensor, features_decoy: Tensor) -> Tensor:
    """L_dpf: the squared cosine between the branches' features."""
    return PARTING * F.cosine_similarity(features_backbone, features_decoy).square().mean()


def direction_decoupling(
    log_p_backbone: Tensor, log_p_decoy: Tensor, labels: Tensor, weight: Tensor
) -> Tensor:
    """L_g: the squared cosine between the gradients that cross-entropy sends to each branch's features."""
    backbone, decoy = (log_p.exp() @ weight - weight[labels] for log_p in (log_p_backbone, log_p_decoy))
    return PARTING * F.cosine_similarity(backbone, decoy, eps=1e-4).square().mean()


class PaperStep(DeviceStep):
    """L_c + L_h + α(L_dpp + L_dpf + L_g), with one classifier for both branches.

    In the warm-up there is no decoupling, and L_h is the decoy's own cross-entropy. After it, L_c no
    longer reaches the decoy.

    Args:
        runner: The backbone.
        decoy: Ends at the backbone's width. Its own head is not used.
        samples: The length of the data set.
        alpha: The weight of the decoupling terms at each epoch.
    """

    def __init__(self, runner: Runner, decoy: ConvDecoy, samples: int, alpha: Alpha) -> None:
        head: Any = runner.anatomy.head
        if head is None or head.weight.numel() != runner.anatomy.classes * runner.anatomy.width:
            raise ValueError(
                "objective='paper' shares the backbone's classifier, which must be an nn.Linear or a 1×1 "
                "nn.Conv2d with one output per class. This backbone has none. Use objective='guided'."
            )
        self.runner, self.decoy, self.head, self.alpha = runner, decoy, head, alpha
        self.decoupling, self.weight = False, torch.zeros((), device=runner.device)
        self.memory = {
            "held": torch.zeros(samples, device=runner.device),
            "mass": torch.ones(runner.anatomy.classes, 2, device=runner.device),
        }

    def advance(self, epoch: float) -> bool:
        self.decoupling = epoch >= WARM_UP_EPOCHS
        self.weight.fill_(self.alpha(epoch) * self.decoupling)
        return self.decoupling

    def decoy_logits(self, features: Tensor, *, alone: bool = True) -> Tensor:
        """Pass the decoy's features through the classifier, which ``alone`` holds still."""
        weight, bias = self.head.weight.flatten(1), self.head.bias
        if alone:
            weight, bias = weight.detach(), None if bias is None else bias.detach()
        return F.linear(features, weight, bias)

    def losses(self, batch: Batch) -> Scalars:
        x, y, ids = batch
        (features, logits), decoy_features = self.runner.features_and_logits(x), self.decoy.features(x)
        log_p, log_p_decoy = logits.log_softmax(1), self.decoy_logits(decoy_features).log_softmax(1)
        if self.decoupling:
            partner, persistence = log_p_decoy.detach(), decoy_persistence(log_p_decoy, y)
            held = self._hold(-F.nll_loss(partner, y, reduction="none"), ids)
        else:
            partner = self.decoy_logits(decoy_features, alone=False).log_softmax(1)
            persistence, held = F.nll_loss(log_p_decoy, y), torch.zeros_like(logits[:, 0])
        fused = fused_loss(log_p, partner, entropy_weight(log_p, partner), y)
        terms = {
            "L_c": (self._stand_ins(held, y) * fused).mean(),
            "L_h": persistence,
            "L_dpp": prediction_decoupling(-F.nll_loss(log_p, y, reduction="none"), held),
            "L_dpf": feature_decoupling(features, decoy_features),
            "L_g": direction_decoupling(log_p, log_p_decoy, y, self.head.weight.detach().flatten(1)),
        }
        loss = terms["L_c"] + terms["L_h"] + self.weight * (terms["L_dpp"] + terms["L_dpf"] + terms["L_g"])
        return {"loss": loss, "accuracy": accuracy(logits, y), **terms}

    def _hold(self, log_p_label: Tensor, ids: Tensor) -> Tensor:
        """Return how far the decoy holds each sample. It remembers, since a crop can hide the trigger."""
        now = (SHARPNESS * log_p_label).exp()
        held = now.maximum(now.lerp(self.memory["held"][ids], MEMORY))
        self.memory["held"][ids] = held
        return held

    def _stand_ins(self, held: Tensor, labels: Tensor) -> Tensor:
        """Weigh up the rest of a class that the decoy has thinned, as far as the mean class's size."""
        mass = self.memory["mass"].mul_(MASS_MEMORY).add_(1e-6)
        whole, free = mass.index_add_(0, labels, torch.stack([torch.ones_like(held), 1 - held], 1)).unbind(1)
        weights = (whole.minimum(free.mean()) / free).clamp(1, MOST_WEIGHT)
        return 1 + (1 - held) * (weights[labels] - 1)
