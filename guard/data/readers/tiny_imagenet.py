"""Tiny-ImageNet, as it unpacks."""

from guard.data.readers.base import register
from guard.data.readers.folders import list_classes
from guard.data.readers.lines import Lines
from guard.data.readers.listed import Entry, FileReader, Listing
from guard.data.readers.tree import Folder


@register("tiny-imagenet", 21)
class TinyImagenet(FileReader):
    """Its validation labels come in a file with no header. Its test part has none."""

    @classmethod
    def find(cls, folder: Folder) -> Listing | None:
        labels, images = folder.path / "val" / "val_annotations.txt", folder.path / "val" / "images"
        if not labels.is_file() or not images.is_dir():
            return None
        lines, validation = Lines(labels), []
        for number, cells in enumerate(map(str.split, lines.text)):
            if len(cells) == 1:
                raise ValueError(f"Each line of {labels} must start with a file's name and its class.")
            if cells:
                validation.append(Entry(images / cells[0], cells[1]))
                lines.images[number] = validation[-1].path
        listing = Listing().add(list_classes(Folder(folder.path / "train")), "train")
        return listing.add(Listing({"val": validation}, {labels: lines.without}))
