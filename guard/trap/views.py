"""See past a loader's augmentation, without knowing what it is.

Random crops and flips put a trigger somewhere else in every image, or cut it off. But with the
same seed before each sample, the transforms do the same thing to all of them.
What remains is to find a seed under which they do little.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import TensorDataset

from guard.data import Feed, as_feed
from guard.data.pinning import Pin, private_generators
from guard.models.decoy import LARGEST_SIDE, shrink
from guard.seeding import seeded
from guard.trap.context import Context

SEEDS = 300
IMAGES = 4
SIZE = 32
MOST_SHRUNK = 2048  # Images. Beyond that, the decoy sees each too seldom to gain from a copy.


def steady_view(feed: Feed) -> Feed:
    """Return a feed that augments every sample alike, and as mildly as could be found."""
    private, view = _sample(feed)
    if _never_varies(view):
        return replace(feed, pin=Pin(0, private))
    small, detail = map(torch.stack, zip(*(_summary(view(seed)) for seed in range(SEEDS)), strict=True))
    # Typical views are not erased, noised or recoloured. Among them, the one with the most detail
    # is the least padded, blurred or zoomed in.
    oddness = (small - small.mean(0)).square().flatten(1).mean(1)
    mildest = int(detail.masked_fill(oddness > oddness.median(), -torch.inf).argmax())
    return replace(feed, pin=Pin(mildest, private))


def shrunk_copy(feed: Feed, labels: Tensor, context: Context) -> Feed | None:
    """Return a few large images with no augmentation at the decoy's size, to spare it shrinking them anew."""
    if len(labels) > MOST_SHRUNK:
        return None
    with seeded("shrunk"):
        _, view = _sample(feed)
        size = view(0).shape[2:]
        if max(size) <= LARGEST_SIDE or not _never_varies(view):
            return None
        small = context.collect(feed, lambda batch: shrink(batch.resized(size).x, LARGEST_SIDE))
    images = small.new_zeros(len(labels), *small.shape[1:]).index_put_((feed.ids,), small)
    return (
        as_feed(TensorDataset(images, labels)).on(context.device).select(feed.ids, batch_size=feed.batch_size)
    )


def _sample(feed: Feed) -> tuple[list[Any], Callable[[int], Tensor]]:
    """Return the feed's own generators, and a function that reads the same few images under a seed."""
    private = private_generators(feed.dataset, feed.collate, feed.augment)
    sample = replace(feed, workers={}).select(feed.ids[torch.randperm(len(feed.ids))[:IMAGES]])
    return private, lambda seed: torch.cat([batch.x for batch in replace(sample, pin=Pin(seed, private))])


def _never_varies(view: Callable[[int], Tensor]) -> bool:
    first = view(0)
    return all(torch.equal(first, view(seed)) for seed in range(1, 12))


def _summary(images: Tensor) -> tuple[Tensor, Tensor]:
    """Return small copies, and the amount of detail at full size, where even thin padding is flat."""
    slopes = images.diff(dim=2)[..., 1:].abs() + images.diff(dim=3)[..., 1:, :].abs()
    detail = (slopes / images.std().clamp(min=1e-9) + 0.01).log().mean()
    return shrink(images, SIZE), detail
