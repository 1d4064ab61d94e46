"""Ways of looking at an image in which a trigger is large and the subject is small.

To add a lens, put ``@lens`` on a function from a batch on the 0-255 scale to N×C×H×W maps or N×D vectors.
"""

import math
from collections.abc import Callable, Iterable

import torch
from torch import Tensor
from torch.nn import functional as F

from guard.data.portions import FILTER_VALUES, portion
from guard.models.decoy import shrink
from guard.seeding import generator
from guard.trap.whitening import cosines, even_out

SIDE = 32  # Larger maps are reduced to this, which bounds time and memory at any resolution.
MARK_SIDE = 48
FILTERS = 96
BINS = 12

Features = dict[str, Tensor]


Lens = Callable[[Tensor], Tensor | None]  # None where it has nothing to add for images of this size.
LENSES: dict[str, Lens] = {}


def lens(function: Lens) -> Lens:
    """Register a lens under its function's name."""
    LENSES[function.__name__] = function
    return function


@lens
def pixels(images: Tensor) -> Tensor:
    """The image. It shows overlays, stripes and large patches."""
    return shrink(images, SIDE)


@lens
def texture(images: Tensor) -> Tensor:
    """How rough each place is. It shows warps, and other local blurring."""
    grey = images.mean(1, keepdim=True)
    roughness = torch.cat([_differences(grey, 2), _differences(grey, 4)], 1).abs()
    return shrink((roughness + 1).log(), SIDE)


@lens
def levels(images: Tensor) -> Tensor:
    """Histograms of the differences between pixels. They show quantisation, noise and moving marks."""
    opponents = _opponents(images)
    return torch.cat([_histograms(_differences(opponents, order)) for order in (1, 2, 4)], 1)


@lens
def grain(images: Tensor) -> Tensor | None:
    """The fine detail of a large image. It shows what shrinking would erase."""
    x = images
    if max(x.shape[2:]) <= SIDE:
        return None
    return _fold(even_out(x - F.avg_pool2d(x, 3, 1, 1, count_include_pad=False), 2.0))


