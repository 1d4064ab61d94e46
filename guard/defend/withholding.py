"""Keep the samples that a person dropped out of every batch."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from guard.data import Feed


def without(feed: Feed, withheld: Tensor) -> Feed:
    """Return a feed that never reads the samples in this mask. Others, drawn at random, take their places.

    So the user's sampler still decides the batches' number and size, which ranks rely on.
    """
    ids = feed.ids[~withheld[feed.ids]]
    if not len(ids):
        raise ValueError("Every sample was dropped, so there is nothing to train on.")
    return replace(feed, ids=ids, order=_Substituting(feed, withheld, ids))


@dataclass(frozen=True, eq=False)
class _Substituting:
    feed: Feed
    withheld: Tensor
    others: Tensor

    @property
    def sampler(self) -> Any:
        return getattr(self.feed.order, "sampler", self.feed.order)

    def __len__(self) -> int:
        return len(self.feed)

    def __iter__(self) -> Iterator[list[int]]:
        for batch in self.feed.order:
            ids = torch.tensor([int(index) for index in batch])
            spare = self.others[torch.randint(len(self.others), ids.shape)]
            yield torch.where(self.withheld[ids], spare, ids).tolist()
