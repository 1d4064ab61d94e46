"""Undo a loader's normalisation, without being told what it is."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from guard.data import Batch, Feed, Preprocess
from guard.trap.context import Context

IMAGES = 512
OVERSHOOT = 0.1  # Resizing can leave pixels this far outside [0, 1].


@dataclass(frozen=True)
class PixelScale:
    """The C×H×W of a view's images, and the values that stand for black and for white in each channel."""

    shape: tuple[int, ...]
    black: list[float]
    white: list[float]

    @classmethod
    def of(cls, view: Feed, shape: tuple[int, ...], context: Context) -> Self:
        """Take images in [0, 1] as they are. In others, some pixel is black and some pixel is white."""
        some = view.select(view.ids[:: -(-len(view.ids) // IMAGES)])
        ends = context.collect(some, lambda batch: torch.stack(batch.x.flatten(2).aminmax(dim=2), 1))
        black, white = ends[:, 0].amin(0), ends[:, 1].amax(0)
        if black.min() >= -OVERSHOOT and 0.5 <= white.max() <= 1 + OVERSHOOT:
            black, white = torch.zeros_like(black), torch.ones_like(white)
        return cls(shape, black.tolist(), torch.where(white > black, white, black + 1).tolist())

    def __call__(self, batch: Batch) -> Tensor:
        """Return the batch's true pixels, in [0, 1]."""
        spans = [white - black for black, white in zip(self.black, self.white, strict=True)]
        return Preprocess(self.black, spans)(batch.resized(self.shape[1:]).x.float())
