"""Tables of image paths and labels."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Self

from guard.data.readers.base import UNSPLIT, Source, register
from guard.data.readers.columns import Columns
from guard.data.readers.lines import Lines
from guard.data.readers.listed import Entry, FileReader, Listing, NoLabelsError
from guard.data.readers.locate import Locator
from guard.data.readers.names import PARTS, is_generic, part_of
from guard.data.readers.tables import read_table
from guard.data.readers.tree import Folder
from guard.text import some_of

TABLES = (".csv", ".tsv", ".jsonl")
CONVENTIONAL = ("metadata.csv", "metadata.jsonl", "_classes.csv")  # Hugging Face's, and Roboflow's.


class Manifest:
    """A table whose columns have been told apart. Its images lie in or under ``folder``."""

    def __init__(self, path: Path, folder: Folder) -> None:
        self.path, self.locator, self._lines = path, Locator(folder, path.stem), Lines(path)
        table = read_table(self._lines, self.locator.finds)
        self._spans, self.columns = [row.span for row in table.rows], Columns(path, table, self.locator)
        if not any(self.columns.labels):
            raise NoLabelsError(
                f"{path}, line {self._spans[0].stop}: the label is empty or missing, as are all."
            )

    def listing(self, part: str | None = None) -> Listing:
        """List its rows. ``part`` is the one that it is for, if its name does not say."""
        names, labels, faults = self.columns.names, self.columns.labels, dict(self.columns.faults)
        listing = Listing(label_files={self.path: self._lines.without}, classes=self.columns.classes)
        groups: dict[str, list[int]] = {}
        for index, written in enumerate(self.columns.parts or [None] * len(names)):
            if (own := UNSPLIT if written is None else part_of(written)) is None:
                faults[index] = f"the part {written!r} is none of train, val and test"
            else:
                groups.setdefault(own, []).append(index)
        for own in [
            own for own, rows in groups.items() if own != "train" and not any(labels[i] for i in rows)
        ]:
            listing.notes.append(
                f"The {len(groups.pop(own)):,} {own} rows of {self.path} have no labels, and are not read."
            )

        files = self._files(groups, part or part_of(self.path.stem) or "train")
        first: dict[Path, int] = {}
        for index, file in sorted(files.items()):
            if not names[index] or not labels[index]:
                faults.setdefault(
                    index, "the label is empty or missing" if names[index] else "the path is empty"
                )
            elif labels[other := first.setdefault(file, index)] != labels[index]:
                earlier = f"{labels[other]!r} on line {self._spans[other].stop}"
                faults[index] = f"{names[index]} has the label {labels[index]!r}, but {earlier}"
            self._lines.images.update(dict.fromkeys(self._spans[index], file))
        if faults:
            rows = [f"line {self._spans[index].stop}: {faults[index]}" for index in sorted(faults)]
            raise ValueError(
                f"{len(rows):,} of the rows of {self.path} must be mended or removed:{some_of(rows)}"
            )
        listing.parts = {own: [Entry(files[i], labels[i]) for i in rows] for own, rows in groups.items()}
        return listing

    def _files(self, groups: Mapping[str, list[int]], part: str) -> dict[int, Path]:
        """Each part is looked for in its own folder only if the parts use the same names."""
        names, labels = self.columns.names, self.columns.labels
        everything = [index for rows in groups.values() for index in rows]
        distinct = sum(len({names[index] for index in rows}) for rows in groups.values())
        files: dict[int, Path] = {}
        for own, rows in (
            groups if distinct > len({names[i] for i in everything}) else {part: everything}
        ).items():
            paths = self.locator.locate([names[i] for i in rows], [labels[i] for i in rows], own)
            files.update(zip(rows, paths, strict=True))
        return files


@register("manifest", 30)
class Manifests(FileReader):
    """A table given by its path, or a folder with ``train.csv``, ``metadata.csv`` or the like."""

    reads_labels = True

    @classmethod
    def open(cls, source: Source) -> Self | None:
        path = source.path
        if path.suffix.lower() in (*TABLES, ".txt") and path.is_file():
            return cls(path, Manifest(path, Folder(path.parent)).listing())
        return super().open(source)

    @classmethod
    def find(cls, folder: Folder) -> Listing | None:
        tables = tables_in(folder)
        for path in tables:
            if PARTS.get(path.stem.lower()) == "train":
                return with_held_out(Manifest(path, folder), folder)
        for path in tables:
            if path.name.lower() in CONVENTIONAL:
                with suppress(NoLabelsError):  # It may hold only captions, beside class folders.
                    if (manifest := Manifest(path, folder)).columns.guessed is None:
                        return with_held_out(manifest, folder)
        return None


def tables_in(folder: Folder) -> list[Path]:
    """List the tables that may give labels. Those in a sample submission are placeholders."""
    names = [name for name in folder.files if name.lower().endswith(TABLES)]
    return [folder.path / name for name in names if "submission" not in name.lower()]


def with_held_out(main: Manifest, folder: Folder) -> Listing:
    """List a table, with any beside it that are named for the validation and the test part."""
    held_out, seen = Listing(), set()
    tables = sorted(tables_in(folder), key=lambda path: path.stem.lower() not in PARTS)
    for path in tables if part_of(main.path.stem) in ("train", None) else ():
        if (part := part_of(path.stem)) in ("val", "test") and part not in seen and is_generic(path.stem):
            try:
                manifest = Manifest(path, folder)
                if manifest.columns.guessed not in (None, main.columns.guessed):
                    raise NoLabelsError
                held_out.add(manifest.listing(), part)
                seen.add(part)
            except NoLabelsError:
                held_out.notes.append(f"{path} is not read, because it has no labels.")
    listing = main.listing(part_of(main.path.stem) or part_of(folder.name))
    if part_of(main.path.stem) != "train":
        _split_by_folder(listing, folder)
    return (
        Listing().add(listing, "train" if seen or part_of(main.path.stem) == "train" else None).add(held_out)
    )


def _split_by_folder(listing: Listing, folder: Folder) -> None:
    """Part the images of an undivided table, if they all lie in folders such as ``train`` and ``test``."""
    depth, parts = len(folder.path.parts), dict[str, list[Entry]]()
    for entry in listing.parts.get(UNSPLIT, ()):
        route = entry.path.parts[depth:-1] if entry.path.parts[:depth] == folder.path.parts else ()
        if not route or route[0] == entry.label or (part := part_of(route[0])) is None:
            return
        parts.setdefault(part, []).append(entry)
    if "train" in parts and len(parts) > 1:
        listing.parts = parts
