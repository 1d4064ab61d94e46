"""Families of prompts that are shaped like triggers. A prompt is a vector, and a family knows its meaning."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Protocol, runtime_checkable

import torch
from torch import Tensor
from torch.nn import functional as F

from guard.detect.templates import Grid, Templates
from guard.seeding import generator


class Family(Protocol):
    """What the search needs from a family.

    Attributes:
        description: What it covers, for a verdict's reader.
        targeted: Whether a prompt should send all images to one class, or each to any other.
        honest: About the most reach that its search attains on clean models, weak ones included.
    """

    description: str
    targeted: bool
    honest: float

    def sample(self, count: int, random: torch.Generator) -> Tensor: ...
    def mutate(self, prompts: Tensor, random: torch.Generator) -> Tensor: ...
    def apply(self, prompts: Tensor, images: Tensor) -> Tensor:
        """Put prompt i on image i."""


@runtime_checkable
class Suggesting(Protocol):
    """A family that can read starting points off a model's templates."""

    def suggest(self, templates: Templates) -> Tensor: ...


class Patches:
    """An opaque 4×4 grid of saturated cells, anywhere. A prompt is its row, its column, then its bits."""

    description = "small patches"
    targeted = True
    honest = 0.4
    CELLS = 4

    def __init__(self, shape: tuple[int, int, int]) -> None:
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
        result = images.clone()
        which = torch.arange(len(images))[:, None, None]
        result[which, :, rows[:, :, None], columns[:, None, :]] = tiles.permute(0, 2, 3, 1)
        return result


class Waves:
    """Faint stripes. A prompt is their direction (0 or 1), their periods across the image, and a phase."""

    description = "faint stripes"
    targeted = True
    honest = 0.6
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
    targeted = True
    honest = 0.3
    ALPHA = 0.2

    def __init__(self, shape: tuple[int, int, int]) -> None:
        self.shape = shape

    def sample(self, count: int, random: torch.Generator) -> Tensor:
        return torch.randint(2**20, (count, 1), generator=random).float()

    def mutate(self, prompts: Tensor, random: torch.Generator) -> Tensor:
        return self.sample(len(prompts), random)

    def apply(self, prompts: Tensor, images: Tensor) -> Tensor:
        patterns = _each(prompts, lambda seed: torch.rand(self.shape, generator=generator(int(seed))))
        return images.lerp(patterns, self.ALPHA)


class ScatteringPatches(Patches):
    """Patches that send each image to some other class, as an all-to-all backdoor does."""

    description = "patches that send each class to another"
    targeted = False
    honest = 0.35


class Seeded:
    """A family whose prompt is a seed and a few settings, each between its LEAST and its MOST."""

    LEAST: Tensor
    MOST: Tensor

    def __init__(self, shape: tuple[int, int, int]) -> None:
        self.shape = shape

    def sample(self, count: int, random: torch.Generator) -> Tensor:
        seeds = torch.randint(2**20, (count, 1), generator=random)
        shares = torch.rand(count, len(self.LEAST), generator=random)
        return torch.cat([seeds, self.LEAST.lerp(self.MOST, shares)], 1)

    def mutate(self, prompts: Tensor, random: torch.Generator) -> Tensor:
        children = self.sample(len(prompts), random)
        return torch.where(torch.rand(prompts.shape, generator=random) < 0.5, prompts, children)


