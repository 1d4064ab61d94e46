"""Soft labels: a probability for each class. The search sees the likeliest, and training all."""

from typing import Any

import torch
from torch import Tensor

from guard.data.arrays import ArrayDataset
from guard.data.convert import MIXED, as_tensor, split_pair
from guard.data.feed import Feed, collate_samples
from guard.seeding import seeded

COMPARED = 32


def soft_labels(feed: Feed) -> Tensor | None:
    """Return a row of probabilities for each sample of the data set, unless every label is one class."""
    if type(feed.dataset) is ArrayDataset:
        return feed.dataset.soft_labels
    if (rows := _rows(feed, feed.ids)) is None or bool(((rows == 0) | (rows == 1)).all()):
        return None
    return rows.new_zeros(len(feed.dataset), rows.shape[1]).index_put_((feed.ids,), rows)


def require_fixed_labels(feed: Feed) -> None:
    """Refuse a data set that draws its labels afresh, as one that mixes its own images does."""
    ids = feed.ids[:: max(1, len(feed.ids) // COMPARED)]
    first, second = (_rows(feed, ids, seed) for seed in range(2))
    if first is not None and second is not None and not torch.equal(first, second):
        raise ValueError(MIXED)


def _rows(feed: Feed, ids: Tensor, seed: int = 0) -> Tensor | None:
    """Return these samples' labels, if they come as rows."""

    def label(index: Any) -> Any:
        return split_pair(feed.dataset[int(index)])[1]

    with seeded("labels", seed):
        if feed.collate is not collate_samples or not _is_row(label(ids[0])):
            return None
        return torch.stack([as_tensor(label(index)).float().cpu() for index in ids])


def _is_row(label: Any) -> bool:
    return getattr(label, "ndim", 0) == 1 and len(label) > 1
