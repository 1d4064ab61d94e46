"""Atomic, versioned files with no pickle.

Every file is a safetensors file. Its metadata key ``guard`` holds a JSON object with the ``kind``
of thing saved, the format ``version``, and that kind's own ``fields``.
"""

from guard.storage.atomic import StrPath, require_writable, write_atomically
from guard.storage.files import kind_of, load, pack, save
from guard.storage.migrations import FORMAT_VERSION
from guard.storage.tensors import nest, unnest

__all__ = [
    "FORMAT_VERSION",
    "StrPath",
    "kind_of",
    "load",
    "nest",
    "pack",
    "require_writable",
    "save",
    "unnest",
    "write_atomically",
]
