"""One scale for the pixels of a data set that are wider than 8 bits.

``extremes`` holds a row for each image with such pixels: its lowest and its highest value.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from guard.data.classes import wrapped

NO_EXTREMES = np.empty((0, 2))


def choose_range(extremes: np.ndarray) -> list[float]:
    """Return the values to become 0 and 1. No pixel is clipped, since a trigger might lie in it."""
    low, high = float(extremes.min()), float(extremes.max())
    if low >= 0 and high <= 1:
        return [0, 1]
    if low >= 0 and (extremes % 1 == 0).all():
        # A whole number of bits, so that other data from the same sensor gets the same scale.
        full = max(255, 2 ** int(high).bit_length() - 1)
        if full == 255 or not 0 < high - low < full / 4:
            return [0, full]
    return [low, high if high > low else low + 1]


def require_within(extremes: np.ndarray, pixel_range: Sequence[float]) -> None:
    """Refuse images that a given scale would mostly clip, or leave with a single shade."""
    if not len(extremes):
        return
    (low, high), (usual_low, usual_high) = pixel_range, np.median(extremes, 0)
    span = high - low
    if usual_low < low - span / 2 or usual_high > high + span / 2 or 0 < np.ptp(extremes) < span / 256:
        raise ValueError(
            f"The model was trained on pixels from {low:g} to {high:g}, but these run from "
            f"{extremes.min():g} to {extremes.max():g}. Save them on the scale of the training data."
        )


def scaled(values: np.ndarray, pixel_range: Sequence[float]) -> np.ndarray:
    """Return float32 pixels in [0, 1]."""
    low, high = map(float, pixel_range)
    result = np.subtract(values, low, dtype=np.float32)
    result /= high - low
    return result.clip(0, 1, out=result)


def pixel_range_of(data: Any) -> list[float] | None:
    """Return the stored values that became 0 and 1, looking through loaders and subsets."""
    if (found := getattr(data, "pixel_range", None)) is not None:
        return [float(value) for value in found]
    return None if (inner := wrapped(data)) is None else pixel_range_of(inner)
