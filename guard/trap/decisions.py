"""Read the table in which a person keeps or drops samples: the review page's, or an edited suspects.csv."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path, PurePath
from typing import NamedTuple

from guard.data.readers.lines import Lines
from guard.data.readers.listed import NoLabelsError
from guard.data.readers.names import PARTS
from guard.data.readers.tables import key, read_table
from guard.storage import StrPath
from guard.text import printable

KEEP, DROP = "keep", "drop"
AUTO = "auto-"  # Before what guard does by itself, which is no person's decision.
MEANINGS = {KEEP: True, DROP: False, key(AUTO + KEEP): None, key(AUTO + DROP): None, "": None}


class Row(NamedTuple):
    """``place`` names the file and the line. ``keep`` is None where the decision is left to guard."""

    place: str
    split: str
    file: str
    checksum: str
    keep: bool | None


def read_decisions(path: StrPath) -> list[Row]:
    """Return the rows of a table, before they are checked against any data."""
    advice = "Give the file that report.html saves, or suspects.csv with keep or drop in that column."
    missing = f"{path} has no column named decision beside one named file. {advice}"
    try:
        table = read_table(Lines(Path(path)), lambda cell: False)
    except NoLabelsError as error:
        raise ValueError(missing) from error
    header, rows = [key(name) for name in table.header], []
    if header.count("decision") != 1:
        raise ValueError(f"{path} has two columns named decision." if "decision" in header else missing)
    for span, cells in table.rows:
        cell, place = defaultdict(str, zip(header, cells, strict=True)), f"{path}, line {span.stop}"
        if key(cell["decision"]) not in MEANINGS or (cell["decision"] and not key(cell["decision"])):
            raise ValueError(
                f"{place}: the decision is {cell['decision']!r}. Write keep or drop, or nothing."
            )
        keep, split = MEANINGS[key(cell["decision"])], PARTS.get(key(cell["split"]) or "train")
        if keep is None and not cell["checksum"]:  # A note or a total, perhaps.
            continue
        if split is None:
            raise ValueError(f"{place}: the split is {cell['split']!r}. Expected train, val or test.")
        rows.append(Row(place, split, cell["file"], cell["checksum"].lower(), keep))
    return rows


@dataclass(frozen=True)
class Samples:
    """The checksums and any files of a data set's samples, by which rows are matched to them."""

    checksums: Sequence[str]
    files: Sequence[str]

    def decided(self, rows: Sequence[Row]) -> dict[int, bool | None]:
        """Return the decision on each sample that the rows name. Rows of other data are refused."""
        decided: dict[int, bool | None] = {}
        for row in rows:
            for index in self._named_by(row):
                if {decided.get(index), row.keep} == {True, False}:
                    raise ValueError(f"{row.place} contradicts an earlier line on sample {index}.")
                decided[index] = decided.get(index) if row.keep is None else row.keep
        return decided

    def _named_by(self, row: Row) -> list[int]:
        """The checksum decides, since spreadsheets respell numbers and names."""
        by_file = self._with_file(row.file)
        if row.checksum:
            if (index := self._by_checksum.get(row.checksum)) is None:
                raise ValueError(
                    f"{row.place} is not of this data: no {row.split} sample has that checksum, which stands "
                    "for an image, its label and its index. Review this very data."
                )
            if by_file and index not in by_file:
                raise ValueError(f"{row.place} has the checksum of another file. Empty that cell to drop it.")
            return [index]
        if row.keep:
            raise ValueError(
                f"{row.place} has no checksum, so it may be of other data. To keep a sample, edit its own "
                "line of suspects.csv."
            )
        if len({self.files[index] for index in by_file}) != 1:
            raise ValueError(
                f"{row.place} has no checksum, and {row.file!r} names {len(by_file) or 'none'} of the "
                f"{row.split} files. Give the path from the data's folder, and the split."
            )
        return by_file

    def _with_file(self, file: str) -> list[int]:
        parts = PurePath(file.replace("\\", "/")).parts
        alike = self._by_name.get(parts[-1], []) if parts else []
        return [index for index in alike if _parts(self.files[index])[-len(parts) :] == parts]

    @cached_property
    def _by_checksum(self) -> dict[str, int]:
        return {checksum: index for index, checksum in enumerate(self.checksums)}

    @cached_property
    def _by_name(self) -> dict[str, list[int]]:
        indices = defaultdict(list)
        for index, file in enumerate(self.files):
            indices[_parts(file)[-1]].append(index)
        return indices


def _parts(file: str) -> tuple[str, ...]:
    return PurePath((file if file.isprintable() else printable(file)).replace("\\", "/")).parts
