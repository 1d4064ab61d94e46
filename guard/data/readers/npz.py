"""Arrays in a Keras-style ``.npz`` file."""

from abc import abstractmethod
from collections.abc import Collection, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Self

import numpy as np
from torch import Tensor

from guard.data.arrays import ArrayDataset, npz_arrays, npz_names, read_npz
from guard.data.classes import canonical, outputs_for
from guard.data.convert import resize
from guard.data.readers.base import Reader, Source, register


class ArrayReader(Reader):
    """The base of formats whose parts are arrays, read whole."""

    @abstractmethod
    def arrays(self, part: str) -> ArrayDataset:
        """Return a part as it is stored."""

    def shape(self, largest: int) -> tuple[int, int, int]:
        channels, height, width = self.arrays(self.parts[0]).images.shape[1:]
        return channels, height, width

    def read(self, part: str, shape: Sequence[int] | None, class_names: Sequence[str] | None) -> ArrayDataset:
        data = self.arrays(part)
        if shape is not None and data.images.shape[2:] != tuple(shape[1:]):
            data.transform = partial(_resize_one, size=tuple(shape[1:]))
        if class_names and data.class_names and data.class_names != list(class_names):
            data.labels = outputs_for(data.class_names, class_names)[data.labels]
        elif class_names and not data.class_names:
            numbers = list(map(str, data.labels.tolist()))
            if set(numbers) <= set(map(canonical, class_names)):  # The names are the labels themselves.
                data.labels = outputs_for(numbers, class_names)
        data.class_names = list(class_names) if class_names else data.class_names
        return data

    def extremes(self, part: str) -> np.ndarray:
        return self.arrays(part).extremes()


@register("npz", 10)
class Npz(ArrayReader):
    """``x_train`` and ``y_train``, the same for ``val`` and ``test``, and any ``classes``."""

    def __init__(self, path: Path) -> None:
        self.path, names = path, npz_names(path)
        self.parts = [part for part in ("train", "val", "test") if f"x_{part}" in names]
        if not self.parts:
            raise ValueError(f"{path} must hold the arrays x_train and y_train, but has {names}.")

    @classmethod
    def open(cls, source: Source) -> Self | None:
        return cls(source.path) if source.path.suffix.lower() == ".npz" and source.path.is_file() else None

    def arrays(self, part: str) -> ArrayDataset:
        return read_npz(self.path, part)

    def copy(self, folder: Path, without: Mapping[str, Collection[int]]) -> Path:
        return write_npz(folder / self.path.name, npz_arrays(self.path), without)


def write_npz(path: Path, arrays: dict[str, np.ndarray], without: Mapping[str, Collection[int]]) -> Path:
    """Write the arrays without these rows. Any array named for a part, and as long as it, loses them too."""
    for part, rows in without.items():
        length = len(arrays[f"x_{part}"])
        for name, values in arrays.items():
            if part in name.split("_") and values.shape[:1] == (length,):
                arrays[name] = np.delete(values, list(rows), 0)
    with path.open("xb") as file:
        np.savez_compressed(file, **arrays)  # type: ignore[arg-type]
    return path


def _resize_one(image: Tensor, size: tuple[int, ...]) -> Tensor:
    return resize(image[None], size)[0]
