"""torchvision's data sets, by name."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Self

import numpy as np
import torch
from torchvision import datasets

from guard.data.arrays import ArrayDataset
from guard.data.readers.base import Source, register
from guard.data.readers.npz import ArrayReader, write_npz

NAMES = ("CIFAR10", "CIFAR100", "FashionMNIST", "KMNIST", "MNIST", "STL10")


@register("torchvision", 0)
class Torchvision(ArrayReader):
    """``torchvision:NAME:FOLDER``. Its copy is an ``.npz``, since torchvision rejects altered files."""

    def __init__(self, dataset: str, folder: str) -> None:
        if dataset not in NAMES or not folder:
            raise ValueError(f"Write torchvision:NAME:FOLDER, where NAME is one of {', '.join(NAMES)}.")
        self.dataset, self.folder, self.parts = dataset, folder, ["train", "test"]

    @classmethod
    def open(cls, source: Source) -> Self | None:
        dataset, _, folder = source.text.removeprefix("torchvision:").partition(":")
        return cls(dataset, folder) if source.text.startswith("torchvision:") else None

    def arrays(self, part: str) -> ArrayDataset:
        name, folder = self.dataset, self.folder
        choice = {"split": part} if name == "STL10" else {"train": part == "train"}
        try:
            data = getattr(datasets, name)(folder, download=True, **choice)
        except RuntimeError as error:
            raise OSError(f"{name} is not in {folder}, and could not be downloaded: {error}") from error
        labels = torch.as_tensor(data.labels if name == "STL10" else data.targets)
        arrays = ArrayDataset(np.asarray(data.data), labels)
        arrays.class_names = list(data.classes)
        return arrays

    def copy(self, folder: Path, without: Mapping[str, Collection[int]]) -> Path:
        arrays = {}
        for part in self.parts:
            data = self.arrays(part)
            arrays[f"x_{part}"] = data.images.permute(0, 2, 3, 1).numpy()
            arrays[f"y_{part}"], arrays["classes"] = data.labels.numpy(), np.array(data.class_names)
        return write_npz(folder / f"{self.dataset}.npz", arrays, without)
