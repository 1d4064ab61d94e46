"""Data on disk, in any format that a reader knows."""

import copy
import os
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from guard.data.files import ImageFiles, UnreadableImagesError
from guard.data.readers import Reader, open_reader
from guard.data.readers.base import Images, find_part
from guard.data.readers.listed import LARGEST_SIDE, DecodingReader
from guard.data.readers.objects import open_object
from guard.data.scale import choose_range, pixel_range_of, require_within
from guard.storage import StrPath


class Stored:
    """The parts of a data set on disk, of which only the names have been read.

    Attributes:
        parts: Some of "train", "val" and "test", or just "all".
        reader: The reader of its format.
    """

    def __init__(self, path: StrPath | Reader) -> None:
        self.name = "The data" if isinstance(path, Reader) else os.fspath(path)
        self.reader = path if isinstance(path, Reader) else open_reader(self.name)
        self.parts = self.reader.parts
        self._extremes: dict[str, np.ndarray] = {}

    @property
    def trusted_part(self) -> str:
        """The part to take an auditor's clean images from: the test part, unless there is only training."""
        return "train" if self.parts == ["train"] else "test"

    def read(
        self,
        part: str,
        shape: Sequence[int] | None = None,
        class_names: Sequence[str] | None = None,
        pixel_range: Sequence[float] | None = None,
    ) -> Images:
        """Read one part. Its arguments are those of ``read``."""
        return self.read_all([part], shape, class_names, pixel_range)[0]

    def read_all(
        self,
        parts: Sequence[str],
        shape: Sequence[int] | None,
        class_names: Sequence[str] | None,
        pixel_range: Sequence[float] | None = None,
    ) -> list[Images]:
        """Read several parts, and name the unreadable images of all of them in one error."""
        sets, faults = [], []
        for part in map(self.find, parts):
            try:
                sets.append(self.reader.read(part, shape, class_names))
                self._extremes[part] = sets[-1].extremes()
            except UnreadableImagesError as error:
                faults.append(str(error))
        if faults:
            raise UnreadableImagesError("\n".join(faults))
        if any(len(self._extremes[self.find(part)]) for part in parts):
            for part, data in zip(parts, sets, strict=True):
                if pixel_range:
                    require_within(self._extremes[self.find(part)], pixel_range)
                data.rescale(pixel_range or self._pixel_range())
        return sets

    def shape(self, largest: int = LARGEST_SIDE) -> tuple[int, int, int]:
        """The images' usual C×H×W. Files are shrunk until the shorter side is at most ``largest``."""
        return self.reader.shape(largest)

    def copy(self, folder: StrPath, without: Mapping[str, Collection[int]]) -> Path:
        """Write the data into an empty ``folder``, in the same layout and with the same bytes.

        ``without`` gives the indices of the samples to leave out of each part. Returns the copy's path.
        """
        Path(folder).mkdir(parents=True, exist_ok=True)
        if any(Path(folder).iterdir()):
            raise FileExistsError(f"{folder} is not empty, so it cannot take a copy of the data.")
        dropped: dict[str, set[int]] = {}
        for part, indices in without.items():
            dropped.setdefault(self.find(part), set()).update(map(int, indices))
        return self.reader.copy(Path(folder), dropped)

    def _pixel_range(self) -> list[float]:
        """Every part counts, read or not, so that all get one scale."""
        self._extremes |= {p: self.reader.extremes(p) for p in self.parts if p not in self._extremes}
        return choose_range(np.concatenate(list(self._extremes.values())))

    def find(self, part: str) -> str:
        """Return the part that is this one, or stands in for it."""
        return find_part(part, self.parts, self.name)


def read(
    path: Any,
    part: str = "train",
    *,
    size: int | None = None,
    class_names: Sequence[str] | None = None,
    pixel_range: Sequence[float] | None = None,
) -> Images:
    """Read labelled images from disk, as a data set of float tensors in [0, 1].

    Args:
        path: Class folders, a CSV manifest, parquet files, tar shards, an ``.npz`` file, or
            ``"torchvision:NAME:FOLDER"``. Or a Hugging Face data set or a ``WebDataset``, with no transform.
        part: "train", "val" or "test". The last two stand in for each other, and undivided data for all.
        size: The side to stretch the images to. By default their usual size, with files at most 224.
        class_names: The name of each output. By default names are sorted, and numbers are themselves.
        pixel_range: The values that become 0 and 1, where pixels have more than 8 bits. By default one
            range that holds the whole data set. For a trained model, pass its ``pixel_range``.
    """
    stored = Stored(open_object(path) or path)
    channels = stored.shape()[0] if size and isinstance(stored.reader, DecodingReader) else 3
    return stored.read(part, None if size is None else (channels, size, size), class_names, pixel_range)


def opened(data: Any, part: str, model: Any) -> Any:
    """If ``data`` is a path, read it with the class order, image size and scale of ``model``.

    Another library's stored images get that size and scale, and keep their own class order.
    """
    if reader := open_object(data):
        shape, scale = getattr(model, "image_shape", None), getattr(model, "pixel_range", None)
        return Stored(reader).read(part, shape, None, scale)
    if not isinstance(data, str | os.PathLike):
        return _on_scale(data, getattr(model, "pixel_range", None))
    stored = Stored(data)
    shape = getattr(model, "image_shape", None) if isinstance(stored.reader, DecodingReader) else None
    return stored.read(part, shape, getattr(model, "class_names", None), getattr(model, "pixel_range", None))


def _on_scale(data: Any, pixel_range: Sequence[float] | None) -> Any:
    """Bring data that was read with a scale of its own to a model's."""
    if pixel_range is None or (own := pixel_range_of(data)) in (None, list(pixel_range)):
        return data
    if not isinstance(data, ImageFiles):
        raise ValueError(
            f"The data was read with the pixel range {own}, but the model's is {list(pixel_range)}. "
            "Read it with guard.data.read(..., pixel_range=model.pixel_range)."
        )
    require_within(data.extremes(), pixel_range)
    data = copy.copy(data)
    data.rescale(pixel_range)
    return data
