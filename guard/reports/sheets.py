"""CSV files that are safe to open in a spreadsheet."""

import csv
import io
from collections.abc import Iterable, Sequence

from guard.text import printable

FORMULA_STARTS = ("=", "+", "-", "@", "＝", "＋", "－", "＠")


def sheet(header: Sequence[str], rows: Iterable[Sequence[object]]) -> bytes:
    """Return CSV. A path that looks like a formula gains "./", and other such text a quote mark."""

    def cell(name: str, value: object) -> object:
        if not isinstance(value, str):
            return value
        text = printable(value)
        return ("./" if name == "file" else "'") + text if text.lstrip().startswith(FORMULA_STARTS) else text

    buffer = io.StringIO()
    writer = csv.writer(buffer, quoting=csv.QUOTE_NONNUMERIC)
    csv.writer(buffer).writerow(header)
    writer.writerows([cell(*pair) for pair in zip(header, row, strict=True)] for row in rows)
    text = buffer.getvalue()
    return text.encode("utf-8" if text.isascii() else "utf-8-sig")  # Excel needs the mark to read accents.
