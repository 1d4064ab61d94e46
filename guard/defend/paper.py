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
from guard.defend.alpha import Alpha
from guard.models.decoy import ConvDecoy
from guard.training.runner import Runner
from guard.training.steps import DeviceStep, Scalars, accuracy

# These were set by hand, on another seed than that of recipes/benchmarks/joint.py, which measures them.
WARM_UP_EPOCHS = 2
RIGHT, WRONG = 2.0, 20.0  # What the decoy gains by being sure of the label, and loses by any other class.
SHARPNESS = 4  # The power of p_h(y) that is the decoy's sureness.
MEMORY = 0.8  # The share of its hold on a sample that lasts until the sample is seen again.
PUSH = 0.4  # The weight of L_dpp.
FLOOR = 0.05  # The backbone's odds of the label below which L_dpp fades.
PARTING = 0.1  # The weight of L_dpf and L_g.
MASS_MEMORY = 0.99  # Per step, of each class's samples.
MOST_WEIGHT = 4.0
TINY = 1e-12


def entropy(log_p: Tensor) -> Tensor:
    return -(log_p.exp() * log_p).sum(1)


def fused_loss(log_p_backbone: Tensor, log_p_decoy: Tensor, decoy_weight: Tensor) -> Tensor:
    """L_c for each sample, from the label's log-probabilities: -log((1 - w_h)·p_o + w_h·p_h)."""
    weight = decoy_weight.clamp(TINY, 1 - 1e-6)
    return -torch.logaddexp(log_p_backbone + torch.log1p(-weight), log_p_decoy + weight.log())


def entropy_weight(log_p_backbone: Tensor, log_p_decoy: Tensor) -> Tensor:
    """w_h = H_h / (H_o + H_h), which favours the less confident branch. No gradient flows through it."""
    backbone, decoy = entropy(log_p_backbone.detach()) + 1e-6, entropy(log_p_decoy.detach()) + 1e-6
    return decoy / (backbone + decoy)


def decoy_persistence(log_p_decoy: Tensor, labels: Tensor) -> Tensor:
    """L_h: it pays the decoy to be sure only of what nearly never fails, as a trigger does."""
    squares = (2 * log_p_decoy).exp()
    right = _at(squares, labels)
    return (RIGHT * (1 - right) + WRONG * (squares.sum(1) - right)).mean()


def prediction_decoupling(log_p_backbone: Tensor, labels: Tensor, sureness: Tensor) -> Tensor:
    """L_dpp: the backbone's log-odds of the label, as far as the decoy is sure of that label."""
    others = log_p_backbone.scatter(1, labels[:, None], -1e4).logsumexp(1)
    odds = _at(log_p_backbone, labels) - others
    return PUSH * (sureness * F.softplus(odds - math.log(FLOOR))).mean()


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
            sureness = (SHARPNESS * _at(log_p_decoy.detach(), y)).exp()
            held, persistence = self._hold(sureness, ids), decoy_persistence(log_p_decoy, y)
            # The decoy speaks only for what it holds, and takes that much of the backbone's weight too.
            weight = 1 - (1 - entropy_weight(log_p, log_p_decoy)) * (1 - held)
            fused = self._stand_ins(held, y) * fused_loss(_at(log_p, y), (held + TINY).log(), weight)
        else:
            sureness, persistence = torch.zeros_like(logits[:, 0]), F.nll_loss(log_p_decoy, y)
            partner = self.decoy_logits(decoy_features, alone=False).log_softmax(1)
            fused = fused_loss(_at(log_p, y), _at(partner, y), entropy_weight(log_p, partner))
        terms = {
            "L_c": fused.mean(),
            "L_h": persistence,
            "L_dpp": prediction_decoupling(log_p, y, sureness),
            "L_dpf": feature_decoupling(features, decoy_features),
            "L_g": direction_decoupling(log_p, log_p_decoy, y, self.head.weight.detach().flatten(1)),
        }
        loss = terms["L_c"] + terms["L_h"] + self.weight * (terms["L_dpp"] + terms["L_dpf"] + terms["L_g"])
        return {"loss": loss, "accuracy": accuracy(logits, y), **terms}

    def _hold(self, sureness: Tensor, ids: Tensor) -> Tensor:
        """Return how far the decoy holds each sample. It remembers, since a crop can hide the trigger."""
        held = sureness.maximum(sureness.lerp(self.memory["held"][ids], MEMORY))
        self.memory["held"][ids] = held
        return held

    def _stand_ins(self, held: Tensor, labels: Tensor) -> Tensor:
        """Weigh up the rest of a class that the decoy has thinned, as far as the mean class's size."""
        mass = self.memory["mass"].mul_(MASS_MEMORY).add_(1e-6)
        whole, free = mass.index_add_(0, labels, torch.stack([torch.ones_like(held), 1 - held], 1)).unbind(1)
        weights = (whole.minimum(free.mean()) / free).clamp(1, MOST_WEIGHT)
        return 1 + (1 - held) * (weights[labels] - 1)


def _at(values: Tensor, labels: Tensor) -> Tensor:
    return values.gather(1, labels[:, None])[:, 0]
