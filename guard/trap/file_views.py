"""Other ways of reading a data set's files, each with a trap of its own. Reports save their names."""

from collections.abc import Sequence

from torch import Tensor

from guard.data import Feed, as_feed
from guard.data.views import other_views, view_of


def file_views(feed: Feed, shape: Sequence[int]) -> list[str]:
    """Return the names of the views that these files need."""
    return other_views(feed.dataset, shape[0])


def file_view(feed: Feed, labels: Tensor, shape: Sequence[int], name: str) -> Feed:
    return as_feed(view_of(feed.dataset, labels, shape, name)).select(feed.ids)
