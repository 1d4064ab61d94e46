"""A few images from any source, with or without labels."""

import os
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor

from guard.data.packed import ImageFile
from guard.data.readers.base import UNSPLIT, Source
from guard.data.readers.listed import LARGEST_SIDE, DecodingReader
from guard.data.readers.tree import IMAGES, Folder
from guard.data.sources import as_feed, as_tensors, is_stream, read_batches
from guard.data.stored import Stored
from guard.seeding import generator, seeded


def some_images(
    source: Any,
    most: int,
    seed: int,
    input_shape: Sequence[int | None] | None = None,
    stretches_to: Sequence[int] | None = None,
    pixel_range: Sequence[float] | None = None,
) -> Tensor:
    """Return up to ``most`` images, drawn from all over the source, as one float batch.

    Args:
        source: A folder with images at any depth, or any form of data. Of several parts, the test part.
        most: How many to draw.
        seed: Fixes which.
        input_shape: The C×H×W to read a path's images in. For each None, they keep their usual size.
        stretches_to: The size that the model brings them to, which they need not be shrunk below.
        pixel_range: The values that become 0 and 1, in files of over 8 bits.
    """

    def chosen(count: int) -> Tensor:
        return torch.randperm(count, generator=generator(seed, "images"))[:most]

    if isinstance(source, str | os.PathLike):
        stored = _stored(os.fspath(source), chosen)
        usual = stored.shape(max(LARGEST_SIDE, *(stretches_to or (0,))))
        shape = [wanted or own for wanted, own in zip(input_shape or usual, usual, strict=True)]
        source = stored.read(stored.trusted_part, shape, None, pixel_range)
    with seeded(seed, "read"):
        if is_stream(source):
            return _first(source, most)
        feed = as_feed(source, part="test")
        return as_tensors(feed.select(feed.ids[chosen(len(feed.ids))]))[0]


def _first(stream: Any, most: int) -> Tensor:
    parts = []
    for batch in read_batches(stream):
        parts.append(batch.x)
        if sum(map(len, parts)) >= most:
            break
    return torch.cat(parts)[:most]


def _stored(path: str, chosen: Callable[[int], Tensor]) -> Stored:
    """Open the data so that only the chosen files will be decoded."""
    folders = Folder(Path(path)).walk() if os.path.isdir(path) else ()
    files: Sequence[ImageFile] = [folder.path / name for folder in folders for name in folder.images]
    if not any(str(file).lower().endswith(IMAGES) for file in files):
        stored = Stored(path)
        if not isinstance(stored.reader, DecodingReader):
            return stored
        files = stored.reader.images(stored.find(stored.trusted_part))
    return Stored(_Files([files[index] for index in chosen(len(files)).tolist()]))


class _Files(DecodingReader):
    """Image files, all of one made-up class."""

    def __init__(self, files: Sequence[ImageFile]) -> None:
        self.files, self.parts = files, [UNSPLIT]

    @classmethod
    def open(cls, source: Source) -> Self | None:
        return None

    def images(self, part: str) -> Sequence[ImageFile]:
        return self.files

    def labels(self, part: str, given: Sequence[str] | None) -> tuple[Tensor, list[str]]:
        return torch.zeros(len(self.files), dtype=torch.long), ["image"]

    def copy(self, folder: Path, without: Mapping[str, Collection[int]]) -> Path:
        raise TypeError("Images with no labels cannot be copied as a data set.")
