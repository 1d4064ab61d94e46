"""Read a CSV file of image paths and labels."""

import csv
import re
import unicodedata
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Self

from guard.data.readers.base import UNSPLIT, register
from guard.data.readers.lines import Lines
from guard.data.readers.listed import Entry, FileReader, Listing
from guard.data.readers.tree import children

MOST_TITLE_LINES = 20

# Headers, with only their letters, in order of preference.
PATH_HEADERS = ("path", "filepath", "imagepath", "imgpath", "filename", "file", "imagename", "image", "img")
LABEL_HEADERS = ("label", "labels", "classid", "class", "target", "category", "classname")
PART_HEADERS = ("split", "part", "subset", "set")

PARTS = {"train": "train", "training": "train", "test": "test", "testing": "test"}
PARTS |= dict.fromkeys(("val", "valid", "validation", "dev"), "val")


@register("manifest", 30)
class Manifest(FileReader):
    @classmethod
    def open(cls, source: str) -> Self | None:
        path = Path(source)
        if path.suffix.lower() in (".csv", ".tsv", ".txt") and path.is_file():
            return cls(path, list_manifest(path))
        return super().open(source)

    @classmethod
    def find(cls, folder: Path) -> Listing | None:
        tables = [f for f in children(folder)[1] if f.suffix.lower() == ".csv" and f.stem.lower() in PARTS]
        manifests, listing = {PARTS[table.stem.lower()]: table for table in tables}, Listing()
        for part, table in manifests.items() if "train" in manifests else ():
            listing.add(list_manifest(table), part)
        return listing


def list_manifest(path: Path, folder: Path | None = None) -> Listing:
    """Return each part's entries. Relative paths start from ``folder``, by default the manifest's own."""
    lines = Lines(path)
    listing = Listing(label_files={path: lines.without})
    labels: dict[Path, tuple[str, int]] = {}
    twins: dict[str, tuple[str, ...]] = {}
    for first_line, line, cells in _records(lines):
        name, (label, *others), part = cells[0][0], cells[1], next(iter(cells[2]), None)
        where = f"{path}, line {line}"
        if not name or not label:
            raise ValueError(f"{where}: the {'label' if name else 'path'} is empty.")
        if twins.setdefault(label, tuple(others)) != tuple(others):
            raise ValueError(f"{where}: two columns may be the label, and they disagree. Rename the other.")
        if part is not None and part.lower() not in PARTS:
            raise ValueError(f"{where}: the part {part!r} is none of train, val and test.")
        name = name.replace("\\", "/")
        # The images may lie in a folder named like the manifest, as train.csv and train/ do.
        folder = folder or next((f for f in [path.with_suffix("")] if _lies_only_in(f, name)), path.parent)
        file = _spelled_as_on_disk(folder, name)
        if (first := labels.setdefault(file, (label, line)))[0] != label:
            raise ValueError(f"{where}: {name} has the label {label!r}, but {first[0]!r} on line {first[1]}.")
        listing.parts.setdefault(UNSPLIT if part is None else PARTS[part.lower()], []).append(
            Entry(file, label)
        )
        lines.images |= dict.fromkeys(range(first_line, line), file)
    if not listing.parts:
        raise ValueError(f"{path} lists no images.")
    return listing


def _records(lines: Lines) -> Iterator[tuple[int, int, list[list[str]]]]:
    """Yield each row's span of lines, and its cells under the path, label and part headers."""
    path, file = lines.path, iter(lines.text)
    try:
        skipped, delimiter, header = _find_header(path, file)
        kinds = (PATH_HEADERS, LABEL_HEADERS, PART_HEADERS)
        columns = [[i for name in kind for i, own in enumerate(header) if own == name] for kind in kinds]
        reader = csv.reader(file, delimiter=delimiter, skipinitialspace=True, strict=True)
        line = skipped
        for row in reader:
            start, line, cells = line, skipped + reader.line_num, [cell.strip() for cell in row]
            if not any(cells) or (cells[0].startswith("#") and not any(cells[1:])) or _keys(row) == header:
                continue
            if any(cells[max(i for i, name in enumerate(header) if name) + 1 :]):
                raise ValueError(
                    f"{path}, line {line} has more cells than the header. "
                    f"Put quotes around a name with {delimiter!r} in it."
                )
            cells += [""] * len(header)
            yield start, line, [[cells[i] for i in indices] for indices in columns]
    except csv.Error as error:
        raise ValueError(f"{path} is not valid CSV, perhaps for an unclosed quote: {error}.") from error


def _find_header(path: Path, lines: Iterator[str]) -> tuple[int, str, list[str]]:
    """Read up to the header, which also shows the delimiter. Returns its line number, that, and its names."""
    for number, line in enumerate(islice(lines, MOST_TITLE_LINES), 1):
        for delimiter in ",;\t|":
            names = _keys(next(csv.reader([line], delimiter=delimiter), []))
            if set(names) & set(PATH_HEADERS) and set(names) & set(LABEL_HEADERS):
                return number, delimiter, names
    raise ValueError(
        f"{path} has no header that names a column of paths and one of labels. Start it with: path,label"
    )


def _keys(cells: list[str]) -> list[str]:
    return [re.sub(r"[\W_]", "", cell).lower() for cell in cells]


def _lies_only_in(folder: Path, name: str) -> bool:
    return (folder / name).exists() and not (folder.parent / name).exists()


def _spelled_as_on_disk(folder: Path, name: str) -> Path:
    """macOS stores an accent apart from its letter, and keyboards type them as one."""
    if name.isascii():
        return folder / name
    spellings = [name, unicodedata.normalize("NFC", name), unicodedata.normalize("NFD", name)]
    return next((folder / each for each in spellings if (folder / each).exists()), folder / name)
