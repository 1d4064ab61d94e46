"""The optional libraries that read other ecosystems' data."""

import sys
from importlib import import_module
from types import ModuleType


def extra(module: str, name: str, purpose: str) -> ModuleType:
    """Import a module of the extra called ``name``, or say how to install it."""
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"Reading {purpose} needs the {name} extra: pip install {name}", name=error.name
        ) from error


def is_from(library: str, kind: str, value: object) -> bool:
    """As ``isinstance``, with no import: whoever holds such an object has imported its library."""
    return isinstance(value, getattr(sys.modules.get(library), kind, ()))
