"""Find the files that a list of labels names, perhaps without their folder or their extension."""

import os
import unicodedata
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from guard.data.files import spread_sample
from guard.data.readers.names import is_generic, part_of
from guard.data.readers.tree import Folder

DEPTH = 4


class _Match(NamedTuple):
    folders: tuple[str, ...]
    folder: Folder
    name: str

    @property
    def part(self) -> str | None:
        return next(filter(None, map(part_of, self.folders)), None)


class Locator:
    """Looks in ``folder``, then in its subfolder ``usual``, and then anywhere a few folders down."""

    def __init__(self, folder: Folder, usual: str = "") -> None:
        self.folder = folder
        self._starts = [folder.path, *([folder.path / usual] if usual else [])]

    def finds(self, name: str) -> bool:
        name = name.replace("\\", "/")
        return any(os.path.isfile(_as_on_disk(start, name)) for start in self._starts) or bool(
            self._matches(name)
        )

    def finds_most(self, names: Sequence[str]) -> bool:
        sample = spread_sample(names, 16)
        return 2 * sum(map(self.finds, sample)) >= len(sample) > 0

    def locate(self, names: Sequence[str], labels: Sequence[str], part: str) -> list[Path]:
        """Return each name's file, which may not exist. The labels and the part settle which one is meant."""
        names = [name.replace("\\", "/") for name in names]
        sample = spread_sample(names, 16)
        for start in self._starts:
            if 2 * sum(os.path.isfile(_as_on_disk(start, name)) for name in sample) > len(sample):
                return [_as_on_disk(start, name) for name in names]
        rows = [self._matches(name) for name in names]
        if any(len({match.part for match in row}) > 1 for row in rows if len(row) > 1):
            # The parts' files share names, so a missing one must not be taken from another part.
            for wanted in (part, None, "train"):
                narrowed = [[match for match in row if match.part == wanted] for row in rows]
                if 2 * sum(map(bool, narrowed)) >= len(rows):
                    rows = narrowed
                    break
        return [self._choose(*each) for each in zip(names, labels, rows, strict=True)]

    def _choose(self, name: str, label: str, matches: list[_Match]) -> Path:
        tests: list[Callable[[_Match], bool]] = [
            lambda match: label in match.folders,
            lambda match: all(is_generic(folder) or folder == label for folder in match.folders),
        ]
        for test in tests if len(matches) > 1 else ():
            matches = list(filter(test, matches)) or matches
        paths = [match.folder.path / match.name for match in matches[:2]]
        if len(paths) > 1:
            raise ValueError(
                f"The name {name!r} may mean {paths[0]} or {paths[1]}. List each file's whole path."
            )
        return paths[0] if paths else self.folder.path / name

    def _matches(self, name: str) -> list[_Match]:
        if not name or os.path.isabs(name) or name.startswith("../"):
            return []
        *folders, last = (
            each for each in unicodedata.normalize("NFC", name).split("/") if each != "." or name == "."
        )
        for index in self._indices:
            # A data frame writes a whole number as 7.0 once its column has had a gap.
            matches = index.get(last) or index.get(last.removesuffix(".0"), [])
            if matches := [m for m in matches if not folders or list(m.folders[-len(folders) :]) == folders]:
                return matches
        return []

    @cached_property
    def _indices(self) -> tuple[dict[str, list[_Match]], dict[str, list[_Match]]]:
        """The images by their names, and by their names without the extension."""
        names: dict[str, list[_Match]] = {}
        stems: dict[str, list[_Match]] = {}

        def add(folder: Folder, route: tuple[str, ...]) -> None:
            with suppress(PermissionError):
                for name in folder.images:
                    match, key = _Match(route, folder, name), unicodedata.normalize("NFC", name)
                    names.setdefault(key, []).append(match)
                    stems.setdefault(key.rpartition(".")[0], []).append(match)
                for inner in folder.folders if len(route) < DEPTH else ():
                    add(inner, (*route, unicodedata.normalize("NFC", inner.name)))

        add(self.folder, ())
        return names, stems


def _as_on_disk(folder: Path, name: str) -> Path:
    """macOS stores an accent apart from its letter, and keyboards type them as one."""
    if name.isascii():
        return folder / name
    spellings = [name, unicodedata.normalize("NFC", name), unicodedata.normalize("NFD", name)]
    return next((folder / each for each in spellings if os.path.exists(folder / each)), folder / name)
