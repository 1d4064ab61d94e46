"""The folders of a data set. Each is listed once, when a reader first looks into it."""

import os
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice
from pathlib import Path

MOST_FILES = 20_000_000
MOST_DEPTH = 32
MOST_ROUTES = 16  # To one folder, through links.

CLUTTER_FILES = ("thumbs.db", "ehthumbs.db", "desktop.ini", "icon\r", "readme", "license")
# fmt: off
CLUTTER_FOLDERS = (
    "__macosx", "@eadir", "__pycache__", "lost+found", ".appledouble", ".cache", ".dvc", ".git", ".github",
    ".hg", ".ipynb_checkpoints", ".picasaoriginals", ".snapshot", ".snapshots", ".svn", ".thumbnails",
    ".thumbs", ".@__thumb", ".venv",
)
NOT_IMAGES = (
    ".csv", ".tsv", ".txt", ".md", ".json", ".jsonl", ".xml", ".yaml", ".yml", ".xmp", ".aae", ".identifier",
    ".html", ".pdf", ".py", ".ipynb", ".zip", ".tar", ".gz", ".tgz", ".guard", ".npz", ".cache", ".log",
    ".xls", ".xlsx",
)
# fmt: on
IMAGES = (".jpg", ".jpeg", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".avif", ".ppm", ".pgm")


@dataclass
class _Tally:
    files: int = 0
    routes: Counter[str] = field(default_factory=Counter)


class Folder:
    """A folder, without what operating systems and editors leave about."""

    def __init__(self, path: Path, parent: "Folder | None" = None) -> None:
        self.path, self.name, self._real = path, path.name, os.path.realpath(path)
        self._tally: _Tally = parent._tally if parent else _Tally()
        self._above: tuple[str, ...] = (*parent._above, parent._real) if parent else ()

    @cached_property
    def files(self) -> list[str]:
        """The names of its files, sorted."""
        return [name for name in self._entries[1] if not _is_clutter(name.lower())]

    @cached_property
    def images(self) -> list[str]:
        """Those that might be images, and so must be read or refused."""
        return [name for name in self.files if not name.lower().endswith(NOT_IMAGES)]

    @cached_property
    def folders(self) -> list["Folder"]:
        """Its subfolders, sorted. A hidden one counts only if it holds images."""
        names = (name for name in self._entries[0] if name.lower() not in CLUTTER_FOLDERS)
        inner = (Folder(self.path / name, self) for name in names if not name.lower().startswith(".trash"))
        return [
            each for each in inner if not each._leads_up() and (each.name[0] != "." or each._holds_images())
        ]

    def child(self, name: str) -> "Folder | None":
        return next((folder for folder in self.folders if folder.name == name), None)

    def walk(self, depth: int = MOST_DEPTH + 1) -> Iterator["Folder"]:
        """Yield this folder, and then those below it."""
        yield self
        for folder in self.folders if depth else ():
            yield from folder.walk(depth - 1)

    @cached_property
    def only_child(self) -> "Folder | None":
        """The subfolder that holds all the images, if one does."""
        filled = list(islice((each for each in self.folders if any(f.images for f in each.walk())), 2))
        return filled[0] if len(filled) == 1 else None

    def unwrapped(self) -> Iterator["Folder"]:
        """Yield this folder, and each below it that holds all the images, as an archive unpacks."""
        yield self
        if not self.images and self.only_child:
            yield from self.only_child.unwrapped()

    @cached_property
    def _entries(self) -> tuple[list[str], list[str]]:
        self._tally.routes[self._real] += 1
        if self._tally.routes[self._real] > MOST_ROUTES:
            raise ValueError(
                f"Links lead to {self._real} by over the limit of {MOST_ROUTES} routes. Remove some links."
            )
        if len(self._above) > MOST_DEPTH:
            raise ValueError(f"{self.path} lies deeper than the limit of {MOST_DEPTH} folders or links.")
        folders: list[str] = []
        files: list[str] = []
        with os.scandir(self.path) as entries:
            for entry in entries:
                (folders if entry.is_dir() else files).append(entry.name)
        self._tally.files += len(files) + len(folders)
        if self._tally.files > MOST_FILES:
            raise ValueError(f"With {self.path}, the data is over the limit of {MOST_FILES:,} files.")
        return sorted(folders), sorted(files)

    def _leads_up(self) -> bool:
        start = os.path.join(self._real, "")
        return any(os.path.join(above, "").startswith(start) for above in self._above)

    def _holds_images(self) -> bool:
        try:
            return any(name.lower().endswith(IMAGES) for folder in self.walk() for name in folder.files)
        except PermissionError:  # As for a disk's own hidden folders.
            return False


def _is_clutter(name: str) -> bool:
    return name in CLUTTER_FILES or (name[0] == "." and (name.startswith("._") or not name.endswith(IMAGES)))
