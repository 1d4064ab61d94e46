"""Images that are held in memory."""

from collections.abc import Callable
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import Dataset

from guard.data.convert import as_images, as_labels, as_tensor, channels_first
from guard.storage import StrPath

Transform = Callable[[Tensor], Tensor]


class ArrayDataset(Dataset[tuple[Tensor, int]]):
    """Arrays of images and labels, as a data set of float C×H×W tensors and class indices.

    Args:
        images: N×H×W, N×H×W×C or N×C×H×W. uint8 pixels are scaled to [0, 1] as they are read.
        labels: N class indices, or one-hot rows.
        transform: Applied to each image tensor.
    """

    def __init__(self, images: Any, labels: Any, transform: Transform | None = None) -> None:
        self.images = channels_first(as_tensor(images))
        self.labels = as_labels(labels)
        self.transform = transform
        if len(self.images) != len(self.labels):
            raise ValueError(f"There are {len(self.images)} images but {len(self.labels)} labels.")

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        image = as_images(self.images[index][None])[0]
        return self.transform(image) if self.transform else image, int(self.labels[index])


def read_npz(path: StrPath, part: str = "train") -> ArrayDataset:
    """Read ``x_<part>`` and ``y_<part>`` from a Keras-style ``.npz`` file."""
    with np.load(path, allow_pickle=False) as file:
        names = f"x_{part}", f"y_{part}"
        if not set(names) <= set(file.files):
            raise ValueError(f"{path} must hold the arrays {names[0]} and {names[1]}, but has {file.files}.")
        return ArrayDataset(*(file[name] for name in names))
