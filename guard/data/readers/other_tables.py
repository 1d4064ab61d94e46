"""A folder whose labels are in a table of any name, such as ``labels.csv``."""

from collections import Counter
from contextlib import suppress

from guard.data.readers.base import register
from guard.data.readers.folders import ClassFolders
from guard.data.readers.listed import FileReader, Listing
from guard.data.readers.manifest import Manifest, tables_in, with_held_out
from guard.data.readers.names import are_containers, part_of
from guard.data.readers.parts import PartFolders
from guard.data.readers.tree import Folder
from guard.text import some_of


@register("other tables", 40)
class OtherTables(FileReader):
    """Such a table may be anything, so it gives the labels only where the folders give none, or the same."""

    reads_labels = True

    @classmethod
    def find(cls, folder: Folder) -> Listing | None:
        tables = []
        for path in tables_in(folder):
            with suppress(ValueError, OSError):
                manifest = Manifest(path, folder)
                if manifest.locator.finds_most(manifest.columns.names):
                    tables.append(manifest)
        if not tables:
            return None
        if own := _by_folders(folder):
            for manifest in tables:
                if manifest.columns.guessed is None:
                    own = _reconciled(own, manifest)
            return own
        for wanted in ("train", None, "val", "test"):
            main = [manifest for manifest in tables if part_of(manifest.path.stem) == wanted]
            main = [manifest for manifest in main if manifest.columns.guessed is None] or main
            if len(main) > 1:
                names = some_of([manifest.path.name for manifest in main])
                raise ValueError(
                    f"Several tables in {folder.path} may give the labels. Give the path of one:{names}"
                )
            if main:
                return with_held_out(main[0], folder)
        return None


def _by_folders(folder: Folder) -> Listing | None:
    """List the images by their folders, if those plainly are classes."""
    with suppress(ValueError):
        if (listing := PartFolders.find(folder) or ClassFolders.find(folder)) and not listing.doubt:
            labels = {entry.label for entry in listing.entries()}
            return listing if len(labels) > 1 and not are_containers(labels) else None
    return None


def _reconciled(own: Listing, manifest: Manifest) -> Listing:
    """Return the listing to go by, when a table labels images that are also in class folders."""
    try:
        table = manifest.listing()
    except ValueError:
        return own
    folders = {entry.path: entry.label for entry in own.entries()}
    listed = {entry.path: entry.label for entry in table.entries() if entry.path in folders}
    pairs = Counter((folders[path], label) for path, label in listed.items())
    if len(pairs) == len({pair[0] for pair in pairs}) == len({pair[1] for pair in pairs}):
        return table if len(table.parts) > len(own.parts) and len(listed) == len(folders) else own
    if 2 * len(listed) >= len(folders):
        own.doubt = (
            f"{manifest.path} and the folders beside it give the images different labels. "
            "To go by the table, give its path."
        )
    else:
        own.notes.append(
            f"{manifest.path} is not read. It gives some images other labels than their folders do."
        )
    return own
