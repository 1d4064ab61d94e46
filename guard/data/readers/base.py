"""What every reader does, and the registry that finds the one for a path."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import ClassVar, Self, TypeVar

import numpy as np

from guard.data.arrays import ArrayDataset
from guard.data.files import ImageFiles
from guard.data.readers.tree import Folder

UNSPLIT = "all"
STAND_INS = {"train": (UNSPLIT,), "val": ("test", UNSPLIT), "test": ("val", UNSPLIT)}

Images = ArrayDataset | ImageFiles


class Source:
    """What the user gave as the data. The readers share ``folder``, so that it is listed only once."""

    def __init__(self, text: str) -> None:
        self.text, self.path = text, Path(text)
        self.folder = Folder(self.path) if self.path.is_dir() else None


class Reader(ABC):
    """A data set on disk, of which only the names have been read.

    Attributes:
        parts: Some of "train", "val" and "test", or just "all".
        notes: What lies with the data but is not read, in sentences for the user.
    """

    name: ClassVar[str]
    rank: ClassVar[int]
    parts: list[str]
    notes: Sequence[str] = ()

    @classmethod
    @abstractmethod
    def open(cls, source: Source) -> Self | None:
        """Return None if the data is of another kind. Raise if it is of this kind, but faulty."""

    @abstractmethod
    def shape(self, largest: int) -> tuple[int, int, int]:
        """The images' usual C×H×W. Those that need decoding shrink to a shorter side of ``largest``."""

    @abstractmethod
    def read(self, part: str, shape: Sequence[int] | None, class_names: Sequence[str] | None) -> Images:
        """Read one of ``parts``, with its images in this shape and its labels in this order."""

    @abstractmethod
    def extremes(self, part: str) -> np.ndarray:
        """Return the lowest and the highest value of each of a part's images that has wide pixels."""

    @abstractmethod
    def copy(self, folder: Path, without: Mapping[str, Collection[int]]) -> Path:
        """Write the data into ``folder``, without these samples of each part. Return the copy's path."""


def find_part(part: str, parts: Sequence[str], name: str) -> str:
    """Return the one of ``parts`` that is this part, or stands in for it."""
    for each in (part, *STAND_INS.get(part, ())):
        if each in parts:
            return each
    raise ValueError(f"{name} has no {part} part with labels. It has: {', '.join(parts)}.")


Kind = TypeVar("Kind", bound=type[Reader])

_READERS: dict[str, type[Reader]] = {}


def register(name: str, rank: int) -> Callable[[Kind], Kind]:
    """Return a class decorator that adds a reader. Exact layouts take low ranks, which are asked first."""

    def add(kind: Kind) -> Kind:
        kind.name, kind.rank = name, rank
        _READERS[name] = kind
        return kind

    return add


def registered() -> list[type[Reader]]:
    """List the readers, in the order in which they are asked."""
    return sorted(_READERS.values(), key=lambda kind: kind.rank)


def open_reader(source: str) -> Reader:
    """Return the first reader that knows the data."""
    given = Source(source)
    for kind in registered():
        if reader := kind.open(given):
            return reader
    if not given.path.exists():
        raise FileNotFoundError(f"There is no data at {source}.")
    if given.folder:
        raise ValueError(f"{source} holds no images in class folders.")
    raise ValueError(f"{source} is not a folder, a CSV manifest, or an .npz, parquet or tar file.")
