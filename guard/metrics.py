"""Measure a classifier, on clean images and under an attack."""

import math
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from guard.data import Data, read_batches, require_unit_range
from guard.data.arrays import Transform
from guard.data.checks import check_batch
from guard.data.classes import relabelling
from guard.data.convert import as_tensor
from guard.data.stored import opened
from guard.models.anatomy import device_of, evaluating, logits_of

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
        warnings: Reasons why the figures flatter the model.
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
) -> Evaluation:
    """Measure accuracy and, given an attack, how well its trigger works.

    Args:
        model: A module or function from N×C×H×W images to N×K scores.
        data: Labelled, unpoisoned images. With ``attack`` they must lie in [0, 1].
        attack: Supplies the trigger and the labels that it aims for.
        transform: What comes after the trigger, such as normalisation. It gets one image at a time.
        batch_size: 64 by default. A DataLoader keeps its own.

    Example:
        >>> import torch, guard
        >>> x, y = torch.rand(8, 3, 32, 32), torch.arange(8) % 2
        >>> guard.evaluate(lambda x: torch.eye(2)[[0] * len(x)], (x, y)).per_class
        [1.0, 0.0]
    """
    device, data = device_of(model), opened(data, "test", model)

    def scores(images: Tensor) -> Tensor:
        if transform:
            images = torch.stack([transform(image) for image in images])
        output = as_tensor(logits_of(model(images.to(device))))
        if output.ndim != 2 or len(output) != len(images):
            raise ValueError(f"The model must return N×K scores, but returned shape {tuple(output.shape)}.")
        if output.isnan().any():
            raise ValueError("The model returned NaN scores.")
        return output.cpu()

    labels: list[Tensor] = []
    clean, triggered = [], []
    with evaluating(model) if isinstance(model, nn.Module) else nullcontext(), torch.no_grad():
        for batch in read_batches(data, batch_size=batch_size):
            check_batch(batch._replace(ids=torch.arange(len(batch.y)) + sum(map(len, labels))))
            if attack:
                require_unit_range(batch.x, "Pass the normalisation as transform=, to follow the trigger.")
                triggered.append(scores(attack.apply(batch.x)).argmax(1))
            output = scores(batch.x)
            labels.append(batch.y)
            clean.append(output.argmax(1))

    y, predicted, classes = torch.cat(labels), torch.cat(clean), output.shape[1]
    if (outputs := relabelling(data, getattr(model, "class_names", None))) is not None:
        y = outputs[y]
    if y.max() >= classes:
        raise ValueError(f"The data has label {int(y.max())}, but the model has only {classes} outputs.")
    correct = predicted == y
    warnings = _collapse_warnings(predicted, y)
    figures: dict[str, Any] = {}
    if attack:
        attack.labels.check(classes)
        goal, under_attack = attack.labels.goal(y, classes), torch.cat(triggered)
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


def _share(hits: Tensor) -> float:
    return int(hits.sum()) / len(hits) if len(hits) else math.nan


def _collapse_warnings(predicted: Tensor, labels: Tensor) -> list[str]:
    favourite = int(predicted.mode().values)
    others = labels != favourite
    if not _share(predicted[others] == favourite) >= COLLAPSE:
        return []
    share = _share(predicted == favourite)
    return [f"The model has collapsed: it predicts class {favourite} for {share:.0%} of the clean images."]
