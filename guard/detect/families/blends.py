"""Prompts that lie faintly over the whole image."""

import math

import torch
from torch import Tensor
from torch.nn import functional as F

from guard.detect.families.base import Family, between, register, runs, uniform
from guard.seeding import generator


@register("wave")
class Waves(Family):
    """Faint stripes, or a plaid of two mirrored sets. The finer they are, the fainter.

    A prompt is the frequency down and across, where 1 alternates from pixel to pixel, a phase for each
    of the two sets, the share of the second, and a colour.
    """

    description = "faint stripes"
    COARSE, FINE = 0.1, 0.04  # The amplitude up to 8 periods across the image, and that from 16.

    @property
    def length(self) -> int:
        return 5 + self.shape[0]

    def sample(self, count: int, random: torch.Generator) -> Tensor:
        prompts, style = uniform(count, self.length, random=random), torch.rand(count, generator=random)
        prompts[:, 5:] = torch.where(style[:, None] % 0.1 < 0.06, 1.0, prompts[:, 5:].sign())
        # Half run along an axis, with 2 to 12 periods, whatever the image's size.
        along = (style < 0.5).nonzero()[:, 0]
        axis, periods = (style[along] < 0.3).long(), between(2, 12, prompts[along, 0])
        prompts[along, :2], prompts[along, 4] = 0, -1
        prompts[along, axis] = 2 * periods / torch.tensor(self.shape[1:])[axis]
        return self.confine(prompts)

    def stride(self, prompt: Tensor) -> Tensor:
        frequency = 0.4 / torch.tensor(self.shape[1:]) * (prompt[:2] != 0)
        return torch.cat([frequency, torch.tensor([0.15, 0.15]), torch.full_like(prompt[4:], 0.3)])

    def apply(self, prompts: Tensor, images: Tensor) -> Tensor:
        rows, columns = (
            math.pi * prompts[:, axis, None, None] * (torch.arange(side) - (side - 1) / 2)[:, None]
            for axis, side in enumerate(self.shape[1:])
        )
        phases, second = math.pi * prompts[:, None, 2:4], between(0, 0.5, prompts[:, None, 4:5])
        shares, down = torch.cat([1 - second, second], 2), torch.cat([rows, -rows], 2) + phases
        # cos(a + b), as a product of one matrix for the rows and one for the columns.
        left = torch.cat([shares * down.cos(), -shares * down.sin()], 2)
        right = torch.cat([columns.cos(), columns.sin()], 2).repeat_interleave(2, 2)
        periods = (prompts[:, :2] * torch.tensor(self.shape[1:]) / 2).norm(dim=1, keepdim=True)
        amplitude = self.COARSE + (self.FINE - self.COARSE) * (periods / 8 - 1).clamp(0, 1)
        colours = (amplitude * prompts[:, 5:])[..., None, None]
        return images.addcmul_(colours, (left @ right.mT)[:, None]).clamp_(0, 1)


@register("noise")
class Noise(Family):
    """A faint blend with noise. A prompt is only a seed: searched pixels would become adversarial."""

    description = "faint noise"
    length = 1
    ALPHA = 0.2

    def sample(self, count: int, random: torch.Generator) -> Tensor:
        return uniform(count, 1, random=random)

    def apply(self, prompts: Tensor, images: Tensor) -> Tensor:
        for prompt, some in runs(prompts, images):
            noise = torch.rand(self.shape, generator=generator(int(between(0, 2**20, prompt))))
            some.lerp_(noise, self.ALPHA)
        return images


@register("overlay")
class Overlays(Family):
    """A faint blend with a smooth picture. A prompt is the picture's 8×8 cells."""

    description = "blends with a picture"
    strength, linear = 0.75, True
    CELLS = 8
    ALPHA, CONTRAST = 0.1, 0.1  # How much of the image fades, and the most that a cell adds.

    @property
    def length(self) -> int:
        return self.shape[0] * self.CELLS**2

    def apply(self, prompts: Tensor, images: Tensor) -> Tensor:
        cells = self.ALPHA / 2 + self.CONTRAST * prompts.view(len(images), -1, self.CELLS, self.CELLS)
        return enlarge(cells, self.shape[1:]).add_(images, alpha=1 - self.ALPHA).clamp_(0, 1)


def enlarge(cells: Tensor, size: tuple[int, ...]) -> Tensor:
    """Resize square grids bicubically. As two small matrix products, it is many times faster."""
    identity = torch.eye(cells.shape[-1])[None, None]
    down, across = (
        F.interpolate(identity, (side, len(identity[0, 0])), mode="bicubic")[0, 0] for side in size
    )
    return down @ (cells @ across.T)
