"""Samples as the search sees them: one unit vector for each lens."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from guard.data import Feed, Survey
from guard.models.encoder import Encoder
from guard.trap.context import Context
from guard.trap.lenses import Features, extract_features, join, thumbnails
from guard.trap.pixels import PixelScale
from guard.trap.whitening import Whitener

THUMBNAILS = "thumbnails"  # The one feature that is no lens.


@dataclass(frozen=True)
class Bank:
    """Some samples, on the search's device.

    Attributes:
        ids: Their indices in the data set.
        labels: Their labels.
        vectors: What each lens sees of them, whitened.
        thumbnails: Their subjects, without most triggers.
    """

    ids: Tensor
    labels: Tensor
    vectors: Features
    thumbnails: Tensor

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, rows: Tensor | slice) -> Self:
        vectors = {name: each[rows] for name, each in self.vectors.items()}
        return type(self)(self.ids[rows], self.labels[rows], vectors, self.thumbnails[rows])

    def __add__(self, other: Self) -> Self:
        vectors = {name: torch.cat([each, other.vectors[name]]) for name, each in self.vectors.items()}
        pairs = (self.ids, other.ids), (self.labels, other.labels), (self.thumbnails, other.thumbnails)
        ids, labels, thumbnails = map(torch.cat, pairs)
        return type(self)(ids, labels, vectors, thumbnails)


class Reader:
    """Reads a view's samples into banks. Its whiteners are fitted on the first that it reads."""

    def __init__(self, view: Feed, found: Survey, context: Context) -> None:
        self.view, self.labels, self.context = view, found.labels, context
        self.scale = PixelScale.of(view, tuple(found.examples.shape[1:]), context)
        self.whiteners: dict[str, Whitener] = {}

    def __call__(self, ids: Tensor) -> Bank:
        raw, device = self.features(ids), self.context.device
        small = raw.pop(THUMBNAILS)
        self.whiteners = self.whiteners or {name: Whitener.fit(name, each) for name, each in raw.items()}
        vectors = {name: self.whiteners[name](each) for name, each in raw.items()}
        return Bank(ids.to(device), self.labels[ids].to(device), vectors, small)

    def features(self, ids: Tensor) -> Features:
        """Return what is seen of these samples, before whitening."""
        context = self.context
        parts = context.map(self.view.select(ids), lambda batch: describe(self.scale(batch), context.encoder))
        return join(parts, len(ids), context.device)


def describe(pixels: Tensor, encoder: Encoder | None) -> Features:
    """Return all that the search uses of a batch in [0, 1]."""
    return extract_features(pixels) | {THUMBNAILS: thumbnails(pixels)} | (encoder(pixels) if encoder else {})
