"""Batches that know which samples they hold."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.data import (
    BatchSampler,
    Dataset,
    SubsetRandomSampler,
    TensorDataset,
    default_collate,
)

from guard.data.arrays import ArrayDataset, Transform
from guard.data.convert import (
    MIXED,
    as_image,
    as_images,
    channels_first,
    class_indices,
    resize,
    send,
    split_pair,
)
from guard.data.pinning import Pin
from guard.data.workers import read_in_workers

UNLABELLED = -(2**62)
MOST_RESIDENT = 0.25  # The share of a GPU's free memory that the images may take.


class Batch(NamedTuple):
    """Images, their labels, and their indices in the data set."""

    x: Tensor
    y: Tensor
    ids: Tensor

    def to(self, device: torch.device) -> "Batch":
        return Batch(*(send(part, device) for part in self))

    def resized(self, size: Sequence[int]) -> "Batch":
        return self._replace(x=resize(self.x, size))


def make_batch(collated: Any, ids: Tensor | None = None, *, soft: bool = False) -> Batch:
    """Read a batch as a loader gives it. Without ``ids``, its samples are numbered from 0."""
    if isinstance(collated, tuple | list) and len(collated) == 4 and isinstance(collated[3], float):
        raise ValueError(MIXED)
    images, labels = split_pair(collated)
    x = as_images(images)
    y = torch.full((len(x),), UNLABELLED) if labels is None else class_indices(labels, soft=soft)
    ids = torch.arange(len(x)) if ids is None else ids
    if not len(x) == len(y) == len(ids):
        raise ValueError(
            f"The loader's collate_fn turned {len(ids)} samples into {len(x)} images and {len(y)} labels. "
            "It must keep every sample, in order."
        )
    return Batch(x, y, ids)


def collate_samples(samples: list[Any]) -> tuple[Tensor, Any]:
    """Stack the samples of a bare data set, whose images may be PIL images, arrays or tensors."""
    pairs = [split_pair(sample) for sample in samples]
    images = [as_image(image) for image, _ in pairs]
    if len(shapes := {tuple(image.shape) for image in images}) > 1:
        raise ValueError(f"Images must share one shape, but got {sorted(shapes)}. Resize them first.")
    return torch.stack(images), None if pairs[0][1] is None else default_collate([y for _, y in pairs])


def _arrays(dataset: Any, collate: Callable[..., Any]) -> tuple[Tensor, Tensor] | None:
    """Return the images and labels of a data set that is nothing more, and so can be read by the batch."""
    if collate is not collate_samples:
        return None
    if type(dataset) is ArrayDataset and dataset.transform is None:
        return dataset.images, dataset.labels
    if type(dataset) is TensorDataset and len(dataset.tensors) == 2:
        return channels_first(dataset.tensors[0]), dataset.tensors[1]
    return None


def _room(device: torch.device) -> float:
    """How many bytes of images may stay on a device. MPS shares the host's memory, so a copy is waste."""
    return MOST_RESIDENT * torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else 0


@dataclass(frozen=True)
class _Batches(Dataset[Batch]):
    """A data set whose keys are lists of indices, so that the indices come back from the workers too."""

    dataset: Any
    collate: Callable[[list[Any]], Any]
    augment: Transform | None
    pin: Pin | None

    def __getitem__(self, ids: list[int]) -> Batch:
        if self.pin is None or self._is_static():
            return self._read(ids)
        singles = []
        with self.pin.held() as rewind:
            for index in ids:
                rewind()
                singles.append(self._read([index]))
        size = singles[0].x.shape[2:]
        return Batch(*map(torch.cat, zip(*(single.resized(size) for single in singles), strict=True)))

    def _is_static(self) -> bool:
        return _arrays(self.dataset, self.collate) is not None and self.augment is None

    def _read(self, ids: list[int]) -> Batch:
        data, fetch, index = self.dataset, getattr(self.dataset, "__getitems__", None), torch.tensor(ids)
        if arrays := _arrays(data, self.collate):
            batch = make_batch([part[send(index, part.device)] for part in arrays], index, soft=True)
        else:
            samples = self.collate(fetch(ids) if fetch else [data[i] for i in ids])
            batch = make_batch(samples, index, soft=self.collate is collate_samples)  # Another may mix.
        return batch._replace(x=self.augment(batch.x)) if self.augment else batch


