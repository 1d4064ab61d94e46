"""Class names, and the model outputs that they stand for."""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torchvision.datasets import DatasetFolder

from guard.text import some_of

MOST_CLASSES = 100_000
DENSE = 1000  # Numbers above this, with wide gaps, are identifiers rather than outputs.


def canonical(name: str) -> str:
    """One spelling for each name: 007, 7.0 and 7e+00 are 7, and an accent is one with its letter.

    7,000 and 7.000 stay as they are, since either may mean seven thousand.
    """
    name = name.strip()
    digits = unicodedata.normalize("NFKC", name) if name.isdecimal() else name
    if re.fullmatch(r"-?[0-9](\.[0-9]+)?[eE]\+0[0-9]", name) and float(name).is_integer():
        digits = str(int(float(name)))  # As NumPy's savetxt writes it.
    number = re.fullmatch(r"(-?[0-9]{1,18})(?:[.,](?!000$)0+)?", digits)
    return str(int(number[1])) if number else unicodedata.normalize("NFC", name)


def order_classes(labels: Iterable[str]) -> list[str]:
    """Return the name of each output. Whole numbers are their own outputs, and other names are sorted."""
    names = sorted({canonical(label) for label in set(labels)})
    if names and all(re.fullmatch("[0-9]{1,18}", name) for name in names):
        numbers = sorted(map(int, names))
        return [
            str(n) for n in (range(numbers[-1] + 1) if numbers[-1] < max(DENSE, 2 * len(names)) else numbers)
        ]
    folded: dict[str, str] = {}
    for name in names:
        visible = "".join(c for c in name if c.isprintable() or c.isspace())
        loose = " ".join(unicodedata.normalize("NFKC", visible).casefold().rstrip(".").split())
        if (other := folded.setdefault(loose, name)) != name and len(name) > 1:  # Letters may be classes.
            raise ValueError(f"The classes {other!r} and {name!r} look like one. Merge or rename them.")
    return names


def outputs_for(labels: Sequence[str], class_names: Sequence[str]) -> Tensor:
    """Return the output that each label stands for."""
    outputs = {canonical(name): index for index, name in enumerate(class_names)}
    found = {label: outputs.get(canonical(label)) for label in set(labels)}
    if unknown := sorted(label for label, output in found.items() if output is None):
        raise ValueError(f"The data has classes that are not among the model's:{some_of(unknown)}")
    return torch.tensor([found[label] for label in labels], dtype=torch.long)


def wrapped(data: Any) -> Any:
    """Return the data set inside a loader or a subset. Wrappers of unknown kinds may change the samples."""
    return getattr(data, "dataset", None) if type(data).__module__.startswith(("torch.", "guard.")) else None


def class_names_of(data: Any) -> list[str] | None:
    """Return the names behind a data set's labels, looking through loaders and subsets."""
    if isinstance(data, DatasetFolder):
        return None if data.target_transform else [str(name) for name in data.classes]
    if (names := getattr(data, "class_names", None)) is not None:
        return [str(name) for name in names]
    return None if (inner := wrapped(data)) is None else class_names_of(inner)


def relabelling(data: Any, class_names: Sequence[str] | None) -> Tensor | None:
    """Map a data set's labels to a model's outputs, where they differ, as when a folder lacks a class."""
    own = class_names_of(data)
    if own is None or class_names is None or own == list(class_names):
        return None
    shared = set(map(canonical, own)) & set(map(canonical, class_names))
    return outputs_for(own, class_names) if shared else None
