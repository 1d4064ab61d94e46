"""Keep users' names for files and classes as plain text, wherever they are shown."""

import unicodedata
from collections.abc import Sequence
from html import escape

REORDERING = "\u202a\u202b\u202c\u202d\u202e\u2066\u2067\u2068\u2069"


def printable(text: object) -> str:
    """Spell out what a terminal would obey, line breaks included, and bytes that are no text."""
    return "".join(
        ascii(c)[1:-1] if unicodedata.category(c) in ("Cc", "Cs") or c in REORDERING else c for c in str(text)
    )


def printable_lines(text: str) -> str:
    return "\n".join(map(printable, text.split("\n")))


def some_of(items: Sequence[object], most: int | None = 10) -> str:
    """Return indented lines, to follow a message."""
    rest = [f"and {len(items) - most:,} more"] if most and len(items) > most else []
    return "".join(f"\n  {printable(item)}" for item in [*items[:most], *rest])


def name_class(label: int, names: Sequence[str] | None) -> str:
    """Return a class's number, followed by its name if it has another."""
    known = names and label < len(names) and names[label] != str(label)
    return f"{label} ({printable(names[label])})" if names and known else str(label)


def html_block(text: str) -> str:
    """Return lines of text as HTML, for a notebook."""
    return f'<div class="tex2jax_ignore" style="white-space: pre-wrap">{escape(text)}</div>'
