"""Atomic, versioned files with no pickle.

Every file is a safetensors file. Its metadata key ``guard`` holds a JSON object with the ``kind``
of thing saved, the format ``version``, and that kind's own ``fields``.
"""

import json
import os
import tempfile
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor

FORMAT_VERSION = 4

StrPath = str | os.PathLike[str]


def write_atomically(path: StrPath, content: bytes) -> None:
    """Replace ``path`` with ``content``. If that fails at any point, the earlier file stays whole."""
    path = Path(path).resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with partial.open("xb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def require_writable(folder: StrPath) -> None:
    """Make a folder and try a file in it, so that a bad path fails before the work and not after."""
    try:
        Path(folder).mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=folder, buffering=0) as file:
            file.write(b"guard")
    except OSError as error:
        raise OSError(f"Cannot write to the folder {folder}: {error.strerror}.") from error


def save(path: StrPath, kind: str, fields: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> None:
    """Write JSON ``fields`` and named ``tensors`` as one file of the given kind."""
    header = json.dumps({"kind": kind, "version": FORMAT_VERSION, "fields": fields})
    write_atomically(path, pack(tensors, {"guard": header}))


def pack(tensors: Mapping[str, Tensor], metadata: dict[str, str] | None = None) -> bytes:
    # safetensors refuses tied and channels-last tensors, so each is copied into its own block.
    copies = {k: v.detach().cpu().clone(memory_format=torch.contiguous_format) for k, v in tensors.items()}
    return safetensors.torch.save(copies, metadata)


def load(path: StrPath, kind: str) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Read what ``save`` wrote, refusing any other file, kind or newer version."""
    if Path(path).is_dir():
        raise IsADirectoryError(f"{path} is a folder. Expected a {kind} file saved by guard.")
    try:
        with safetensors.safe_open(os.fspath(path), framework="pt") as file:
            header = json.loads((file.metadata() or {})["guard"])
            found, version, fields = header["kind"], int(header["version"]), header["fields"]
            # Copies, because a tensor that maps the file would change with it.
            tensors = {name: file.get_tensor(name).clone() for name in list(file.keys())}
    except (safetensors.SafetensorError, KeyError, TypeError, ValueError) as error:
        raise ValueError(f"{path} is not a file saved by guard, or is cut short or damaged.") from error
    if version > FORMAT_VERSION:
        raise ValueError(
            f"{path} has format version {version}, but this release reads up to {FORMAT_VERSION}. "
            "Upgrade backdoor-guard."
        )
    if found != kind:
        raise ValueError(f"{path} holds a saved {found}, but a saved {kind} was expected.")
    return fields, tensors


def nest(prefix: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """File ``tensors`` under ``prefix``."""
    return {f"{prefix}/{name}": tensor for name, tensor in tensors.items()}


def unnest(prefix: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return the tensors that ``nest`` filed under ``prefix``."""
    start = f"{prefix}/"
    return {name.removeprefix(start): tensor for name, tensor in tensors.items() if name.startswith(start)}
