"""What was read, for the user to check before the work starts."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from hashlib import sha1
from itertools import combinations

from guard.data.files import ImageFiles
from guard.data.readers.base import UNSPLIT, Images
from guard.text import printable, some_of

MOST_CLASSES_SHOWN = 50
MOST_FILES_SHOWN = 5


@dataclass(frozen=True)
class Summary:
    """The classes of a data set, and what may be amiss with it.

    Attributes:
        counts: For each part, the number of images of each class that has any.
        in_two_parts: How many images repeat one of an earlier part, byte for byte.
        notes: Sentences on those images, and on what was not read.
    """

    counts: dict[str, dict[str, int]]
    in_two_parts: int
    notes: list[str]

    def __str__(self) -> str:
        lines = []
        for part, counts in self.counts.items():
            shown = [f"{printable(name)} ({count:,})" for name, count in counts.items()][:MOST_CLASSES_SHOWN]
            shown += [f"and {len(counts) - len(shown):,} more"] * (len(counts) > len(shown))
            title = "The data" if part == UNSPLIT else f"The {part} part"
            classes = "1 class" if len(counts) == 1 else f"{len(counts):,} classes"
            lines.append(f"{title} has {sum(counts.values()):,} images in {classes}: {', '.join(shown)}.")
        return "\n".join([*lines, *self.notes])


def summarise(parts: Mapping[str, Images], notes: Sequence[str] = ()) -> Summary:
    """Count each part's classes, and find the images that are in two parts."""
    counts = {}
    for part, data in parts.items():
        names, found = data.class_names or [], sorted(Counter(data.labels.tolist()).items())
        counts[part] = {names[label] if label < len(names) else str(label): count for label, count in found}
    digests = {part: _digests(data) for part, data in parts.items()} if len(parts) > 1 else {}
    repeated, notes = set(), list(map(printable, notes))
    for first, second in combinations(digests, 2):
        known, data = set(digests[first]), parts[second]
        if shared := [index for index, digest in enumerate(digests[second]) if digest in known]:
            repeated |= {(second, index) for index in shared}
            files = [data.paths[i] if isinstance(data, ImageFiles) else f"sample {i}" for i in shared]
            notes.append(
                f"The {first} part also holds {len(shared):,} of the {second} part's images, "
                f"which flatters any accuracy on it:{some_of(files, MOST_FILES_SHOWN)}"
            )
    return Summary(counts, len(repeated), notes)


def _digests(data: Images) -> Sequence[bytes]:
    if isinstance(data, ImageFiles):
        return [row.tobytes() for row in data.digests]
    return [sha1(image.tobytes(), usedforsecurity=False).digest() for image in data.images.numpy()]
