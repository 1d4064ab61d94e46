"""Images that lie inside something else, such as a shard or a table."""

import os
import shutil
import tempfile
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, Protocol

SPARE_DISK = 2**30
LARGEST_FILE = 2**29


class Store(Protocol):
    def read(self, place: Any) -> bytes: ...


@dataclass(slots=True, eq=False)
class Packed:
    """Stands in for the path of an image that has no file of its own.

    Attributes:
        name: Such as ``train-00.parquet#12`` for a row, or ``train-00.tar#KEY`` for a key.
        store: What holds its bytes.
        place: Where in the store they are.
    """

    name: str
    store: Store
    place: Any

    def read_bytes(self) -> bytes:
        return self.store.read(self.place)

    def __fspath__(self) -> str:
        return self.name

    __str__ = __fspath__


ImageFile = Path | Packed


def require_small(size: int) -> None:
    if size > LARGEST_FILE:
        raise ValueError(f"it is over the limit of {LARGEST_FILE >> 20} MiB")


class Spans:
    """A file, as a store whose places are an offset and a size."""

    def __init__(self, path: str) -> None:
        self.path = path

    def read(self, place: tuple[int, int]) -> bytes:
        require_small(place[1])
        with open(self.path, "rb", buffering=0) as file:
            file.seek(place[0])
            return file.read(place[1])


class Spool(Spans):
    """A temporary file, for images whose container can be read quickly only from end to end."""

    def __init__(self) -> None:
        handle, path = tempfile.mkstemp(prefix="guard-")
        os.close(handle)
        super().__init__(path)
        weakref.finalize(self, _remove, path, os.getpid())

    @contextmanager
    def filling(self) -> Iterator["Filler"]:
        with open(self.path, "wb", buffering=2**20) as file:
            yield Filler(file, shutil.disk_usage(self.path).free - SPARE_DISK)


@dataclass
class Filler:
    file: BinaryIO
    room: int
    used: int = 0

    def add(self, content: bytes) -> tuple[int, int]:
        """Append an image's bytes, and return their place."""
        place, self.used = (self.used, len(content)), self.used + len(content)
        if self.used > self.room:
            raise OSError(
                f"The data's images do not fit in {tempfile.gettempdir()}. Set TMPDIR to a larger disk."
            )
        self.file.write(content)
        return place


def _remove(path: str, owner: int) -> None:
    if os.getpid() == owner:  # A loader's forked worker must leave it.
        with suppress(OSError):
            os.remove(path)
