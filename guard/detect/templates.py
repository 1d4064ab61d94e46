"""Estimate, for every class at once, the pattern of pixels that the model takes as a sign of it.

The model is shown random saturated cells, and then the same cells inverted. Whatever the two images
share, such as the hiding of the subject, cancels in the difference of the answers. Correlating that
difference with the cells gives each class's template, in which a trigger stands out as a bright spot.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

SIDE = 32  # An image's shorter side has about this many cells.
PAIRS_AT_ONCE = 64
BLOCK = 8  # The side, in cells, of a block of noise over a clean image.
COVERED = 0.25  # The share of that image under such blocks.
PEAK = 4  # The side, in cells, of the spot by which templates are ranked.
MOST_CLASSES = 10  # How many templates are kept.


@dataclass(frozen=True)
class Grid:
    """The square cells that cover images of one shape."""

    shape: tuple[int, int, int]

    @property
    def cell(self) -> int:
        """The side of one cell, in pixels."""
        return max(1, round(min(self.shape[1:]) / SIDE))

    @property
    def cells(self) -> tuple[int, int, int]:
        """The channels, rows and columns of cells."""
        channels, height, width = self.shape
        return channels, -(-height // self.cell), -(-width // self.cell)

    def scaled(self, length: float) -> float:
        """Shrink a length in cells for an image that has fewer than usual."""
        return length * min(1, min(self.cells[1:]) / SIDE)

    def pairs(self, most: int) -> int:
        """How many pairs to ask about: images with fewer cells need fewer."""
        channels, rows, columns = self.cells
        share = min(1, max(1 / 8, channels * rows * columns / (3 * SIDE**2)))
        return round(most * share / (2 * PAIRS_AT_ONCE)) * 2 * PAIRS_AT_ONCE

    def paint(self, cells: Tensor, images: Tensor) -> Tensor:
        """Lay cells over images, in place. A cell's sign makes it bright or dark; its size is its opacity."""
        # The rows of pixels within a cell are alike, so the cells are widened but never made full size.
        strips = cells.repeat_interleave(self.cell, 3)[..., : self.shape[2]]
        shades, opacities = (strips > 0).float(), strips.abs()
        for offset in range(self.cell):
            rows = images[:, :, offset :: self.cell]
            rows.lerp_(shades[:, :, : rows.shape[2]], opacities[:, :, : rows.shape[2]])
        return images


@dataclass(frozen=True)
class Templates:
    """The templates of the classes that have the brightest spots.

    Attributes:
        signs: Classes × channels × rows × columns. 1 where a bright cell favours the class, and else -1.
        energy: Classes × rows × columns. How much each cell matters, as a multiple of ``attention``.
        attention: How much each part of the image matters to the usual class.
    """

    signs: Tensor
    energy: Tensor
    attention: Tensor

    @classmethod
    def estimate(
        cls, ask: Callable[[Tensor], Tensor], grid: Grid, images: Tensor, pairs: int, random: torch.Generator
    ) -> "Templates":
        """Spend half of the pairs on pure noise, and half on blocks of noise over the clean images.

        Pure noise tries every place at once, but can set a trigger off so fully that no cell matters.
        """
        pure, blocks = (_correlate(ask, grid, images, pairs // 2, share, random) for share in (1, COVERED))
        scores = pure + blocks
        energy = scores.square().mean(1)
        attention = _blur(energy.median(0, keepdim=True).values, 7).clamp(min=1e-9)
        energy = energy / attention
        peaks = F.avg_pool2d(energy, PEAK, 1).amax((1, 2))
        kept = peaks.argsort(descending=True, stable=True)[:MOST_CLASSES]
        return cls(torch.where(scores[kept] > 0, 1.0, -1.0), energy[kept], attention)

    @classmethod
    def blank(cls, grid: Grid, classes: int) -> "Templates":
        """Templates of the size that ``estimate`` returns, for counting queries beforehand."""
        signs = torch.ones(min(classes, MOST_CLASSES), *grid.cells)
        return cls(signs, signs[:, 0], torch.ones(()))

    def corners(self, side: int) -> Tensor:
        """Return the top row and left column of each class's brightest square."""
        sums = F.avg_pool2d(self.energy[:, None], side, 1)
        return torch.stack(torch.unravel_index(sums.flatten(1).argmax(1), sums.shape[2:]), 1)

    def square(self, side: int) -> Tensor:
        """Return the signs within each class's brightest square, and zero elsewhere."""
        masks = torch.zeros_like(self.signs)
        for mask, (row, column) in zip(masks, self.corners(side).tolist(), strict=True):
            mask[:, row : row + side, column : column + side] = 1
        return self.signs * masks

    def brightest(self, count: int, blur: int) -> Tensor:
        """Return the signs of each class's brightest cells, wherever they lie, and zero elsewhere."""
        order = _blur(self.energy, blur).flatten(1).argsort(descending=True, stable=True)
        return self.signs * (order.argsort() < count).view_as(self.energy)[:, None]


def paired_change(answers: Tensor) -> Tensor:
    """Return how much more each class gains from the first half of the answers than from the second.

    It is measured against the median class, and in float64 so that every machine finds the same signs.
    """
    first, second = answers.double().chunk(2)
    return first - second - (first - second).quantile(0.5, 1, keepdim=True)


def _correlate(
    ask: Callable[[Tensor], Tensor],
    grid: Grid,
    images: Tensor,
    pairs: int,
    share: float,
    random: torch.Generator,
) -> Tensor:
    """Return classes × channels × rows × columns z-scores, with noise on this share of each image."""
    channels, rows, columns = grid.cells
    sums = variances = torch.zeros((), dtype=torch.double)
    shown = images.new_empty(2 * PAIRS_AT_ONCE, *grid.shape)
    for _ in range(pairs // PAIRS_AT_ONCE):
        masks = _blocks(grid, share, random)
        cells = masks * (torch.randint(2, (PAIRS_AT_ONCE, *grid.cells), generator=random) * 2 - 1)
        ids = torch.randint(len(images), (PAIRS_AT_ONCE,), generator=random).repeat(2)
        torch.index_select(images, 0, ids, out=shown)
        change = paired_change(ask(grid.paint(torch.cat([cells, -cells]), shown)))
        sums = sums + change.T @ cells.flatten(1).double()
        variances = variances + change.square().T @ masks.flatten(1).double()
    deviations = variances.sqrt().clamp(min=1e-9)
    return sums.view(-1, channels, rows, columns) / deviations.view(-1, 1, rows, columns)


def _blocks(grid: Grid, share: float, random: torch.Generator) -> Tensor:
    """Return masks of square blocks, on a lattice that lies somewhere else each time."""
    (_, rows, columns), side = grid.cells, round(grid.scaled(BLOCK))
    chosen = torch.rand(PAIRS_AT_ONCE, 1, rows // side + 2, columns // side + 2, generator=random) < share
    top, left = torch.randint(side, (2,), generator=random).tolist()
    return F.interpolate(chosen.float(), scale_factor=side)[..., top : top + rows, left : left + columns]


def _blur(maps: Tensor, side: int) -> Tensor:
    return F.avg_pool2d(maps[:, None], side, 1, side // 2, count_include_pad=False)[:, 0]
