"""The images and labels in Arrow columns, as parquet files and Hugging Face's ``datasets`` hold them."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

from guard.data.convert import IMAGE_KEYS, LABEL_KEYS
from guard.data.decode import read_bytes
from guard.data.packed import ImageFile, Packed, Spool
from guard.data.readers.columns import LIKELY_LABEL_HEADERS, without_missing
from guard.data.readers.tables import LABEL_HEADERS, key
from guard.text import some_of

ROWS = 100  # In memory at a time. ``datasets`` writes images in groups of as many.
IMAGE_NAMES = (*IMAGE_KEYS, "jpg", "jpeg", "png", "webp")
LABEL_NAMES = (*LABEL_HEADERS, *LABEL_KEYS, "cls", "finelabel", *LIKELY_LABEL_HEADERS)
NO_LABELS = "Call the column of labels label."


def image_column(candidates: Sequence[str], source: object) -> str:
    """Choose among the columns that hold images."""
    named = [name for name in candidates if name.lower() in IMAGE_NAMES]
    if len(chosen := named or candidates) != 1:
        cause = f"several columns of images. Call one image:{some_of(chosen)}" if chosen else ""
        raise ValueError(f"{source} has {cause or 'no column of images, each as the bytes of a file.'}")
    return chosen[0]


def label_column(columns: Iterable[str], classes: Mapping[str, list[str]], source: object) -> str | None:
    """Choose the labels' column. ``classes`` has the names of each ``ClassLabel`` column."""
    by_key = {key(name): name for name in columns}
    named = [by_key[name] for name in LABEL_NAMES if name in by_key]
    if not named and len(classes) > 1:
        raise ValueError(f"{source} has several columns of labels. Call one label:{some_of(list(classes))}")
    return next(iter([*named, *classes]), None)


def label_texts(values: Sequence[Any], indices: bool, source: object) -> list[str]:
    """Return labels as ``Records`` holds them. ``indices`` says that they index declared classes."""
    if odd := next((value for value in values if not isinstance(value, int | float | str | None)), None):
        raise ValueError(f"Each sample of {source} must have one label, but one has {str(odd)[:80]}.")
    if indices:
        return ["" if value is None or value < 0 else str(value) for value in values]
    texts = ("" if each is None else str(int(each) if isinstance(each, bool) else each) for each in values)
    return without_missing(list(texts))


def cell_bytes(cell: Any) -> bytes:
    """Return the file in a cell, or else the local file that it names. A URL is never fetched."""
    if content := cell.get("bytes") if isinstance(cell, dict) else cell:
        return bytes(content)
    if not (cell and cell.get("path")):
        raise ValueError("it holds no image")
    return read_bytes(Path(cell["path"]))


class _Cells(Spool):
    """A cell that holds no bytes is its own place."""

    def read(self, place: Any) -> bytes:
        return super().read(place) if isinstance(place, tuple) else cell_bytes(place)


def spooled(cells: Iterable[tuple[str, Any]]) -> list[ImageFile]:
    """Return the images in these named cells, which pass through memory one at a time."""
    store, images = _Cells(), list[ImageFile]()
    with store.filling() as filler:
        for name, cell in cells:
            content = cell.get("bytes") if isinstance(cell, dict) else cell
            images.append(Packed(name, store, filler.add(content) if content else cell))
    return images


def write_kept(batches: Iterable[Any], writer: Any, kept: Iterator[bool]) -> None:
    with writer:
        for batch in batches:
            if any(mask := list(islice(kept, len(batch)))):
                writer.write_batch(batch.filter(mask))
