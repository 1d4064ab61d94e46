"""Write figures as Markdown."""

from collections.abc import Iterable
from typing import Any

Rows = dict[str, Any]

IMPLANTED = 0.8  # A backdoor counts from this attack success.


def percent(value: float | None) -> str:
    return "–" if value is None else f"{100 * value:.1f}"


def markdown(header: str, rows: Iterable[Iterable[Any]]) -> str:
    names = header.split("|")
    lines = [names, ["---"] * len(names), *rows]
    return "".join("| " + " | ".join(map(str, line)) + " |\n" for line in lines)
