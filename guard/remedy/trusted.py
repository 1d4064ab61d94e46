"""The clean images that a repair or a filter is fitted on."""

import warnings
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from guard.data import ArrayDataset, Data, as_feed, require_unit_range, survey
from guard.data.classes import class_names_of, relabelling
from guard.data.scale import pixel_range_of
from guard.models.encoder import Encoder, EncoderChoice, Unavailable, load_encoder
from guard.seeding import digest

MOST_IMAGES = 2000


@dataclass(frozen=True)
class Trusted:
    """Distinct images in [0, 1], labelled with a model's outputs.

    Any run of them holds each class in proportion, and every class appears as early as it can. Within a
    class they keep their order, so that a cut seldom parts neighbouring frames of one scene.
    """

    images: Tensor
    labels: Tensor
    class_names: list[str] | None
    pixel_range: Any

    @classmethod
    def read(cls, data: Data, class_names: list[str] | None, fewest: int) -> "Trusted":
        """Read up to ``MOST_IMAGES`` of the data. ``class_names`` are the model's, if it records any."""
        feed = as_feed(data, part="test")
        feed = feed.mapped(labels=relabelling(feed, class_names))
        found = survey(feed, "clean data")
        found.require_variety()
        ids = feed.ids[torch.randperm(len(feed.ids))]
        ids = ids[_spread(found.labels[ids])[:MOST_IMAGES]].sort().values
        distinct = {digest(x): (x, y) for batch in feed.select(ids) for x, y in zip(*batch[:2], strict=True)}
        images, labels = (torch.stack(part).cpu() for part in zip(*distinct.values(), strict=True))
        require_unit_range(images, "Give plain images, and leave the normalisation to preprocess=.")
        if len(images) < fewest:
            raise ValueError(f"This takes at least {fewest} distinct clean images, but got {len(images)}.")
        names = class_names or class_names_of(feed)
        return cls(images.clamp_(0, 1), labels, names, pixel_range_of(feed))[_spread(labels)]

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, chosen: Tensor | slice) -> "Trusted":
        return replace(self, images=self.images[chosen], labels=self.labels[chosen])

    def dataset(self) -> ArrayDataset:
        data = ArrayDataset(self.images, self.labels)
        data.class_names, data.pixel_range = self.class_names, self.pixel_range
        return data


def _spread(labels: Tensor) -> Tensor:
    """Return the order that ``Trusted`` describes."""
    places = torch.zeros(len(labels))
    for label in labels.unique():
        count = int((members := labels == label).sum())
        places[members] = (torch.arange(count) + torch.rand(())) / count * (torch.arange(count) > 0)
    return places.argsort(stable=True)


def encoder_if_available(choice: EncoderChoice, otherwise: str) -> Encoder | None:
    """Load the encoder. If its weights cannot be had, warn of what happens ``otherwise``."""
    try:
        return load_encoder(choice)
    except Unavailable as error:
        warnings.warn(f"{error} {otherwise}", stacklevel=3)
        return None
