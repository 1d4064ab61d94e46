"""A scan's answers, kept in an SQLite file so that the scan can resume, and be replayed."""

import hashlib
import sqlite3
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from guard.storage import StrPath

APPLICATION_ID = 0x67726431  # "grd1", in the file's header.


class Journal:
    """Maps each batch of images to the model's raw answer, and counts the images paid for."""

    def __init__(self, path: StrPath) -> None:
        self.path = Path(path)
        self.path.parent.mkdir(parents=True, exist_ok=True)
        try:
            self._db = sqlite3.connect(self.path)
        except sqlite3.Error as error:
            raise OSError(f"{path} cannot be opened to keep the answers in: {error}.") from error
        try:
            if not self._value("SELECT count(*) FROM sqlite_master"):
                self._db.executescript(
                    f"BEGIN; PRAGMA application_id = {APPLICATION_ID};"
                    "CREATE TABLE answers (images BLOB PRIMARY KEY, scores BLOB NOT NULL);"
                    "CREATE TABLE spent (images INTEGER NOT NULL); INSERT INTO spent VALUES (0); COMMIT;"
                )
            ours = self._value("PRAGMA application_id") == APPLICATION_ID and self.spent >= 0
        except sqlite3.Error:
            ours = False
        if not ours:
            self.close()
            raise ValueError(f"{path} is not a file of answers saved by guard, or is damaged or read-only.")

    @property
    def spent(self) -> int:
        return self._value("SELECT images FROM spent")

    def spend(self, count: int) -> None:
        with self._db:
            self._db.execute("UPDATE spent SET images = images + ?", (count,))

    def get(self, images: Tensor) -> Tensor | None:
        row = self._db.execute("SELECT scores FROM answers WHERE images = ?", (_key(images),)).fetchone()
        return None if row is None else torch.tensor(np.frombuffer(row[0], "<f4")).view(len(images), -1)

    def put(self, images: Tensor, scores: Tensor) -> None:
        with self._db:
            row = _key(images), scores.numpy().astype("<f4").tobytes()
            self._db.execute("INSERT OR REPLACE INTO answers VALUES (?, ?)", row)

    def close(self) -> None:
        self._db.close()

    def _value(self, query: str) -> int:
        return self._db.execute(query).fetchone()[0]


def _key(images: Tensor) -> bytes:
    pixels = images.mul(255).round().byte().numpy().tobytes()
    return hashlib.sha256(str(tuple(images.shape)).encode() + pixels).digest()
