"""Import the fixture into a module whose scans keep their answers, to spare it two disk syncs a batch."""

import sqlite3
from contextlib import suppress

import pytest


@pytest.fixture(autouse=True)
def unsynced(monkeypatch):
    connect = sqlite3.connect

    def without_syncs(*arguments):
        db = connect(*arguments)
        with suppress(sqlite3.Error):  # A file that is locked or foreign must get as far as the journal.
            db.execute("PRAGMA synchronous = OFF")
        return db

    monkeypatch.setattr(sqlite3, "connect", without_syncs)
