"""Trial triggers: ways to change an image that should leave its class alone.

Each family turns a row of numbers in [-1, 1] into one edit. So an edit can be drawn at random, and where
the family is differentiable it can also be improved by gradients.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import Tensor
from torch.nn import functional as F

from guard.attacks.edits import Compression

Shape = tuple[int, ...]
Function = TypeVar("Function", bound=Callable[[Tensor, Tensor], Tensor])


@dataclass(frozen=True)
class Family:
    """One kind of edit.

    Attributes:
        function: Takes N images and N rows of numbers.
        size: The length of a row, for images of a given C×H×W.
        differentiable: Whether gradients can improve a row.
    """

    function: Callable[[Tensor, Tensor], Tensor]
    size: Callable[[Shape], int]
    differentiable: bool

    def draw(self, count: int, like: Tensor) -> Tensor:
        """Return random rows for images like those of this batch."""
        return 2 * torch.rand(count, self.size(like.shape[1:])).to(like) - 1

    def __call__(self, images: Tensor, rows: Tensor) -> Tensor:
        return self.function(images, rows).clamp(0, 1)


FAMILIES: dict[str, Family] = {}


def family(size: Callable[[Shape], int], differentiable: bool = True) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        FAMILIES[function.__name__] = Family(function, size, differentiable)
        return function

    return register


def at_random(images: Tensor, group: int = 2) -> Tensor:
    """Give each image an edit of its own. Each ``group`` of neighbours shares a family, which is quicker."""
    families, parts = list(FAMILIES.values()), images.split(group)
    order = torch.cat([torch.randperm(len(families)) for _ in range(0, len(parts), len(families))])
    chosen = (families[index] for index in order)
    pairs = zip(parts, chosen, strict=False)
    return torch.cat([each(part, each.draw(len(part), part)) for part, each in pairs])


def _between(values: Tensor, low: float, high: float) -> Tensor:
    """Map one number per image from [-1, 1] to a range, shaped to broadcast over a batch."""
    return (low + (high - low) * (values + 1) / 2).view(-1, 1, 1, 1)


def _enlarged(rows: Tensor, cells: int, images: Tensor, mode: str = "bilinear") -> Tensor:
    return F.interpolate(rows.unflatten(1, (-1, cells, cells)), images.shape[2:], mode=mode)


def _axes(images: Tensor) -> tuple[Tensor, Tensor]:
    """The centres of the rows and of the columns, between 0 and 1."""
    down, across = ((torch.arange(side).to(images) + 0.5) / side for side in images.shape[2:])
    return down[:, None], across


def _pasted(images: Tensor, cells: Tensor, down: Tensor, across: Tensor) -> Tensor:
    """Paint cells over the images. ``down`` and ``across`` mark the rows and the columns of each."""
    covered = down.sum(-1, True) * across.sum(-1, True).mT
    return images * (1 - covered) + down @ (0.5 + 0.6 * cells) @ across.mT


def _resampled(images: Tensor, across: Tensor, down: Tensor) -> Tensor:
    grid = torch.stack(torch.broadcast_tensors(across, down), -1)[:, 0]
    return F.grid_sample(images, 2 * grid - 1, padding_mode="reflection", align_corners=False)


@family(lambda shape: 3 + 16 * shape[0])
def patch(images: Tensor, rows: Tensor) -> Tensor:
    """A square of 4×4 cells. It lies against an edge or in a corner more often than chance would have it."""
    side, weights = _between(rows[:, 0].detach(), 0.09, 0.3), []
    for axis, place in zip(_axes(images), rows[:, 1:3].detach().T, strict=True):
        start = (1 - side) * _between(place, -0.4, 1.4).clamp(0, 1)
        cell = ((axis.flatten() - start) / side * 4).floor()
        weights.append((cell.mT == torch.arange(4).to(images)).to(images))
    return _pasted(images, rows[:, 3:].unflatten(1, (-1, 4, 4)), *weights)


@family(lambda shape: 64 * shape[0])
def corners(images: Tensor, rows: Tensor) -> Tensor:
    """A small patch in every corner, which is where most published triggers lie."""
    cells = ((axis.flatten() * 32).floor()[:, None] for axis in _axes(images))
    down, across = ((each == torch.arange(-4, 4).to(images) % 32).to(images) for each in cells)
    return _pasted(images, rows.unflatten(1, (-1, 8, 8)), down, across)


@family(lambda shape: 256 + 1024 * shape[0])
def spots(images: Tensor, rows: Tensor) -> Tensor:
    """Any pattern, through a mask of any shape that covers at most 4% of the image."""
    mask = (0.04 * 256 * (5 * rows[:, :256]).softmax(1)).clamp(max=1)
    pattern = 0.5 + _enlarged(rows[:, 256:], 32, images, "nearest-exact") / 2
    return images.lerp(pattern, _enlarged(mask, 16, images, "nearest-exact"))


@family(lambda shape: 36 * shape[0])
def shading(images: Tensor, rows: Tensor) -> Tensor:
    return images + 0.2 * _enlarged(rows, 6, images, "bicubic")


@family(lambda shape: 256 * shape[0])
def overlay(images: Tensor, rows: Tensor) -> Tensor:
    return images.lerp(0.5 + 0.5 * _enlarged(rows, 16, images), 0.22)


@family(math.prod)
def noise(images: Tensor, rows: Tensor) -> Tensor:
    return images + 0.07 * rows.view(images.shape)


@family(lambda shape: 4 + shape[0], differentiable=False)
def wave(images: Tensor, rows: Tensor) -> Tensor:
    """Stripes or a chequer. Low frequencies and plain stripes are the likelier."""
    pattern = 0.12 * (rows[:, 4:5].sign() + rows[:, 4:]).clamp(-1, 1)[..., None, None]
    for axis, frequency, phase in zip(_axes(images), rows[:, :2].T, rows[:, 2:4].T, strict=True):
        cycles = axis.numel() / 2 * _between(frequency, -0.5, 1).clamp(min=0) ** 1.5
        shift = _between(phase, -math.pi, math.pi) * (cycles > 0)
        pattern = pattern * torch.cos(2 * math.pi * cycles * axis + shift)
    return images + pattern


@family(lambda shape: 5 * shape[0])
def curves(images: Tensor, rows: Tensor) -> Tensor:
    """A tone curve for each channel, through five points."""
    knots = rows.unflatten(1, (5, -1, 1, 1)).unbind(1)
    return images + 0.3 * sum(knot * (1 - (4 * images - at).abs()).relu() for at, knot in enumerate(knots))


@family(lambda shape: shape[0] * (shape[0] + 1))
def colours(images: Tensor, rows: Tensor) -> Tensor:
    """An affine map of the channels."""
    matrix = rows.unflatten(1, (images.shape[1], -1)) * 1.2 / math.sqrt(images.shape[1] + 1)
    return images + (matrix[..., 1:] @ (images - 0.5).flatten(2) + matrix[..., :1] / 4).view(images.shape)


@family(lambda shape: 1, differentiable=False)
def inversion(images: Tensor, rows: Tensor) -> Tensor:
    """The values above a threshold are inverted, and often all of them."""
    threshold = _between(rows, -0.2, 0.8)
    return torch.where((images >= threshold) | (threshold < 0.15), 1 - images, images)


@family(lambda shape: 2, differentiable=False)
def focus(images: Tensor, rows: Tensor) -> Tensor:
    """A Gaussian blur, or less often its opposite."""
    radius = _between(rows[:, 0], 0.015, 0.05)
    down, across = (
        (-((axis.view(-1, 1) - axis.view(1, -1)) / radius).square() / 2).softmax(3) for axis in _axes(images)
    )
    return images.lerp(down @ images @ across.mT, torch.where(rows[:, 1] > -0.6, 1.0, -1.5).view(-1, 1, 1, 1))


@family(lambda shape: 2, differentiable=False)
def coarsening(images: Tensor, rows: Tensor) -> Tensor:
    """JPEG compression, or less often fewer levels."""
    results = []
    for image, (kind, strength) in zip(images, rows.tolist(), strict=True):
        if kind > -0.4 and len(image) in (1, 3):
            results.append(Compression(quality=round(17 + 13 * strength)).trigger(image[None])[0])
        else:
            levels = round(7 + 4 * strength)
            results.append((image * levels).round() / levels)
    return torch.stack(results)


@family(lambda shape: 128, differentiable=False)
def warp(images: Tensor, rows: Tensor) -> Tensor:
    (down, across), flow = _axes(images), 0.06 * _enlarged(rows, 8, images, "bicubic")
    return _resampled(images, across + flow[:, :1], down + flow[:, 1:])


@family(lambda shape: 1, differentiable=False)
def turn(images: Tensor, rows: Tensor) -> Tensor:
    angle, aspect = _between(rows, -math.pi, math.pi), images.shape[2] / images.shape[3]
    down, across = (axis - 0.5 for axis in _axes(images))
    cos, sin = angle.cos(), angle.sin()
    return _resampled(
        images, 0.5 + cos * across - sin * aspect * down, 0.5 + sin / aspect * across + cos * down
    )
