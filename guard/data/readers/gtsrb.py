"""The German traffic signs, as their authors publish them."""

from pathlib import Path

from guard.data.readers.base import register
from guard.data.readers.folders import list_classes
from guard.data.readers.listed import FileReader, Listing
from guard.data.readers.manifest import list_manifest


@register("gtsrb", 20)
class Gtsrb(FileReader):
    """Class folders for training. The test labels come in a file of their own."""

    @classmethod
    def find(cls, folder: Path) -> Listing | None:
        base = folder / "GTSRB" if (folder / "GTSRB").is_dir() else folder
        if not (training := base / "Final_Training" / "Images").is_dir():
            return None
        listing, images = Listing().add(list_classes(training), "train"), base / "Final_Test" / "Images"
        for place in (images, base, base.parent):
            if (labels := place / "GT-final_test.csv").exists():
                return listing.add(list_manifest(labels, images), "test")
        return listing
