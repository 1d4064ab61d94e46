"""A reconstruction of the joint training of Zhu, Wang, Jing and Zhong (arXiv 2608.00732).

Only the paper's appendix was available. It says what each term is for, but gives no equations, so
every formula here is a guess that fits its words. The backbone is "o" and the decoy "h".
"""

from typing import Any

from torch import Tensor
from torch.nn import functional as F

from guard.data import Batch
from guard.defend.fusion import Alpha, entropy, fused_loss
from guard.models.decoy import ConvDecoy
from guard.training.runner import Runner
from guard.training.steps import accuracy

WARM_UP_EPOCHS = 1


def entropy_weight(log_p_backbone: Tensor, log_p_decoy: Tensor) -> Tensor:
    """w_h = H_h / (H_o + H_h), which favours the less confident branch. No gradient flows through it."""
    backbone, decoy = entropy(log_p_backbone.detach()) + 1e-8, entropy(log_p_decoy.detach()) + 1e-8
    return decoy / (backbone + decoy)


def feature_decoupling(features_backbone: Tensor, features_decoy: Tensor) -> Tensor:
    """L_dpf: the squared cosine between the branches' features."""
    return F.cosine_similarity(features_backbone, features_decoy).square().mean()


def prediction_decoupling(log_p_backbone: Tensor, log_p_decoy: Tensor) -> Tensor:
    """L_dpp: p_o·p_h, the chance that the branches agree."""
    return (log_p_backbone + log_p_decoy).exp().sum(1).mean()


def decoy_persistence(logits_decoy: Tensor) -> Tensor:
    """L_h: the decoy's cross-entropy with its own prediction, which keeps it on its course."""
    return F.cross_entropy(logits_decoy, logits_decoy.argmax(1))


def direction_decoupling(
    log_p_backbone: Tensor, log_p_decoy: Tensor, labels: Tensor, weight: Tensor
) -> Tensor:
    """L_g: the squared cosine between the gradients that cross-entropy sends to each branch's features."""
    wanted = F.one_hot(labels, len(weight))
    backbone, decoy = ((log_p.exp() - wanted) @ weight.detach() for log_p in (log_p_backbone, log_p_decoy))
    return F.cosine_similarity(backbone, decoy, eps=1e-4).square().mean()


class PaperStep:
    """L_c alone for one epoch, then L_c + α(L_dpf + L_dpp + L_g) + L_h, with one classifier for both."""

    def __init__(self, runner: Runner, decoy: ConvDecoy, alpha: Alpha) -> None:
        head: Any = runner.anatomy.head
        if head is None or head.weight.numel() != runner.anatomy.classes * runner.anatomy.width:
            raise ValueError(
                "objective='paper' shares the backbone's classifier, which must be an nn.Linear or a 1×1 "
                "nn.Conv2d with one output per class. This backbone has none. Use objective='guided'."
            )
        self.runner, self.decoy, self.head, self.alpha = runner, decoy, head, alpha

    def __call__(self, batch: Batch, epoch: float) -> dict[str, Tensor]:
        features, logits = self.runner.features_and_logits(batch.x)
        terms = self.terms(features, self.decoy.features(batch.x), logits.log_softmax(1), batch.y)
        loss = terms["L_c"]
        if epoch >= WARM_UP_EPOCHS:
            loss = loss + self.alpha(epoch) * (terms["L_dpf"] + terms["L_dpp"] + terms["L_g"]) + terms["L_h"]
        return {"loss": loss, "accuracy": accuracy(logits, batch.y), **terms}

    def terms(self, features: Tensor, decoy_features: Tensor, log_p: Tensor, y: Tensor) -> dict[str, Tensor]:
        weight, bias = self.head.weight.flatten(1), self.head.bias
        log_p_decoy = F.linear(decoy_features, weight, bias).log_softmax(1)
        # With the classifier held still, L_h reaches the decoy alone.
        decoy_only = F.linear(decoy_features, weight.detach(), None if bias is None else bias.detach())
        return {
            "L_c": fused_loss(log_p, log_p_decoy, entropy_weight(log_p, log_p_decoy), y).mean(),
            "L_dpf": feature_decoupling(features, decoy_features),
            "L_dpp": prediction_decoupling(log_p, log_p_decoy),
            "L_g": direction_decoupling(log_p, log_p_decoy, y, weight),
            "L_h": decoy_persistence(decoy_only),
        }
