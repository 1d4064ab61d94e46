"""Ways of looking at an image in which a trigger is large and the subject is small.

Each lens turns an image into a unit vector that is whitened against natural images. Images that
share a trigger then point the same way, while honest ones are nearly at right angles.

To add a lens, put ``@lens`` on a function from a ``Sight`` to N×C×H×W maps or N×D vectors.
"""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor
from torch.nn import functional as F

from guard.models.decoy import ConvDecoy, shrink
from guard.seeding import generator

SIDE = 32  # Larger maps are reduced to this, which bounds time and memory at any resolution.
BINS = 12
CONTENT, GUESS = "content", "guess"

Features = dict[str, Tensor]


@dataclass(frozen=True)
class Sight:
    """What a lens is given.

    Attributes:
        images: A batch at about the 0-255 scale, however the loader normalised it.
        learned: The decoy network's features for it.
    """

    images: Tensor
    learned: Tensor


Lens = Callable[[Sight], Tensor | None]  # None where it has nothing to add for images of this size.
LENSES: dict[str, Lens] = {}


def lens(function: Lens) -> Lens:
    """Register a lens under its function's name."""
    LENSES[function.__name__] = function
    return function


@lens
def pixels(sight: Sight) -> Tensor:
    """The image. It shows overlays, stripes and large patches."""
    return shrink(sight.images, SIDE)


@lens
def texture(sight: Sight) -> Tensor:
    """How rough each place is. It shows warps, and other local blurring."""
    grey = sight.images.mean(1, keepdim=True)
    roughness = torch.cat([_differences(grey, 2), _differences(grey, 4)], 1).abs()
    return shrink((roughness + 1).log(), SIDE)


@lens
def levels(sight: Sight) -> Tensor:
    """Histograms of the differences between pixels. They show quantisation, noise and moving marks."""
    opponents = torch.cat([sight.images.mean(1, keepdim=True), sight.images.diff(dim=1)], 1)
    return torch.cat([_histograms(_differences(opponents, order)) for order in (1, 2, 4)], 1)


@lens
def decoy(sight: Sight) -> Tensor:
    """The features that the decoy network learns. They show whatever else predicts a label."""
    return sight.learned


@lens
def grain(sight: Sight) -> Tensor | None:
    """The fine detail of a large image. It shows what shrinking would erase."""
    x = sight.images
    if max(x.shape[2:]) <= SIDE:
        return None
    return _fold(_even_out(x - F.avg_pool2d(x, 3, 1, 1, count_include_pad=False), 2.0))


@torch.no_grad()
def extract_features(images: Tensor, scout: ConvDecoy, pixel_std: float) -> Features:
    """Return every lens's raw view of a batch, on the CPU, with thumbnails and the decoy's guesses.

    ``pixel_std`` is the standard deviation of the data's pixels, which cancels any normalisation.
    """
    sight = Sight(images * (64 / pixel_std), scout.features(images))
    features = {name: function(sight) for name, function in LENSES.items()}
    features |= {CONTENT: thumbnails(sight.images), GUESS: scout.head(sight.learned).argmax(1)}
    return {name: value.cpu() for name, value in features.items() if value is not None}


def thumbnails(images: Tensor) -> Tensor:
    """Return 8×8 versions as unit vectors. They keep the subject, and lose most triggers."""
    small = F.interpolate(images, (8, 8), mode="bilinear", antialias=True).flatten(1)
    return F.normalize(small - small.mean(1, keepdim=True))


def join(parts: Iterable[Features], count: int) -> Features:
    """Gather the features of ``count`` images, without ever holding them twice."""
    joined: Features = {}
    start = 0
    for part in parts:
        joined = joined or {name: value.new_empty(count, *value.shape[1:]) for name, value in part.items()}
        for name, value in part.items():
            joined[name][start : start + len(value)] = value
        start += len(part[CONTENT])
    return joined


