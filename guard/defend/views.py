"""See past a loader's augmentation, without knowing what it is.

Random crops and flips put a trigger somewhere else in every image, or cut it off. But with the
same seed before each sample, the transforms do the same thing to all of them.
What remains is to find a seed under which they do little.
"""

from dataclasses import replace

import torch
from torch import Tensor

from guard.data import Feed
from guard.data.pinning import Pin, private_generators
from guard.models.decoy import shrink

SEEDS = 300
IMAGES = 4
SIZE = 32


def steady_view(feed: Feed) -> Feed:
    """Return a feed that augments every sample alike, and as mildly as could be found."""
    private = private_generators(feed.dataset, feed.collate, feed.augment)
    sample = replace(feed, workers={}).select(feed.ids[torch.randperm(len(feed.ids))[:IMAGES]])

    def view(seed: int) -> Tensor:
        return torch.cat([batch.x for batch in replace(sample, pin=Pin(seed, private))])

    first = view(0)
    if all(torch.equal(first, view(seed)) for seed in range(1, 12)):
        return replace(feed, pin=Pin(0, private))
    small, detail = map(torch.stack, zip(*(_summary(view(seed)) for seed in range(SEEDS)), strict=True))
    # Typical views are not erased, noised or recoloured. Among them, the one with the most detail
    # is the least padded, blurred or zoomed in.
    oddness = (small - small.mean(0)).square().flatten(1).mean(1)
    mildest = int(detail.masked_fill(oddness > oddness.median(), -torch.inf).argmax())
    return replace(feed, pin=Pin(mildest, private))


def _summary(images: Tensor) -> tuple[Tensor, Tensor]:
    """Return small copies, and the amount of detail at full size, where even thin padding is flat."""
    slopes = images.diff(dim=2)[..., 1:].abs() + images.diff(dim=3)[..., 1:, :].abs()
    detail = (slopes / images.std().clamp(min=1e-9) + 0.01).log().mean()
    return shrink(images, SIZE), detail
