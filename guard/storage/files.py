"""Save and load one file of any kind."""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from guard.storage import kinds
from guard.storage.atomic import StrPath, write_atomically
from guard.storage.migrations import FORMAT_VERSION, Parts, migrate


def save(path: StrPath, kind: str, fields: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> None:
    """Write JSON ``fields`` and named ``tensors`` as one file of the given kind."""
    header = json.dumps({"kind": kind, "version": FORMAT_VERSION, "fields": fields})
    write_atomically(path, pack(tensors, {"guard": header}))


def pack(tensors: Mapping[str, Tensor], metadata: dict[str, str] | None = None) -> bytes:
    # safetensors refuses tied and channels-last tensors, so each is copied into its own block.
    copies = {k: v.detach().cpu().clone(memory_format=torch.contiguous_format) for k, v in tensors.items()}
    return safetensors.torch.save(copies, metadata)


def kind_of(path: StrPath) -> str:
    """Return what a file holds, such as "model" or "report", without reading its tensors."""
    with _opened(path) as (_, header):
        return str(header["kind"])


def load(path: StrPath, kind: str) -> Parts:
    """Read what ``save`` wrote, in today's format, refusing any other file, kind or newer version."""
    with _opened(path) as (file, header):
        found, version, fields = header["kind"], int(header["version"]), header["fields"]
        # Copies, because a tensor that maps the file would change with it.
        tensors = {name: file.get_tensor(name).clone() for name in list(file.keys())}
    if version > FORMAT_VERSION:
        raise ValueError(
            f"{path} has format version {version}, but this release reads up to {FORMAT_VERSION}. "
            "Upgrade backdoor-guard."
        )
    if found != kind:
        raise ValueError(f"{path} holds a saved {found}, but a saved {kind} was expected.")
    try:
        fields, tensors = migrate(kind, version, fields, tensors)
        kinds.check(kind, fields)
    except ValueError as error:
        raise ValueError(f"{path} cannot be opened: {error}.") from error
    except (KeyError, TypeError, AttributeError) as error:
        raise ValueError(f"{path} cannot be opened: its fields are damaged.") from error
    return fields, tensors


@contextmanager
def _opened(path: StrPath) -> Iterator[tuple[Any, dict[str, Any]]]:
    if Path(path).is_dir():
        raise IsADirectoryError(f"{path} is a folder. Expected a file saved by guard.")
    try:
        with safetensors.safe_open(os.fspath(path), framework="pt") as file:
            yield file, json.loads((file.metadata() or {})["guard"])
    except (safetensors.SafetensorError, KeyError, TypeError, ValueError) as error:
        raise ValueError(f"{path} is not a file saved by guard, or is cut short or damaged.") from error
