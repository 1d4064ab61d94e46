"""The base of the layouts in which each sample is an image file."""

import os
import re
import shutil
from abc import abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import ClassVar, NamedTuple, Self

import numpy as np
from torch import Tensor

from guard.data.classes import canonical, order_classes, outputs_for
from guard.data.files import ImageFiles, file_extremes, typical_shape
from guard.data.packed import ImageFile
from guard.data.readers.base import UNSPLIT, Reader, Source
from guard.data.readers.tree import Folder

LARGEST_SIDE = 224  # Of the size that is chosen when none is given.
LARGEST_LIST = 2**30
LISTS = (".csv", ".tsv", ".txt", ".jsonl")


class NoLabelsError(ValueError):
    """A file that might have given labels gives none. A held-out part is then passed over."""


class Entry(NamedTuple):
    path: Path
    label: str


@dataclass
class Listing:
    """The labelled files of a data set.

    Attributes:
        parts: Each part's files.
        label_files: For each file that gives labels, a function from the images to leave out to its bytes.
        notes: As in ``Reader``.
        classes: The classes in their order, if the data declares one.
        doubt: Why the folders' names may not be the classes. The user must then name the classes.
    """

    parts: dict[str, list[Entry]] = field(default_factory=dict)
    label_files: dict[Path, Callable[[Collection[Path]], bytes]] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    classes: list[str] | None = None
    doubt: str = ""

    def __bool__(self) -> bool:
        return any(self.parts.values())

    def entries(self) -> Iterator[Entry]:
        return (entry for entries in self.parts.values() for entry in entries)

    def add(self, other: "Listing", part: str | None = None) -> Self:
        """Take in another listing: as ``part``, if given. Training data keeps what it holds out."""
        for own, entries in other.parts.items():
            stays = part is None or (part == "train" and own != UNSPLIT)
            self.parts.setdefault(own if stays else part or own, []).extend(entries)
        if part in (None, "train"):
            self.classes = self.classes or other.classes
        self.doubt = self.doubt or other.doubt
        self.label_files |= other.label_files
        self.notes += other.notes
        return self


class DecodingReader(Reader):
    """The base of the formats whose images are encoded, as in a file. All are decoded in the same way."""

    @abstractmethod
    def images(self, part: str) -> Sequence[ImageFile]: ...

    @abstractmethod
    def labels(self, part: str, given: Sequence[str] | None) -> tuple[Tensor, list[str]]:
        """Return each sample's output, and the outputs' names: those ``given``, or else the data's own."""

    def shape(self, largest: int) -> tuple[int, int, int]:
        channels, height, width = typical_shape(
            self.images("train" if "train" in self.parts else self.parts[0])
        )
        scale = min(1, largest / min(height, width))
        return channels, round(height * scale), round(width * scale)

    def read(self, part: str, shape: Sequence[int] | None, class_names: Sequence[str] | None) -> ImageFiles:
        labels, names = self.labels(part, class_names)
        return ImageFiles(self.images(part), labels, names, shape or self.shape(LARGEST_SIDE))

    def extremes(self, part: str) -> np.ndarray:
        return file_extremes(self.images(part))


class FileReader(DecodingReader):
    """A subclass only finds the files and their labels, in ``find``.

    Attributes:
        reads_labels: Whether the labels come from a file, so that the layout may also be that of one part.
    """

    reads_labels: ClassVar[bool] = False

    def __init__(self, source: Path, listing: Listing) -> None:
        self.source, self.listing, self.notes = source, listing, listing.notes
        self.parts = [part for part, entries in listing.parts.items() if entries]

    @classmethod
    @abstractmethod
    def find(cls, folder: Folder) -> Listing | None:
        """List a folder, or return None if it has another layout."""

    @classmethod
    def open(cls, source: Source) -> Self | None:
        for folder in source.folder.unwrapped() if source.folder else ():
            if listing := cls.find(folder):
                return cls(source.path, listing)
        return None

    def images(self, part: str) -> list[Path]:
        return [entry.path for entry in self.listing.parts[part]]

    def labels(self, part: str, given: Sequence[str] | None) -> tuple[Tensor, list[str]]:
        names = self._classes(given)
        return outputs_for([entry.label for entry in self.listing.parts[part]], names), names

    def _classes(self, given: Sequence[str] | None) -> list[str]:
        listing = self.listing
        # The training part names the classes, so that a part which lacks one keeps the same outputs.
        labels = {entry.label for entry in listing.parts.get("train") or listing.entries()}
        if listing.doubt and not set(map(canonical, labels)) <= set(map(canonical, given or ())):
            raise ValueError(
                f"{listing.doubt} If the folders are the classes, name them with --classes or class_names=."
            )
        return list(given or listing.classes or order_classes(labels))

    def copy(self, folder: Path, without: Mapping[str, Collection[int]]) -> Path:
        parts = self.listing.parts
        dropped = {_plain(parts[part][index].path) for part, indices in without.items() for index in indices}
        left_out = {e.path for e in self.listing.entries() if _plain(e.path) in dropped}
        rewrites = {_plain(path): rewrite for path, rewrite in self.listing.label_files.items()}
        source = _plain(self.source)
        home = source if source.is_dir() else source.parent
        # An image that a manifest names by its absolute path stays where it is, unless it lies with the data.
        listed = (e.path for e in self.listing.entries())
        files = {_plain(p) for p in listed if ".." in p.parts or _plain(p).is_relative_to(home)}
        files.update(rewrites)
        for inner in Folder(source).walk() if source.is_dir() else ():
            files.update(inner.path / name for name in inner.files)
        root = Path(os.path.commonpath([home, *{file.parent for file in files}]))
        above = {parent for path in dropped for parent in path.parents}
        for file in sorted(files - dropped):
            target = folder / file.relative_to(root)
            target.parent.mkdir(parents=True, exist_ok=True)
            if file in rewrites:
                target.write_bytes(rewrites[file](left_out))
            elif file.parent in above and file.suffix.lower() in LISTS and _is_small(file):
                target.write_bytes(_unlisted(file, dropped))
            elif file.is_file():
                shutil.copyfile(file, target)
        return folder / source.relative_to(root)


def _plain(path: Path) -> Path:
    return Path(os.path.abspath(path))


def _is_small(file: Path) -> bool:
    return file.is_file() and file.stat().st_size <= LARGEST_LIST


def _unlisted(file: Path, dropped: Collection[Path]) -> bytes:
    """Return a list that gives guard no labels, such as one of boxes, without its lines on these images."""
    beside = [file.parent, *(folder for folder in [file.parent / "images"] if folder.is_dir())]
    names = {
        os.fsencode(path.relative_to(folder).as_posix())
        for folder in beside
        for path in dropped
        if path.is_relative_to(folder)
    }
    lines = file.read_bytes().splitlines(keepends=True)
    return b"".join(
        line for line in lines if names.isdisjoint(re.split(rb'[,;|"\t\r\n]', line) + line.split())
    )
