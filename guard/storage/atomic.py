"""Write a file whole, or not at all."""

import os
import tempfile
import uuid
from pathlib import Path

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
