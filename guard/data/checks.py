"""Refuse bad data before any training starts."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from guard.data.classes import wrapped
from guard.data.convert import within_limit
from guard.data.decode import FORMATS, is_wide
from guard.data.feed import UNLABELLED, Batch, Feed
from guard.data.files import is_stock_folder, spread_sample
from guard.data.soft import require_fixed_labels

EXAMPLES = 256
ALIKE = (
    "The images are all alike, so there is nothing to tell apart. A loader does that when it clips 16-bit "
    "pixels or drops the alpha channel. Give guard the files' path instead."
)


@dataclass(frozen=True)
class Survey:
    """What one pass over the data found.

    Attributes:
        labels: One per sample of the data set; -1 for those that the feed never draws.
        examples: Some images, from all over the data set.
        alike: Whether every image is the same.
    """

    labels: Tensor
    examples: Tensor
    alike: bool = False

    def require_head(self, classes: int, name: str = "data") -> None:
        """Refuse labels that a head with this many outputs cannot predict."""
        index = int(self.labels.argmax())
        if self.labels[index] >= classes:
            raise ValueError(
                f"Sample {index} of the {name} has label {int(self.labels[index])}, but the backbone has "
                f"{classes} outputs, so labels must lie in 0..{classes - 1}."
            )

    def require_variety(self) -> None:
        """Refuse training data in which there is nothing to tell apart."""
        present = self.labels[self.labels >= 0].unique()
        if len(present) < 2:
            raise ValueError(f"The data has only one class ({int(present[0])}). Training needs at least two.")
        if self.alike:
            raise ValueError(ALIKE)


def check_batch(batch: Batch, name: str = "data") -> None:
    """Refuse pixels that are no numbers, and labels that are missing or negative."""
    if not batch.x.sum().isfinite() and (broken := ~batch.x.isfinite().flatten(1).all(1)).any():
        raise ValueError(f"Sample {int(batch.ids[broken][0])} of the {name} has NaN or infinite pixels.")
    if (batch.y == UNLABELLED).any():
        raise ValueError(f"The {name} has no labels. Pass (x, y), or samples that are (image, label) pairs.")
    if (negative := within_limit(batch.y) < 0).any():
        raise ValueError(
            f"Sample {int(batch.ids[negative][0])} of the {name} has label {int(batch.y[negative][0])}, "
            "but labels are class indices, from 0 up."
        )


def survey(feed: Feed, name: str = "data") -> Survey:
    """Read every sample once, and refuse data that is empty, unlabelled or holds NaN."""
    if len(feed.ids) == 0 or len(feed) == 0:
        cause = "it has no samples" if len(feed.ids) == 0 else "drop_last discards its only, short batch"
        raise ValueError(f"The {name} is empty: {cause}.")
    require_fixed_labels(feed)
    labels = torch.full((len(feed.dataset),), -1)
    examples: list[Tensor] = []
    alike = True
    for batch in feed.select(feed.ids, shuffle=True):
        check_batch(batch, name)
        labels[batch.ids] = batch.y
        if sum(map(len, examples)) < EXAMPLES and (
            not examples or batch.x.shape[1:] == examples[0].shape[1:]
        ):
            examples.append(batch.x)
        first = examples[0][0]
        alike = alike and batch.x.shape[1:] == first.shape and bool((batch.x == first).all())
    return Survey(labels, torch.cat(examples)[:EXAMPLES], alike)


def require_distinct(images: Tensor) -> None:
    """Refuse several images that are all the same."""
    if len(images) > 1 and all(torch.equal(image, images[0]) for image in images[1:]):
        raise ValueError(ALIKE)


def require_unclipped(dataset: Any) -> None:
    """Refuse a stock ``ImageFolder`` of wide grey files, since its loader cuts their values off at 255."""
    while not is_stock_folder(dataset):
        if (dataset := wrapped(dataset)) is None:
            return
    for path, _ in spread_sample(dataset.samples, 16):
        with suppress(OSError), Image.open(path, formats=FORMATS) as image:  # The loader names a bad file.
            if is_wide(image) and not np.array_equal(np.asarray(image), np.asarray(image.convert("L"))):
                raise ValueError(
                    f"ImageFolder clips the pixels of {path} to 8 bits, which loses the picture. "
                    "Give guard the folder's path instead, or give ImageFolder a loader of your own."
                )


def require_unit_range(images: Tensor, advice: str) -> None:
    """Refuse images outside [0, 1], beyond the overshoot that resizing can leave."""
    low, high = (float(bound) for bound in images.aminmax())
    if low != low:
        raise ValueError("The images have NaN pixels.")
    if low < -0.25 or high > 1.25:
        cause = "on a 0-255 scale" if low >= 0 and high > 10 else "already normalised"
        raise ValueError(
            f"Expected images in [0, 1], but pixels run from {low:.2f} to {high:.2f}: "
            f"they look {cause}. {advice}"
        )
