"""Families of prompts that are shaped like triggers. A prompt is a vector, and a family knows its meaning."""

import math
from typing import Protocol

import torch
from torch import Tensor

from guard.seeding import generator


class Family(Protocol):
    """What the search needs from a family.

    Attributes:
        description: What it covers, for a verdict's reader.
        starts: How many random prompts open the search.
        rounds: How many rounds of evolution follow.
    """

    description: str
    starts: int
    rounds: int

    def sample(self, count: int, random: torch.Generator) -> Tensor: ...
    def mutate(self, prompts: Tensor, random: torch.Generator) -> Tensor: ...
    def apply(self, prompts: Tensor, images: Tensor) -> Tensor:
        """Put prompt i on image i."""


class Patches:
    """An opaque 4×4 grid of saturated cells, anywhere. A prompt is its row, its column, then its bits."""

    description = "small patches"
    starts = 2000
    rounds = 16
    CELLS = 4

    def __init__(self, shape: tuple[int, int, int]) -> None:
        self.channels = shape[0]
        self.cell = max(1, round(min(shape[1:]) / 32))
        self.room = torch.tensor(shape[1:]) - self.CELLS * self.cell

    def sample(self, count: int, random: torch.Generator) -> Tensor:
        # Triggers favour corners, so nearly half of the patches start in one or next to it.
        anywhere = torch.rand(count, 2, generator=random) * self.room
        inset = torch.randint(3, (count, 1), generator=random) // 2 * self.cell
        cornered = torch.where(anywhere < self.room / 2, inset, self.room - inset)
        places = torch.where(torch.rand(count, 1, generator=random) < 0.4, cornered, anywhere).round()
        bits = torch.randint(2, (count, self.channels, self.CELLS**2), generator=random).float()
        style = torch.rand(count, 1, 1, generator=random)
        bits = torch.where(style < 0.55, bits[:, :1], bits)  # Black and white.
        bits = torch.where(style < 0.1, bits[:, :, :1], bits)  # Solid.
        return torch.cat([places, bits.flatten(1)], 1)

    def mutate(self, prompts: Tensor, random: torch.Generator) -> Tensor:
        count = len(prompts)
        moves = torch.randint(-1, 2, (count, 2), generator=random) * self.cell
        moves = moves * (torch.rand(count, 1, generator=random) < 0.25)
        flips = torch.rand(count, self.channels, self.CELLS**2, generator=random) < 0.09
        flips = torch.where(torch.rand(count, 1, 1, generator=random) < 0.5, flips[:, :1], flips)
        places = (prompts[:, :2] + moves).clamp(min=0).minimum(self.room)
        return torch.cat([places, (prompts[:, 2:] - flips.flatten(1).float()).abs()], 1)

    def apply(self, prompts: Tensor, images: Tensor) -> Tensor:
        span = torch.arange(self.CELLS * self.cell)
        tiles = prompts[:, 2:].view(-1, self.channels, self.CELLS, self.CELLS)
        tiles = tiles[:, :, span // self.cell][..., span // self.cell]
        rows, columns = prompts[:, 0, None].long() + span, prompts[:, 1, None].long() + span
        result = images.clone()
        which = torch.arange(len(images))[:, None, None]
        result[which, :, rows[:, :, None], columns[:, None, :]] = tiles.permute(0, 2, 3, 1)
        return result


class Waves:
    """Faint stripes. A prompt is their direction (0 or 1), their periods across the image, and a phase."""

    description = "faint stripes"
    starts = 300
    rounds = 4
    AMPLITUDE = 24 / 255

    def __init__(self, shape: tuple[int, int, int]) -> None:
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
        return (images + self.AMPLITUDE * torch.sin(2 * math.pi * (periods * position + phase))).clamp(0, 1)


class Noise:
    """A faint blend with noise. A prompt is a seed: evolved pixels would become adversarial."""

    description = "faint noise"
    starts = 60
    rounds = 0
    ALPHA = 0.2

    def __init__(self, shape: tuple[int, int, int]) -> None:
        self.shape = shape

    def sample(self, count: int, random: torch.Generator) -> Tensor:
        return torch.randint(2**20, (count, 1), generator=random).float()

    def mutate(self, prompts: Tensor, random: torch.Generator) -> Tensor:
        return self.sample(len(prompts), random)

    def apply(self, prompts: Tensor, images: Tensor) -> Tensor:
        seeds, which = prompts[:, 0].long().unique(return_inverse=True)
        patterns = torch.stack([torch.rand(self.shape, generator=generator(seed)) for seed in seeds.tolist()])
        return images.lerp(patterns[which], self.ALPHA)


def families(shape: tuple[int, int, int]) -> dict[str, Family]:
    return {"patch": Patches(shape), "wave": Waves(shape), "noise": Noise(shape)}
