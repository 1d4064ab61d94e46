"""Write the same image files as a folder, as parquet and as tar shards, each with its own library."""

import io
from collections.abc import Sequence
from pathlib import Path

import datasets
import webdataset
from PIL import Image
from torch import Tensor

Samples = Sequence[tuple[bytes, int]]

PER_SHARD = 1000


def encoded(image: Tensor, kind: str) -> bytes:
    """Return a uint8 C×H×W image as a file."""
    Image.fromarray(image.permute(1, 2, 0).numpy()).save(file := io.BytesIO(), kind, quality=95)
    return file.getvalue()


def write_folder(root: Path, part: str, samples: Samples, suffix: str) -> None:
    for index, (content, label) in enumerate(samples):
        (folder := root / part / str(label)).mkdir(parents=True, exist_ok=True)
        (folder / f"{index:07}.{suffix}").write_bytes(content)


def write_parquet(root: Path, part: str, samples: Samples, suffix: str) -> None:
    names = [str(label) for label in range(max(label for _, label in samples) + 1)]
    features = datasets.Features(image=datasets.Image(), label=datasets.ClassLabel(names=names))
    root.mkdir(parents=True, exist_ok=True)
    for first in range(0, len(samples), PER_SHARD):
        rows = [
            {"image": {"bytes": content, "path": f"{index:07}.{suffix}"}, "label": label}
            for index, (content, label) in enumerate(samples[first : first + PER_SHARD], first)
        ]
        datasets.Dataset.from_list(rows, features).to_parquet(root / f"{part}-{first:07}.parquet")


def write_shards(root: Path, part: str, samples: Samples, suffix: str) -> None:
    root.mkdir(parents=True, exist_ok=True)
    with webdataset.ShardWriter(str(root / f"{part}-%04d.tar"), PER_SHARD, verbose=0) as shards:
        for index, (content, label) in enumerate(samples):
            shards.write({"__key__": f"{index:07}", suffix: content, "cls": label})


WRITERS = {"folder": write_folder, "parquet": write_parquet, "shards": write_shards}
