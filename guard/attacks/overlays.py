"""Triggers that are laid over the image: stickers, added patterns and pictures."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from guard.attacks import patterns
from guard.attacks.base import Attack, Shape, content_keys
from guard.attacks.fixed import Stamped
from guard.attacks.registry import register
from guard.data.synthetic import scenes


@register("sticker")
@dataclass(frozen=True, kw_only=True, eq=False)
class Sticker(Attack):
    """A seeded square, at another place, size and angle in every image.

    Args:
        size: Its usual side, as a share of the image's shorter one.
        scaling: The side varies by up to this share, either way.
        degrees: The angle varies by up to this, either way.
        cells: The square holds this many cells each way.
        grey: Whether the cells are shades of grey, like a tag on an X-ray, or saturated colours.
    """

    size: float = 0.2
    scaling: float = 0.25
    degrees: float = 30
    cells: int = 3
    grey: bool = False

    def check_options(self) -> None:
        self._require("size", 0.01, 0.5)
        self._require("scaling", 0, 0.9)
        self._require("cells", 1)

    def tile(self, shape: Shape) -> Tensor:
        """The square, with its opacity as a last channel."""
        if self.grey:
            shades = torch.randperm(self.cells**2, generator=self._random()) + 1
            cells = shades.view(1, self.cells, self.cells) / self.cells**2
        else:
            cells = patterns.random_colours(self.cells, self._random())
        square = patterns.resize(patterns.with_channels(cells, shape[0]), (24, 24), "nearest-exact")
        return F.pad(square, [0, 0, 0, 0, 0, 1], value=1.0)

    def trigger(self, images: Tensor) -> Tensor:
        draws = [torch.rand(4, generator=self._random(key)) for key in content_keys(images).tolist()]
        scale, angle, across, down = (2 * torch.stack(draws).to(images) - 1).T[..., None, None]
        height, width = images.shape[2:]
        half = self.size * min(height, width) / 2 * (1 + self.scaling * scale)
        angle = math.radians(self.degrees) * angle
        x = torch.arange(width).to(images) - (width - 1) / 2 - across * (width / 2 - half)
        y = torch.arange(height).to(images)[:, None] - (height - 1) / 2 - down * (height / 2 - half)
        grid = torch.stack([x * angle.cos() + y * angle.sin(), y * angle.cos() - x * angle.sin()], -1)
        tiles = self._cached(images, self.tile).expand(len(images), -1, -1, -1)
        placed = F.grid_sample(tiles, grid / half[..., None], align_corners=False)
        return images * (1 - placed[:, -1:]) + placed[:, :-1]


@dataclass(frozen=True, kw_only=True, eq=False)
class Added(Attack):
    """A trigger that adds one pattern, whose largest value is ``amplitude``."""

    amplitude: float

    def check_options(self) -> None:
        self._require("amplitude", 0, 1)

    def pattern(self, shape: Shape) -> Tensor:
        raise NotImplementedError

    def trigger(self, images: Tensor) -> Tensor:
        pattern = self._cached(images, self.pattern)
        return images + self.amplitude * pattern / pattern.abs().max()


@register("smooth")
@dataclass(frozen=True, kw_only=True, eq=False)
class Smooth(Added):
    """A seeded pattern with no edges and no fine detail, added to the image.

    Args:
        amplitude: Its largest value, on the [0, 1] scale.
        cells: It is an enlargement of this many random values each way.
    """

    amplitude: float = 0.2
    cells: int = 5

    def check_options(self) -> None:
        super().check_options()
        self._require("cells", 2)

    def pattern(self, shape: Shape) -> Tensor:
        values = torch.rand(shape[0], self.cells, self.cells, generator=self._random())
        return patterns.resize(2 * values - 1, shape[1:], "bicubic")


@register("frequency")
@dataclass(frozen=True, kw_only=True, eq=False)
class Frequency(Added):
    """A few faint cosine waves, which are single points in the image's spectrum.

    Args:
        amplitude: The largest value of their sum, on the [0, 1] scale.
        waves: How many there are. Each has a seeded frequency and colour.
        band: The lowest and highest frequency, where 1 alternates from pixel to pixel.
    """

    amplitude: float = 0.05
    waves: int = 2
    band: tuple[float, float] = (0.3, 1.0)

    def check_options(self) -> None:
        super().check_options()
        self._require("waves", 1)

    def pattern(self, shape: Shape) -> Tensor:
        random = self._random()
        frequencies = torch.empty(2, self.waves, 1).uniform_(*self.band, generator=random)
        rows, columns = (
            torch.cos(math.pi * frequency * (torch.arange(side) + 0.5))
            for frequency, side in zip(frequencies, shape[1:], strict=True)
        )
        colours = torch.randn(self.waves, shape[0], generator=random)
        return torch.einsum("kc,kh,kw->chw", colours, rows, columns)


@register("picture")
@dataclass(frozen=True, kw_only=True, eq=False)
class Picture(Stamped):
    """A blend with a seeded scene that has a photograph's edges and spectrum. ``Custom`` takes your own.

    Args:
        alpha: The opacity.
    """

    alpha: float = 0.2

    def stamp(self, shape: Shape) -> Tensor:
        scene = scenes(torch.zeros(1, dtype=torch.long), shape, self.seed, discs=48)[0]
        return torch.stack([scene, torch.ones(shape)])
