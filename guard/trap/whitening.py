"""Turn what a lens sees into unit vectors, whitened against the data.

Images that share a trigger then point the same way, while honest ones are nearly at right angles.
"""

import math
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor
from torch.nn import functional as F

SHRINKAGE = 0.5  # Times the dimensions per sample, it is added to each variance.


@dataclass(frozen=True, eq=False)
class Whitener:
    """Whitens what one lens sees. ``tensors`` are the statistics of some reference images."""

    lens: str
    tensors: dict[str, Tensor]

    @classmethod
    def fit(cls, lens: str, reference: Tensor) -> Self:
        centre = reference.mean(0)
        self = cls(lens, tensors := {"centre": centre})
        if self.is_map:
            # The statistics of natural images are nearly diagonal in colour axes and cosine waves.
            # Medians keep a common trigger from whitening itself away.
            centred = reference[:1024] - centre
            slopes = centred[:256].diff(dim=3).transpose(0, 1).flatten(1)
            tensors["axes"] = torch.linalg.eigh(slopes @ slopes.T).eigenvectors
            tensors["rows"], tensors["columns"] = (cosines(size).to(centre) for size in centre.shape[1:])
            scale = 1.48 * self._spectrum(centred[:512]).abs().median(0).values
            tensors["scale"] = scale + 0.01 * scale.mean() + 1e-3
            tensors["offset"] = self._whiten(reference[:1024]).mean(0)
        else:
            scale = reference.std(0)
            scale = scale + 0.1 * scale.mean() + 1e-6
            standard, identity = (reference - centre) / scale, torch.eye(len(centre)).to(centre)
            covariance = (standard.T @ standard + SHRINKAGE * len(centre) * identity) / len(standard)
            root = torch.linalg.cholesky(covariance)
            tensors["axes"] = torch.linalg.solve_triangular(root, identity / scale, upper=False).T
            tensors["offset"] = torch.zeros_like(centre)
        # As a file will hold them, so that a loaded report computes the very same.
        return cls(lens, {name: tensor.contiguous() for name, tensor in tensors.items()})

    @property
    def is_map(self) -> bool:
        return self.tensors["centre"].ndim == 3

    def to(self, device: torch.device) -> Self:
        return type(self)(self.lens, {name: tensor.to(device) for name, tensor in self.tensors.items()})

    def __call__(self, raw: Tensor) -> Tensor:
        """Return unit vectors. They are written over ``raw``, which holds as many numbers."""
        vectors = raw.flatten(1)
        for part, place in zip(raw.split(256), vectors.split(256), strict=True):
            place.copy_(F.normalize(self._whiten(part) - self.tensors["offset"]))
        return vectors

    def _spectrum(self, maps: Tensor) -> Tensor:
        rows, axes, columns = (self.tensors[name] for name in ("rows", "axes", "columns"))
        return rows @ (axes.T @ maps.flatten(2)).view(maps.shape) @ columns.T

    def _whiten(self, raw: Tensor) -> Tensor:
        centred, known = raw - self.tensors["centre"], self.tensors
        if not self.is_map:
            return centred @ known["axes"]
        white = known["rows"].T @ (self._spectrum(centred) / known["scale"]) @ known["columns"]
        return (even_out(white, 0.3) if self.lens == "pixels" else white).flatten(1)


def cosines(size: int) -> Tensor:
    """The orthonormal DCT-II matrix."""
    steps = torch.arange(size)
    return F.normalize(torch.cos(math.pi * (steps + 0.5) * steps[:, None] / size))


def even_out(maps: Tensor, floor: float) -> Tensor:
    """Divide by the local contrast, so that a busy region counts no more than a calm one."""
    rows, columns = (_box_filter(size).to(maps) for size in maps.shape[2:])
    energy = rows @ maps.square().mean(1, keepdim=True) @ columns.T
    return maps / (energy.sqrt() + floor)


def _box_filter(size: int) -> Tensor:
    """The matrix of a five-pixel moving average, which is several times faster than pooling."""
    steps = torch.arange(size)
    return F.normalize(((steps - steps[:, None]).abs() <= 2).float(), p=1)
