"""Read the rows of a CSV or JSON Lines file, as people and spreadsheets save them."""

import csv
import json
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

from guard.data.readers.lines import Lines
from guard.data.readers.listed import NoLabelsError

MOST_TITLE_LINES = 20
DELIMITERS = ",;\t|"

# Headers, with only their letters and digits, in order of preference.
# fmt: off
PATH_HEADERS = (
    "path", "filepath", "imagepath", "imgpath", "filename", "file", "imagename", "image", "img", "imgname",
    "imagefile", "imageid", "imgid", "id",
)
# fmt: on
LABEL_HEADERS = ("label", "labels", "classid", "class", "target", "category", "classname")


class Row(NamedTuple):
    """``span`` holds the indices of its lines. The last one's number is thus ``span.stop``."""

    span: range
    cells: list[str]


class Table(NamedTuple):
    """Every row is as wide as the header. A file with no header has None for each name."""

    header: list[str | None]
    rows: list[Row]


def key(header: str | None) -> str:
    return re.sub(r"[\W_]", "", header or "").lower()


def read_table(lines: Lines, names_image: Callable[[str], bool]) -> Table:
    """``names_image`` says whether a cell names an image, which shows where the rows start."""
    if lines.path.suffix.lower() == ".jsonl":
        return _json_lines(lines)
    start, delimiter, header = _find_start(lines, names_image)
    reader = csv.reader(lines.text[start:], delimiter=delimiter, skipinitialspace=True, strict=True)
    rows, end, width = [], start, len(header)
    try:
        for row in reader:
            span, cells = range(end, end := start + reader.line_num), [cell.strip() for cell in row]
            if _is_blank(cells) or (cells[1:width] == header[1:] and key(cells[0]) == key(header[0])):
                continue
            if any(cells[width:]):
                raise ValueError(
                    f"{lines.path}, line {end} has more cells than the header. "
                    f"Put quotes around a name with {delimiter!r} in it."
                )
            rows.append(Row(span, cells[:width] + [""] * (width - len(cells))))
    except csv.Error as error:
        raise ValueError(f"{lines.path} is not valid CSV, perhaps for an unclosed quote: {error}.") from error
    return Table(header, rows)


def _is_blank(cells: list[str]) -> bool:
    return not any(cells) or (cells[0].startswith("#") and not any(cells[1:]))


def _cells(line: str, delimiter: str) -> list[str]:
    """Split one line, and drop the empty cells at its end."""
    cells = []
    with suppress(csv.Error):
        cells = [
            cell.strip() for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
        ]
    while cells and not cells[-1]:
        cells.pop()
    return [] if _is_blank(cells) else cells


def _find_start(lines: Lines, names_image: Callable[[str], bool]) -> tuple[int, str, list[str | None]]:
    """Return the index of the line after the header, the delimiter, and the header."""
    top = lines.text[: 2 * MOST_TITLE_LINES]
    split = {delimiter: [_cells(line, delimiter) for line in top] for delimiter in DELIMITERS + " "}
    named = [
        (index + 1, delimiter, split[delimiter][index])
        for index in range(len(top))[:MOST_TITLE_LINES]
        for delimiter in DELIMITERS
        if set(map(key, split[delimiter][index])) & set(PATH_HEADERS)
    ]
    for start, delimiter, header in named:
        if set(map(key, header)) & set(LABEL_HEADERS):
            return start, delimiter, [*header]
    for index in range(len(top)):
        for delimiter, rows in split.items():
            if len(rows[index]) > 1 and any(map(names_image, rows[index])):
                return _start_above(index, delimiter, rows)
    if named:
        start, delimiter, header = max(named, key=lambda found: len(found[2]))
        return start, delimiter, [*header]
    raise NoLabelsError(
        f"{lines.path} has no header that names a column of paths and one of labels, and names no image that "
        "could be found. Start it with: path,label"
    )


def _start_above(first: int, delimiter: str, rows: list[list[str]]) -> tuple[int, str, list[str | None]]:
    """Go up from a row that names an image. A line above may be a header, or a row whose image is missing."""
    start, width = first, len(rows[first])
    for index in reversed(range(first)):
        cells = rows[index]
        if len(cells) < width or (delimiter == " " and len(cells) > width):
            continue
        repeats = any(a == b for row in rows[first:] for a, b in zip(cells, row, strict=False) if a)
        like_data = any(re.fullmatch(r"-?[0-9.]+|.*\.\w{3,4}", cell) for cell in cells)
        if set(map(key, cells)) & set(PATH_HEADERS) or not (repeats or like_data):
            return index + 1, delimiter, [*cells]
        start = index
    return start, delimiter, [None] * width


def as_cell(value: Any) -> str:
    """Return a JSON value as text. Anything but a single value is empty."""
    value = value[0] if isinstance(value, list) and len(value) == 1 else value
    return "" if value is None or isinstance(value, list | dict) else str(value).strip()


def _json_lines(lines: Lines) -> Table:
    records = {}
    for index, line in enumerate(lines.text):
        if line.strip():
            with suppress(ValueError, RecursionError):
                records[index] = json.loads(line)
            if not isinstance(records.get(index), dict):
                raise ValueError(f"{lines.path}, line {index + 1} is not a JSON object.")
    first = list(records.values())[:MOST_TITLE_LINES]
    header = list(dict.fromkeys(name for record in first for name in record))
    rows = [
        Row(range(i, i + 1), [as_cell(record.get(name)) for name in header]) for i, record in records.items()
    ]
    return Table(header, rows)
