"""What a model outside torch takes in and gives out."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from guard.blackbox.box import QueryFn
from guard.data.arrays import Transform
from guard.data.convert import CHANNEL_COUNTS

PIXEL_TYPES = ("float16", "float32", "float64", "uint8")


@dataclass(frozen=True)
class Port:
    """A model's image input.

    Attributes:
        dtype: One of ``PIXEL_TYPES``.
        channels_last: Whether it takes N×H×W×C.
        shape: Its four sizes, with None for those that may vary.
    """

    dtype: str = "float32"
    channels_last: bool = False
    shape: tuple[int | None, ...] = (None,) * 4

    @classmethod
    def declared(cls, dtype: str, shape: Sequence[Any], channels_last: bool) -> "Port":
        """Read a declaration, whose open sizes are names, None or -1. ``channels_last`` settles a tie."""
        if dtype not in PIXEL_TYPES or len(shape) != 4:
            raise ValueError(
                f"The model must take a 4-D batch of float or uint8 images, but takes {dtype} {list(shape)}."
            )
        sizes = tuple(size if isinstance(size, int) and size > 0 else None for size in shape)
        first, last = sizes[1] in CHANNEL_COUNTS, sizes[3] in CHANNEL_COUNTS
        return cls(dtype, channels_last if first == last else last, sizes)

    def convert(self, images: Tensor) -> np.ndarray:
        x = images.permute(0, 2, 3, 1) if self.channels_last else images
        if any(wanted not in (None, size) for wanted, size in zip(self.shape[1:], x.shape[1:], strict=True)):
            raise ValueError(
                f"The model takes images of shape {self.shape[1:]}, but the detector's are "
                f"{tuple(x.shape[1:])}. Fit the detector on images of the model's size."
            )
        x = x.mul(255).round().clamp(0, 255) if self.dtype == "uint8" else x
        return np.ascontiguousarray(x.numpy(), self.dtype)

    def query_fn(
        self, run: Callable[[np.ndarray], Any], preprocess: Transform | None, limit: int | None = None
    ) -> QueryFn:
        """Return a query function that calls ``run`` on at most ``limit`` images, or on the fixed number."""

        def query(images: Tensor) -> np.ndarray:
            x = self.convert(preprocess(images) if preprocess else images)
            fixed = self.shape[0]
            size = fixed or limit or len(x)
            parts = (x[start : start + size] for start in range(0, len(x), size))
            if fixed:
                return np.concatenate([run(np.resize(p, (size, *p.shape[1:])))[: len(p)] for p in parts])
            return np.concatenate([run(part) for part in parts])

        return query


def pick_scores(outputs: Iterable[Any]) -> np.ndarray:
    """Return the output that holds the scores, of a model that may give labels beside them."""
    arrays = [np.asarray(output) for output in outputs]
    scores = [array for array in arrays if array.ndim >= 2 and array.size > len(array)]
    return scores[0].reshape(len(scores[0]), -1) if scores else arrays[0]
