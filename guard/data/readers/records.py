"""The base of the formats that pack many labelled images into one file or object."""

import glob
import os
import shutil
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import ClassVar, Self, TypeVar

import torch
from huggingface_hub import metadata_load, metadata_save
from torch import Tensor

from guard.data.classes import canonical, order_classes, outputs_for
from guard.data.extras import extra
from guard.data.feed import UNLABELLED
from guard.data.files import shared_size
from guard.data.packed import ImageFile
from guard.data.readers.base import UNSPLIT, Source
from guard.data.readers.listed import DecodingReader
from guard.data.readers.names import part_of
from guard.data.readers.tree import IMAGES, Folder
from guard.text import some_of

SHARD_DEPTH = 4
MOST_LOOSE_IMAGES = 20  # Beside shards, as a data set's card may show a few.
DOCUMENTS = (".md", ".txt", ".pdf", ".cff")

T = TypeVar("T")


class Records(ABC):
    """The samples of one part, in order.

    Attributes:
        labels: Each sample's label as text, which is empty if it has none.
        classes: The names that the labels index, if the data declares any.
    """

    labels: list[str]
    classes: list[str] | None = None

    @abstractmethod
    def unpack(self) -> Sequence[ImageFile]:
        """Return the images, which may take a pass over the data."""

    @cached_property
    def images(self) -> Sequence[ImageFile]:
        return self.unpack()

    def outputs(self, names: Sequence[str]) -> Tensor:
        """Return each sample's output. Numbers that are not among the names count as indices into them."""
        if not any(self.labels):
            return torch.full((len(self.labels),), UNLABELLED)
        if missing := [image for image, label in zip(self.images, self.labels, strict=True) if not label]:
            raise ValueError(f"These samples have no label. Label or remove them:{some_of(missing)}")
        own, known = self.classes, set(map(canonical, names))
        if own is None and known.isdisjoint(found := set(map(canonical, set(self.labels)))):
            own = list(names) if all(label.isdecimal() for label in found) else None
        if own is None:
            return outputs_for(self.labels, names)
        numbers = {label: int(canonical(label)) for label in set(self.labels)}
        if (highest := max(numbers.values())) >= len(own):
            raise ValueError(f"A label is {highest}, but only {len(own)} classes are named.")
        indices = [numbers[label] for label in self.labels]
        return torch.tensor(indices) if own == list(names) else outputs_for([own[i] for i in indices], names)


class RecordReader(DecodingReader):
    """A subclass finds the records of each part."""

    def __init__(self, records: Mapping[str, Records], notes: Sequence[str] = ()) -> None:
        labelled = {part: each for part, each in records.items() if any(each.labels)}
        self.records = labelled or dict(records)
        self.parts = [part for part in ("train", "val", "test", UNSPLIT) if part in self.records]
        passed = (part for part in records if part not in self.records)
        self.notes = [*notes, *(f"The {part} part is not read, because it has no labels." for part in passed)]

    def images(self, part: str) -> Sequence[ImageFile]:
        return self.records[part].images

    def labels(self, part: str, given: Sequence[str] | None) -> tuple[Tensor, list[str]]:
        first = self.records[self.parts[0]]  # The training part names the classes.
        names = list(given or first.classes or order_classes(filter(None, first.labels)))
        return self.records[part].outputs(names), names

    def require_labels(self, source: object, advice: str) -> Self:
        if not any(self.records[self.parts[0]].labels):
            raise ValueError(f"{source} holds no labelled images. {advice}")
        return self


class ObjectReader(RecordReader):
    """A data set that is in the user's hands, and that no path opens."""

    @classmethod
    def open(cls, source: Source) -> None:
        return None

    def shape(self, largest: int) -> tuple[int, int, int]:
        """As for any ``Dataset``, images of one size keep it."""
        channels, height, width = super().shape(largest)
        return channels, *(shared_size(self.images(self.parts[0])) or (height, width))

    def copy(self, folder: Path, without: Mapping[str, Collection[int]]) -> Path:
        raise TypeError("An object has no layout to copy. Use report.filter.")


