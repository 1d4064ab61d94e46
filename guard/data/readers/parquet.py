"""Parquet files with a column of images, as the Hugging Face Hub serves data sets."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from guard.data.extras import extra
from guard.data.packed import ImageFile
from guard.data.readers.arrow import (
    NO_LABELS,
    ROWS,
    image_column,
    label_column,
    label_texts,
    spooled,
    write_kept,
)
from guard.data.readers.base import register
from guard.data.readers.records import Records, ShardReader

BINARY = ("binary", "large_binary", "binary_view")


class _Rows(Records):
    def __init__(self, shards: list[Path]) -> None:
        self._columns, values = dict[Path, str](), list[Any]()
        for shard in shards:
            with _opened(shard) as file:
                schema = file.schema_arrow
                classes = _class_labels(schema)
                self._columns[shard] = image_column([f.name for f in schema if _is_image(f.type)], shard)
                label = label_column(schema.names, classes, shard)
                values += file.read([label])[0].to_pylist() if label else [None] * file.metadata.num_rows
            if shard != shards[0] and classes.get(label or "") != self.classes:
                raise ValueError(f"{shards[0]} and {shard} name different classes. Give one's folder.")
            self.classes = classes.get(label or "")
        self.labels = label_texts(values, self.classes is not None, shards[0])

    def unpack(self) -> list[ImageFile]:
        return spooled(self._cells())

    def _cells(self) -> Iterator[tuple[str, Any]]:
        for shard, column in self._columns.items():
            with _opened(shard) as file:
                batches, name = file.iter_batches(ROWS, columns=[column], use_threads=False), str(shard)
                cells = (cell for batch in batches for cell in batch[0].to_pylist())
                yield from ((f"{name}#{row}", cell) for row, cell in enumerate(cells))


@register("parquet", 12)
class Parquet(ShardReader):
    """An image is a cell of bytes, or of ``bytes`` and ``path``. A ``ClassLabel`` names the classes."""

    suffixes, advice = (".parquet",), NO_LABELS

    def scan(self, shards: list[Path]) -> Records:
        return _Rows(shards)

    def rewrite(self, shard: Path, target: Path, kept: Iterator[bool]) -> None:
        with _opened(shard) as file:
            write_kept(file.iter_batches(ROWS), _library().ParquetWriter(target, file.schema_arrow), kept)


def _library() -> Any:
    return extra("pyarrow.parquet", "datasets", "parquet")


@contextmanager
def _opened(shard: Path) -> Iterator[Any]:
    try:
        # With a buffer, even a file of one huge row group is read a little at a time.
        with _library().ParquetFile(shard, buffer_size=2**20, pre_buffer=False) as file:
            yield file
    except extra("pyarrow", "datasets", "parquet").ArrowInvalid as error:
        raise ValueError(f"{shard} is no parquet file, or is cut short: {error}") from error


def _is_image(kind: Any) -> bool:
    has_bytes = any(kind.field(index).name == "bytes" for index in range(kind.num_fields))
    return has_bytes or str(kind) in BINARY


def _class_labels(schema: Any) -> dict[str, list[str]]:
    """Return the names that ``datasets`` recorded for each ``ClassLabel`` column."""
    features = json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {}).get("features")
    return {
        name: list(map(str, feature["names"]))
        for name, feature in (features or {}).items()
        if isinstance(feature, dict) and feature.get("_type") == "ClassLabel" and name in schema.names
    }
