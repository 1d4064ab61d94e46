"""Prompts that change each pixel by its own colour alone."""

import torch
from torch import Tensor
from torch.nn import functional as F

from guard.detect.families.base import Family, register


@register("tone")
class Curves(Family):
    """A tone curve for each channel. A prompt is what each adds at five levels."""

    description = "tone curves"
    strength, linear = 0.5, True
    KNOTS, MOST = 5, 0.3

    @property
    def length(self) -> int:
        return self.shape[0] * self.KNOTS

    def apply(self, prompts: Tensor, images: Tensor) -> Tensor:
        knots = self.MOST * prompts.view(len(images), -1, self.KNOTS)
        curves = F.interpolate(knots, 256, mode="linear", align_corners=True) + torch.arange(256) / 255
        return curves.clamp_(0, 1).gather(2, images.mul_(255).round_().long().flatten(2)).view(images.shape)


@register("colour")
class Mixes(Family):
    """An affine map of the colours. A prompt is what each channel gains from each, and from a constant."""

    description = "colour filters"
    strength, linear = 0.35, True

    @property
    def length(self) -> int:
        return self.shape[0] * (self.shape[0] + 1)

    def apply(self, prompts: Tensor, images: Tensor) -> Tensor:
        gains, shifts = prompts.view(len(images), self.shape[0], -1).split(self.shape[0], 2)
        shifts = shifts / 4 - gains.sum(2, keepdim=True) / 2
        mixed = torch.baddbmm(shifts, gains + torch.eye(self.shape[0]), images.flatten(2))
        return mixed.clamp_(0, 1).view(images.shape)