@dataclass(frozen=True, eq=False)
class Feed:
    """A map-style data set with a way to batch it. Iterating over it gives one epoch of ``Batch``.

    Attributes:
        dataset: The data set that ``Batch.ids`` refer to.
        ids: Every index that an epoch may draw.
        order: The batch sampler.
        batch_size: The usual length of a batch.
        collate: Joins samples into a batch.
        workers: Keyword arguments for the ``DataLoader`` that reads the samples.
        augment: Applied to each batch of images.
        pin: A seed that is set afresh before each sample, so that all get the same augmentation.
        edits: Each rewrites an epoch's stream of batches.
    """

    dataset: Any
    ids: Tensor
    order: Iterable[Sequence[int]]
    batch_size: int
    collate: Callable[[list[Any]], Any] = collate_samples
    workers: dict[str, Any] = field(default_factory=dict)
    augment: Transform | None = None
    pin: Pin | None = None
    edits: tuple[Callable[[Iterator[Batch]], Iterator[Batch]], ...] = ()

    def select(self, ids: Tensor, *, batch_size: int | None = None, shuffle: bool = False) -> "Feed":
        """Return a feed of just these indices, which may repeat."""
        size = batch_size or self.batch_size
        sampler = SubsetRandomSampler(ids.tolist()) if shuffle else ids.tolist()
        return replace(self, ids=ids, order=BatchSampler(sampler, size, drop_last=False), batch_size=size)

    def edited(self, edit: Callable[[Iterator[Batch]], Iterator[Batch]]) -> "Feed":
        """Return a feed whose stream of batches then passes through ``edit``."""
        return replace(self, edits=(*self.edits, edit))

    def mapped(self, images: Transform | None = None, labels: Tensor | None = None) -> "Feed":
        """Return a feed whose batches then pass through a function, and their labels through a table."""

        def edit(batches: Iterator[Batch]) -> Iterator[Batch]:
            for x, y, ids in batches:
                yield Batch(images(x) if images else x, y if labels is None else labels[y], ids)

        return self.edited(edit)

    def __len__(self) -> int:
        """The number of batches in an epoch, or one more where the last two are joined."""
        if hasattr(self.order, "__len__"):
            return len(self.order)  # type: ignore[arg-type]
        return -(-len(self.ids) // self.batch_size)

    def on(self, device: torch.device) -> "Feed":
        """Return a feed whose images come on this device. Plain arrays move there whole, if they fit."""
        arrays = _arrays(self.dataset, self.collate)
        feed = replace(self, workers={}) if arrays and self.augment is None else self
        if arrays and self.augment is None and not self.edits and arrays[0].nbytes <= _room(device):
            return replace(feed, dataset=TensorDataset(arrays[0].to(device), arrays[1]))
        return feed.mapped(lambda images: send(images, device))

    def keys(self) -> list[list[int]]:
        """Draw the indices of each batch of one epoch."""
        keys = [[int(i) for i in ids] for ids in self.order]
        if len(keys) > 1 and len(keys[-1]) == 1 < len(keys[-2]):
            keys[-2:] = [keys[-2] + keys[-1]]  # BatchNorm cannot train on a single sample.
        return keys

    def __iter__(self) -> Iterator[Batch]:
        yield from self.read(self.keys())

    def read(self, keys: list[list[int]]) -> Iterator[Batch]:
        batches = _Batches(self.dataset, self.collate, self.augment, self.pin)
        stream: Iterator[Batch] = read_in_workers(batches, keys, self.workers)
        for edit in self.edits:
            stream = edit(stream)
        yield from stream
