"""Tell which columns of a table hold the paths, the labels and the parts."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from guard.data.classes import canonical
from guard.data.files import spread_sample
from guard.data.readers.listed import NoLabelsError
from guard.data.readers.locate import Locator
from guard.data.readers.tables import LABEL_HEADERS, PATH_HEADERS, Table, key
from guard.text import some_of

PART_HEADERS = ("split", "part", "subset", "set")
PART_FLAGS = {"isvalid": "val", "isval": "val", "istest": "test"}  # The other rows are for training.
LIKELY_LABEL_HEADERS = ("labelid", "labelname", "categoryid", "diagnosis", "dx", "species", "breed")
FLAGS = {"0": False, "1": True, "false": False, "true": True}
MOST_SPELLINGS = 20  # In a column of flags.
MISSING = frozenset(("", "nan", "NaN", "NAN", "NA", "N/A", "n/a", "<NA>", "null", "NULL", "?", "inf", "-inf"))
NUMBER = re.compile(r"[-+]?[0-9]{1,18}(\.0*)?")
SPREADSHEET_ERROR = re.compile(r"#(N/A|[A-Z/0]+[!?])")


class Columns:
    """A table's cells, by their role.

    Attributes:
        names: Each row's path or name.
        labels: Each row's label, which is empty if it has none.
        parts: Each row's part, as it is written, if the table gives parts.
        classes: The classes in their order, if the table is one-hot.
        guessed: The header of the labels' column, if that is not one that always means a label.
        faults: What is wrong with a row's label, by the row's index.
    """

    def __init__(self, path: Path, table: Table, locator: Locator) -> None:
        self._path, self._table, self._keys = path, table, [key(name) for name in table.header]
        self.classes: list[str] | None = None
        self.guessed: str | None = None
        self.faults: dict[int, str] = {}
        if not table.rows:
            raise NoLabelsError(f"{path} lists no images.")
        # A column with no name is a spreadsheet's or a data frame's row numbers.
        free = [
            i
            for i, name in enumerate(table.header)
            if name is None or not re.fullmatch(r"(Unnamed: \d+)?", name)
        ]
        paths = self._path_column(free, locator)
        self.names = self._column(paths)
        free = [i for i in free if i != paths]
        self.parts = self._parts(free)
        free = [i for i in free if self.parts is None or self._keys[i] not in (*PART_HEADERS, *PART_FLAGS)]
        self.labels = without_missing(self._labels(free))

    def _column(self, index: int) -> list[str]:
        return [row.cells[index] for row in self._table.rows]

    def _named(self, headers: Iterable[str], among: Sequence[int]) -> list[int]:
        return [index for header in headers for index in among if self._keys[index] == header]

    def _flags(self, index: int) -> list[bool | None] | None:
        """Return a column that is nearly all zeros and ones, with None for each other cell."""
        cells = self._column(index)
        if len(distinct := set(cells)) > MOST_SPELLINGS:
            return None
        values = {cell: FLAGS.get(canonical(cell.lower().removesuffix(".000"))) for cell in distinct}
        flags = [values[cell] for cell in cells]
        return flags if 5 * flags.count(None) <= len(flags) else None

    def _path_column(self, free: list[int], locator: Locator) -> int:
        known = self._named(PATH_HEADERS, free)
        for index in known:
            if locator.finds_most(self._column(index)):
                return index
        rows = spread_sample(self._table.rows)
        others = (index for index in free if self._keys[index] not in LABEL_HEADERS)
        found = {index: set(filter(locator.finds, {row.cells[index] for row in rows})) for index in others}
        # Numbered images make any column of small numbers look like names, but labels repeat themselves.
        best = max(found, key=lambda index: len(found[index]), default=0)
        if found.get(best) and not (known and all(name.isdecimal() for name in found[best])):
            return best
        if known:
            return known[0]
        raise NoLabelsError(f"No column of {self._path} names the images. Call that column path.")

    def _parts(self, free: list[int]) -> list[str] | None:
        for index in self._named(PART_HEADERS, free):
            if self._flags(index) is None:  # Otherwise it is a class of a one-hot table.
                return self._column(index)
        for index in self._named(PART_FLAGS, free):
            if (flags := self._flags(index)) and None not in flags:
                return [PART_FLAGS[self._keys[index]] if flag else "train" for flag in flags]
        return None

    def _labels(self, free: list[int]) -> list[str]:
        known, likely = self._named(LABEL_HEADERS, free), self._named(LIKELY_LABEL_HEADERS, free)
        flags = {i: found for i in free if self._table.header[i] and (found := self._flags(i))}
        ones = [0 if None in row else row.count(True) for row in zip(*flags.values(), strict=True)]
        if len(flags) > 1 and set(known + likely) <= set(flags):
            exact = all(count == 1 for count in ones)
            if exact or (not known and 2 * ones.count(1) > len(ones)):
                return self._one_hot(flags)
        if known:
            labels, twins = self._column(known[0]), dict[str, list[str]]()
            for index, row in enumerate(self._table.rows) if known[1:] else ():
                if twins.setdefault(labels[index], others := [row.cells[i] for i in known[1:]]) != others:
                    self.faults[index] = "two columns may be the label, and they disagree. Rename the other"
            return labels
        free = [index for index in free if any(self._column(index))]
        if len(candidates := likely or free) == 1:
            labels, self.guessed = self._column(candidates[0]), self._keys[candidates[0]]
            if len(set(labels)) <= max(20, len(labels) / 2):  # Otherwise they are captions or measurements.
                return labels
        names = [self._table.header[index] or f"column {index + 1}" for index in free]
        raise NoLabelsError(
            f"{self._path} has no column that is plainly the label"
            + (f". If one of these is, call it label:{some_of(names)}" if names else ".")
        )

    def _one_hot(self, flags: dict[int, list[bool | None]]) -> list[str]:
        names, labels = [self._table.header[index] or "" for index in flags], []
        self.classes = [name for name in names if name != "Unlabeled"]  # Roboflow's column for no label.
        for index, row in enumerate(zip(*flags.values(), strict=True)):
            chosen = [name for name, flag in zip(names, row, strict=True) if flag and name != "Unlabeled"]
            labels.append(chosen[0] if chosen else "")
            if None in row:
                self.faults[index] = f"its cell under {names[row.index(None)]!r} is neither 0 nor 1"
            elif len(chosen) > 1:
                self.faults[index] = f"it has several labels ({', '.join(chosen)}), but must have one"
        return labels


def without_missing(labels: list[str]) -> list[str]:
    """Empty the labels that stand for no label. -1 does, unless the classes are -1 and 1."""
    missing = {label for label in set(labels) if label in MISSING or SPREADSHEET_ERROR.fullmatch(label)}
    rest = set(labels) - missing
    numbers = {label: float(found[0]) for label in rest if (found := NUMBER.fullmatch(canonical(label)))}
    if numbers and rest - set(numbers) == {"None"}:
        missing.add("None")
    if len(numbers) < len(rest) or set(numbers.values()) != {-1, 1}:
        missing |= {label for label, number in numbers.items() if number == -1}
    return ["" if label in missing else label for label in labels] if missing else labels
