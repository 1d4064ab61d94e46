"""The German traffic signs, as their authors publish them."""

from guard.data.readers.base import register
from guard.data.readers.folders import list_classes
from guard.data.readers.listed import FileReader, Listing
from guard.data.readers.manifest import Manifest
from guard.data.readers.tree import Folder


@register("gtsrb", 20)
class Gtsrb(FileReader):
    """Class folders for training. The test labels come in a file of their own."""

    @classmethod
    def find(cls, folder: Folder) -> Listing | None:
        base = (folder.child("GTSRB") or folder).path
        if not (training := base / "Final_Training" / "Images").is_dir():
            return None
        listing, images = (
            Listing().add(list_classes(Folder(training)), "train"),
            base / "Final_Test" / "Images",
        )
        for place in (images, base, base.parent):
            if (labels := place / "GT-final_test.csv").is_file() and images.is_dir():
                return listing.add(Manifest(labels, Folder(images)).listing(), "test")
        return listing
