"""Hugging Face's ``datasets``: its objects, and the folders that ``save_to_disk`` writes."""

import json
import shutil
from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import count
from pathlib import Path
from typing import Any, Self

from guard.data.convert import LABEL_KEYS
from guard.data.extras import extra, is_from
from guard.data.files import are_grey
from guard.data.packed import ImageFile, Packed
from guard.data.readers.arrow import (
    NO_LABELS,
    cell_bytes,
    image_column,
    label_column,
    label_texts,
    spooled,
    write_kept,
)
from guard.data.readers.base import UNSPLIT, Source, register
from guard.data.readers.names import PARTS
from guard.data.readers.records import ObjectReader, RecordReader, Records, copy_documents, divide
from guard.seeding import digest
from guard.text import some_of

STATE, INFO, SPLITS = "state.json", "dataset_info.json", "dataset_dict.json"


class _Column:
    """The images of a ``Dataset``, as a store. They stay in its own files, which are mapped into memory."""

    def __init__(self, dataset: Any, name: str) -> None:
        self.cells = dataset.with_format("arrow", columns=[name])

    def read(self, place: int) -> bytes:
        return cell_bytes(self.cells[place][0][0].as_py())

    def images(self, name: str = "") -> list[ImageFile]:
        return [Packed(f"{name}#{i}" if name else f"row {i}", self, i) for i in range(len(self.cells))]


class Rows(Records):
    """The stored images and labels of a ``Dataset`` or an ``IterableDataset``, with no transform.

    Attributes:
        image: The name of the images' column.
        mode: The Pillow mode that the column converts its images to, if any.
    """

    def __init__(self, dataset: Any, name: str = "") -> None:
        self._dataset, self._name, source = dataset, name, name or "The data set"
        features = _features(dataset)
        classes = {key: list(each.names) for key, each in features.items() if _is(each, "ClassLabel")}
        self.image = image_column(_image_columns(dataset), source)
        self.mode = features[self.image].mode
        label = label_column(features, classes, source)
        self.classes, values = classes.get(label or ""), list[Any]()
        if _is(dataset, "Dataset"):
            table = dataset.with_format("arrow", columns=[label]) if label else None
            values = [None] * len(dataset) if table is None else table[:][0].to_pylist()
        else:  # A stream gives its images and its labels in one pass.
            self.images = spooled(self._stream(label, values))
        self.labels = label_texts(values, self.classes is not None, source)

    def unpack(self) -> list[ImageFile]:
        return _Column(self._dataset, self.image).images(self._name)

    def _stream(self, label: str | None, values: list[Any]) -> Iterator[tuple[str, Any]]:
        for row, sample in enumerate(undecoded(self._dataset, self.image).with_format(None)):
            values.append(sample.get(label))
            yield f"row {row}", sample[self.image]


class Objects(ObjectReader):
    """A ``Dataset``, an ``IterableDataset``, or a dict of either."""

    def __init__(self, data: Any) -> None:
        splits, notes = split_names(data)
        self._rows = {part: Rows(data[name]) for part, name in splits.items()} or {UNSPLIT: Rows(data)}
        super().__init__(self._rows, notes)

    def shape(self, largest: int) -> tuple[int, int, int]:
        """As for any ``Dataset``, grey images keep their one channel."""
        (channels, height, width), rows = super().shape(largest), self._rows[self.parts[0]]
        grey = are_grey(rows.images) if rows.mode is None else rows.mode == "L"
        return 1 if grey and channels == 3 else channels, height, width


@register("saved datasets", 11)
class Saved(RecordReader):
    """What ``save_to_disk`` wrote, of a ``Dataset`` or a ``DatasetDict``. Nothing in it is run."""

    def __init__(self, path: Path) -> None:
        library = extra("datasets", "datasets", "a folder that Hugging Face's datasets saved")
        data = library.load_from_disk(str(path.absolute())).with_format(None)
        self.path, (self.splits, notes) = path, split_names(data)
        rows = {part: Rows(data[name], str(path / name)) for part, name in self.splits.items()}
        super().__init__(rows or {UNSPLIT: Rows(data, str(path / "data"))}, notes)

    @classmethod
    def open(cls, source: Source) -> Self | None:
        names = set(source.folder.files if source.folder else ())
        saved = SPLITS in names or {STATE, INFO} <= names
        return cls(source.path).require_labels(source.text, NO_LABELS) if saved else None

    def copy(self, folder: Path, without: Mapping[str, Collection[int]]) -> Path:
        """``save_to_disk`` would embed every file or URL that any cell names, so this filters the files."""
        parts = {self.splits.get(part, ""): part for part in self.parts}
        splits = json.loads((self.path / SPLITS).read_bytes())["splits"] if self.splits else [""]
        for split in splits:
            part = parts.get(split, "")
            _copy_split(_inside(self.path, split), _inside(folder, split), set(without.get(part, ())))
        if self.splits:
            shutil.copyfile(self.path / SPLITS, folder / SPLITS)
        copy_documents(self.path, folder)
        return folder


