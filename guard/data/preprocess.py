"""What a saved model does to its images before the backbone sees them."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from guard.data.convert import resize, send


@dataclass(frozen=True)
class Preprocess:
    """Stretch a batch in [0, 1] to ``size``, a side or a height and a width, and normalise each channel."""

    mean: Sequence[float] = (0.0,)
    std: Sequence[float] = (1.0,)
    size: Sequence[int] | None = None

    def __post_init__(self) -> None:
        """Take a lone number for a sequence of one, and a lone side for a square."""
        for name in ("mean", "std"):
            object.__setattr__(self, name, tuple(np.ravel(getattr(self, name)).astype(float).tolist()))
        if self.size is not None:
            sides = np.ravel(self.size)
            if len(sides) not in (1, 2) or sides.dtype.kind not in "iu" or sides.min() < 1:
                raise ValueError(f"size must be a side, or a height and a width, but got {self.size!r}.")
            object.__setattr__(self, "size", tuple(np.resize(sides, 2).tolist()))

    def __call__(self, images: Tensor) -> Tensor:
        if {len(self.mean), len(self.std)} - {1, images.shape[1]} or min(self.std) <= 0:
            raise ValueError(
                f"The images have {images.shape[1]} channels, so the mean and the std each need that many "
                f"values, or one, with the std above 0. They are {list(self.mean)} and {list(self.std)}."
            )
        mean, std = (_per_channel(values, images) for values in (self.mean, self.std))
        return ((resize(images, self.size) if self.size else images) - mean) / std


def _per_channel(values: Sequence[float], images: Tensor) -> Tensor:
    return send(torch.tensor(values, dtype=images.dtype), images.device).view(-1, 1, 1)