@dataclass(frozen=True, eq=False)
class Whitener:
    """Whitens what one lens sees. ``tensors`` are the statistics of some reference images."""

    lens: str
    tensors: dict[str, Tensor]

    @classmethod
    def fit(cls, lens: str, reference: Tensor) -> Self:
        centre = reference.mean(0)
        self = cls(lens, tensors := {"centre": centre})
        centred = (reference[:1024] if self.is_map else reference) - centre
        if not self.is_map:
            variances, axes = torch.linalg.eigh(torch.cov(centred.T.double()))
            tensors["axes"] = (
                axes / (variances.clamp(min=0) + 1e-3 * variances.mean() + 1e-12).sqrt()
            ).float()
        else:
            # The statistics of natural images are nearly diagonal in colour axes and cosine waves.
            # Medians keep a common trigger from whitening itself away.
            slopes = centred[:256].diff(dim=3).transpose(0, 1).flatten(1)
            tensors["axes"] = torch.linalg.eigh(slopes @ slopes.T).eigenvectors
            tensors["rows"], tensors["columns"] = map(_cosines, reference.shape[2:])
            scale = (
                1.48 * torch.cat([self._spectrum(part).abs() for part in centred.split(128)]).median(0).values
            )
            tensors["scale"] = scale + 0.01 * scale.mean() + 1e-3
        del centred
        tensors["offset"] = torch.cat([self._whiten(part) for part in reference[:1024].split(128)]).mean(0)
        # As a file will hold them, so that a loaded report computes the very same.
        return cls(lens, {name: tensor.contiguous() for name, tensor in tensors.items()})

    @property
    def is_map(self) -> bool:
        return self.tensors["centre"].ndim == 3

    def __call__(self, raw: Tensor, *, in_place: bool = False) -> Tensor:
        """Return unit vectors. ``in_place`` writes them over ``raw``, which holds as many numbers."""
        vectors = raw.flatten(1) if in_place else raw.new_empty(raw.flatten(1).shape)
        for part, place in zip(raw.split(128), vectors.split(128), strict=True):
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
        return (_even_out(white, 0.3) if self.lens == "pixels" else white).flatten(1)


def fit_whiteners(reference: Features) -> list[Whitener]:
    return [Whitener.fit(name, raw) for name, raw in reference.items() if name in LENSES]


def _cosines(size: int) -> Tensor:
    """The orthonormal DCT-II matrix."""
    steps = torch.arange(size)
    return F.normalize(torch.cos(math.pi * (steps + 0.5) * steps[:, None] / size))


def _differences(maps: Tensor, order: int) -> Tensor:
    """Differences of this order down the rows and along the columns, at the size of ``maps``."""
    before, after = order // 2, (order + 1) // 2
    down = F.pad(maps, [0, 0, before, after], mode="replicate").diff(order, dim=2)
    along = F.pad(maps, [before, after, 0, 0], mode="replicate").diff(order, dim=3)
    return torch.cat([down, along], 1)


def _even_out(maps: Tensor, floor: float) -> Tensor:
    """Divide by the local contrast, so that a busy region counts no more than a calm one."""
    rows, columns = (_box_filter(size).to(maps) for size in maps.shape[2:])
    energy = rows @ maps.square().mean(1, keepdim=True) @ columns.T
    return maps / (energy.sqrt() + floor)


def _box_filter(size: int) -> Tensor:
    """The matrix of a five-pixel moving average, which is several times faster than pooling."""
    steps = torch.arange(size)
    return F.normalize(((steps - steps[:, None]).abs() <= 2).float(), p=1)


def _fold(maps: Tensor) -> Tensor:
    """Add up a large map's tiles under fixed random signs. Unlike shrinking, this keeps fine patterns."""
    height, width = maps.shape[2:]
    signs = torch.randint(2, (height, width), generator=generator("fold")).to(maps) * 2 - 1
    padded = F.pad(maps * signs, [0, -width % SIDE, 0, -height % SIDE])
    return padded.unflatten(3, (-1, SIDE)).unflatten(2, (-1, SIDE)).sum((2, 4))


def _histograms(maps: Tensor) -> Tensor:
    """The square root of each map's histogram of magnitudes, in bins of two thirds of an octave."""
    bins = maps.abs().add_(0.5).log2_().mul_(1.5).add_(1.501).clamp_(0, BINS - 1).long().flatten(2)
    counts = maps.new_zeros(*bins.shape[:2], BINS).scatter_add_(2, bins, maps.new_ones(()).expand(bins.shape))
    return (counts / bins.shape[2]).sqrt().flatten(1)
