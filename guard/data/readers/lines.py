"""Text files of labels, which can be written again with some lines left out."""

import io
from collections.abc import Collection
from pathlib import Path

LARGEST_MANIFEST = 2**30


def read_text(path: Path) -> tuple[str, str]:
    """Return a file's text and its encoding."""
    if path.stat().st_size > LARGEST_MANIFEST:
        raise ValueError(f"{path} is over the limit of {LARGEST_MANIFEST >> 30} GiB for a manifest.")
    try:
        return path.read_bytes().decode("utf-8-sig"), "utf-8"
    except UnicodeDecodeError as error:
        raise ValueError(f'{path} is not UTF-8 text. Save it as "CSV UTF-8".') from error


class Lines:
    """A text file.

    Attributes:
        text: Its lines, with their ends.
        images: The image that a line speaks of, by the line's index. The file's reader fills this in.
    """

    def __init__(self, path: Path) -> None:
        text, self._encoding = read_text(path)
        self.path, self.text = path, list(io.StringIO(text, newline=""))
        self.images: dict[int, Path] = {}

    def without(self, images: Collection[Path]) -> bytes:
        """Return the file's own bytes, but for the lines of these images."""
        content, mark = self.path.read_bytes(), len("".encode(self._encoding))
        sizes = [len(line.encode(self._encoding)) - mark for line in self.text]
        start = len(content) - sum(sizes)
        kept = [content[:start]]  # Any byte-order mark.
        for number, size in enumerate(sizes):
            if self.images.get(number) not in images:
                kept.append(content[start : start + size])
            start += size
        return b"".join(kept)
