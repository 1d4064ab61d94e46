"""List the files in a tar archive, and where their bytes lie."""

import os
import re
import tarfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from io import BufferedReader
from lzma import LZMAError
from tarfile import BLOCKSIZE, ENCODING
from typing import Any

File = tuple[str, int, int]  # Its name, its offset and its size.

END = bytes(BLOCKSIZE)
# The size, the checksum and the type of a file or of its extended header, with no prefix to the name.
USUAL_HEADER = re.compile(rb"([0-7]{11})\0.{12}([0-7]{6})\0 ([0x]).{188}\0", re.DOTALL)
ONLY_TIMES = re.compile(rb"(?:[0-9]+ [acm]time=[0-9.]+\n)+")
ADLER_MODULUS = 65521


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
    if is_plain(tar) and (found := _usual_files(tar)) is not None:
        return iter(found)
    return ((info.name, info.offset_data, info.size) for info in headers(tar))


def read_at(tar: Any, offset: int, size: int) -> bytes:
    tar.fileobj.seek(offset)
    return tar.fileobj.read(size)


def _usual_files(tar: tarfile.TarFile) -> list[File] | None:
    """List an archive of nothing but files with short names, as WebDataset writes them, or return None.

    ``tarfile`` parses every field of every header, which takes as long as decoding a small image.
    """
    found, offset = [], 0
    while (block := read_at(tar, offset, BLOCKSIZE)) != END:
        if len(block) < BLOCKSIZE or not (header := USUAL_HEADER.match(block, 124)):
            return None
        # The low half of an Adler checksum is the sum of the bytes.
        total = zlib.adler32(block[:148] + b" " * 8 + block[156:], 0) & 0xFFFF
        size, offset = int(header[1], 8), offset + BLOCKSIZE
        if total != int(header[2], 8) % ADLER_MODULUS:
            return None
        if header[3] == b"0":
            found.append((block[:100].partition(b"\0")[0].decode(ENCODING, "surrogateescape"), offset, size))
        elif size > BLOCKSIZE or not ONLY_TIMES.fullmatch(read_at(tar, offset, size)):
            return None
        offset += size + -size % BLOCKSIZE
    return found
