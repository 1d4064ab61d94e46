"""Take whatever a model returns apart, into named outputs with a row for each image."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import fields, is_dataclass
from numbers import Integral, Real
from typing import Any

import numpy as np
import torch
from torch import Tensor

from guard.data.classes import canonical
from guard.text import some_of

Labelled = list[dict[str, float]]  # For each image, the score of each class that the answer names.
Scores = Tensor | Labelled

MAIN = re.compile(r"logits?|scores?|probs?|probabilit(y|ies)|predictions?|softmax")
LABEL_KEYS = ("label", "class", "class_name", "class_id", "name")
SCORE_KEYS = ("score", "confidence", "probability", "prob", "logit")
UNNAMED = ""
MOST_NUMBERED = 100_000  # Classes, where only the numbers in an answer say how many there are.


def named_outputs(answer: Any, images: int | None = None, name: str = UNNAMED) -> dict[str, Any]:
    """Flatten an answer, and name each output by its key, field or position. No value is read.

    Given the number of ``images``, a list with an entry for each is one output, as it is in JSON.
    """
    if isinstance(answer, Mapping):
        parts = answer
    elif isinstance(answer, tuple) and hasattr(answer, "_fields"):
        parts = dict(zip(answer._fields, answer, strict=True))
    elif is_dataclass(answer):
        parts = {field.name: getattr(answer, field.name) for field in fields(answer)}
    elif hasattr(answer, "logits"):
        parts = {"logits": answer.logits}
    elif not isinstance(answer, tuple | list):
        return {} if answer is None else {name: answer}
    elif isinstance(answer, tuple) or len(answer) != images or any(_is_batch(row) for row in answer):
        parts = dict(enumerate(answer))
    elif (labelled := _labelled(answer)) is not None:
        return {name: labelled}
    elif all(isinstance(row, Mapping) for row in answer):
        parts = {key: [row.get(key) for row in answer] for key in answer[0]}
    else:
        return {name: answer}
    found: dict[str, Any] = {}
    for key, part in parts.items():
        found |= named_outputs(part, images, f"{name}.{key}" if name and key != UNNAMED else f"{name}{key}")
    return found


def as_table(value: Any, images: int) -> Any:
    """Return an output with a row for each image, or None if it is something else, such as a feature map."""
    if isinstance(value, list) and value and isinstance(value[0], dict):
        return value
    if not isinstance(value, Tensor):
        try:
            value = np.asarray(value)
        except ValueError:  # Rows of different lengths.
            return None
        if value.dtype.kind in "biuf":
            value = torch.from_numpy(np.array(value, "int64" if value.dtype == "uint64" else None))
    if images == 1 and value.ndim <= 1 and isinstance(value, Tensor):  # The model squeezed the batch away.
        value = value[None]
    if value.ndim == 0 or len(value) != images or sum(size != 1 for size in value.shape[1:]) > 1:
        return None
    return value.reshape(images, -1) if all(value.shape) else None


def width(scores: Scores) -> int:
    return scores.shape[1] if isinstance(scores, Tensor) else len({name for row in scores for name in row})


def class_number(label: str) -> int | None:
    """Return the class that a label such as "3" stands for, or "LABEL_3", as transformers has it."""
    return int(label.removeprefix("LABEL_")) if re.fullmatch("(LABEL_)?[0-9]{1,18}", label) else None


def in_class_order(scores: Scores, classes: int | None, class_names: Sequence[str] | None) -> Tensor:
    """Return N×K float32 scores on the CPU. A class that an answer leaves out gets minus infinity."""
    if isinstance(scores, Tensor):
        return scores.detach().to("cpu", torch.float32, copy=True)
    given = {label for row in scores for label in row}
    places = {canonical(name): place for place, name in enumerate(class_names or ())}
    numbers = {label: number for label in given if (number := class_number(label)) is not None}
    if not given <= set(places) and len(numbers) == len(given):
        places = numbers
        classes = classes or max(len(class_names or ()), min(max(places.values()) + 1, MOST_NUMBERED))
    elif given.isdisjoint(places) and all(len(row) == len(given) == classes for row in scores):
        places = {label: place for place, label in enumerate(sorted(given))}  # As folders' names are.
    classes = classes or len(class_names or ()) or len(given)
    if unknown := sorted(label for label in given if places.get(label, classes) >= classes):
        raise ValueError(
            f"The model names classes that are not among the data's {classes}. Give the name of each class, "
            f"with class_names= or --classes. It names:{some_of(unknown)}"
        )
    table = np.full((len(scores), classes), -np.inf, np.float32)
    for line, row in zip(table, scores, strict=True):
        line[[places[label] for label in row]] = list(row.values())
    return torch.from_numpy(table)


def _is_batch(value: Any) -> bool:
    return getattr(value, "ndim", 0) > 1


def _labelled(rows: list[Any]) -> Labelled | None:
    """Read maps from label to score, lists of such pairs, or lists of records with a label and a score."""

    def pair(entry: Any) -> Any:
        if not isinstance(entry, Mapping):
            return entry if isinstance(entry, list | tuple) and isinstance(entry[0], str) else ()
        return [next((entry[key] for key in keys if key in entry), None) for keys in (LABEL_KEYS, SCORE_KEYS)]

    def pairs(row: Any) -> list[Any]:
        if isinstance(row, Mapping):
            is_record = any(key in row for key in SCORE_KEYS) or any(MAIN.fullmatch(str(k)) for k in row)
            return [pair(row)] if is_record else list(row.items())
        return [pair(entry) for entry in row] if isinstance(row, list) and row and pair(row[0]) else [()]

    table = [pairs(row) for row in rows]
    if not all(
        len(each) == 2 and isinstance(each[0], str | Integral) and isinstance(each[1], Real)
        for row in table
        for each in row
    ):
        return None
    return [{canonical(str(label)): float(score) for label, score in row} for row in table]
