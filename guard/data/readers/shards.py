"""WebDataset's tar shards. Only the image and the label of a sample are ever decoded."""

import json
import os
import re
import tarfile
import zlib
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from io import BufferedReader
from itertools import groupby
from lzma import LZMAError
from operator import itemgetter
from pathlib import Path
from typing import Any, NamedTuple

from guard.data.extras import extra
from guard.data.packed import ImageFile, Packed, Spans, Spool, require_small
from guard.data.readers.arrow import LABEL_NAMES, label_texts
from guard.data.readers.base import register
from guard.data.readers.records import Records, ShardReader
from guard.data.readers.tables import key
from guard.data.readers.tree import IMAGES
from guard.text import some_of

COMPRESSIONS = {".tar": "", ".tar.gz": "gz", ".tgz": "gz", ".tar.bz2": "bz2", ".tar.xz": "xz"}
LABEL_FIELDS = ("cls", "label", "class", "cls.txt", "label.txt", "label.cls", "cls2", "json")
METADATA = re.compile(r"__[^/]*__($|/)")  # WebDataset passes over such members.

Member = tuple[str, str, tarfile.TarInfo]  # Its sample's key, its field, and its header.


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
        self._fields, self._values = fields, list[Any]()
        with (spool := Spool()).filling() as filler:
            for shard in shards:
                with _opened(shard) as tar:
                    if _is_plain(tar):
                        self._index(shard, tar, Spans(os.path.abspath(shard)), None)
                    else:
                        self._index(shard, tar, spool, filler.add)
        self.labels = label_texts(self._values, False, shards[0])

    def _index(
        self, shard: str, tar: tarfile.TarFile, store: Spans, unpack: Callable[..., Any] | None
    ) -> None:
        for name, members in groupby(_members(tar), itemgetter(0)):
            places, labels = {}, {}
            for _, field, info in members:
                if field in places or info.issparse():
                    raise ValueError(f"{shard} holds {info.name} twice, or as a sparse file.")
                is_label = field in LABEL_FIELDS and (self._fields is None or field in self._fields)
                content = _content(tar, info, shard) if unpack or is_label else b""
                places[field] = unpack(content) if unpack else (info.offset_data, info.size)
                if is_label:
                    labels[field] = content
            self.samples.append(Sample(shard, name, store, places))
            self._values.append(_label(labels, f"{shard}#{name}"))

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
            for _, members in groupby(_members(tar), itemgetter(0)):
                for _, _, info in members if next(kept) else ():
                    copy.addfile(info, tar.extractfile(info))


def library() -> Any:
    return extra("webdataset", "webdataset", "tar shards")


@contextmanager
def _opened(shard: str) -> Iterator[tarfile.TarFile]:
    try:
        with ExitStack() as stack:
            if os.path.isfile(shard):
                tar = stack.enter_context(tarfile.open(shard))
            else:  # Only the user's own pipeline names such a shard.
                stream = stack.enter_context(closing(library().gopen(shard)))
                tar = stack.enter_context(tarfile.open(fileobj=stream, mode="r|*"))
            yield tar
            if _is_plain(tar) and _ends_early(tar):
                raise tarfile.ReadError(f"there is no header at byte {tar.offset:,}")
    except (tarfile.TarError, EOFError, zlib.error, LZMAError) as error:
        raise ValueError(f"{shard} is no tar file, or is cut short: {error}") from error


def _is_plain(tar: tarfile.TarFile) -> bool:
    return isinstance(tar.fileobj, BufferedReader)


def _ends_early(tar: Any) -> bool:
    """``tarfile`` takes a damaged or missing header for the end."""
    tar.fileobj.seek(tar.offset)
    return bool(tar.fileobj.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE))


def _members(tar: tarfile.TarFile) -> Iterator[Member]:
    split = library().tariterators.base_plus_ext
    for info in tar:
        name, field = split(info.name)
        hidden = METADATA.match(info.name) or info.name.rpartition("/")[2].startswith("._")
        if info.isreg() and name is not None and not hidden:
            yield name, field.lower(), info


def _content(tar: Any, info: tarfile.TarInfo, shard: str) -> bytes:
    try:
        require_small(info.size)
    except ValueError as error:
        raise ValueError(f"{info.name} in {shard} cannot be read: {error}.") from error
    tar.fileobj.seek(info.offset_data)
    return bytes(tar.fileobj.read(info.size))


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
