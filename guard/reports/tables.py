"""Tables for the terminal."""

import io
from collections.abc import Mapping
from typing import Any

from rich.console import Console
from rich.table import Column, Table
from rich.text import Text


def comparison(title: str, columns: Mapping[str, Mapping[str, Any]]) -> str:
    """Return one column per model. Floats are shares, None is a dash, and no text is read as markup."""
    table = Table("", *(Column(Text(name), justify="right") for name in columns), title=Text(title))
    for row in dict.fromkeys(row for column in columns.values() for row in column):
        table.add_row(Text(row), *(Text(_cell(column.get(row))) for column in columns.values()))
    buffer = io.StringIO()
    Console(file=buffer, color_system=None, force_jupyter=False).print(table)
    return buffer.getvalue().rstrip()


def _cell(value: Any) -> str:
    return "-" if value is None else f"{value:.1%}" if isinstance(value, float) else str(value)
