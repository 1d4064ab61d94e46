"""Prompts that change each pixel by its own value alone."""

import torch
from torch import Tensor

from guard.detect.families.base import Family, register


@register("levels")
class Levels(Family):
    """Fewer shades per channel. A prompt is their number, from 4 to 16."""

    description = "quantisation"

    def sample(self, count: int, random: torch.Generator) -> Tensor:
        return (4 * 4 ** torch.rand(count, 1, generator=random).square()).round()

    def apply(self, prompts: Tensor, images: Tensor) -> Tensor:
        steps = prompts[:, :, None, None] - 1
        return images.mul_(steps).round_().div_(steps)
