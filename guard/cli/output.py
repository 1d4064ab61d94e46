"""Where a command writes: it replaces nothing unasked, and an interrupted run can go on."""

import json
import shutil
from argparse import Namespace
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from guard.seeding import digest
from guard.storage import require_writable, write_atomically

# Options that do not change a run's result, so that a rerun may differ in them.
FREE = {"json", "debug", "overwrite", "out", "device", "jobs", "onnx", "timeout", "token_env", "header_env"}
UNFINISHED = ".guard-unfinished"


def settings_of(options: Namespace, *inputs: object, free: Sequence[str] = ()) -> str:
    """Name a run by its options and its inputs."""
    return digest(sorted((k, v) for k, v in vars(options).items() if k not in {*FREE, *free}), *inputs)


def refuse_to_replace(products: Sequence[Path], work: Path, overwrite: bool) -> None:
    """Fail early if there is earlier output, other than what an unfinished run was about to complete."""
    if not overwrite and not (work / "claimed").exists():
        for path in products:
            if path.exists():
                raise FileExistsError(f"{path} exists. Choose another --out, or add --overwrite.")
    require_writable(work.parent)


@contextmanager
def workspace(work: Path, settings: str, overwrite: bool) -> Iterator[Path]:
    """Yield a folder for progress, which an equal run finds again. It goes once the block succeeds."""
    progress, record = work / "progress", work / "settings"
    work.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(work / "lock").acquire(blocking=False)
    except Timeout as error:
        raise FileExistsError(f"Another run is writing to {work.parent}. Choose another --out.") from error
    with lock:
        if record.exists() and record.read_text() != settings:
            if not overwrite and (_holds_files(progress) or (work / "claimed").exists()):
                raise FileExistsError(
                    f"{work.parent} holds an unfinished run with other options or inputs. Repeat that "
                    "command to finish it, or add --overwrite to start afresh."
                )
            shutil.rmtree(progress, ignore_errors=True)
        write_atomically(record, settings.encode())
        progress.mkdir(exist_ok=True)
        yield progress
    shutil.rmtree(work)
    for leftover in work.parent.glob(f".{'[0-9a-f]' * 32}.partial"):  # From a run that was killed.
        with suppress(OSError):
            leftover.unlink()


def claim(work: Path) -> None:
    """Note that the products are being written, so that a rerun may complete them."""
    (work / "claimed").touch()


def write_json(path: Path, data: Any) -> None:
    write_atomically(path, json.dumps(data, indent=1, allow_nan=False).encode() + b"\n")


def require_apart(out: Path, data: str, products: Sequence[Path] = (), option: str = "--out") -> None:
    """Refuse to write over the user's data, or into it, where the output would also pass for a class."""
    source, target = Path(data).resolve(), out.resolve()
    if source.is_dir() and target.is_relative_to(source):
        raise ValueError(f"{option} {out} lies inside the data. Choose a folder outside it.")
    if any(source.is_relative_to(path.resolve()) for path in products):
        raise ValueError(f"The output would replace the data, {data}. Choose another {option}.")


def _holds_files(folder: Path) -> bool:
    return any(path.is_file() for path in folder.rglob("*"))
