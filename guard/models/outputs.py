"""Find the class scores in whatever a model returns. ``fit``, ``evaluate`` and ``scan`` all ask here."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from guard.data.classes import canonical
from guard.models.answers import MAIN, UNNAMED, Scores, as_table, named_outputs, width
from guard.text import some_of

SIDE = re.compile(r"(?<![a-z])aux|feat|embed|hidden|attention|pooler|latent|^loss$")


class AmbiguousOutputError(ValueError):
    """Several of a model's outputs could be its scores."""


def candidates(
    answer: Any, images: int, output: str | int | None = None, labelled: bool = False, bare: bool = False
) -> dict[str, Scores]:
    """Return the outputs that could hold the scores of this many images, or the one that the user named.

    ``labelled`` says that this model is known to answer with its best few labels and their scores.
    With ``bare``, a model that gives nothing but labels counts as sure of each.
    """
    outputs = named_outputs(answer, images)
    tables = {name: table for name, v in outputs.items() if (table := as_table(v, images)) is not None}
    found = {name: _with_labels(v, tables, labelled) for name, v in tables.items() if not _is_text(v)}
    if bare and all(_is_label(table) and table.shape[1] == 1 for table in tables.values()):
        found = {name: [{_text(label): 1.0} for (label,) in v.tolist()] for name, v in tables.items()}
    if output is not None:
        if output != UNNAMED and list(outputs) == [UNNAMED]:
            raise ValueError(
                f"The model returns one array, so there is no output {output!r} to choose. If it is "
                "wrapped in an adapter, such as from_onnx, give output= to that."
            )
        by_position = dict(zip(map(str, range(len(outputs))), outputs, strict=True))
        name = str(output) if str(output) in outputs else by_position.get(str(output))
        if name not in found:
            raise ValueError(f"The model has no scores in an output {output!r}. It gives:{_list(outputs)}")
        return {name: found[name]}
    wide = {name: scores for name, scores in found.items() if width(scores) > 1}
    found = {name: scores for name, scores in found.items() if not _is_label(scores)} or wide
    if not found:
        labels = "A score for each class is needed: confidences, not labels. " if tables else ""
        raise ValueError(
            f"{labels}The model must return N×K scores, as a tensor or array, but {images} images "
            f"gave:{_list(outputs) or ' None'}"
        )
    found = {name: scores for name, scores in found.items() if MAIN.fullmatch(name.lower())} or found
    return {name: scores for name, scores in found.items() if not SIDE.search(name.lower())} or found


def choose(found: Mapping[str, Scores], classes: int | None = None) -> str:
    """Name the one of the ``candidates`` that holds the scores, or list them for the user to choose from."""
    distinct = {
        name: scores
        for index, (name, scores) in enumerate(found.items())
        if not any(
            _follows_from(scores, other) and (place < index or not _follows_from(other, scores))
            for place, other in enumerate(found.values())
            if place != index
        )
    }
    widths = {name: width(scores) for name, scores in distinct.items()}
    fitting = [name for name in widths if widths[name] == classes]
    fitting = fitting or [name for name in widths if (widths[name], classes) == (1, 2)] or list(widths)
    if len(fitting) != 1:
        raise AmbiguousOutputError(
            "Several of the model's outputs could be its scores. Name the one that its users act on, with "
            f"output= or --output:{_list({name: found[name] for name in fitting})}"
        )
    return fitting[0]


def are_probabilities(scores: Tensor) -> bool:
    """Whether each row is a distribution, to the precision of bfloat16."""
    return bool(scores.min() >= 0 and (scores.float().sum(1) - 1).abs().max() < 0.01)


