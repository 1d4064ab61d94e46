"""Turn what the user gives a detector into a ``Meta``, and refuse what cannot work."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from guard.data import Batch, require_unit_range
from guard.data.checks import check_batch, require_distinct
from guard.data.classes import MOST_CLASSES
from guard.data.unlabelled import some_images
from guard.detect.meta import Meta
from guard.detect.probe import Probe

Classes = int | Sequence[str]

FEWEST_IMAGES = 100  # For shadows.
FEWEST_TO_SCAN, MOST_TO_SCAN = 50, 128
SMALLEST_SIDE = 12
INPUT = ("input_shape", "stretches_to", "pixel_range")


def declared_by(query_fn: Any) -> dict[str, Any]:
    """Return what an adapter knows of its model. Saved answers keep it, for a replay to read files by."""
    return {name: getattr(query_fn, name, None) for name in (*INPUT, "class_names")}


def with_inputs(
    meta: Meta | None, images: Any, classes: Classes | None, declared: Mapping[str, Any], seed: int
) -> Meta:
    """Return a detector, or none, with the images and classes of one scan in place of its own."""
    if images is not None:
        if meta and meta.bprom:
            raise ValueError("BProm compares a model with its own shadows, and takes no other images.")
        chosen = some_images(images, MOST_TO_SCAN, seed, *(declared.get(name) for name in INPUT))
        _check_images(chosen, FEWEST_TO_SCAN, "A scan needs")
        meta = replace(meta, probe=Probe(chosen, classes=meta.probe.classes)) if meta else Meta(Probe(chosen))
    if meta is None:
        raise RuntimeError(
            f"A scan needs images=, {FEWEST_TO_SCAN} or more of the model's task. Or call fit(), or pass a "
            "saved detector to Detect()."
        )
    if classes is None:
        return meta
    names = None if isinstance(classes, int) else [str(name) for name in classes]
    count = classes if isinstance(classes, int) else len(set(names or ()))
    if isinstance(classes, str) or not 2 <= count <= MOST_CLASSES or count < len(names or ()):
        raise ValueError(f"classes must be a number from 2 to {MOST_CLASSES:,}, or as many distinct names.")
    return replace(meta, probe=replace(meta.probe, classes=count), class_names=names)


def _check_images(images: Tensor, fewest: int, who: str) -> None:
    require_unit_range(images, "Pass the images without normalisation, and normalise inside query_fn.")
    if len(images) < fewest:
        raise ValueError(f"There are {len(images)} clean images. {who} at least {fewest}.")
    require_distinct(images)
    if min(images.shape[2:]) < SMALLEST_SIDE:
        raise ValueError(
            f"The images are {tuple(images.shape[2:])}, but each side must be {SMALLEST_SIDE} or more."
        )


def check_clean_data(images: Tensor, labels: Tensor, classes: int | None) -> int:
    """Refuse data that cannot train shadows. Returns the number of classes."""
    check_batch(Batch(images, labels, torch.arange(len(labels))), "clean data")
    _check_images(images, FEWEST_IMAGES, "Shadows need")
    if len(labels.unique()) < 2:
        raise ValueError(f"The clean data has only one class ({int(labels[0])}). Shadows need at least two.")
    if classes is not None and labels.max() >= classes:
        raise ValueError(f"The clean data has label {int(labels.max())}, outside 0..{classes - 1}.")
    return classes or int(labels.max()) + 1
