"""Fill the docs' tables from the raw results.

Each module of this package covers one subject. Its ``TABLES`` maps a name to a function from raw rows to
Markdown. In any page of docs/, the block ``<!-- NAME -->`` ... ``<!-- end -->`` gets ``results/NAME.json``,
as written by the function of that name, or else of the part of that name before its first hyphen.
"""

import json
import pkgutil
import re
from collections.abc import Callable
from importlib import import_module
from pathlib import Path

from recipes.benchmarks.tables.markdown import Rows
from recipes.benchmarks.tables.zoo import ZOO_TABLES

RESULTS = Path(__file__).parents[1] / "results"
PAGES = sorted((Path(__file__).parents[3] / "docs").glob("*.md"))

TABLES: dict[str, Callable[[Rows], str]] = {
    name: table
    for subject in pkgutil.iter_modules([str(Path(__file__).parent)])
    if subject.name not in ("__main__", "pages")
    for name, table in getattr(import_module(f"{__package__}.{subject.name}"), "TABLES", {}).items()
}


def written(name: str) -> str:
    """Return the table of this name. The zoo's results lie apart, beside its manifest."""
    if name in ZOO_TABLES:
        return ZOO_TABLES[name]()
    table = TABLES.get(name) or TABLES[name.split("-")[0]]
    return table(json.loads((RESULTS / f"{name}.json").read_text()))


def refreshed(page: str) -> str:
    """Return a page's text with each of its blocks written anew."""
    blocks = re.compile(r"<!-- (\S+) -->\n.*?<!-- end -->", re.DOTALL)
    return blocks.sub(lambda match: f"<!-- {match[1]} -->\n{written(match[1])}<!-- end -->", page)