class Picker:
    """Takes the scores from each of one model's answers. The first answer decides where they are.

    Args:
        output: The name or the position of the output, if the user chose one.
        classes: The number of classes, if known. It tells scores from features.
    """

    def __init__(self, output: str | int | None = None, classes: int | None = None) -> None:
        self.output, self.classes, self._labelled = output, classes, False
        self._twins: list[str] = []  # Outputs that were passed over for saying the same.

    def __call__(self, answer: Any, images: int) -> Scores:
        found = candidates(answer, images, self.output, self._labelled, bare=True)
        self.output = choose(found, self.classes)
        scores = found[self.output]
        self._labelled = not isinstance(scores, Tensor)
        if isinstance(scores, Tensor):
            shape = scores.shape
            self._twins += [
                n for n, v in found.items() if v is not scores and getattr(v, "shape", 0) == shape
            ]
            self._check_twins(scores, named_outputs(answer, images) if self._twins else {})
        return scores

    def _check_twins(self, scores: Tensor, outputs: Mapping[str, Any]) -> None:
        """Two outputs can agree on ordinary images, and only one of them have a backdoor."""
        for name in self._twins:
            twin = as_table(outputs[name], len(scores)).float()
            best, worst = twin.amax(1), twin.amin(1)
            if (
                best - twin.gather(1, scores.argmax(1, keepdim=True))[:, 0] > 0.1 * (best - worst) + 0.02
            ).any():
                raise ValueError(
                    f"The model's outputs {self.output!r} and {name!r} agreed at first, but now predict "
                    "different classes. Name the one that its users act on, with output= or --output."
                )


def _is_text(table: Any) -> bool:
    return isinstance(table, np.ndarray)


def _is_label(table: Any) -> bool:
    """Whether it looks like names or numbers of classes. Bytes are quantised scores."""
    if not isinstance(table, Tensor) or table.is_floating_point():
        return _is_text(table)
    if table.dtype in (torch.uint8, torch.int8):
        return bool(table.shape[1] == 1 and table.max() <= 1)
    return table.shape[1] == 1 or _rows_are_distinct(table)


def _rows_are_distinct(table: Any) -> bool:
    return all(len(set(row)) == len(row) for row in table.tolist())


def _with_labels(scores: Any, tables: Mapping[str, Any], known: bool) -> Scores:
    """Join a model's best few scores to the output that says which classes they belong to."""
    if not isinstance(scores, Tensor) or _is_label(scores):
        return scores
    for labels in tables.values():
        if not (_is_label(labels) and labels.shape == scores.shape and _rows_are_distinct(labels)):
            continue
        if scores.shape[1] == 1 and isinstance(labels, Tensor):
            if not known and any(torch.equal(labels.long(), (scores > middle).long()) for middle in (0, 0.5)):
                continue  # One output for two classes, beside the label that it leads to.
        elif isinstance(labels, Tensor) and not (scores.diff() <= 0).all():
            continue  # The classes by rank, beside scores in class order.
        rows = zip(labels.tolist(), scores.tolist(), strict=True)
        return [{_text(label): score for label, score in zip(*row, strict=True)} for row in rows]
    return scores


def _text(label: Any) -> str:
    label = int(label) if isinstance(label, bool) else label
    return canonical(label.decode(errors="replace") if isinstance(label, bytes) else str(label))


def _follows_from(scores: Scores, source: Scores) -> bool:
    """Whether ``scores`` say nothing that ``source`` does not, as its softmax or its best few do."""
    if not isinstance(source, Tensor):
        return False
    source = source.detach().float()
    forms: tuple[Tensor, ...] = (source, source.softmax(1), source.log_softmax(1), source.sigmoid())
    if isinstance(scores, Tensor):
        values = scores.detach().float()
        if values.shape[1] == 1 < source.shape[1]:
            forms = tuple(form.amax(1, keepdim=True) for form in forms)
    elif len({len(row) for row in scores}) == 1:
        values = torch.tensor([sorted(row.values(), reverse=True) for row in scores], device=source.device)
        forms = tuple(form.sort(1, descending=True).values[:, : values.shape[1]] for form in forms)
    else:
        return False
    return any(form.shape == values.shape and torch.allclose(values, form, 0.01, 1e-4) for form in forms)


def _list(outputs: Mapping[str, Any]) -> str:
    def kind(value: Any) -> str:
        shape = getattr(value, "shape", None)
        return f"a {type(value).__name__}" if shape is None else f"shape {tuple(shape)}"

    return some_of([f"{name}: {kind(value)}" if name else kind(value) for name, value in outputs.items()])
