"""WebDataset's tar shards. Only the image and the label of a sample are ever decoded."""

import json
import os
import re
import tarfile
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from guard.data.extras import extra
from guard.data.packed import LARGEST_FILE, Filler, ImageFile, Packed, Spans, Spool
from guard.data.readers import tars
from guard.data.readers.arrow import LABEL_NAMES, label_texts
from guard.data.readers.base import register
from guard.data.readers.indexes import SavedIndex
from guard.data.readers.records import Records, ShardReader
from guard.data.readers.tables import key
from guard.data.readers.tree import IMAGES
from guard.text import some_of

COMPRESSIONS = {".tar": "", ".tar.gz": "gz", ".tgz": "gz", ".tar.bz2": "bz2", ".tar.xz": "xz"}
LABEL_FIELDS = ("cls", "label", "class", "cls.txt", "label.txt", "label.cls", "cls2", "json")
PASSED_OVER = re.compile(r"^__[^/]*__(?:$|/)|/\._")  # WebDataset's own metadata, and that of macOS.

T = TypeVar("T")
Row = tuple[str, dict[str, tuple[int, int]], Any]  # A key, each field's offset and size, and the label.


class Sample(NamedTuple):
    """A sample's shard and key, and where in a store each of its fields lies."""

    shard: str
    key: str
    store: Spans
    places: dict[str, tuple[int, int]]

    def field(self, name: str) -> Packed:
        return Packed(f"{self.shard}#{self.key}", self.store, self.places[name])


class Samples(Records):
    """The samples of some shards. A plain local shard is read in place, and any other is unpacked once.

    Args:
        shards: Paths, or URLs that WebDataset opens.
        fields: The only fields that may hold the image and the label.
    """

    def __init__(self, shards: Sequence[str], fields: Collection[str] | None = None) -> None:
        self.samples: list[Sample] = []
        self._fields, values = fields, []
        wanted = sorted(set(LABEL_FIELDS).intersection(fields or LABEL_FIELDS))
        with (spool := Spool()).filling() as filler:
            for shard in shards:
                rows, in_place = _index(shard, wanted, filler)
                store = Spans(os.path.abspath(shard)) if in_place else spool
                self.samples += [Sample(shard, name, store, places) for name, places, _ in rows]
                values += [label for _, _, label in rows]
        self.labels = label_texts(values, False, shards[0])

    def unpack(self) -> list[ImageFile]:
        chosen: dict[tuple[str, ...], str] = {}
        for sample in self.samples:
            if (fields := tuple(sample.places)) not in chosen:
                chosen[fields] = self._image_field(sample)
        return [sample.field(chosen[tuple(sample.places)]) for sample in self.samples]

    def _image_field(self, sample: Sample) -> str:
        fields = [name for name in sample.places if self._fields is None or name in self._fields]
        images = [name for name in fields if f".{name}".endswith(IMAGES)]
        plain = [name for name in images if f".{name}" in IMAGES]  # Rather than such as mask.png.
        if len(found := plain or images) != 1:
            raise ValueError(
                f"{sample.shard}#{sample.key} must hold one image, but its fields are:{some_of(fields)}"
            )
        return found[0]


@register("webdataset", 13)
class Shards(ShardReader):
    """The files that share a key are one sample, such as ``KEY.jpg`` and ``KEY.cls``."""

    suffixes = tuple(COMPRESSIONS)
    advice = "A sample needs a .cls file, or a .json file with a label. Unpack an archive of folders first."

    def scan(self, shards: list[Path]) -> Records:
        return Samples(list(map(str, shards)))

    def rewrite(self, shard: Path, target: Path, kept: Iterator[bool]) -> None:
        kind = next(kind for suffix, kind in COMPRESSIONS.items() if shard.name.lower().endswith(suffix))
        with _opened(str(shard)) as tar, tarfile.open(target, f"x:{kind}") as copy:  # type: ignore[call-overload]
            for _, members in _samples((info.name, info) for info in tars.headers(tar)):
                for _, _, info in members if next(kept) else ():
                    copy.addfile(info, tar.extractfile(info))


def _library() -> Any:
    return extra("webdataset", "webdataset", "tar shards")


def _opened(shard: str) -> AbstractContextManager[tarfile.TarFile]:
    """Only the user's own pipeline can name a shard that is no local file."""
    return tars.opened(shard, _library().gopen)


def _index(shard: str, label_fields: list[str], filler: Filler) -> tuple[list[Row], bool]:
    """List a shard's samples, and say whether their places are in the shard itself or in ``filler``."""
    saved = SavedIndex(shard, label_fields) if os.path.isfile(shard) else None
    if saved and (rows := saved.read()):
        return rows, True
    with _opened(shard) as tar:
        in_place = tars.is_plain(tar)
        rows = list(_rows(shard, tar, label_fields, None if in_place else filler))
    if saved and in_place:
        saved.write(rows)
    return rows, in_place


def _rows(shard: str, tar: tarfile.TarFile, wanted: list[str], filler: Filler | None) -> Iterator[Row]:
    for name, members in _samples((file[0], file) for file in tars.files(tar)):
        places, labels = {}, {}
        for _, field, (path, offset, size) in members:
            if field in places:
                raise ValueError(f"{shard} holds {path} twice.")
            if (filler or field in wanted) and size > LARGEST_FILE:
                raise ValueError(f"{path} in {shard} is over the limit of {LARGEST_FILE >> 20} MiB.")
            content = tars.read_at(tar, offset, size) if filler or field in wanted else b""
            places[field] = filler.add(content) if filler else (offset, size)
            if field in wanted:
                labels[field] = content
        yield name, places, _label(labels, f"{shard}#{name}")


def _samples(files: Iterable[tuple[str, T]]) -> Iterator[tuple[str, Iterator[tuple[str, str, T]]]]:
    """Group named files as WebDataset does. Each comes with its sample's key and its field."""
    split = _library().tariterators.base_plus_ext
    parts = ((split(name), file) for name, file in files if not PASSED_OVER.search(name))
    return groupby(
        ((name, field.lower(), file) for (name, field), file in parts if name), lambda each: each[0]
    )


def _label(fields: dict[str, bytes], sample: str) -> Any:
    """Return what the first of the usual fields holds, or None."""
    for name in filter(fields.__contains__, LABEL_FIELDS):
        try:
            value = json.loads(fields[name]) if name == "json" else fields[name].decode().strip()
        except ValueError as error:
            raise ValueError(f"The {name} field of {sample} cannot be read: {error}") from error
        if not isinstance(value, dict):
            return value
        by_key = {key(name): each for name, each in value.items()}
        return next((by_key[name] for name in LABEL_NAMES if name in by_key), None)
    return None