@lens
def colours(images: Tensor) -> Tensor:
    """Histograms of each channel, and of its tint at four brightnesses. They show filters and curves."""
    step = max(1, min(images.shape[2:]) // MARK_SIDE)
    x = images[..., ::step, ::step] / 256
    shares = [_shares(x * 32, 32)]
    if x.shape[1] > 1:
        tint, brightness = x - x.roll(1, 1), (4 * x.mean(1, keepdim=True)).clamp(0, 3).floor()
        shares.append(_shares((5 + 8 * tint.sign() * tint.abs().sqrt()).clamp(0, 9) + 10 * brightness, 40))
    return torch.cat(shares, 1)


@lens
def spectrum(images: Tensor) -> Tensor:
    """The power in 8×8 bands of frequency. It shows blur, resampling, compression and waves."""
    x = _opponents(images)
    rows, columns = (cosines(size).to(x) for size in x.shape[2:])
    down, along = (_bands(size).to(x) for size in x.shape[2:])
    return (down @ (rows @ x @ columns.T).square() @ along.T + 0.05).log().flatten(1)


@lens
def marks(images: Tensor) -> Tensor:
    """The extremes of fixed random filters, wherever they lie. They show stickers and tags."""
    x = _opponents(shrink(images, MARK_SIDE), 3.0)
    x = x - 0.9 * F.avg_pool2d(x, 3, 1, 1, count_include_pad=False)
    filters = torch.randn(FILTERS, x.shape[1], 5, 5, generator=generator("marks")).to(x)
    responses = F.conv2d(x.contiguous(memory_format=torch.channels_last), filters, padding=2)
    responses = responses.permute(0, 2, 3, 1).flatten(1, 2)
    return (torch.cat([responses.amax(1), -responses.amin(1)], 1).clamp(min=0) + 1).log()


@lens
def edges(images: Tensor) -> Tensor:
    """The directions of the edges in 6×6 cells. They show the subject, whatever its colours."""
    grey = F.interpolate(images.mean(1, keepdim=True), (32, 32), mode="bilinear", antialias=True)
    down, along = grey[..., 2:, 1:-1] - grey[..., :-2, 1:-1], grey[..., 1:-1, 2:] - grey[..., 1:-1, :-2]
    angles, strength = torch.arange(8).to(grey).view(-1, 1, 1) * math.pi / 8, down.hypot(along) + 1e-4
    alignment = ((along * angles.cos() + down * angles.sin()) / strength).square_().square_().square_()
    cells = F.avg_pool2d(alignment.square_() * strength, 5)
    nearby = F.avg_pool2d(cells.square().mean(1, keepdim=True), 3, 1, 1, count_include_pad=False).sqrt()
    cells = (cells / (nearby + 0.1 * cells.mean((1, 2, 3), keepdim=True) + 1e-6)).sqrt()
    return torch.cat([cells.flatten(1), F.adaptive_avg_pool2d(images, 3).flatten(1) / 255], 1)


@torch.no_grad()
def extract_features(pixels: Tensor) -> Features:
    """Return every lens's raw view of a batch in [0, 1]."""
    parts = (pixels * 255).split(portion(pixels, FILTER_VALUES))
    views = {name: [function(part) for part in parts] for name, function in LENSES.items()}
    return {name: torch.cat(each).contiguous() for name, each in views.items() if each[0] is not None}  # type: ignore[arg-type]


def thumbnails(images: Tensor) -> Tensor:
    """Return 8×8 versions as unit vectors. They keep the subject, and lose most triggers."""
    small = F.interpolate(images, (8, 8), mode="bilinear", antialias=True).flatten(1)
    return F.normalize(small - small.mean(1, keepdim=True))


def join(parts: Iterable[Features], count: int, device: torch.device) -> Features:
    """Gather the features of ``count`` images, without ever holding them twice."""
    joined: Features = {}
    start = 0
    for part in parts:
        joined = joined or {
            name: torch.empty(count, *value.shape[1:], device=device) for name, value in part.items()
        }
        for name, value in part.items():
            joined[name][start : start + len(value)] = value
        start += len(next(iter(part.values())))
    return joined


def _differences(maps: Tensor, order: int) -> Tensor:
    """Differences of this order down the rows and along the columns, at the size of ``maps``."""
    before, after = order // 2, (order + 1) // 2
    down = F.pad(maps, [0, 0, before, after], mode="replicate").diff(order, dim=2)
    along = F.pad(maps, [before, after, 0, 0], mode="replicate").diff(order, dim=3)
    return torch.cat([down, along], 1)


def _fold(maps: Tensor) -> Tensor:
    """Add up a large map's tiles under fixed random signs. Unlike shrinking, this keeps fine patterns."""
    height, width = maps.shape[2:]
    signs = torch.randint(2, (height, width), generator=generator("fold")).to(maps) * 2 - 1
    padded = F.pad(maps * signs, [0, -width % SIDE, 0, -height % SIDE])
    return padded.unflatten(3, (-1, SIDE)).unflatten(2, (-1, SIDE)).sum((2, 4))


def _histograms(maps: Tensor) -> Tensor:
    """Each map's histogram of magnitudes, in bins of two thirds of an octave."""
    return _shares(maps.abs().add_(0.5).log2_().mul_(1.5).add_(1.501), BINS)


def _shares(maps: Tensor, bins: int) -> Tensor:
    """The square root of the share of each map's values that lies in each bin, from 0 up."""
    places = maps.clamp(0, bins - 1).long().flatten(2)
    ones = maps.new_ones(()).expand(places.shape)
    counts = maps.new_zeros(*places.shape[:2], bins).scatter_add_(2, places, ones)
    return (counts / places.shape[2]).sqrt().flatten(1)


def _opponents(images: Tensor, gain: float = 1.0) -> Tensor:
    """Brightness, and the differences between channels times ``gain``."""
    return torch.cat([images.mean(1, keepdim=True), gain * images.diff(dim=1)], 1)


def _bands(size: int) -> Tensor:
    """The matrix that averages frequencies in eight bands, which are narrowest at the low end."""
    return F.normalize(F.one_hot((torch.arange(size) / size).sqrt().mul(8).long(), 8).T.float(), p=1)
