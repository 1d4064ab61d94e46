"""Walk the folders of a data set."""

import os
from collections.abc import Iterator
from pathlib import Path

CLUTTER = ("__macosx", "@eadir", "thumbs.db", "ehthumbs.db", "desktop.ini", "icon\r", "readme", "license")
NOT_IMAGES: tuple[str, ...] = (
    ".csv",
    ".tsv",
    ".txt",
    ".md",
    ".json",
    ".xml",
    ".yaml",
    ".yml",
    ".xmp",
    ".aae",
    ".identifier",
)
NOT_IMAGES += (
    ".html",
    ".pdf",
    ".py",
    ".ipynb",
    ".zip",
    ".tar",
    ".gz",
    ".tgz",
    ".guard",
    ".npz",
    ".cache",
    ".log",
)
HIDDEN_IMAGES = (".jpg", ".jpeg", ".png")


def children(folder: Path) -> tuple[list[Path], list[Path]]:
    """Return the subfolders and the files, without what operating systems and editors leave about."""
    with os.scandir(folder) as entries:
        kept = sorted(
            (Path(entry), entry.is_dir()) for entry in entries if not _is_clutter(entry.name.lower())
        )
    return [path for path, is_folder in kept if is_folder], [
        path for path, is_folder in kept if not is_folder
    ]


def _is_clutter(name: str) -> bool:
    return (
        name in CLUTTER
        or name.startswith("._")
        or (name.startswith(".") and not name.endswith(HIDDEN_IMAGES))
    )


def images_among(files: list[Path]) -> list[Path]:
    return [file for file in files if file.suffix.lower() not in NOT_IMAGES]


def walk(folder: Path, above: frozenset[Path] = frozenset(), everything: bool = False) -> list[Path]:
    if (real := folder.resolve()) in above:  # A link that leads back up.
        return []
    folders, files = children(folder)
    inner = [file for each in folders for file in walk(each, above | {real}, everything)]
    return (files if everything else images_among(files)) + inner


def unwrapped(folder: Path) -> Iterator[Path]:
    """Yield the folder, and each below it that is alone in its parent, as an archive unpacks."""
    yield folder
    folders, files = children(folder)
    if len(folders) == 1 and not images_among(files) and children(folders[0])[0]:
        yield from unwrapped(folders[0])
