"""A data set with poison in it, altered as it is read."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import Dataset, Subset
from torchvision.datasets import CIFAR10, MNIST, DatasetFolder

from guard.data import ArrayDataset, as_labels, require_unit_range
from guard.data.arrays import Transform
from guard.data.convert import as_image, split_pair, to_8_bits

# Alters a batch of images, given each one's position among the samples altered in this way.
Alter = Callable[[Tensor, Tensor], Tensor]

ADVICE = "Give the attack the data without normalisation, and pass that as transform=, to follow the trigger."


class PoisonedDataset(Dataset[tuple[Tensor, int]]):
    """What ``Attack.poison`` returns. It reads the original on demand, and neither copies nor changes it.

    Attributes:
        dataset: The original.
        indices: The poisoned samples, in order.
        cover_indices: Samples that are altered but keep their labels.
        labels: Every sample's label after poisoning.
        true_labels: Every sample's label before it.
        transform: Applied to each image, after any trigger.
    """

    def __init__(
        self,
        dataset: Any,
        labels: Tensor,
        true_labels: Tensor,
        poison: tuple[list[int], Alter],
        cover: tuple[list[int], Alter],
        transform: Transform | None,
    ) -> None:
        self.dataset, self.labels, self.true_labels, self.transform = dataset, labels, true_labels, transform
        self.indices, self.cover_indices = poison[0], cover[0]
        self._changes = {i: (alter, key) for ids, alter in (poison, cover) for key, i in enumerate(ids)}

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        index = range(len(self))[index]
        image = read_image(self.dataset, index)
        if index in self._changes:
            alter, key = self._changes[index]
            require_unit_range(image, ADVICE)
            with torch.no_grad():
                image = to_8_bits(alter(image[None], torch.tensor([key])))[0]
        return self.transform(image) if self.transform else image, int(self.labels[index])


def read_image(dataset: Any, index: int) -> Tensor:
    return as_image(split_pair(dataset[index])[0])


def read_labels(dataset: Any) -> Tensor:
    """Return every label, without decoding the images where the kind of data set allows that."""
    if type(dataset) in (ArrayDataset, PoisonedDataset):
        return dataset.labels
    if type(dataset) is Subset:
        return read_labels(dataset.dataset)[torch.as_tensor(dataset.indices, dtype=torch.long)]
    stock = type(dataset).__module__.startswith("torchvision.")
    if stock and isinstance(dataset, CIFAR10 | MNIST | DatasetFolder) and dataset.target_transform is None:
        folder = isinstance(dataset, DatasetFolder)
        return as_labels([label for _, label in dataset.samples] if folder else dataset.targets)
    labels = [split_pair(dataset[index])[1] for index in range(len(dataset))]
    if labels[0] is None:
        raise ValueError("The data has no labels. Pass (x, y), or samples that are (image, label) pairs.")
    return as_labels(torch.utils.data.default_collate(labels))


def untouched(dataset: Any) -> Tensor:
    """Mark the samples that no earlier attack has altered."""
    if not isinstance(dataset, PoisonedDataset):
        return torch.ones(len(dataset), dtype=torch.bool)
    free = untouched(dataset.dataset)
    free[dataset.indices + dataset.cover_indices] = False
    return free
