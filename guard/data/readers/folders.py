"""One folder for each class."""

from guard.data.classes import canonical
from guard.data.readers.base import UNSPLIT, register
from guard.data.readers.listed import Entry, FileReader, Listing
from guard.data.readers.names import is_generic, part_of
from guard.data.readers.tree import Folder
from guard.text import some_of


@register("class folders", 90)
class ClassFolders(FileReader):
    """``CLASS/...``, or ``CLASS/PART/...``. It takes any folder that no other reader knows."""

    @classmethod
    def find(cls, folder: Folder) -> Listing | None:
        root = [folder, *(inner for inner in folder.unwrapped() if inner.folders)][-1]
        parts = [each.name for each in root.folders if part_of(each.name)]
        found = set(map(part_of, parts))
        if (
            len(found) > 1
            and "train" in found
            and (len(parts) >= len(root.folders) - 1 or all(map(is_generic, parts)))
        ):
            doubt = (
                f"In {root.path}, the folders {', '.join(parts)} look like parts of the data, but their "
                "images have no labels. Put them in class folders, or give a CSV manifest."
            )
            return Listing(doubt=doubt).add(list_classes(root))
        return _parts_in_classes(root) or list_classes(root)


def list_classes(root: Folder) -> Listing:
    """List the images at any depth under each of the folder's subfolders."""
    if root.images:
        raise ValueError(
            "These files lie outside any class folder, so they have no label. Put each image in a folder "
            "named after its class, or give a CSV manifest."
            + some_of([root.path / name for name in root.images])
        )
    spellings: dict[str, str] = {}
    for folder in root.folders:
        if (other := spellings.setdefault(canonical(folder.name), folder.name)) != folder.name:
            raise ValueError(
                f"The classes {other!r} and {folder.name!r} look like one. Merge or rename them."
            )
    entries = [entry for folder in root.folders for entry in _entries(folder, folder.name)]
    return Listing({UNSPLIT: entries}, doubt=_nested_classes(root))


def _entries(folder: Folder, label: str) -> list[Entry]:
    return [Entry(inner.path / name, label) for inner in folder.walk() for name in inner.images]


def _parts_in_classes(root: Folder) -> Listing | None:
    inner = [(each, folder.name) for folder in root.folders for each in folder.folders]
    parts = [part_of(each.name) if is_generic(each.name) else None for each, _ in inner]
    if None in parts or "train" not in parts or any(folder.images for folder in (root, *root.folders)):
        return None
    listing = Listing()
    for (folder, label), part in zip(inner, parts, strict=True):
        listing.add(Listing({UNSPLIT: _entries(folder, label)}), part)
    return listing


def _nested_classes(root: Folder) -> str:
    """Say so if every folder holds the same subfolders, for then those may be the classes."""
    if len(root.folders) < 2 or any(folder.images for folder in root.folders):
        return ""
    inner = [{each.name for each in folder.folders if each.images or each.folders} for folder in root.folders]
    shared = sorted(set.intersection(*inner))
    if len(shared) < 2 or 2 * len(shared) <= len(set.union(*inner)):
        return ""
    return (
        f"Each folder in {root.path} holds the same subfolders, such as {shared[0]!r} and {shared[1]!r}, so "
        "either level may name the classes. If the subfolders do, give the path of one folder, or rename the "
        "folders to train, val and test."
    )
