"""Other ways of reading a data set's files, each with a trap of its own. Reports save their names."""

from collections.abc import Sequence
from functools import partial

from torch import Tensor

from guard.data import Feed, as_feed
from guard.data.corners import corner_fits, corner_view, with_corners


def file_views(feed: Feed, shape: Sequence[int]) -> list[str]:
    """Return the names of the views that these files need."""
    fits = corner_fits(feed.dataset) if shape[0] in (1, 3) else []
    return ["scaled corners" if fit.keywords["scaled"] else "corners" for fit in fits]  # type: ignore[attr-defined]


def file_view(feed: Feed, labels: Tensor, shape: Sequence[int], name: str) -> Feed:
    fit = partial(with_corners, scaled=name == "scaled corners")
    return as_feed(corner_view(feed.dataset, labels, tuple(shape), fit)).select(feed.ids)
