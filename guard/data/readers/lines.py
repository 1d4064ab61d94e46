"""Text files of labels, which can be written again with some lines left out."""

import io
import math
from collections.abc import Collection
from pathlib import Path

from charset_normalizer import from_bytes

# In order of preference. Names and numbers are too little like prose to tell more encodings apart.
ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252"]
LARGEST_MANIFEST = 2**30


def read_text(path: Path) -> tuple[str, str]:
    """Return a file's text and its encoding."""
    if path.stat().st_size > LARGEST_MANIFEST:
        raise ValueError(f"{path} is over the limit of {LARGEST_MANIFEST >> 30} GiB for a file of labels.")
    matches = from_bytes(
        path.read_bytes(), cp_isolation=ENCODINGS, threshold=math.inf, preemptive_behaviour=False
    )
    if not matches:
        raise ValueError(f'{path} is not UTF-8, UTF-16 or Windows-1252 text. Save it as "CSV UTF-8".')
    match = min(matches, key=lambda each: ENCODINGS.index(each.encoding))
    return str(match), match.encoding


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
