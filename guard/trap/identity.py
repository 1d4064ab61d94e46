"""Tell whether two data sets hold the same images, however each one augments and normalises them."""

import copy
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from hashlib import sha256
from itertools import chain
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import ConcatDataset, DataLoader, Subset

from guard.data import ArrayDataset, Feed, Survey
from guard.data.convert import as_image, split_pair
from guard.data.pinning import Pin, private_generators
from guard.data.views import paths_of
from guard.seeding import seeded
from guard.training.ranks import Ranks

# Given indices and a DataLoader's options for workers, returns the samples' checksums.
Reader = Callable[[Tensor, dict[str, Any]], list[int]]

BATCH_SIZE = 256
TRIED = 64  # Samples, to learn whether a way of reading is repeatable.
LEAST_RESCALING = 0.4  # In standard deviations. Smaller differences come from content or augmentation.


@dataclass(frozen=True, eq=False)
class Identity:
    """What a report remembers of the data that was searched.

    Attributes:
        checksums: One per sample, of the image as it is stored. None where that cannot be told.
        moments: Each channel's mean and standard deviation, as the search saw them, in two rows.
    """

    checksums: Tensor | None
    moments: Tensor

    @classmethod
    def of(cls, feed: Feed, found: Survey, ranks: Ranks) -> Self:
        with seeded("identity"):
            return cls(checksums_of(feed, ranks), _moments(found.examples))

    def rescaling(self, examples: Tensor) -> Callable[[Tensor], Tensor] | None:
        """Return a function that gives images like these the channels and the scale that the search saw.

        It is None if they have them already.
        """
        (mean, std), channels = self.moments, self.moments.shape[1]

        def recoloured(images: Tensor) -> Tensor:
            same = images.shape[1] == channels
            return images if same else images.mean(1, keepdim=True).expand(-1, channels, -1, -1)

        own_mean, own_std = _moments(recoloured(examples))
        apart = torch.cat([(own_mean - mean) / std, (own_std / std).log()]).abs().max()
        if examples.shape[1] == channels and apart < LEAST_RESCALING:
            return None
        gain, offset = std / own_std, mean - own_mean * std / own_std
        return lambda x: recoloured(x) * gain.to(x)[:, None, None] + offset.to(x)[:, None, None]


def _moments(images: Tensor) -> Tensor:
    return torch.stack([images.mean((0, 2, 3)), images.std((0, 2, 3)).clamp(min=1e-6)]).cpu()


def checksums_of(feed: Feed, ranks: Ranks) -> Tensor | None:
    """Return them from the first way of reading the data that gives the same twice."""
    for read in _readers(feed):
        if all(ranks.gather(_is_repeatable(read, feed.ids[:: max(1, len(feed.ids) // TRIED)]))):
            checksums = torch.zeros(len(feed.dataset), dtype=torch.long)
            shares = ranks.gather(read(feed.ids[ranks.index :: ranks.size], feed.workers))
            for rank, share in enumerate(shares):
                checksums[feed.ids[rank :: ranks.size]] = torch.tensor(share, dtype=torch.long)
            return checksums
    return None


def _readers(feed: Feed) -> Iterator[Reader]:
    """Yield ways of reading the data, from the nearest to the stored images to the farthest."""

    def reader(samples: Any, checksum: Callable[[Any], int]) -> Reader:
        def read(ids: Tensor, workers: dict[str, Any]) -> list[int]:
            summing = partial(_each, checksum)
            loader = DataLoader(samples, BATCH_SIZE, sampler=ids.tolist(), collate_fn=summing, **workers)
            return list(chain.from_iterable(loader))

        return read

    def pinned(ids: Tensor, workers: dict[str, Any]) -> list[int]:
        """Where the augmentation cannot be taken out, every sample gets the same."""
        pin = Pin(0, private_generators(feed.dataset, feed.collate, feed.augment))
        batches = replace(feed, pin=pin, workers=workers).select(ids)
        return [_of_sample(image) for batch in batches for image in batch.x]

    if paths := paths_of(feed.dataset):
        yield reader(paths, _of_file)
    stored = _without_transforms(feed.dataset)
    if type(stored) is ArrayDataset and stored.images.dtype == torch.uint8 and stored.images.is_cpu:
        yield reader(stored.images.numpy(), _of_array)
    yield reader(stored, _of_sample)
    yield pinned


def _is_repeatable(read: Reader, ids: Tensor) -> bool:
    try:
        return read(ids, {}) == read(ids, {})
    except Exception:  # A user's data set may fail in any way once its transform is gone.
        return False


def _without_transforms(dataset: Any) -> Any:
    """Return a copy that shares the images, with nothing in the attributes that by custom hold transforms."""
    if type(dataset) is Subset:
        return Subset(_without_transforms(dataset.dataset), dataset.indices)
    if type(dataset) is ConcatDataset:
        return ConcatDataset(map(_without_transforms, dataset.datasets))
    names = [
        name for name in ("transform", "transforms") if getattr(dataset, "__dict__", {}).get(name) is not None
    ]
    if names:
        dataset = copy.copy(dataset)
        vars(dataset).update(dict.fromkeys(names, _unchanged))
    return dataset


def _unchanged(*given: Any, **named: Any) -> Any:
    """Stands in for a transform of torchvision's or of Albumentations'."""
    return named or (given[0] if len(given) == 1 else given)


def _each(checksum: Callable[[Any], int], samples: list[Any]) -> list[int]:
    return [checksum(sample) for sample in samples]


def _of_sample(sample: Any) -> int:
    pixels = as_image(split_pair(sample)[0]).numpy(force=True)
    levels = np.rint(pixels * 255)
    # The same image has the same sum as bytes and as floats, however the division by 255 was rounded.
    whole = np.abs(pixels * 255 - levels).max() < 1e-3 and levels.min() >= 0 and levels.max() <= 255
    return _of_array(levels.astype(np.uint8) if whole else pixels)


def _of_array(pixels: np.ndarray) -> int:
    return checksum_of_bytes(pixels.tobytes())


def _of_file(path: Path) -> int:
    return checksum_of_bytes(path.read_bytes())


def checksum_of_bytes(content: bytes) -> int:
    return int.from_bytes(sha256(content).digest()[:8], "little", signed=True)