class ShardReader(RecordReader):
    """Shards on disk: one file, a pattern that names several, or a folder. Their names give the parts.

    Attributes:
        suffixes: How the name of a shard ends.
        advice: What to tell someone whose shards have no labels.
    """

    suffixes: ClassVar[tuple[str, ...]]
    advice: ClassVar[str]

    def __init__(self, source: Source, root: Path, shards: list[Path]) -> None:
        self.source, self.root, self.shards = source, root, shards
        self.by_part, notes = divide({shard: shard.relative_to(root).parts for shard in shards})
        super().__init__({part: self.scan(each) for part, each in self.by_part.items()}, notes)

    @abstractmethod
    def scan(self, shards: list[Path]) -> Records: ...

    @abstractmethod
    def rewrite(self, shard: Path, target: Path, kept: Iterator[bool]) -> None:
        """Copy a shard, taking one bool from ``kept`` for each of its samples."""

    @classmethod
    def open(cls, source: Source) -> Self | None:
        shards, loose = cls._in_folder(source.folder) if source.folder else (cls._named(source), 0)
        if not shards:
            return None
        root = source.path if source.folder else common_folder(shards)
        try:
            reader = cls(source, root, shards).require_labels(source.text, cls.advice)
        except (ValueError, ModuleNotFoundError):
            if source.folder and cls._holds_other_data(source.folder):  # They are just archives or tables.
                return None
            raise
        if loose:
            reader.notes = [*reader.notes, f"The {loose} image files beside the shards are not read."]
        return reader

    @classmethod
    def _in_folder(cls, folder: Folder) -> tuple[list[Path], int]:
        """Return the shards, unless many images lie beside them, and the number of those images."""
        shards, loose = list[Path](), 0
        for inner in folder.walk(SHARD_DEPTH):
            loose += sum(name.lower().endswith(IMAGES) for name in inner.files)
            if loose > MOST_LOOSE_IMAGES:
                return [], loose
            shards += [inner.path / name for name in inner.files if name.lower().endswith(cls.suffixes)]
        return shards, loose

    @classmethod
    def _holds_other_data(cls, folder: Folder) -> bool:
        tables = (name for name in folder.files if name.lower().endswith((".csv", ".tsv", ".jsonl")))
        images = (name for inner in folder.walk() for name in inner.images)
        return any(tables) or any(not name.lower().endswith(cls.suffixes) for name in images)

    @classmethod
    def _named(cls, source: Source) -> list[Path]:
        text = source.text
        if not text.lower().endswith(cls.suffixes):
            return []
        if source.path.exists() or "{" not in text:
            names = [text] if source.path.exists() else sorted(glob.glob(text))
        else:
            names = list(extra("braceexpand", "webdataset", "a pattern with braces").braceexpand(text))
        if absent := [name for name in names if not Path(name).is_file()]:
            raise FileNotFoundError(f"These shards are no files:{some_of(absent)}")
        return list(map(Path, names))

    def copy(self, folder: Path, without: Mapping[str, Collection[int]]) -> Path:
        def target(shard: Path) -> Path:
            (path := folder / shard.relative_to(self.root)).parent.mkdir(parents=True, exist_ok=True)
            return path

        for part in self.parts:
            kept = self.kept(part, without)
            for shard in self.by_part[part]:
                self.rewrite(shard, target(shard), kept)
        for shard in set(self.shards).difference(*(self.by_part[part] for part in self.parts)):
            shutil.copyfile(shard, target(shard))
        if self.source.folder:
            copy_documents(self.root, folder)
        return target(self.source.path) if self.source.path.is_file() else folder

    def kept(self, part: str, without: Mapping[str, Collection[int]]) -> Iterator[bool]:
        dropped = set(without.get(part, ()))
        return (index not in dropped for index in range(len(self.records[part].labels)))


def divide(names: Mapping[T, Sequence[str]]) -> tuple[dict[str, list[T]], list[str]]:
    """Sort shards or splits into parts, by the last of each one's names that speaks of a part.

    Also returns a note on those that belong to none.
    """
    found = {item: next(filter(None, map(part_of, reversed(own))), None) for item, own in names.items()}
    # Beside held-out parts alone, all the rest is for training.
    rest = None if "train" in found.values() else "train" if any(found.values()) else UNSPLIT
    parts: dict[str | None, list[T]] = {}
    for item, part in found.items():
        parts.setdefault(part or rest, []).append(item)
    passed = parts.get(None, [])
    notes = [f"{passed[0]} is not read, nor any other of the {len(passed):,} in no part."] if passed else []
    return {part: each for part, each in parts.items() if part}, notes


def common_folder(files: Sequence[Path]) -> Path:
    return Path(os.path.commonpath([file.parent for file in files]))


def copy_documents(source: Path, folder: Path) -> None:
    """Copy the card and the licence. The card loses its counts, which ``datasets`` would check."""
    for path in source.iterdir():
        if path.is_file() and path.suffix.lower() in ("", *DOCUMENTS) and path.name[0] != ".":
            shutil.copyfile(path, folder / path.name)
    if (card := folder / "README.md").exists() and (fields := metadata_load(card) or {}).get("dataset_info"):
        infos = fields["dataset_info"]
        for info in infos if isinstance(infos, list) else [infos]:
            for name in ("splits", "download_size", "dataset_size", "download_checksums"):
                info.pop(name, None)
        metadata_save(card, fields)
