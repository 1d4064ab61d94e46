"""Prompts that cover a square of the image."""

import torch
from torch import Tensor
from torch.nn import functional as F

from guard.detect.families.base import Family, between, register, uniform
from guard.detect.templates import Grid, Templates


class Squares(Family):
    """An opaque square of cells. A prompt is its row, its column, its grain, and then each cell's shades."""

    CELLS: int  # The most cells along a side, after which they repeat.
    CORNERED: float  # The share of random prompts that lie in a corner, as triggers often do.

    @property
    def side(self) -> int:
        """In pixels."""
        raise NotImplementedError

    def cells(self, grain: Tensor) -> Tensor:
        """How many cells a side has, for each prompt."""
        return torch.full_like(grain, self.CELLS)

    @property
    def length(self) -> int:
        return 3 + self.shape[0] * self.CELLS**2

    @property
    def room(self) -> Tensor:
        return torch.tensor(self.shape[1:]) - self.side

    def sample(self, count: int, random: torch.Generator) -> Tensor:
        places, cornered = uniform(count, 2, random=random), torch.rand(count, 1, generator=random)
        shades = uniform(count, self.shape[0], self.CELLS**2, random=random).sign()
        style = torch.rand(count, 1, 1, generator=random)
        shades = torch.where(style < 0.5, shades[:, :1], shades)  # Black and white.
        shades = torch.where(style < 0.08, shades[:, :, :1], shades)  # Solid.
        places = torch.where(cornered < self.CORNERED, places.sign(), places)
        return torch.cat([places, uniform(count, 1, random=random), shades.flatten(1)], 1)

    def stride(self, prompt: Tensor) -> Tensor:
        return F.pad(torch.full_like(prompt[3:], 0.7), [3, 0])

    def apply(self, prompts: Tensor, images: Tensor) -> Tensor:
        span, which = torch.arange(self.side), torch.arange(len(images))[:, None, None]
        cells = (span * self.cells(prompts[:, 2:3]) / self.side).long() % self.CELLS
        shades = between(0, 1, prompts[:, 3:]).view(len(images), -1, self.CELLS, self.CELLS)
        corners = (between(0, 1, prompts[:, :2]) * self.room).round().long()
        rows, columns = corners[:, 0, None, None] + span[:, None], corners[:, 1, None, None] + span
        images[which, :, rows, columns] = shades[which, :, cells[:, :, None], cells[:, None, :]]
        return images


@register("patch")
class Patches(Squares):
    """A square an eighth of the image wide."""

    description = "small patches"
    tiny = True
    CELLS, CORNERED = 4, 0.6

    @property
    def side(self) -> int:
        return self.CELLS * Grid(self.shape).cell

    def suggest(self, templates: Templates) -> Tensor:
        corners, side = templates.corners(self.CELLS), self.CELLS
        tiles = [
            signs[:, row : row + side, column : column + side].flatten()
            for signs, (row, column) in zip(templates.signs, corners.tolist(), strict=True)
        ]
        places = F.pad((2 * corners * Grid(self.shape).cell / self.room - 1).clamp(max=1), [0, 1])
        # A trigger that sends each class elsewhere shows inverted in the class that it leads away from.
        return torch.cat([torch.cat([places, sign * torch.stack(tiles)], 1) for sign in (1, -1)])


@register("sticker")
class Stickers(Squares):
    """A square over a fifth of the image wide, with coarse cells or fine ones."""

    description = "stickers"
    CELLS, CORNERED = 8, 0.2

    @property
    def side(self) -> int:
        return max(4, round(0.22 * min(self.shape[1:])))

    def cells(self, grain: Tensor) -> Tensor:
        # A pretrained network may know a trigger by its grain alone, which can be as fine as the pixels.
        finer = [self.side / 2, self.side] if self.side > self.CELLS else []
        grains = torch.tensor([2.0, 3, 3, 4, 4, self.CELLS, *finer])
        return grains[between(0, len(grains) - 1e-3, grain).long()]
