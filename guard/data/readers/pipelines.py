"""A ``WebDataset`` object, as its shards and the stages that follow them."""

import copy
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

from torch.utils.data import DataLoader, Dataset

from guard.data.extras import is_from
from guard.data.readers.shards import LABEL_FIELDS, Samples

PICKLES = {"pkl", "pickle", "pyd", "pth"}
# Stages, by the names of their functions or classes.
OPENERS = {"StreamingOpen", "FileCache", "url_opener", "tar_file_expander"}
GROUPERS = {"group_by_keys", "tarfile_samples"}
ORDERING = {"_shuffle", "detshuffle", "single_node_only", "split_by_node", "split_by_worker", "check_empty"}
ONE_TO_ONE = {"_map", "_map_dict", "_map_tuple", "_to_tuple", "_rename", "_rename_keys", "_extract_keys"}


@dataclass(frozen=True)
class Pipeline:
    """A pipeline that starts from a list of shards.

    Attributes:
        shards: Each once, in the list's order.
        stages: What it does to the samples, but for shuffling them and batching them at the end.
    """

    shards: list[str]
    stages: list[Any]

    @classmethod
    def of(cls, data: Any) -> Self | None:
        if (start := _start_of_samples(data)) is None:
            return None
        first, *head = data.pipeline[:start]
        options = [getattr(stage, "kw", {}) for stage in head]
        if (
            _name(first) not in ("SimpleShardList", "ResampledShards")
            or not set(map(_name, head)) <= OPENERS | GROUPERS | ORDERING
            or any(each.get(name) for each in options for name in ("select_files", "rename_files", "keys"))
        ):
            return None
        stages = [stage for stage in data.pipeline[start:] if _name(stage) not in ORDERING]
        batched = bool(stages) and _name(stages[-1]) == "_batched"
        return cls(list(dict.fromkeys(first.urls)), stages[:-1] if batched else stages)

    @property
    def fields(self) -> list[str] | None:
        """The fields that ``to_tuple`` picks, if it is used."""
        picks = [stage.args for stage in self.stages if _name(stage) == "_to_tuple"]
        return " ".join(picks[0]).replace(";", " ").split() if picks else None

    @property
    def only_decodes(self) -> bool:
        """Whether it gives RGB images and their labels as they are stored, so that guard may decode them."""
        plain = all(_name(stage) == "_to_tuple" or _decodes_to_rgb(stage) for stage in self.stages)
        return plain and not set(self.fields or LABEL_FIELDS).isdisjoint(LABEL_FIELDS)

    @property
    def is_one_to_one(self) -> bool:
        return set(map(_name, self.stages)) <= ONE_TO_ONE

    def samples(self) -> Samples:
        return Samples(self.shards, self.fields if self.only_decodes else None)


class Piped(Dataset[Any]):
    """A pipeline as a map-style data set. Each sample passes through its stages when it is asked for.

    Attributes:
        paths: Each sample's stored image.
    """

    def __init__(self, pipeline: Pipeline) -> None:
        found = pipeline.samples()
        self.paths, self._samples, self._stages = found.images, found.samples, pipeline.stages

    def __len__(self) -> int:
        return len(self._samples)

    def __getitem__(self, index: int) -> Any:
        sample = self._samples[index]
        fields = {name: sample.field(name).read_bytes() for name in sample.places if not _is_pickle(name)}
        stream: Iterable[Any] = [{"__key__": sample.key, "__url__": sample.shard, **fields}]
        for stage in self._stages:
            stream = stage(stream)
        for result in stream:
            return result
        raise ValueError(f"The pipeline passes over {self.paths[index]}. Give guard the shards' path.")


def with_stage(data: Any, stage: Callable[[Iterable[Any]], Iterator[Any]]) -> Any:
    """Return a copy of a pipeline, with one more stage where the samples are not yet decoded."""
    start, result = _start_of_samples(data), copy.copy(data)
    result.pipeline = [*data.pipeline[:start], stage, *data.pipeline[start:]]
    return result


def without_pickles(data: Any) -> Any:
    """Return a pipeline whose ``decode`` never sees a pickle. Any other data is returned as it is."""
    if isinstance(data, DataLoader) and _start_of_samples(data.dataset) is not None:
        loader = copy.copy(data)
        vars(loader)["dataset"] = without_pickles(data.dataset)  # A loader refuses a plain assignment.
        return loader
    return data if _start_of_samples(data) is None else with_stage(data, partial(map, _unpickled))


def _unpickled(sample: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in sample.items() if not _is_pickle(name)}


def _is_pickle(field: str) -> bool:
    return not PICKLES.isdisjoint(field.split("."))


def _name(stage: Any) -> str:
    function = stage.f if type(stage).__name__ == "FilterFunction" else stage
    return str(getattr(function, "__name__", type(function).__name__))


def _start_of_samples(data: Any) -> int | None:
    """Return the place of the first stage that is given whole samples."""
    stages = data.pipeline if is_from("webdataset", "DataPipeline", data) else []
    return next((place for place, stage in enumerate(stages, 1) if _name(stage) in GROUPERS), None)


def _decodes_to_rgb(stage: Any) -> bool:
    if _name(stage) != "_map" or not stage.args or _name(decoder := stage.args[0]) != "Decoder":
        return False
    handlers = [each for each in decoder.handlers if _name(each) not in ("gzfilter", "basichandlers")]
    specs = (getattr(each, "imagespec", "") for each in handlers)
    return all(spec in ("pil", "torch") or spec.endswith(("rgb", "rgb8")) for spec in specs)
