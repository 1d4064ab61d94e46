"""Imports between guard's packages run one way."""

import ast
from graphlib import TopologicalSorter
from pathlib import Path

import guard

ROOT = Path(guard.__file__).parent
NAMES = {path.stem for path in ROOT.iterdir() if path.suffix == ".py" or (path / "__init__.py").exists()}


def imported_by(file):
    """The packages that a file imports anywhere. A name from guard's own __init__ counts as "__init__"."""
    for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import | ast.ImportFrom):
            assert not getattr(node, "level", 0), f"{file} has a relative import."
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            for top, second, *_ in (f"{prefix}{alias.name}.".split(".") for alias in node.names):
                if top == "guard":
                    yield second if second in NAMES else "__init__"


def graph():
    edges = {name: set() for name in NAMES}
    for file in ROOT.rglob("*.py"):
        name = Path(file.relative_to(ROOT).parts[0]).stem
        edges[name] |= set(imported_by(file)) - {name}
    return edges


def reached(edges, name):
    return edges[name].union(*(reached(edges, each) for each in edges[name]))


def test_there_is_no_circle_and_the_two_searches_stay_apart():
    edges = graph()
    TopologicalSorter(edges).prepare()  # Raises, naming the circle.
    assert "trap" in edges["defend"]
    assert "detect" not in reached(edges, "trap") and "trap" not in reached(edges, "detect")
