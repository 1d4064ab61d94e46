"""One reader for each format or layout of data on disk. A new one subclasses ``Reader`` and is registered."""

from guard.data.readers import folders, gtsrb, manifest, npz, parts, tiny_imagenet, vision  # noqa: F401
from guard.data.readers.base import UNSPLIT, Reader, open_reader, register, registered

__all__ = ["UNSPLIT", "Reader", "open_reader", "register", "registered"]
