"""One folder for each part."""

from pathlib import Path

from guard.data.readers.base import register
from guard.data.readers.folders import list_classes
from guard.data.readers.listed import FileReader, Listing
from guard.data.readers.manifest import PARTS
from guard.data.readers.tree import children, images_among


@register("part folders", 50)
class PartFolders(FileReader):
    @classmethod
    def find(cls, folder: Path) -> Listing | None:
        folders, listing = children(folder)[0], Listing()
        parts = [each for each in folders if each.name.lower() in PARTS]
        labelled = [each for each in parts if children(each)[0]]
        if labelled and (len(parts) > 1 or len(folders) == 1):
            for each in labelled:
                listing.add(list_classes(each), PARTS[each.name.lower()])
            if len(listing.parts) < len(labelled):
                raise ValueError(
                    f"{folder} has two folders for one part: {', '.join(f.name for f in labelled)}."
                )
            return listing
        if labelled and not images_among(children(labelled[0])[1]):
            raise ValueError(
                f"{labelled[0]} may be a part of the data, or one class among the folders beside it. "
                "If it is a part, give its own path."
            )
        return None
