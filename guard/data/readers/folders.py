"""One folder for each class."""

from pathlib import Path

from guard.data.readers.base import UNSPLIT, register
from guard.data.readers.listed import Entry, FileReader, Listing
from guard.data.readers.tree import children, images_among, unwrapped, walk
from guard.text import some_of


@register("class folders", 90)
class ClassFolders(FileReader):
    @classmethod
    def find(cls, folder: Path) -> Listing | None:
        return list_classes(list(unwrapped(folder))[-1])


def list_classes(root: Path) -> Listing:
    folders, files = children(root)
    if loose := images_among(files):
        raise ValueError(
            f"These files lie outside any class folder, so they have no label. Put each image in a folder "
            f"named after its class, or give a CSV manifest.{some_of(loose)}"
        )
    above = frozenset([root.resolve()])
    return Listing({UNSPLIT: [Entry(file, each.name) for each in folders for file in walk(each, above)]})
