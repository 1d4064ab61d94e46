"""Images that are held in memory."""

import zipfile
import zlib
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from guard.data.convert import as_images, as_labels, as_tensor, as_unwritten, channels_first
from guard.data.scale import NO_EXTREMES, scaled
from guard.storage import StrPath

Transform = Callable[[Tensor], Tensor]

LARGEST_NPZ = 2**35


class ArrayDataset(Dataset[tuple[Tensor, int]]):
    """Arrays of images and labels, as a data set of float C×H×W tensors and class indices.

    Args:
        images: N×H×W, N×H×W×C or N×C×H×W. uint8 pixels are scaled to [0, 1] as they are read.
        labels: N class indices, or rows that are one-hot or hold probabilities.
        transform: Applied to each image tensor.

    Attributes:
        soft_labels: Those probabilities, if it was given any. ``labels`` are then the likeliest classes.
        class_names: Each label's name, where the source gives them.
        pixel_range: The stored values that became 0 and 1, if they were wider than 8 bits.
        unindexed: Why its indices mean nothing to the user, if that is so.
    """

    class_names: list[str] | None = None
    pixel_range: list[float] | None = None
    unindexed = ""

    def __init__(self, images: Any, labels: Any, transform: Transform | None = None) -> None:
        self.images = channels_first(as_unwritten(images))
        self.labels, rows = as_labels(labels, soft=True), as_tensor(labels)
        self.soft_labels = rows.float() if rows.ndim == 2 and bool(((rows > 0) & (rows < 1)).any()) else None
        self.transform = transform
        if len(self.images) != len(self.labels):
            raise ValueError(f"There are {len(self.images)} images but {len(self.labels)} labels.")

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[Tensor, Any]:
        image = as_images(self.images[index][None].clone())[0]  # The caller may write to it.
        label = int(self.labels[index]) if self.soft_labels is None else self.soft_labels[index]
        return self.transform(image) if self.transform else image, label

    def extremes(self) -> np.ndarray:
        """Return each image's lowest and highest value, if they are whole numbers wider than 8 bits."""
        if self.images.dtype == torch.uint8 or self.images.is_floating_point():
            return NO_EXTREMES
        values = self.images.numpy()
        return np.stack([values.min((1, 2, 3)), values.max((1, 2, 3))], 1).astype(float)

    def rescale(self, pixel_range: Sequence[float]) -> None:
        """Turn such pixels into floats in [0, 1]."""
        self.pixel_range = list(pixel_range)
        if self.images.dtype != torch.uint8 and not self.images.is_floating_point():
            self.images = torch.from_numpy(scaled(self.images.numpy(), pixel_range))


def npz_names(path: StrPath) -> list[str]:
    """Return the names of an ``.npz`` file's arrays, without reading any."""
    try:
        with zipfile.ZipFile(path) as file:
            if sum(member.file_size for member in file.infolist()) > LARGEST_NPZ:
                raise ValueError(f"{path} unpacks to over the limit of {LARGEST_NPZ >> 30} GiB. Use folders.")
            return [name.removesuffix(".npy") for name in file.namelist()]
    except zipfile.BadZipFile as error:
        raise ValueError(f"{path} is not an .npz file, or is cut short.") from error


def npz_arrays(path: StrPath) -> dict[str, np.ndarray]:
    """Return the arrays of an ``.npz`` file, but for any of Python objects, which could run code."""
    arrays = {}
    with np.load(path, allow_pickle=False) as file:
        for name in npz_names(path):
            with suppress(ValueError):
                arrays[name] = np.asarray(file[name])
    return arrays


def read_npz(path: StrPath, part: str = "train") -> ArrayDataset:
    """Read ``x_<part>``, ``y_<part>`` and any ``classes`` from a Keras-style ``.npz`` file."""
    names, present = (f"x_{part}", f"y_{part}"), npz_names(path)
    if not set(names) <= set(present):
        raise ValueError(f"{path} must hold the arrays {names[0]} and {names[1]}, but has {present}.")
    with np.load(path, allow_pickle=False) as file:
        try:
            arrays = [file[name] for name in names]
        except (ValueError, zipfile.BadZipFile, zlib.error) as error:
            raise ValueError(f"{path} is damaged, or holds Python objects, which could run code.") from error
        data = ArrayDataset(*arrays)
        with suppress(KeyError, ValueError):  # The names are optional, and may have been pickled.
            if len(classes := file["classes"].astype(str).ravel()) > int(arrays[1].max()):
                data.class_names = classes.tolist()
    return data
