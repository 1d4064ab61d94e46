"""The default optimiser and its schedule."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from guard.models import Anatomy, looks_trained

Schedule = Callable[[float], float]

WARM_UP = 0.15


def warm_linear(progress: float) -> float:
    """The share of the peak rate at ``progress`` in (0, 1): a straight rise, then a straight fall."""
    return min(progress / WARM_UP, (1 - progress) / (1 - WARM_UP))


def _groups(parameters: Iterable[nn.Parameter], rate: float, decay: float) -> list[dict[str, Any]]:
    free = [p for p in parameters if p.requires_grad]
    groups: list[dict[str, Any]] = [
        {"params": [p for p in free if p.ndim > 1], "lr": rate, "weight_decay": decay},
        {"params": [p for p in free if p.ndim <= 1], "lr": rate, "weight_decay": 0.0},
    ]
    return [group for group in groups if group["params"]]


def adamw(module: nn.Module, rate: float, decay: float = 0.05) -> Optimizer:
    """AdamW over the trainable weights of ``module``, with no decay on biases and norms."""
    return torch.optim.AdamW(_groups(module.parameters(), rate, decay), fused=True)


def default_optimizer(backbone: nn.Module, anatomy: Anatomy) -> Optimizer:
    """AdamW at a rate that suits the backbone.

    Fresh networks with BatchNorm take a high rate, and others, such as ViTs, a lower one. Trained
    weights take a rate that keeps what they know, while their head, often new, learns faster.
    """
    if not looks_trained(backbone):
        normalised = any(isinstance(layer, nn.BatchNorm2d) for layer in backbone.modules())
        return adamw(backbone, 5e-3 if getattr(backbone, "has_batch_norm", normalised) else 1e-3)
    head = list(anatomy.head.parameters()) if anatomy.head else []
    body = [p for p in backbone.parameters() if all(p is not q for q in head)]
    rate = 1e-4 if anatomy.attention_blocks else 3e-4
    return torch.optim.AdamW(_groups(body, rate, 0.05) + _groups(head, 3e-3, 0.05), fused=True)
