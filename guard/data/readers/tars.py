"""List the files in a tar archive, and where their bytes lie.

This uses ``tarfile``, because WebDataset does. Quicker parsers read some headers differently, and a crafted
shard could then show an audit other samples than it shows the training.
"""

import os
import tarfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from io import BufferedReader
from lzma import LZMAError
from tarfile import BLOCKSIZE
from typing import Any

File = tuple[str, int, int]  # Its name, its offset and its size.

END = bytes(BLOCKSIZE)


@contextmanager
def opened(name: str, fetch: Callable[[str], Any]) -> Iterator[tarfile.TarFile]:
    """Open a local archive, or else the stream that ``fetch`` gives. One that is damaged is refused."""
    try:
        if os.path.isfile(name):
            with tarfile.open(name) as tar:
                yield tar
        else:
            with closing(fetch(name)) as stream, tarfile.open(fileobj=stream, mode="r|*") as tar:
                yield tar
    except (tarfile.TarError, EOFError, zlib.error, LZMAError) as error:
        raise ValueError(f"{name} is no tar file, or is cut short: {error}") from error


def is_plain(tar: tarfile.TarFile) -> bool:
    """Whether it is a local file with no compression, so that an offset leads straight to the bytes."""
    return isinstance(tar.fileobj, BufferedReader)


def headers(tar: tarfile.TarFile) -> Iterator[tarfile.TarInfo]:
    """Yield those of the regular files."""
    for info in tar:
        if info.issparse():
            raise ValueError(f"{tar.name!s} holds {info.name} as a sparse file. Write it again plainly.")
        if info.isreg():
            yield info
    if is_plain(tar) and read_at(tar, tar.offset, BLOCKSIZE) != END:  # tarfile takes damage for the end.
        raise tarfile.ReadError(f"there is no header at byte {tar.offset:,}")


def files(tar: tarfile.TarFile) -> Iterator[File]:
    return ((info.name, info.offset_data, info.size) for info in headers(tar))


def read_at(tar: Any, offset: int, size: int) -> bytes:
    tar.fileobj.seek(offset)
    return tar.fileobj.read(size)
