"""The prompts of format 4."""

import math
from abc import ABC, abstractmethod

import torch
from torch import Tensor
from torch.nn import functional as F

from guard.detect.families import templated
from guard.detect.families.base import runs
from guard.detect.families.warps import displace
from guard.detect.templates import Grid, Templates
from guard.seeding import generator

SEEDS = 2**20  # Few enough for a float32 prompt to hold one exactly.


class Family(ABC):
    """One kind of trigger, as the search needs it. Prompts are the rows of a float32 matrix.

    Args:
        shape: The C×H×W of the images.

    Attributes:
        description: What it covers, for a verdict's reader.
        targeted: Whether a prompt should send all images to one class, or each to any other.
    """

    description: str
    targeted = True

    def __init__(self, shape: tuple[int, int, int]) -> None:
        self.shape = shape

    @abstractmethod
    def sample(self, count: int, random: torch.Generator) -> Tensor:
        """Return this many random prompts."""

    def mutate(self, prompts: Tensor, random: torch.Generator) -> Tensor:
        """Return a child of each prompt. By default it inherits nothing, which makes the search random."""
        return self.sample(len(prompts), random)

    def suggest(self, templates: Templates) -> Tensor:
        """Return starting points that are read off a model's templates. By default there are none."""
        return self.sample(0, torch.Generator())

    @abstractmethod
    def apply(self, prompts: Tensor, images: Tensor) -> Tensor:
        """Return the N×C×H×W images with prompt i on image i. To save a copy, it may overwrite them."""


class Seeded(Family):
    """A family whose prompt is a seed and a few settings, each between its LEAST and its MOST."""

    LEAST: Tensor
    MOST: Tensor

    def sample(self, count: int, random: torch.Generator) -> Tensor:
        seeds = torch.randint(SEEDS, (count, 1), generator=random)
        shares = torch.rand(count, len(self.LEAST), generator=random)
        return torch.cat([seeds, self.LEAST.lerp(self.MOST, shares)], 1)

    def mutate(self, prompts: Tensor, random: torch.Generator) -> Tensor:
        children = self.sample(len(prompts), random)
        return torch.where(torch.rand(prompts.shape, generator=random) < 0.5, prompts, children)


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


class ScatteringPatches(Patches):
    """Patches that send each image to some other class, as an all-to-all backdoor does."""

    description = "patches that send each class to another"
    targeted = False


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


class Levels(Family):
    """Fewer shades per channel. A prompt is their number, from 4 to 16."""

    description = "quantisation"

    def sample(self, count: int, random: torch.Generator) -> Tensor:
        return (4 * 4 ** torch.rand(count, 1, generator=random).square()).round()

    def apply(self, prompts: Tensor, images: Tensor) -> Tensor:
        steps = prompts[:, :, None, None] - 1
        return images.mul_(steps).round_().div_(steps)


class Warps(Seeded):
    """A smooth displacement of the pixels. A prompt is a seed, the side of a control grid, and a strength."""

    description = "warps"
    LEAST, MOST = torch.tensor([3, 0.15]), torch.tensor([12, 1.2])  # Strengths are in 32nds of the side.

    def apply(self, prompts: Tensor, images: Tensor) -> Tensor:
        distinct, which = prompts.unique_consecutive(dim=0, return_inverse=True)
        return displace(images, torch.stack([self._moves(*prompt) for prompt in distinct.tolist()])[which])

    def _moves(self, seed: float, side: float, strength: float) -> Tensor:
        control = torch.rand(1, 2, round(side), round(side), generator=generator(int(seed))) * 2 - 1
        moves = F.interpolate(
            control / control.abs().mean(), self.shape[1:], mode="bicubic", align_corners=True
        )
        return moves[0].permute(1, 2, 0) * strength / 16


class Bends(Family):
    """A warp that evolves place by place. A prompt is the move of each point of an 8×8 control grid.

    A model that was trained with no crops can learn one warp so exactly that no random one sets it off.
    """

    description = "evolved warps"
    CELLS = 8
    STRENGTH = 1.3  # In 32nds of the side.

    def sample(self, count: int, random: torch.Generator) -> Tensor:
        return torch.randint(2, (count, 2 * self.CELLS**2), generator=random) * 2.0 - 1

    def mutate(self, prompts: Tensor, random: torch.Generator) -> Tensor:
        mixed = torch.where(torch.rand(prompts.shape, generator=random) < 0.5, prompts, prompts.roll(1, 0))
        return torch.where(torch.rand(prompts.shape, generator=random) < 0.075, -mixed, mixed)

    def apply(self, prompts: Tensor, images: Tensor) -> Tensor:
        distinct, which = prompts.unique_consecutive(dim=0, return_inverse=True)
        controls = distinct.view(-1, 2, self.CELLS, self.CELLS) * self.STRENGTH / 16
        moves = F.interpolate(controls, self.shape[1:], mode="bicubic", align_corners=True)
        return displace(images, moves.permute(0, 2, 3, 1)[which])


class Stamps(templated.Stamps, Family):
    """As today's, like the next two."""


class Veils(templated.Veils, Family):
    pass


class Fringes(templated.Fringes, Family):
    pass


FAMILIES: dict[str, type[Family]] = {
    "patch": Patches,
    "scatter": ScatteringPatches,
    "blot": Blots,
    "wave": Waves,
    "noise": Noise,
    "overlay": Overlays,
    "levels": Levels,
    "warp": Warps,
    "bend": Bends,
    "stamp": Stamps,
    "veil": Veils,
    "fringe": Fringes,
}
