"""Turn the arguments that name data into objects."""

from argparse import Namespace
from collections.abc import Mapping
from dataclasses import asdict
from hashlib import sha256
from pathlib import Path
from typing import Any

from guard.data import ArrayDataset
from guard.data.files import ImageFiles
from guard.data.readers.lines import read_text
from guard.data.stored import Stored
from guard.data.summary import summarise
from guard.training.progress import say

Images = ArrayDataset | ImageFiles


def class_names(options: Namespace) -> list[str] | None:
    if options.classes is None:
        return None
    names = [line.strip() for line in read_text(options.classes)[0].splitlines() if line.strip()]
    if len(names) < 2 or len(set(names)) < len(names):
        raise ValueError(f"{options.classes} must name two or more classes, one per line, each once.")
    return names


def announce(stored: Stored, parts: Mapping[str, Images]) -> dict[str, Any]:
    """Print the classes with their counts, the files that are in two parts, and what was not read."""
    summary = summarise(parts, stored.reader.notes)
    say(str(summary))
    return asdict(summary)


def names_of(data: Images) -> list[str]:
    """Return a name for every output. Arrays may have none, or too few."""
    given = data.class_names or []
    return [*given, *map(str, range(len(given), int(data.labels.max()) + 1))]


def file_name(data: Images, index: int, source: str) -> str:
    """Return a sample's path from the data's folder, with any row or key. An array's has none."""
    if not isinstance(data, ImageFiles):
        return ""
    root, path = Path(source) if Path(source).is_dir() else Path(source).parent, Path(data.paths[index])
    return (path.relative_to(root) if path.is_relative_to(root) else path).as_posix()


def stamp(data: Images) -> Any:
    """Return something that changes whenever the images do."""
    if isinstance(data, ArrayDataset):
        return data.images
    return list(map(str, data.paths)), sha256(data.digests.tobytes()).hexdigest()
