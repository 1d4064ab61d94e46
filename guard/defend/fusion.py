"""What both objectives share: two branches, fused by entropy, and the weight that decouples them."""

from collections.abc import Callable

import torch
from torch import Tensor

Alpha = Callable[[float], float]


def linear_alpha(start: float, end: float, epochs: float) -> Alpha:
    """Return a decoupling weight that moves from ``start`` to ``end`` over ``epochs``, then stays.

    The paper uses ``linear_alpha(2, 1, 50)`` on GTSRB.
    """
    return lambda epoch: start + (end - start) * min(epoch / epochs, 1)


def entropy(log_p: Tensor) -> Tensor:
    return -(log_p.exp() * log_p).sum(1)


def fused_loss(log_p_backbone: Tensor, log_p_decoy: Tensor, decoy_weight: Tensor, labels: Tensor) -> Tensor:
    """L_c for each sample: -log(w_o·p_o + w_h·p_h) at its label, where w_o = 1 - w_h."""
    backbone, decoy = (log_p.gather(1, labels[:, None])[:, 0] for log_p in (log_p_backbone, log_p_decoy))
    return -torch.logaddexp(backbone + torch.log1p(-decoy_weight), decoy + decoy_weight.log())
