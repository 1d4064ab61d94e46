"""Measure a classifier, on clean images and under an attack."""

import math
import os
from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from guard.blackbox.forms import Form
from guard.blackbox.ports import Adapter
from guard.data import Data, read_batches, require_unit_range
from guard.data.arrays import Transform
from guard.data.checks import check_batch
from guard.data.classes import canonical, class_names_of, outputs_for, relabelling
from guard.data.stored import Stored, opened
from guard.models.anatomy import device_of, evaluating
from guard.models.answers import in_class_order, named_outputs
from guard.models.outputs import AmbiguousOutputError, Picker
from guard.text import name_class, some_of

COLLAPSE = 0.95


class Backdoor(Protocol):
    """What ``evaluate`` needs of an attack. Every one in ``guard.attacks`` has it."""

    @property
    def labels(self) -> Any:
        """The label rule, which says where the trigger sends each class."""

    def apply(self, images: Tensor, /) -> Tensor:
        """Return the images with the trigger on each."""


@dataclass(frozen=True)
class Evaluation:
    """What ``evaluate`` measured. Rates are shares, from 0 to 1.

    Attributes:
        accuracy: Over all the images, with no trigger.
        per_class: The same for each class; NaN for a class with no images.
        samples: The number of images.
        attack_success: Triggered images that go where the attack sends them. Images that already
            belong there are left out.
        recovery: Those same triggered images that still get their true label.
        target_accuracy: Accuracy on the untriggered images of the attack's target classes.
        warnings: Reasons why the figures may mislead.
    """

    accuracy: float
    per_class: list[float]
    samples: int
    attack_success: float | None = None
    recovery: float | None = None
    target_accuracy: float | None = None
    warnings: tuple[str, ...] = ()

    def __str__(self) -> str:
        rates = {
            "accuracy": self.accuracy,
            "target class": self.target_accuracy,
            "attack success": self.attack_success,
            "recovery": self.recovery,
        }
        figures = ", ".join(f"{name} {rate:.1%}" for name, rate in rates.items() if rate is not None)
        return "\n".join([f"{figures} ({self.samples:,} images)", *self.warnings])


def evaluate(
    model: Callable[[Tensor], Any],
    data: Data,
    *,
    attack: Backdoor | None = None,
    transform: Transform | None = None,
    batch_size: int | None = None,
    output: str | int | None = None,
    class_names: Sequence[str] | None = None,
) -> Evaluation:
    """Measure accuracy and, given an attack, how well its trigger works.

    Args:
        model: A module or function from N×C×H×W images to N×K scores.
        data: Labelled, unpoisoned images. With ``attack`` they must lie in [0, 1].
        attack: Supplies the trigger and the labels that it aims for.
        transform: What comes after the trigger, such as normalisation. It gets one image at a time.
        batch_size: 64 by default. A DataLoader keeps its own.
        output: Which of several outputs holds the scores, by name or position.
        class_names: The name of each of the model's classes, in its order, if it does not record them.

    Example:
        >>> import torch, guard
        >>> x, y = torch.rand(8, 3, 32, 32), torch.arange(8) % 2
        >>> guard.evaluate(lambda x: torch.eye(2)[[0] * len(x)], (x, y)).per_class
        [1.0, 0.0]
    """
    device, names = device_of(model), class_names or getattr(model, "class_names", None)
    if isinstance(model, Adapter) and isinstance(data, str | os.PathLike):
        stored = Stored(data)
        data = stored.read("test", model.shape_for(stored, attack is not None), names, model.pixel_range)
    data, pick = opened(data, "test", model), Picker(output, len(names) if names else None)

    def ask(images: Tensor, predictions: _Predictions) -> None:
        if transform:
            images = torch.stack([transform(image) for image in images])
        predictions.add(model(images.to(device)), len(images))

    labels: list[Tensor] = []
    clean, triggered = _Predictions(pick), _Predictions(pick)
    with evaluating(model) if isinstance(model, nn.Module) else nullcontext(), torch.no_grad():
        for batch in read_batches(data, batch_size=batch_size):
            check_batch(batch._replace(ids=torch.arange(len(batch.y)) + sum(map(len, labels))))
            if attack:
                require_unit_range(batch.x, "Pass the normalisation as transform=, to follow the trigger.")
            ask(batch.x, clean)
            if attack:
                ask(attack.apply(batch.x), triggered)
            labels.append(batch.y)

    y, own = torch.cat(labels), class_names_of(data)
    if (outputs := relabelling(data, names)) is not None:
        y = outputs[y]
    elif class_names and not own and set(map(str, y.tolist())) <= set(map(canonical, class_names)):
        y = outputs_for([str(label) for label in y.tolist()], class_names)
    pick.classes = pick.classes or len(own or ()) or max(2, int(y.max()) + 1)
    predicted, classes = clean.finish(names or own), clean.classes
    if y.max() >= classes:
        raise ValueError(f"The data has label {int(y.max())}, but the model has only {classes} outputs.")
    correct = predicted == y
    warnings = _collapse_warnings(predicted, y)
    if not (clean.by_name or outputs is not None or (names and own in (None, list(names)))):
        warnings += _check_order(predicted, y, classes, own)
    figures: dict[str, Any] = {}
    if attack:
        attack.labels.check(classes)
        goal, under_attack = attack.labels.goal(y, classes), triggered.finish(names or own)
        victims = goal != y
        if not victims.any():
            raise ValueError("The data holds no image that the attack would send to another class.")
        figures["attack_success"] = _share((under_attack == goal)[victims])
        figures["recovery"] = _share((under_attack == y)[victims])
        if targets := attack.labels.targets:
            figures["target_accuracy"] = _share(correct[torch.isin(y, torch.tensor(targets))])
        warnings += [
            f"The model never predicts target class {target} on clean images. "
            "A low attack success then shows a lost class, not a defence."
            for target in targets
            if not (predicted == target).any() and (y == target).any()
        ]
    per_class = [_share(correct[y == label]) for label in range(classes)]
    return Evaluation(_share(correct), per_class, len(y), warnings=tuple(warnings), **figures)


