"""Describe images without the model, and fit linear maps to the descriptions."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from guard.models.encoder import Encoder

Features = dict[str, Tensor]

BATCH_SIZE = 64
NEIGHBOURS = 15
QUANTILES = (0, 0.02, 0.1, 0.3, 0.5, 0.7, 0.9, 0.98, 1)
PIXEL_VIEWS = ("colours", "spectrum", "layout")


def describe(images: Tensor, encoder: Encoder | None, device: torch.device) -> Features:
    """Return N×D views of the images, on the CPU: those of ``PIXEL_VIEWS``, and the encoder's."""
    parts = [
        _pixel_views(batch.cpu()) | (encoder(batch.to(device)) if encoder else {})
        for batch in images.split(BATCH_SIZE)
    ]
    return {name: torch.cat([part[name].cpu() for part in parts]) for name in parts[0]}


def _pixel_views(images: Tensor) -> Features:
    grey, (channels, height, width) = images.mean(1, keepdim=True), images.shape[1:]
    if channels > 3:  # Many bands would make more features than there are images.
        images = F.adaptive_avg_pool3d(images, (3, height, width))
    opponents = (
        grey if channels < 3 else torch.cat([grey, images[:, :1] - images[:, 2:], images[:, 1:2] - grey], 1)
    )
    places = (torch.tensor(QUANTILES) * (height * width - 1)).long()
    window = (torch.hann_window(height, False)[:, None] * torch.hann_window(width, False)).sqrt()
    power = torch.fft.rfft2((opponents - opponents.mean((2, 3), True)) * window, norm="ortho").abs().square()
    # NumPy sorts several times more quickly than torch.
    ranked = np.sort(torch.cat([images, opponents[:, 1:]], 1).flatten(2).numpy(force=True))
    return {
        "colours": torch.from_numpy(ranked)[..., places].flatten(1),
        "spectrum": (F.adaptive_avg_pool2d(power, (16, 8)) + 1e-5).log().flatten(1),
        "layout": F.adaptive_avg_pool2d(opponents, 8).flatten(1),
    }


class Affine(NamedTuple):
    """The map ``(x - centre) @ matrix + offset``."""

    centre: Tensor
    matrix: Tensor
    offset: Tensor

    def __call__(self, x: Tensor) -> Tensor:
        return (x - self.centre) @ self.matrix + self.offset


def ridge(x: Tensor, targets: Tensor, penalty: float) -> Affine:
    """Fit a ridge regression, on standardised features."""
    z, spread, covariance = _standardised(x, penalty)
    weights = torch.linalg.solve(covariance, z.T @ targets / len(z))
    return Affine(x.mean(0), weights / spread[:, None], targets.mean(0))


def whitening(x: Tensor, penalty: float) -> Affine:
    """Return the map under which a row's length is its Mahalanobis distance from these."""
    _, spread, covariance = _standardised(x, penalty)
    root = torch.linalg.inv(torch.linalg.cholesky(covariance)).T
    return Affine(x.mean(0), root / spread[:, None], torch.zeros(x.shape[1]))


def _standardised(x: Tensor, penalty: float) -> tuple[Tensor, Tensor, Tensor]:
    spread = x.std(0) + 1e-3 * x.std(0).mean() + 1e-6
    z = (x - x.mean(0)) / spread
    return z, spread, z.T @ z / len(z) + penalty * torch.eye(x.shape[1])


def folds(count: int, parts: int = 5) -> list[Tensor]:
    """Return masks that cut a sequence into runs."""
    return [torch.arange(count) * parts // count == part for part in range(parts)]


def disputed(meaning: Tensor, members: Tensor) -> Tensor:
    """Mark the members of a class that have few others among their nearest neighbours."""
    unit = F.normalize(meaning - meaning.mean(0))
    nearest = (unit @ unit.T).fill_diagonal_(-2).topk(NEIGHBOURS).indices
    marked = members & (4 * members[nearest].sum(1) < min(NEIGHBOURS, int(members.sum())))
    # Where the encoder cannot tell the class, most of it would be marked, and that says nothing.
    return marked & (2 * marked.sum() < members.sum())
