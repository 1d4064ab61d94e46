"""Keep what was learned by going through a file, so that later runs need not go through it again."""

import json
import os
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from guard.seeding import digest
from guard.storage import write_atomically
from guard.version import __version__

# Seconds. Some file systems count time so coarsely that a second change within this would leave no trace.
SETTLED = 2.0
FEWEST_ROWS = 100


class SavedIndex:
    """The index of one local file, in the user's cache. Any change to the file makes it void.

    Make this object before reading the file, so that a change during the reading counts too.

    Args:
        path: The file.
        options: Whatever else the index depends on.
    """

    def __init__(self, path: str, *options: object) -> None:
        info, name = os.stat(path), digest(os.path.realpath(path), *options)
        # Unlike the time of modification, that of the last change cannot be set back.
        self._stamp = [__version__, info.st_ino, info.st_size, info.st_mtime_ns, info.st_ctime_ns]
        self._settled = time.time() - max(info.st_mtime, info.st_ctime) >= SETTLED
        home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
        self._file = Path(home, "guard", "indexes", f"{name}.json")

    def read(self) -> list[Any] | None:
        with suppress(OSError, ValueError):
            stamp, rows = json.loads(self._file.read_bytes())
            if stamp == self._stamp:
                return list(rows)
        return None

    def write(self, rows: list[Any]) -> None:
        """Save the rows, if they are worth it. A cache that cannot be written only costs time."""
        if self._settled and len(rows) >= FEWEST_ROWS:
            with suppress(OSError):
                self._file.parent.mkdir(0o700, parents=True, exist_ok=True)  # It holds keys and labels.
                write_atomically(self._file, json.dumps([self._stamp, rows]).encode())
