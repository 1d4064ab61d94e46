"""Prompts that cover a small square of the image."""

import torch
from torch import Tensor
from torch.nn import functional as F

from guard.detect.families.base import Family, Seeded, register, runs
from guard.detect.templates import Grid, Templates
from guard.seeding import generator


@register("patch")
class Patches(Family):
    """An opaque 4×4 grid of saturated cells, anywhere. A prompt is its row, its column, then its bits."""

    description = "small patches"
    CELLS = 4

    def __init__(self, shape: tuple[int, int, int]) -> None:
        super().__init__(shape)
        self.channels = shape[0]
        self.cell = Grid(shape).cell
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

    def suggest(self, templates: Templates) -> Tensor:
        corners, side = templates.corners(self.CELLS), self.CELLS
        tiles = [
            signs[:, row : row + side, column : column + side].flatten()
            for signs, (row, column) in zip(templates.signs, corners.tolist(), strict=True)
        ]
        places, bits = (corners * self.cell).minimum(self.room), (torch.stack(tiles) > 0).float()
        # A trigger that sends each class elsewhere shows inverted in the class that it leads away from.
        return torch.cat([places.repeat(2, 1), torch.cat([bits, 1 - bits])], 1)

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
        which = torch.arange(len(images))[:, None, None]
        images[which, :, rows[:, :, None], columns[:, None, :]] = tiles.permute(0, 2, 3, 1)
        return images


@register("scatter")
class ScatteringPatches(Patches):
    """Patches that send each image to some other class, as an all-to-all backdoor does."""

    description = "patches that send each class to another"
    targeted = False


@register("blot")
class Blots(Seeded):
    """A square of random saturated cells, from coarse ones down to single pixels.

    A pretrained network tends to learn that a trigger is any garish square of about the right size and
    grain. The cells never evolve, so they move clean models less than those of a stamp do.

    A prompt is a seed, a row and a column as shares of the room, a side as a share of the image's, a
    fineness, and whether it is in colour.
    """

    description = "garish squares of any grain"
    # Places overshoot, so that many land on an edge or in a corner.
    LEAST, MOST = torch.tensor([-0.25, -0.25, 1 / 8, 0, 0]), torch.tensor([1.25, 1.25, 1 / 4, 1, 1])

    def apply(self, prompts: Tensor, images: Tensor) -> Tensor:
        channels, height, width = self.shape
        for prompt, some in runs(prompts, images):
            seed, row, column, size, fine, hue = prompt.tolist()
            side = round(size * min(height, width))
            cells = round(2 * (side / 2) ** fine)
            tile = torch.randint(
                2, (1, channels if hue > 0.5 else 1, cells, cells), generator=generator(int(seed))
            )
            top = round(min(max(row, 0), 1) * (height - side))
            left = round(min(max(column, 0), 1) * (width - side))
            some[..., top : top + side, left : left + side] = F.interpolate(tile.float(), side)
        return images