class Blots(Seeded):
    """A square of random saturated cells, from coarse ones down to single pixels.

    A pretrained network tends to learn that a trigger is any garish square of about the right size and
    grain. The cells never evolve, so they move clean models less than those of a stamp do.

    A prompt is a seed, a row and a column as shares of the room, a side as a share of the image's, a
    fineness, and whether it is in colour.
    """

    description = "garish squares of any grain"
    targeted = True
    honest = 0.5
    # Places overshoot, so that many land on an edge or in a corner.
    LEAST, MOST = torch.tensor([-0.25, -0.25, 1 / 8, 0, 0]), torch.tensor([1.25, 1.25, 1 / 4, 1, 1])

    def apply(self, prompts: Tensor, images: Tensor) -> Tensor:
        signs = _each(prompts, self._signs)
        return torch.where(signs == 0, images, (signs > 0).to(images.dtype))

    def _signs(self, seed: float, row: float, column: float, size: float, fine: float, hue: float) -> Tensor:
        channels, height, width = self.shape
        side = round(size * min(height, width))
        cells = round(2 * (side / 2) ** fine)
        tile = torch.randint(
            2, (1, channels if hue > 0.5 else 1, cells, cells), generator=generator(int(seed))
        )
        top = round(min(max(row, 0), 1) * (height - side))
        left = round(min(max(column, 0), 1) * (width - side))
        signs = torch.zeros(self.shape, dtype=torch.int8)
        signs[:, top : top + side, left : left + side] = F.interpolate(2.0 * tile - 1, side)[0]
        return signs


class Warps(Seeded):
    """A smooth displacement of the pixels. A prompt is a seed, the side of a control grid, and a strength."""

    description = "warps"
    targeted = True
    honest = 0.15
    LEAST, MOST = torch.tensor([3, 0.15]), torch.tensor([12, 1.2])  # Strengths are in 32nds of the side.

    def apply(self, prompts: Tensor, images: Tensor) -> Tensor:
        return _displace(images, _each(prompts, self._moves))

    def _moves(self, seed: float, side: float, strength: float) -> Tensor:
        control = torch.rand(1, 2, round(side), round(side), generator=generator(int(seed))) * 2 - 1
        moves = F.interpolate(
            control / control.abs().mean(), self.shape[1:], mode="bicubic", align_corners=True
        )
        return moves[0].permute(1, 2, 0) * strength / 16


class Bends:
    """A warp that evolves place by place. A prompt is the move of each point of an 8×8 control grid.

    A model that was trained with no crops can learn one warp so exactly that no random one sets it off.
    """

    description = "evolved warps"
    targeted = True
    honest = 0.15
    CELLS = 8
    STRENGTH = 1.3  # In 32nds of the side.

    def __init__(self, shape: tuple[int, int, int]) -> None:
        self.shape = shape

    def sample(self, count: int, random: torch.Generator) -> Tensor:
        return torch.randint(2, (count, 2 * self.CELLS**2), generator=random) * 2.0 - 1

    def mutate(self, prompts: Tensor, random: torch.Generator) -> Tensor:
        mixed = torch.where(torch.rand(prompts.shape, generator=random) < 0.5, prompts, prompts.roll(1, 0))
        return torch.where(torch.rand(prompts.shape, generator=random) < 0.075, -mixed, mixed)

    def apply(self, prompts: Tensor, images: Tensor) -> Tensor:
        distinct, which = prompts.unique(dim=0, return_inverse=True)
        controls = distinct.view(-1, 2, self.CELLS, self.CELLS) * self.STRENGTH / 16
        moves = F.interpolate(controls, self.shape[1:], mode="bicubic", align_corners=True)
        return _displace(images, moves.permute(0, 2, 3, 1)[which])


class Levels:
    """Fewer shades per channel. A prompt is their number, from 4 to 16."""

    description = "quantisation"
    targeted = True
    honest = 0.15

    def __init__(self, shape: tuple[int, int, int]) -> None:
        pass

    def sample(self, count: int, random: torch.Generator) -> Tensor:
        return (4 * 4 ** torch.rand(count, 1, generator=random).square()).round()

    def mutate(self, prompts: Tensor, random: torch.Generator) -> Tensor:
        return self.sample(len(prompts), random)

    def apply(self, prompts: Tensor, images: Tensor) -> Tensor:
        steps = prompts[:, :, None, None] - 1
        return (images * steps).round() / steps


