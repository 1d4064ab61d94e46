"""A learning rate for a network that someone else trained, with an optimiser that nobody recorded."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.optim import Optimizer

from guard.models.anatomy import evaluating

DRIFT = 0.5  # How far one full step may move the logits, as a share of their spread.
HIGHEST_RATE = 0.03
SMALLEST_SCALE = 0.02


def relative_adam(network: nn.Module, rate: float) -> Optimizer:
    """Adam whose steps are ``rate`` times the size of each tensor's weights, to the nearest power of two."""
    groups: dict[float, list[nn.Parameter]] = {}
    for weight in _weights(network):
        groups.setdefault(_scale(weight), []).append(weight)
    rates = [{"params": weights, "lr": rate * scale} for scale, weights in groups.items()]
    return torch.optim.Adam(rates, betas=(0.9, 0.98), fused=True)


def tolerated_rate(network: nn.Module, images: Tensor, labels: Tensor) -> float:
    """Find the rate at which one step toward wrong labels moves other images' logits by ``DRIFT``.

    A wide pretrained network bears a far smaller step than a narrow one. The weights stay as they were.
    """
    weights, (first, second), rate = _weights(network), images.chunk(2), HIGHEST_RATE / 10
    starts = [weight.detach().clone() for weight in weights]
    with evaluating(network), torch.enable_grad():
        loss = F.cross_entropy(network(first), labels[: len(first)].roll(1))
        slopes = torch.autograd.grad(loss, weights, allow_unused=True, materialize_grads=True)
    with evaluating(network), torch.no_grad():
        before = network(second)
        for _ in range(4):
            for weight, start, slope in zip(weights, starts, slopes, strict=True):
                weight.copy_(start - rate * _scale(start) * slope.sign())
            moved = ((network(second) - before).std(1).mean() / before.std(1).mean()).nan_to_num(math.inf)
            rate *= float((DRIFT / moved).clamp(0.2, 5))
        for weight, start in zip(weights, starts, strict=True):
            weight.copy_(start)
    return min(rate, HIGHEST_RATE)


def _weights(network: nn.Module) -> list[nn.Parameter]:
    return [weight for weight in network.parameters() if weight.requires_grad and weight.numel()]


def _scale(weight: Tensor) -> float:
    return 2.0 ** round(math.log2(max(float(weight.detach().square().mean().sqrt()), SMALLEST_SCALE)))
