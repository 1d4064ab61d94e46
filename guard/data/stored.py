"""Data on disk: class folders, a manifest, an ``.npz`` file, or one of torchvision's data sets."""

import os
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torchvision import datasets

from guard.data.arrays import ArrayDataset, npz_names, read_npz
from guard.data.classes import order_classes, outputs_for
from guard.data.convert import resize
from guard.data.files import ImageFiles, UnreadableImagesError, typical_size
from guard.data.listing import list_images
from guard.data.manifest import UNSPLIT, Listing
from guard.storage import StrPath

LARGEST_SIDE = 224  # Of the size that is chosen when none is given.
STAND_INS = {"train": (UNSPLIT,), "val": ("test", UNSPLIT), "test": ("val", UNSPLIT)}
TORCHVISION = ("CIFAR10", "CIFAR100", "FashionMNIST", "KMNIST", "MNIST", "STL10")


class Stored:
    """The parts of a data set on disk, of which only the names have been read.

    Attributes:
        parts: Some of "train", "val" and "test", or just "all".
    """

    def __init__(self, path: StrPath) -> None:
        self.name = os.fspath(path)
        self._listing: Listing = {}
        if self.name.startswith("torchvision:"):
            self.parts = ["train", "test"]
            return
        if not Path(path).exists():
            raise FileNotFoundError(f"There is no data at {path}.")
        suffix = "" if Path(path).is_dir() else Path(path).suffix.lower() or "none"
        if suffix == ".npz":
            arrays = npz_names(path)
            self.parts = [part for part in STAND_INS if f"x_{part}" in arrays]
        elif suffix in ("", ".csv", ".tsv", ".txt"):
            self._listing = {part: entries for part, entries in list_images(Path(path)).items() if entries}
            self.parts = list(self._listing)
            if not self.parts:
                raise ValueError(f"{path} holds no images in class folders.")
        else:
            raise ValueError(f"{path} is not a folder, a CSV manifest or an .npz file.")

    def read(
        self, part: str, shape: Sequence[int] | None = None, class_names: Sequence[str] | None = None
    ) -> ArrayDataset | ImageFiles:
        """Read one part. Its arguments are those of ``read``."""
        part = self._find(part)
        if not self._listing:
            data = (
                _torchvision(self.name, part)
                if self.name.startswith("torchvision:")
                else read_npz(self.name, part)
            )
            if shape is not None and data.images.shape[2:] != tuple(shape[1:]):
                data.transform = partial(_resize_one, size=tuple(shape[1:]))
            if class_names and data.class_names and data.class_names != list(class_names):
                data.labels = outputs_for(data.class_names, class_names)[data.labels]
            data.class_names = list(class_names) if class_names else data.class_names
            return data
        # The training part names the classes, so that a part which lacks one keeps the same outputs.
        named = self._listing.get("train") or [entry for each in self._listing.values() for entry in each]
        names = list(class_names or order_classes(entry.label for entry in named))
        labels = outputs_for([entry.label for entry in self._listing[part]], names)
        return ImageFiles([e.path for e in self._listing[part]], labels, names, shape or self.shape())

    def read_all(
        self, parts: Sequence[str], shape: Sequence[int], class_names: Sequence[str] | None
    ) -> list[ArrayDataset | ImageFiles]:
        """Read several parts, and name the unreadable images of all of them in one error."""
        sets, faults = [], []
        for part in parts:
            try:
                sets.append(self.read(part, shape, class_names))
            except UnreadableImagesError as error:
                faults.append(str(error))
        if faults:
            raise UnreadableImagesError("\n".join(faults))
        return sets

    def shape(self, largest: int = LARGEST_SIDE) -> tuple[int, int, int]:
        """The images' usual C×H×W. Files are shrunk until the shorter side is at most ``largest``."""
        if not self._listing:
            channels, height, width = self.read((self.parts or ["train"])[0])[0][0].shape
            return channels, height, width
        entries = self._listing.get("train") or self._listing[self.parts[0]]
        height, width = typical_size([entry.path for entry in entries])
        scale = min(1, largest / min(height, width))
        return 3, round(height * scale), round(width * scale)

    def _find(self, part: str) -> str:
        found = [each for each in (part, *STAND_INS.get(part, ())) if each in self.parts]
        if self._listing and not found:
            raise ValueError(f"{self.name} has no {part} part with labels. It has: {', '.join(self.parts)}.")
        return found[0] if found else part


def read(
    path: StrPath, part: str = "train", *, size: int | None = None, class_names: Sequence[str] | None = None
) -> ArrayDataset | ImageFiles:
    """Read labelled images from disk, as a data set of float tensors in [0, 1].

    Args:
        path: Class folders, a CSV manifest, an ``.npz`` file, or ``"torchvision:NAME:FOLDER"``.
        part: "train", "val" or "test". The last two stand in for each other, and undivided data for all.
        size: The side to stretch the images to. By default their usual size, with files at most 224.
        class_names: The name of each output. By default names are sorted, and numbers are themselves.
    """
    return Stored(path).read(part, None if size is None else (3, size, size), class_names)


def opened(data: Any, part: str, model: Any) -> Any:
    """If ``data`` is a path, read it with the class order and image size that ``model`` was trained with."""
    if not isinstance(data, str | os.PathLike):
        return data
    stored = Stored(data)
    shape = getattr(model, "image_shape", None) if stored._listing else None
    return stored.read(part, shape, getattr(model, "class_names", None))


def _resize_one(image: Tensor, size: tuple[int, ...]) -> Tensor:
    return resize(image[None], size)[0]


def _torchvision(source: str, part: str) -> ArrayDataset:
    name, _, folder = source.removeprefix("torchvision:").partition(":")
    if name not in TORCHVISION or not folder:
        raise ValueError(f"Write torchvision:NAME:FOLDER, where NAME is one of {', '.join(TORCHVISION)}.")
    choice = {"split": part} if name == "STL10" else {"train": part == "train"}
    try:
        data = getattr(datasets, name)(folder, download=True, **choice)
    except RuntimeError as error:
        raise OSError(f"{name} is not in {folder}, and could not be downloaded: {error}") from error
    arrays = ArrayDataset(
        np.asarray(data.data), torch.as_tensor(data.labels if name == "STL10" else data.targets)
    )
    arrays.class_names = list(data.classes)
    return arrays