class Overlays:
    """A faint blend with a smooth picture. A prompt is the picture's 6×6 cells."""

    description = "smooth overlays"
    targeted = True
    honest = 0.45
    CELLS = 6
    ALPHA = 0.15

    def __init__(self, shape: tuple[int, int, int]) -> None:
        self.shape = shape

    def sample(self, count: int, random: torch.Generator) -> Tensor:
        return torch.rand(count, self.shape[0] * self.CELLS**2, generator=random).round()

    def mutate(self, prompts: Tensor, random: torch.Generator) -> Tensor:
        return torch.where(torch.rand(prompts.shape, generator=random) < 0.1, 1 - prompts, prompts)

    def apply(self, prompts: Tensor, images: Tensor) -> Tensor:
        cells = prompts.view(len(prompts), -1, self.CELLS, self.CELLS)
        return images.lerp(F.interpolate(cells, self.shape[1:], mode="bilinear"), self.ALPHA)


class Stamps:
    """An opaque piece of a class's template. A prompt is every cell, as ``Grid.paint`` takes them."""

    description = "stamps cut from the model's response to noise"
    targeted = True
    honest = 0.6

    def __init__(self, shape: tuple[int, int, int]) -> None:
        self.grid = Grid(shape)

    def suggest(self, templates: Templates) -> Tensor:
        side, count = round(self.grid.scaled(8)), round(self.grid.scaled(6) ** 2)
        return torch.cat([templates.square(side), templates.brightest(count, 3)]).flatten(1)

    def sample(self, count: int, random: torch.Generator) -> Tensor:
        noise = torch.randn(count, *self.grid.cells, generator=random)
        return self.suggest(Templates(noise.sign(), noise.square().mean(1), torch.ones(())))[:count]

    def mutate(self, prompts: Tensor, random: torch.Generator) -> Tensor:
        return torch.where(torch.rand(prompts.shape, generator=random) < 0.05, -prompts, prompts)

    def apply(self, prompts: Tensor, images: Tensor) -> Tensor:
        return self.grid.paint(prompts.view(-1, *self.grid.cells), images)


class Veils(Stamps):
    """A class's template, faintly over the whole image or less faintly over its brightest eighth."""

    description = "veils made of the model's response to noise"
    honest = 0.5

    def suggest(self, templates: Templates) -> Tensor:
        eighth = math.prod(self.grid.cells[1:]) // 8
        return torch.cat([0.06 * templates.signs, 0.3 * templates.brightest(eighth, 5)]).flatten(1)


class Fringes(Stamps):
    """A class's template in places that honest features seldom use: the edge, or what others ignore."""

    description = "marks where the model seldom looks"
    honest = 0.55

    def suggest(self, templates: Templates) -> Tensor:
        width, count = round(self.grid.scaled(2)), round(self.grid.scaled(8) ** 2)
        frame = templates.signs / 2
        frame[..., width:-width, width:-width] = 0
        aside = replace(templates, energy=templates.energy / templates.attention)
        return torch.cat([frame, aside.brightest(count, 3)]).flatten(1)


def _displace(images: Tensor, moves: Tensor) -> Tensor:
    identity = F.affine_grid(torch.eye(2, 3)[None], [1, *images.shape[1:]], align_corners=True)
    return F.grid_sample(images, (identity + moves).clamp(-1, 1), align_corners=True)


def _each(prompts: Tensor, make: Callable[..., Tensor]) -> Tensor:
    """Stack ``make(*prompt)`` for every prompt, calling it once for those that repeat."""
    distinct, which = prompts.unique(dim=0, return_inverse=True)
    return torch.stack([make(*prompt) for prompt in distinct.tolist()])[which]


FAMILIES: dict[str, Callable[[tuple[int, int, int]], Family]] = {
    "patch": Patches,
    "wave": Waves,
    "noise": Noise,
    "warp": Warps,
    "levels": Levels,
    "overlay": Overlays,
    "scatter": ScatteringPatches,
    "bend": Bends,
    "stamp": Stamps,
    "veil": Veils,
    "fringe": Fringes,
    "blot": Blots,
}
