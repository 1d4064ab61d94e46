"""Other readings of the decoy paper's objective, whose equations are not available."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

import guard
from guard.defend import linear_alpha
from guard.defend.fusion import Alpha, entropy, fused_loss
from guard.defend.paper import PaperStep
from guard.models.decoy import build_decoy
from guard.training.plan import Plan, Setting

MEMORY = 0.9


class PrototypeStep(PaperStep):
    """L_h draws the decoy's features to their own class prototype, and L_g parts each from the other's.

    A prototype is a running mean of one branch's features for one label.
    """

    prototypes: Tensor | float = 0.0

    def terms(self, features: Tensor, decoy_features: Tensor, log_p: Tensor, y: Tensor) -> dict[str, Tensor]:
        both = F.normalize(torch.stack([features, decoy_features]), dim=2)
        self.prototypes = MEMORY * self.prototypes + F.one_hot(y, log_p.shape[1]).T.float() @ both.detach()
        prototypes = F.normalize(self.prototypes, dim=2)
        predicted = self.head(decoy_features).argmax(1)
        return super().terms(features, decoy_features, log_p, y) | {
            "L_h": 1 - (both[1] * prototypes[1, predicted]).sum(1).mean(),
            "L_g": (both * prototypes.flip(0)[:, y]).sum(2).square().mean(),
        }


class LiveWeightStep(PrototypeStep):
    """The gradient also flows through the fusion weights."""

    def terms(self, features: Tensor, decoy_features: Tensor, log_p: Tensor, y: Tensor) -> dict[str, Tensor]:
        log_p_decoy = self.head(decoy_features).log_softmax(1)
        weight = (entropy(log_p_decoy) + 1e-6) / (entropy(log_p) + entropy(log_p_decoy) + 2e-6)
        fused = fused_loss(log_p, log_p_decoy, weight.clamp(1e-6, 1 - 1e-6), y).mean()
        return super().terms(features, decoy_features, log_p, y) | {"L_c": fused}


class Joint(guard.Plain):
    """Trains beside the paper's decoy, with no trap and so no report."""

    def __init__(self, backbone: nn.Module, step: type[PaperStep], alpha: Alpha, **options: Any) -> None:
        super().__init__(backbone, **options)
        self.step, self.alpha = step, alpha

    def _plan(self, setting: Setting) -> Plan:
        decoy = build_decoy(setting.runner.anatomy, setting.found.examples, paper=True)
        return Plan(self.step(setting.runner, decoy, self.alpha), [decoy])


PAPER_VARIANTS = {
    "paper_falling_alpha": partial(Joint, step=PaperStep, alpha=linear_alpha(2, 1, 5)),
    "paper_prototypes": partial(Joint, step=PrototypeStep, alpha=lambda epoch: 1),
    "paper_live_weights": partial(Joint, step=LiveWeightStep, alpha=lambda epoch: 1),
    "paper_falling_alpha_long": partial(Joint, step=PaperStep, alpha=linear_alpha(2, 1, 15)),
}
