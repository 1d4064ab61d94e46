"""One folder for each part."""

from guard.data.readers.base import register, registered
from guard.data.readers.folders import list_classes
from guard.data.readers.listed import FileReader, Listing, NoLabelsError
from guard.data.readers.names import PARTS, are_containers, is_generic, part_of
from guard.data.readers.tree import Folder


@register("part folders", 50)
class PartFolders(FileReader):
    """Folders named for the parts. Each holds class folders, or images with a file of labels."""

    @classmethod
    def find(cls, folder: Folder) -> Listing | None:
        if only := folder.only_child:
            if only.name.lower() not in PARTS:
                return None
            return cls.find(only) or Listing().add(_list_part(only) or Listing(), part_of(only.name))
        named = [each for each in folder.folders if part_of(each.name)]
        if 2 * len(named) < len(folder.folders):  # Among many folders, freight_train is a class.
            named = [each for each in named if is_generic(each.name)]
        labelled = {each: found for each in named if (found := _list_part(each))}
        if not labelled:
            return None
        if len(named) == 1:
            if named[0].images:
                return None
            raise ValueError(
                f"{named[0].path} may be a part of the data, or one class among the folders beside it. "
                "If it is a part, give its own path."
            )
        chosen, listing = _one_for_each_part(list(labelled)), Listing()
        for part, each in chosen.items():
            listing.add(labelled[each], part)
        for each in folder.folders:
            if each not in chosen.values() and (each.images or each.folders):
                cause = (
                    "its images have no labels" if each in named and each not in labelled else "it is no part"
                )
                listing.notes.append(f"{each.path} is not read, because {cause}.")
        return listing


def _list_part(folder: Folder) -> Listing | None:
    """Return None if its images have no labels."""
    for kind in registered():
        if issubclass(kind, FileReader) and kind.reads_labels:
            try:
                if listing := kind.find(folder):
                    return listing
            except NoLabelsError:
                if part_of(folder.name) == "train":
                    raise
    names = [each.name for each in folder.folders]
    if len(names) == 1 and not folder.images:  # A wrapper, as in seg_train/seg_train, or the only class.
        only = folder.folders[0]
        repeats = part_of(only.name) is not None and part_of(only.name) == part_of(folder.name)
        if repeats or are_containers(names) or (len(only.folders) > 1 and not only.images):
            return _list_part(only)
    return (list_classes(folder) or None) if names and not are_containers(names) else None


def _one_for_each_part(folders: list[Folder]) -> dict[str, Folder]:
    """The plainest name wins, so ``train`` does over ``train_old``."""

    def plainness(folder: Folder) -> tuple[bool, bool]:
        return folder.name.lower() in PARTS, is_generic(folder.name)

    chosen: dict[str, Folder] = {}
    for folder in sorted(
        folders, key=lambda each: (each.name.lower().startswith("eval"), [-x for x in plainness(each)])
    ):
        part = part_of(folder.name) or ""
        if folder.name.lower().startswith("eval") and "val" in chosen:
            part = "test"
        if (other := chosen.setdefault(part, folder)) is not folder and plainness(other) == plainness(folder):
            raise ValueError(
                f"{folder.path.parent} has two folders for one part: {other.name}, {folder.name}."
            )
    return dict(sorted(chosen.items(), key=lambda item: ("train", "val", "test").index(item[0])))
