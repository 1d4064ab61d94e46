"""One reader for each format or layout of data on disk. A new one subclasses ``Reader`` and is registered."""

from guard.data.readers import (  # noqa: F401
    fiftyone,
    folders,
    gtsrb,
    hugging_face,
    manifest,
    npz,
    other_tables,
    parquet,
    parts,
    shards,
    tiny_imagenet,
    vision,
)
from guard.data.readers.base import UNSPLIT, Reader, open_reader, register, registered

__all__ = ["UNSPLIT", "Reader", "open_reader", "register", "registered"]
