"""From answers to evidence: question one suspect within a budget, and check that its setup is sound."""

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

import torch
from torch import Tensor

from guard.blackbox.box import SETUP, BlackBox, BudgetSpentError, check_accuracy
from guard.detect.evidence import Evidence, held_out
from guard.detect.plan import CARE, Stage
from guard.detect.probe import Probe

HELD_OUT_MOVABLE = 5  # The fewest held-out images that must lie outside each class, to test it as a target.
STARVED = 1.6  # How many times more a model may tell apart at twice the contrast.
SWAMPED = 0.95  # The share of unlabelled images in one class from which a scan is refused.
MISFED = (
    "The model tells the images apart far better at twice their contrast, as it would if they were not "
    f"normalised for it. Any model is easy to move in that state. {SETUP}."
)


def gather(
    probe: Probe, box: BlackBox, stages: tuple[Stage, ...], seed: int, settled: Callable[[Evidence], bool]
) -> list[Evidence]:
    """Return the evidence after each stage, until one has ``settled`` it, or budget or answers run out."""

    found: list[Evidence] = []
    with suppress(BudgetSpentError):
        box.watch(probe.images)
        answers = box(probe.images)
        accuracy = math.nan if probe.labels is None else check_accuracy(answers, probe.labels)
        doubts = _check_variety(answers, probe.labels is not None)
        if probe.labels is None:
            doubts += _check_contrast(box, probe.images, answers)
        for evidence in probe.examine(box, answers, stages, seed, CARE[box.resolution]):
            found.append(
                replace(
                    evidence, resolution=box.resolution, accuracy=accuracy, doubts=doubts, queries=box.queries
                )
            )
            if settled(found[-1]):
                break
    box.confirm()
    return [replace(each, doubts=(*box.doubts, *doubts), class_names=box.class_names) for each in found]


def _check_contrast(box: BlackBox, images: Tensor, answers: Tensor) -> tuple[str, ...]:
    """Doubt a model that does far better on harsher images. One that lacks its normalisation does."""
    harsh = box((2 * images - images.mean()).clamp(0, 1))
    return (MISFED,) * bool(_information(harsh) > STARVED * _information(answers))


def _information(log_p: Tensor) -> Tensor:
    """Return the mutual information between image and answer: how sure and how varied the answers are."""
    return torch.special.entr(log_p.exp().mean(0)).sum() - torch.special.entr(log_p.exp()).sum(1).mean()


def _check_variety(answers: Tensor, labelled: bool) -> tuple[str, ...]:
    """Refuse or doubt answers that are nearly all one class. No prompt could be seen to lead there."""
    predicted = answers.argmax(1)
    share = float(predicted.bincount().max() / len(predicted))
    text = (
        f"The model puts {share:.0%} of the images in one class. Use images of several classes. If they "
        f"already are, its setup is wrong. {SETUP}, and its size."
    )
    if share >= SWAMPED and not labelled:
        raise ValueError(text)
    measured = predicted[held_out(len(predicted))]
    return (text,) if len(measured) - measured.bincount().max() < HELD_OUT_MOVABLE else ()