class _Predictions:
    """The class that a model gives each image.

    Most answers are reduced at once. Those that cannot be read without the number of classes or the
    range of all the scores wait for ``finish``.
    """

    def __init__(self, pick: Picker) -> None:
        self.classes, self.by_name = 0, False
        self._pick = pick
        self._read: list[Tensor] = []
        self._waiting: list[tuple[Any, int]] = []

    def add(self, answer: Any, images: int) -> None:
        with suppress(AmbiguousOutputError):
            scores = None if self._waiting else self._pick(answer, images)
            if isinstance(scores, Tensor) and scores.shape[1] > 1:
                return self._reduce(scores)
        outputs = named_outputs(answer, images).items()
        self._waiting.append(({k: v.cpu() if isinstance(v, Tensor) else v for k, v in outputs}, images))

    def finish(self, names: Sequence[str] | None) -> Tensor:
        if self._waiting:
            picked = [self._pick(*each) for each in self._waiting]
            self.by_name = not all(isinstance(each, Tensor) for each in picked)
            tables = [in_class_order(each, self._pick.classes, names) for each in picked]
            if len({table.shape[1] for table in tables}) > 1:  # Some batches had only the second class.
                tables = [_as_two_classes(table) for table in tables]
            self._reduce(_as_two_classes(torch.cat(tables)))
        return torch.cat(self._read)

    def _reduce(self, scores: Tensor) -> None:
        if scores.isnan().any():
            raise ValueError("The model returned NaN scores.")
        self.classes = scores.shape[1]
        self._read.append(scores.argmax(1).cpu())


def _as_two_classes(scores: Tensor) -> Tensor:
    return Form.of(scores).read(scores) if scores.shape[1] == 1 and scores.isfinite().all() else scores


def _check_order(predicted: Tensor, labels: Tensor, outputs: int, names: list[str] | None) -> list[str]:
    """Look for signs that the data's classes are not the model's outputs in the same order.

    With spare outputs that is an error, because nothing says which ones the data lacks.
    """
    usual = {int(label): int(predicted[labels == label].mode().values) for label in labels.unique()}
    moved = {label: output for label, output in usual.items() if label != output}
    known = len(names) if names else int(labels.max()) + 1
    spare = any(output >= known for output in moved.values())
    # A model that is merely bad sends several classes to one output, and gains little by renaming them.
    renamed = sum(int(labels[predicted == output].bincount().max()) for output in set(usual.values()))
    fits = len(usual) > 1 and len(set(usual.values())) > 0.75 * len(usual)
    shuffled = fits and (renamed - int((predicted == labels).sum())) / len(labels) > 0.2
    guessed = names is not None and not all(name.isdecimal() for name in names)
    signs = some_of([f"class {name_class(label, names)}: output {output}" for label, output in moved.items()])
    advice = f"Name the model's classes in order, with class_names= or --classes. Most images go:{signs}"
    if spare and (guessed or shuffled):
        raise ValueError(f"The model has {outputs} outputs, but the data has {known} classes. {advice}")
    return [f"The model's classes seem to be in another order than the data's. {advice}"] if shuffled else []


def _share(hits: Tensor) -> float:
    return int(hits.sum()) / len(hits) if len(hits) else math.nan


def _collapse_warnings(predicted: Tensor, labels: Tensor) -> list[str]:
    favourite = int(predicted.mode().values)
    others = labels != favourite
    if not _share(predicted[others] == favourite) >= COLLAPSE:
        return []
    share = _share(predicted == favourite)
    return [f"The model has collapsed: it predicts class {favourite} for {share:.0%} of the clean images."]
