"""FiftyOne's export of a classification data set."""

import json
from collections.abc import Collection
from pathlib import Path
from typing import Any

from guard.data.readers.base import UNSPLIT, register
from guard.data.readers.columns import without_missing
from guard.data.readers.lines import read_text
from guard.data.readers.listed import Entry, FileReader, Listing, NoLabelsError
from guard.data.readers.locate import Locator
from guard.data.readers.tables import as_cell
from guard.data.readers.tree import Folder
from guard.text import some_of


@register("fiftyone", 25)
class FiftyOne(FileReader):
    """Images in ``data``, beside a ``labels.json`` that maps each one's name to a class or its index."""

    reads_labels = True

    @classmethod
    def find(cls, folder: Folder) -> Listing | None:
        path = folder.path / "labels.json"
        if not path.is_file() or not (images := folder.child("data")):
            return None
        try:
            content = json.loads(read_text(path)[0])
        except (json.JSONDecodeError, RecursionError) as error:
            raise ValueError(f"{path} is not valid JSON: {error}.") from error
        if not isinstance(content, dict) or not isinstance(content.get("labels"), dict):
            return None
        classes = [as_cell(name) for name in content.get("classes") or ()]
        names = list(content["labels"])
        labels = without_missing([_label(value, classes) for value in content["labels"].values()])
        if unlabelled := [name for name, label in zip(names, labels, strict=True) if not label]:
            kind = NoLabelsError if len(unlabelled) == len(names) else ValueError
            raise kind(f"In {path}, these images have no label, or several:{some_of(unlabelled)}")
        files = Locator(images).locate(names, labels, "train")

        def without(dropped: Collection[Path]) -> bytes:
            kept = {
                name: content["labels"][name]
                for name, file in zip(names, files, strict=True)
                if file not in dropped
            }
            return (
                path.read_bytes()
                if len(kept) == len(names)
                else json.dumps(content | {"labels": kept}).encode()
            )

        return Listing({UNSPLIT: list(map(Entry, files, labels))}, {path: without}, classes=classes or None)


def _label(value: Any, classes: list[str]) -> str:
    value = value[0] if isinstance(value, list) and len(value) == 1 else value
    value = value.get("label") if isinstance(value, dict) else value
    if isinstance(value, int) and classes:
        return classes[value] if 0 <= value < len(classes) else ""
    return as_cell(value)
