"""Name a model's file by its content."""

import hashlib
import mmap
from collections.abc import Iterator
from pathlib import Path
from typing import Any


def sha256_of(*paths: Path) -> str:
    """Return the hash of these files in turn. One of ONNX is followed by its weights, in order of name."""
    state = hashlib.sha256()
    for path in paths:
        for each in (path, *(_external_data(path) if path.suffix.lower() == ".onnx" else ())):
            with each.open("rb") as file:
                hashlib.file_digest(file, lambda: state)
    return state.hexdigest()


def _external_data(path: Path) -> list[Path]:
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        if (
            content.find(b"location") < 0
        ):  # The key that every reference has. This spares parsing the weights.
            return []
    import onnx

    def locations(message: Any) -> Iterator[str]:
        if isinstance(message, onnx.TensorProto):
            yield from (entry.value for entry in message.external_data if entry.key == "location")
            return
        for field, value in message.ListFields():
            if field.message_type:
                for part in [value] if hasattr(value, "ListFields") else value:
                    yield from locations(part)

    names = sorted(set(locations(onnx.load(path, load_external_data=False))))
    for name in names:
        if Path(name).is_absolute() or ".." in Path(name).parts or not (path.parent / name).is_file():
            raise ValueError(f"{path} keeps weights in {name!r}, which is not a file in its folder.")
    return [path.parent / name for name in names]