def _copy_split(source: Path, folder: Path, dropped: set[int]) -> None:
    ipc, state = extra("pyarrow.ipc", "datasets", "Arrow files"), json.loads((source / STATE).read_bytes())
    kept = (row not in dropped for row in count())
    folder.mkdir(exist_ok=True)
    for name in (file["filename"] for file in state["_data_files"]):
        with _inside(source, name).open("rb") as file, ipc.open_stream(file) as batches:
            write_kept(batches, ipc.new_stream(str(_inside(folder, name)), batches.schema), kept)
    # Results that were cached for the original must not pass for those of the copy.
    state["_fingerprint"] = digest(state["_fingerprint"], sorted(dropped))
    (folder / STATE).write_text(json.dumps(state, indent=2), encoding="utf-8")
    shutil.copyfile(source / INFO, folder / INFO)


def _inside(folder: Path, name: str) -> Path:
    if name != Path(name).name or name == "..":
        raise ValueError(f"The saved data set names {name!r}, which lies outside its folder.")
    return folder / name


def split_names(data: Any) -> tuple[dict[str, str], list[str]]:
    """Return the split for each part of a dict of splits, and a note on those that are no part."""
    if not is_splits(data):
        return {}, []
    parts, notes = divide({name: [str(name)] for name in data})
    splits = {}
    for part, names in parts.items():
        if len(plain := [name for name in names if name in PARTS] or names) > 1:
            raise ValueError(f"Several splits may be one part. Give one of them:{some_of(plain)}")
        splits[part] = plain[0]
        notes += [f"The split {name} is not read, but {plain[0]} is." for name in names if name != plain[0]]
    return splits, notes


def is_splits(data: Any) -> bool:
    return _is(data, "DatasetDict") or _is(data, "IterableDatasetDict")


def holds_images(data: Any) -> bool:
    """Whether this is one of the library's data sets, or a dict of them, with images and no soft labels."""
    if is_splits(data):
        return bool(data) and all(map(holds_images, data.values()))
    if not (_is(data, "Dataset") or _is(data, "IterableDataset")):
        return False
    labels = (feature for name, feature in _features(data).items() if name in LABEL_KEYS)
    return bool(_image_columns(data)) and all(
        _is(each, "ClassLabel") or _is(each, "Value") for each in labels
    )


def is_transformed(data: Any) -> bool:
    """Whether a function of the user's makes the samples, as after ``with_transform``."""
    if is_splits(data):
        return any(map(is_transformed, data.values()))
    if _is(data, "IterableDataset"):  # After ``map`` or ``filter``, its images can only be had decoded.
        column = _image_columns(data)[0]
        first: dict[str, Any] = next(iter(undecoded(data, column).with_format(None)), {})
        return not isinstance(first.get(column), dict | None)
    return bool(data.format["type"] == "custom")


def stored_images(data: Any) -> Sequence[ImageFile]:
    """Return the images under any transform, if this is a ``Dataset`` with one column of them."""
    if not _is(data, "Dataset") or len(columns := _image_columns(data)) != 1:
        return []
    return _Column(data, columns[0]).images()


def undecoded(stream: Any, column: str) -> Any:
    return stream.cast_column(column, type(stream.features[column])(decode=False))


def _is(value: Any, kind: str) -> bool:
    return is_from("datasets", kind, value)


def _features(dataset: Any) -> dict[str, Any]:
    """Those of the columns that a sample shows. A stream may not know them."""
    features = dict(dataset.features or {})
    if not _is(dataset, "Dataset") or dataset.format["output_all_columns"] or is_transformed(dataset):
        return features
    return {name: features[name] for name in dataset.format["columns"]}


def _image_columns(dataset: Any) -> list[str]:
    return [name for name, feature in _features(dataset).items() if _is(feature, "Image")]
