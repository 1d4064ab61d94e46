"""Filter a data set by a report, once it is known to be the data that was searched."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset, Subset

from guard.attacks.poisoned import read_labels
from guard.data import as_dataset, as_feed, read
from guard.data.classes import order_classes, relabelling
from guard.data.extras import is_from
from guard.data.packed import ImageFile
from guard.data.readers import hugging_face
from guard.data.readers.arrow import cell_bytes
from guard.data.readers.objects import split_for
from guard.data.readers.pipelines import Piped, Pipeline, with_stage
from guard.data.readers.records import Records
from guard.seeding import seeded
from guard.training.ranks import Ranks
from guard.trap.identity import checksum_of_bytes, checksums_of

if TYPE_CHECKING:
    from guard.trap.report import Report


def filtered(report: "Report", data: Any) -> Any:
    """Return ``data`` without the samples that the report leaves out. See ``Report.filter``."""
    if report.unindexed:
        raise ValueError(f"The report cannot filter data, because {report.unindexed}")
    if hugging_face.is_splits(data):
        name = split_for(data, "train")
        return type(data)({**data, name: filtered(report, data[name])})
    if pipeline := Pipeline.of(data):
        return _filter_pipeline(report, data, pipeline)
    is_stream = isinstance(data, IterableDataset)
    if hugging_face.holds_images(data) and not (is_stream and hugging_face.is_transformed(data)):
        return _filter_rows(report, data)
    if isinstance(data, DataLoader):
        raise TypeError("A report filters a Dataset, not a DataLoader. Filter its dataset, and load that.")
    if is_stream:
        raise TypeError(
            "The samples of this iterable data set have no rows or keys to filter by. Give a map-style "
            "Dataset, a WebDataset of a list of shards, or a Hugging Face stream before any map or filter."
        )
    return _filter_indexed(report, data)


def _filter_indexed(report: "Report", data: Any) -> Any:
    is_path = isinstance(data, str | os.PathLike)
    dataset = read(data, class_names=report.class_names) if is_path else as_dataset(data)
    with seeded("identity"):
        labels, feed = read_labels(dataset), as_feed(dataset)
        if (outputs := relabelling(dataset, report.class_names)) is not None:
            labels = outputs[labels]
        keep = np.flatnonzero(_kept(report, labels, checksums_of(feed, Ranks()))).tolist()
    if is_from("datasets", "Dataset", data):
        return data.select(keep)
    if isinstance(data, tuple | list) and dataset is not data:
        return tuple(part[keep] if hasattr(part, "ndim") else [part[i] for i in keep] for part in data)
    return Subset(dataset, keep)


def _filter_rows(report: "Report", data: Any) -> Any:
    rows = hugging_face.Rows(data)
    sums = _sums(rows.images)
    kept = _kept(report, _labels(rows, report), sums)
    if is_from("datasets", "Dataset", data):
        return data.select(np.flatnonzero(kept))
    # A stream's rows have other numbers in each worker and each epoch, so it is filtered by its bytes.
    column, choice = rows.image, _Choice.of(sums.tolist(), kept, _cell_sum)
    stream = hugging_face.undecoded(data, column).filter(choice, input_columns=column)
    if not (feature := data.features[column]).decode:
        return stream
    return stream.map(partial(_decoded, column, feature), input_columns=column, features=data.features)


def _filter_pipeline(report: "Report", data: Any, pipeline: Pipeline) -> Any:
    found = pipeline.samples()
    sums = _sums(found.images)
    try:
        kept = _kept(report, _labels(found, report), sums)
    except ValueError:
        if pipeline.only_decodes or not pipeline.is_one_to_one:
            raise
        kept = _kept(report, read_labels(Piped(pipeline)), sums)  # Its own stages may make the labels.
    names = [(sample.shard, sample.key) for sample in found.samples]
    return with_stage(data, _Choice.of(names, kept, _sample_name).among)


def _labels(records: Records, report: "Report") -> Tensor:
    try:
        return records.outputs(report.class_names or records.classes or order_classes(records.labels))
    except ValueError as error:
        raise ValueError(f"The report is not of this data. {error}") from error


def _kept(report: "Report", labels: Tensor, sums: Tensor | None) -> np.ndarray:
    """Return one bool for each sample of data that holds the report's samples, in any order."""
    theirs, known = report.identity.checksums if report.identity else None, torch.from_numpy(report.labels)
    places = torch.arange(len(known))
    if sums is not None and theirs is not None and len(sums) == len(known) and (sums != theirs).any():
        own_order = np.lexsort([labels, sums])
        their_order = np.lexsort([known, theirs])
        if torch.equal(sums[own_order], theirs[their_order]):
            places[own_order] = torch.from_numpy(their_order)
            back = places.argsort()
            sums, labels = sums[back], labels[back]
    if len(labels) == len(known):  # What the sampler never drew is left out, whatever it is.
        labels = labels.masked_fill(known < 0, -1)
    identity = report.identity and replace(report.identity, checksums=sums)
    if why := report.mismatch(labels, identity):  # type: ignore[arg-type]
        raise ValueError(f"The report is not of this data: {why}. Audit this very data.")
    return report.kept[places.numpy()]


@dataclass(frozen=True)
class _Choice:
    """Passes the samples of a stream that are to be kept. A class, so that a loader's workers get it."""

    fates: dict[Any, bool]
    name: Callable[[Any], Any]

    @classmethod
    def of(cls, names: Sequence[Any], kept: np.ndarray, name: Callable[[Any], Any]) -> "_Choice":
        """Of samples that share a name, all go if one does."""
        dropped = {each for each, keep in zip(names, kept, strict=True) if not keep}
        return cls({each: each not in dropped for each in names}, name)

    def __call__(self, sample: Any) -> bool:
        if (fate := self.fates.get(self.name(sample))) is None:
            raise ValueError("The data has changed since it was filtered: a sample was never searched.")
        return fate

    def among(self, samples: Iterable[Any]) -> Iterator[Any]:
        return filter(self, samples)


def _sums(images: Sequence[ImageFile]) -> Tensor:
    return torch.tensor([checksum_of_bytes(image.read_bytes()) for image in images], dtype=torch.long)


def _decoded(column: str, feature: Any, cell: Any) -> dict[str, Any]:
    return {column: feature.decode_example(cell)}


def _cell_sum(cell: Any) -> int:
    return checksum_of_bytes(cell_bytes(cell))


def _sample_name(sample: dict[str, Any]) -> tuple[str, str]:
    return sample["__url__"], sample["__key__"]
