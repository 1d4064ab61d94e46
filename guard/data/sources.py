"""Accept a DataLoader, a Dataset, arrays or a path wherever guard takes data."""

import os
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from PIL.Image import Image
from torch import Tensor
from torch.utils.data import (
    DataLoader,
    Dataset,
    IterableDataset,
    SubsetRandomSampler,
    TensorDataset,
    WeightedRandomSampler,
    default_collate,
)

from guard.data.arrays import ArrayDataset
from guard.data.checks import require_unclipped, require_unit_range
from guard.data.classes import class_names_of
from guard.data.convert import as_unwritten, channels_first, split_pair, within_limit
from guard.data.decode import is_wide
from guard.data.feed import Batch, Feed, collate_samples, make_batch
from guard.data.readers.objects import as_torch, open_object
from guard.data.scale import pixel_range_of
from guard.data.stored import Stored, read
from guard.data.streams import spool
from guard.data.workers import Pools
from guard.storage import StrPath

Data = DataLoader[Any] | Dataset[Any] | Feed | tuple[Any, Any] | np.ndarray | Tensor | StrPath

BATCH_SIZE = 64
WORKER_OPTIONS = (
    "num_workers",
    "pin_memory",
    "timeout",
    "worker_init_fn",
    "multiprocessing_context",
    "prefetch_factor",
)


def is_stream(data: Data) -> bool:
    return isinstance(data.dataset if isinstance(data, DataLoader) else data, IterableDataset)


def _from_other_library(data: Data, part: str) -> Data:
    """Return a Hugging Face data set or a ``WebDataset`` as a torch one, and other data as it is."""
    return Stored(reader).read(part) if (reader := open_object(data)) else as_torch(data, part)


def as_dataset(data: Data, part: str = "train") -> Any:
    """Return the map-style data set behind ``data``. ``part`` picks one of the parts at a path."""
    data = _from_other_library(data, part)
    if is_stream(data):
        return spool(lambda: read_batches(data))
    if isinstance(data, DataLoader | Feed):
        data = data.dataset
    if isinstance(data, str | os.PathLike):
        return read(data, part)
    if isinstance(data, np.ndarray | Tensor):
        return TensorDataset(channels_first(as_unwritten(data)))
    if isinstance(data, tuple | list) and len(data) == 2 and getattr(data[0], "ndim", 0) > 0:
        return ArrayDataset(*data)
    if not (hasattr(data, "__getitem__") and hasattr(data, "__len__")):
        raise TypeError(
            f"Expected a DataLoader, a Dataset, arrays (x, y) or a path, but got {type(data).__name__}."
        )
    require_unclipped(data)
    return data


def as_feed(data: Data, *, batch_size: int | None = None, shuffle: bool = False, part: str = "train") -> Feed:
    """Return ``data`` as a feed. A loader keeps its own sampler, batch size, collation and workers."""
    if batch_size is not None and batch_size < 1:
        raise ValueError(f"batch_size must be at least 1, but got {batch_size}.")
    if isinstance(data, Feed):
        return data
    dataset = as_dataset(data, part)
    if not isinstance(data, DataLoader) or is_stream(data):
        batch_size = batch_size or (data.batch_size if isinstance(data, DataLoader) else None)
        ids = torch.arange(len(dataset))
        return Feed(dataset, ids, [], batch_size or BATCH_SIZE).select(ids, shuffle=shuffle)
    if data.batch_sampler is None:
        raise ValueError("The DataLoader has batch_size=None. Give it a batch size, so that it batches.")
    size = data.batch_size or getattr(data.batch_sampler, "batch_size", BATCH_SIZE)
    if batch_size not in (None, size):
        raise ValueError(f"batch_size={batch_size} differs from the DataLoader's {size}. Leave it out.")
    collate = collate_samples if data.collate_fn is default_collate else data.collate_fn
    workers = {name: getattr(data, name) for name in WORKER_OPTIONS}
    if data.persistent_workers:
        workers["persistent_workers"] = Pools()
    return Feed(dataset, _reachable(data), data.batch_sampler, size, collate, workers)


def _reachable(loader: DataLoader[Any]) -> Tensor:
    """The indices that a loader's sampler can draw. A sampler of unknown kind may draw any."""
    sampler = getattr(loader.batch_sampler, "sampler", None)
    if isinstance(sampler, WeightedRandomSampler):
        return sampler.weights.nonzero()[:, 0]
    if isinstance(sampler, SubsetRandomSampler):
        sampler = sampler.indices
    if isinstance(sampler, list | tuple | range | np.ndarray | Tensor):
        return torch.as_tensor(sampler, dtype=torch.long).unique()
    return torch.arange(len(loader.dataset))  # type: ignore[arg-type]


def read_batches(data: Data, *, batch_size: int | None = None, part: str = "test") -> Iterator[Batch]:
    """Read ``data`` once, and refuse it if it is empty. A loader is iterated as it is."""
    data = _from_other_library(data, part)
    if isinstance(data, IterableDataset):
        data = DataLoader(data, batch_size or BATCH_SIZE, collate_fn=collate_samples)
    if isinstance(data, DataLoader):
        require_unclipped(data.dataset)
    batches = (
        map(make_batch, data)
        if isinstance(data, DataLoader)
        else as_feed(data, batch_size=batch_size, part=part)
    )
    batch = None
    for batch in batches:
        yield batch
    if batch is None:
        raise ValueError("The data is empty: it gave no batches.")


def as_tensors(data: Data, part: str = "train") -> tuple[Tensor, Tensor]:
    """Read all of ``data`` into memory, as float images and their labels."""
    batches = list(read_batches(data, part=part))
    return torch.cat([batch.x for batch in batches]), within_limit(torch.cat([batch.y for batch in batches]))


def in_memory(dataset: Dataset[Any]) -> ArrayDataset:
    """Read a data set once into 8-bit arrays, which ``fit`` can keep on a GPU and read by the batch.

    The images must be in [0, 1]. Any augmentation in it would be drawn once, so leave it to ``fit``.
    Pixels that were stored in more than 8 bits become 32-bit floats instead, and keep their shades.
    """
    if isinstance(dataset, DataLoader):
        raise TypeError("in_memory takes a Dataset, not a DataLoader, whose sampler it would lose.")
    feed = as_feed(dataset)
    images, labels = None, torch.empty(len(feed.ids), dtype=torch.long)
    wide = len(labels) > 0 and _has_wide_pixels(feed.dataset)
    for x, y, ids in read_batches(feed):
        require_unit_range(x, "Leave normalisation to the model: pass it as preprocess=.")
        if images is None:
            images = torch.empty(len(labels), *x.shape[1:], dtype=torch.float32 if wide else torch.uint8)
        images[ids], labels[ids] = x if wide else x.clamp(0, 1).mul(255).round().byte(), y
    result = ArrayDataset(images, labels)
    result.class_names, result.pixel_range = class_names_of(feed), pixel_range_of(feed)
    return result


def _has_wide_pixels(dataset: Any) -> bool:
    if pixel_range_of(dataset):
        return True
    image = dataset.images if isinstance(dataset, ArrayDataset) else split_pair(dataset[0])[0]
    return is_wide(image) if isinstance(image, Image) else as_unwritten(image).dtype == torch.uint16
