"""One scale for the pixels of a data set that are wider than 8 bits."""

from typing import Any

from guard.data.classes import wrapped


def pixel_range_of(data: Any) -> list[float] | None:
    """Return the stored values that became 0 and 1, looking through loaders and subsets."""
    if (found := getattr(data, "pixel_range", None)) is not None:
        return [float(value) for value in found]
    return None if (inner := wrapped(data)) is None else pixel_range_of(inner)
