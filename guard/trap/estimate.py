"""Picture the mark that a group of samples share."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from guard.data import as_feed

MOST_AVERAGED = 500
FEWEST_AVERAGED = 8
# A pixel belongs to a fixed mark if the group differs there by this many of its own standard deviations.
LEAST_EFFECT = 2.0
NOISE = 0.04  # Added to that deviation, as a share of the range, so that faint differences never count.
LARGEST_BOX = 0.25  # Of the image's area.


class Mark(NamedTuple):
    """Subjects average out, so what is the same in every image remains. A warp or a moving mark does not.

    Attributes:
        mean: The group's mean image.
        difference: That less the mean of honest images, stretched to [0, 1] around one half.
        box: The left, top, width and height of a small fixed mark, as shares of the sides, if there is one.
    """

    mean: Tensor
    difference: Tensor
    box: list[float] | None


def moments(dataset: Any, ids: np.ndarray) -> tuple[Tensor, Tensor]:
    """Return each pixel's mean and standard deviation, over an even sample of these images."""
    ids, sums = np.sort(ids)[:: -(-len(ids) // MOST_AVERAGED)], torch.zeros(())
    for batch in as_feed(dataset).select(torch.from_numpy(ids)):
        sums = sums + torch.stack([batch.x.sum(0), batch.x.square().sum(0)])
    mean, square = sums / len(ids)
    return mean, (square - mean**2).clamp(min=0).sqrt()


def estimate_mark(dataset: Any, members: np.ndarray, honest_mean: Tensor) -> Mark:
    """Compare at least ``FEWEST_AVERAGED`` samples, with pixels in [0, 1], to the mean of honest ones."""
    mean, deviation = moments(dataset, members)
    difference, box = mean - honest_mean, None
    effect = (difference.abs() / (deviation + NOISE)).amax(0)
    fixed = effect > max(LEAST_EFFECT, float(effect.max()) / 2)  # Subjects of one sort differ too, but less.
    if len(places := fixed.nonzero()):
        sides, start = torch.tensor(fixed.shape), places.amin(0)
        (top, left), (height, width) = (
            (start / sides).tolist(),
            ((places.amax(0) + 1 - start) / sides).tolist(),
        )
        box = [left, top, width, height] if width * height <= LARGEST_BOX else None
    return Mark(mean, 0.5 + difference / (2 * difference.abs().max().clamp(min=1e-6)), box)
