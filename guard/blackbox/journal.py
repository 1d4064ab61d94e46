"""A scan's answers, kept in an SQLite file so that the scan can resume, and be replayed."""

import hashlib
import json
import sqlite3
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from guard.storage import StrPath

APPLICATION_ID = 0x67726431  # "grd1", in the file's header.
VERSION = 1  # Version 0, from guard 0.4.0, has no notes.
LOCK_WAIT = 5.0
# A file may hold these and nothing else. A view, a trigger or a computed column could run without end.
TABLES = (
    "CREATE TABLE answers (images BLOB PRIMARY KEY, scores BLOB NOT NULL)",
    "CREATE TABLE spent (images INTEGER NOT NULL)",
    "CREATE TABLE notes (json TEXT NOT NULL)",
)


def key_of(pixels: Tensor) -> bytes:
    """Name a contiguous batch of images whose pixels are whole numbers from 0 to 255."""
    state = hashlib.sha256(str(tuple(pixels.shape)).encode())
    state.update(pixels.byte().cpu().numpy().data)
    return state.digest()


class Journal:
    """Maps each batch of images to the model's raw answer, and counts the images paid for.

    Attributes:
        version: The format that the file was started in.
    """

    def __init__(self, path: StrPath) -> None:
        self.path = Path(path)
        self.path.parent.mkdir(parents=True, exist_ok=True)
        try:
            self._db = sqlite3.connect(self.path, LOCK_WAIT)
        except sqlite3.Error as error:
            raise OSError(f"{path} cannot be opened to keep the answers in: {error}.") from error
        try:
            self.version = self._open()
        except BaseException:
            self.close()
            raise

    @property
    def spent(self) -> int:
        spent = self._value("SELECT images FROM spent")
        if not isinstance(spent, int) or spent < 0:
            raise self._damaged()
        return spent

    @property
    def notes(self) -> dict[str, Any]:
        """What the scan recorded about the model, for a replay to report."""
        try:
            return dict(json.loads(self._value("SELECT json FROM notes") or "{}")) if self.version else {}
        except (TypeError, ValueError, RecursionError) as error:
            raise self._damaged() from error

    @property
    def declared(self) -> dict[str, Any]:
        """What the model said of its input and its classes, under an adapter's own names."""
        declared = self.notes.get("declared", {})
        if not isinstance(declared, dict) or not all(isinstance(v, list | None) for v in declared.values()):
            raise self._damaged()
        return declared

    def note(self, notes: Mapping[str, Any]) -> None:
        """Add to the ``notes``."""
        if self.version:
            notes = self.notes | dict(notes)
            with self._transaction():
                self._db.execute(
                    "INSERT OR REPLACE INTO notes (rowid, json) VALUES (1, ?)", [json.dumps(notes)]
                )

    def spend(self, count: int) -> None:
        with self._transaction():
            self._db.execute("UPDATE spent SET images = images + ?", (count,))

    def get(self, key: bytes, images: int) -> Tensor | None:
        saved = self._value("SELECT scores FROM answers WHERE images = ?", key)
        if saved is None:
            return None
        if not isinstance(saved, bytes) or not saved or len(saved) % (4 * images):
            raise self._damaged()
        scores = torch.tensor(np.frombuffer(saved, "<f4")).view(images, -1)
        if not scores.amax(1).isfinite().all():
            raise self._damaged()
        return scores

    def put(self, key: bytes, scores: Tensor) -> None:
        with self._transaction():
            row = key, scores.numpy().astype("<f4").tobytes()
            self._db.execute("INSERT OR REPLACE INTO answers VALUES (?, ?)", row)

    def forget(self, keys: Iterable[bytes]) -> None:
        """Drop these answers. They stay paid for."""
        with self._transaction():
            self._db.executemany("DELETE FROM answers WHERE images = ?", [(key,) for key in keys])

    def close(self) -> None:
        self._db.close()

    def _open(self) -> int:
        with self._transaction():
            if not self._value("SELECT count(*) FROM sqlite_master"):
                self._db.executescript(
                    f"BEGIN; PRAGMA application_id = {APPLICATION_ID}; PRAGMA user_version = {VERSION};"
                    f"{';'.join(TABLES)}; INSERT INTO spent VALUES (0); COMMIT;"
                )
            schema = {sql for (sql,) in self._db.execute("SELECT sql FROM sqlite_master") if sql}
        version, ours = self._value("PRAGMA user_version"), self._value("PRAGMA application_id")
        if ours == APPLICATION_ID and version > VERSION:
            raise ValueError(f"{self.path} was saved by a newer release. Upgrade backdoor-guard.")
        if ours != APPLICATION_ID or schema != set(TABLES if version else TABLES[:2]) or self.spent < 0:
            raise self._damaged()
        return version

    def _value(self, query: str, *arguments: Any) -> Any:
        with self._transaction():
            row = self._db.execute(query, arguments).fetchone()
        return row and row[0]

    @contextmanager
    def _transaction(self) -> Iterator[None]:
        """Commit the block's changes, and name the cause of any failure."""
        try:
            with self._db:
                yield
        except sqlite3.Error as error:
            code = getattr(error, "sqlite_errorcode", sqlite3.SQLITE_ERROR) & 0xFF
            if code in (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_LOCKED):
                raise OSError(
                    f"{self.path} is locked. Close the program or the scan that uses it."
                ) from error
            if code in (sqlite3.SQLITE_ERROR, sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB):
                raise self._damaged() from error
            raise OSError(f"The answers cannot be kept in {self.path}: {error}.") from error

    def _damaged(self) -> ValueError:
        return ValueError(f"{self.path} is not a file of answers saved by guard, or is damaged.")
