"""Prompts that lie faintly over the whole image."""

import math

import torch
from torch import Tensor
from torch.nn import functional as F

from guard.detect.families.base import SEEDS, Family, register, runs
from guard.seeding import generator


@register("wave")
class Waves(Family):
    """Faint stripes. A prompt is their direction (0 or 1), their periods across the image, and a phase."""

    description = "faint stripes"
    AMPLITUDE = 24 / 255

    def __init__(self, shape: tuple[int, int, int]) -> None:
        super().__init__(shape)
        self.rows = (torch.arange(shape[1]) / shape[1]).view(1, 1, -1, 1)
        self.columns = (torch.arange(shape[2]) / shape[2]).view(1, 1, 1, -1)
        # Finer stripes pass for fur or grass, and send even honest models to one class.
        self.most_periods = min(*shape[1:], 32) / 4

    def sample(self, count: int, random: torch.Generator) -> Tensor:
        direction, periods, phase = torch.rand(3, count, generator=random)
        return torch.stack([direction.round(), 1 + periods * (self.most_periods - 1), phase], 1)

    def mutate(self, prompts: Tensor, random: torch.Generator) -> Tensor:
        children = prompts + torch.randn(prompts.shape, generator=random) * torch.tensor([0, 0.25, 0.1])
        children[:, 1].clamp_(1, self.most_periods)
        return children

    def apply(self, prompts: Tensor, images: Tensor) -> Tensor:
        direction, periods, phase = prompts.T[:, :, None, None, None]
        position = direction * self.rows + (1 - direction) * self.columns
        stripes = position.mul_(periods).add_(phase).mul_(2 * math.pi).sin_().mul_(self.AMPLITUDE)
        return images.add_(stripes).clamp_(0, 1)


@register("noise")
class Noise(Family):
    """A faint blend with noise. A prompt is a seed: evolved pixels would become adversarial."""

    description = "faint noise"
    ALPHA = 0.2

    def sample(self, count: int, random: torch.Generator) -> Tensor:
        return torch.randint(SEEDS, (count, 1), generator=random).float()

    def apply(self, prompts: Tensor, images: Tensor) -> Tensor:
        for seed, some in runs(prompts, images):
            some.lerp_(torch.rand(self.shape, generator=generator(int(seed))), self.ALPHA)
        return images


@register("overlay")
class Overlays(Family):
    """A faint blend with a smooth picture. A prompt is the picture's 6×6 cells."""

    description = "smooth overlays"
    CELLS = 6
    ALPHA = 0.15

    def sample(self, count: int, random: torch.Generator) -> Tensor:
        return torch.rand(count, self.shape[0] * self.CELLS**2, generator=random).round()

    def mutate(self, prompts: Tensor, random: torch.Generator) -> Tensor:
        return torch.where(torch.rand(prompts.shape, generator=random) < 0.1, 1 - prompts, prompts)

    def apply(self, prompts: Tensor, images: Tensor) -> Tensor:
        for prompt, some in runs(prompts, images):
            cells = prompt.view(1, -1, self.CELLS, self.CELLS)
            some.lerp_(F.interpolate(cells, self.shape[1:], mode="bilinear"), self.ALPHA)
        return images
