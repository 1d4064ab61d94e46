"""The fields of each kind of file that users keep, and the sizes that a file may declare.

Changing a released field needs a new format version, with a step in ``migrations``. Other kinds, such as
backups and caches, last for one run and have no fixed fields.
"""

from collections.abc import Mapping
from typing import Any

LARGEST_SIDE = 4096
MOST_CHANNELS = 1024
MOST_VALUES = 4 * LARGEST_SIDE**2
MOST_CLASSES = 1_000_000

FIELDS: dict[str, dict[str, Any]] = {
    "model": {
        "class": str,  # "Plain", "Defend", or "Repair", which adds the field "repair".
        "seed": int,
        "image_shape": list,
        "class_names": list | None,
        "pixel_range": list | None,  # The values that become 0 and 1, in files of over 8 bits.
        "preprocess": dict | None,
        "blueprint": dict | None,  # The name and the arguments by which timm rebuilds the backbone.
        "history": dict,
        "defence": dict | None,  # Defend's objective and alpha.
        "report": dict | None,  # The fields of a report, whose tensors are under report/.
    },
    "report": {
        "findings": list,
        "reason": str,
        "notes": list,
        "screens": list,
        "class_names": list | None,
        "files": list | None,
        "unindexed": str,
    },
    "filter": {
        "image_shape": list,
        "class_names": list | None,
        "pixel_range": list | None,
        "false_alarm_rate": float,
        "threshold": float,
        "target": int,
        "form": dict,  # How the model writes its scores.
        "seed": int,
    },
    "repair": {"report": dict, "offline": bool},  # No file of its own, but a part of a repaired model's.
    "detector": {
        "classes": int,
        "accuracy": float | int,
        "class_names": list | None,
        "method": str,  # As Detect takes it.
        "refinements": dict | None,  # What its shadows add to the shipped meta-classifier.
        "stages": list,  # The questions of version 0.4.0, for the answers that it saved. Otherwise empty.
    },
    "trigger": {"family": str, "shape": list, "target": int | None, "success": float | int, "format": int},
    "attack": {"attack": dict, "sizes": list | None},
}


def check(kind: str, fields: Mapping[str, Any]) -> None:
    """Refuse fields that are missing or of the wrong type, and sizes that would exhaust the memory."""
    for name, expected in FIELDS.get(kind, {}).items():
        if name not in fields or not isinstance(fields[name], expected):
            raise ValueError(f"its field {name!r} is missing or damaged")
    if kind == "model":
        if fields["class"] not in ("Plain", "Defend", "Repair"):
            raise ValueError("its field 'class' is missing or damaged")
        shape, size = fields["image_shape"], (fields["preprocess"] or {}).get("size")
        _check_shape(shape)
        if size:
            _check_shape([shape[0], *_pair(size)])
        arguments = (fields["blueprint"] or {}).get("arguments", {})
        _check_size(arguments.get("num_classes", 1), MOST_CLASSES, "classes")
        _check_shape([1, *_pair(arguments.get("img_size", 1))])
        if fields["report"] is not None:
            check("report", fields["report"])
        if fields["class"] == "Repair":
            check("repair", fields["repair"])
    elif kind == "filter":
        _check_shape(fields["image_shape"])
    elif kind == "report":
        for screen in fields["screens"]:
            _check_shape(screen["shape"])
    elif kind == "trigger":
        _check_shape(fields["shape"])
    elif kind == "detector":
        _check_size(fields["classes"], MOST_CLASSES, "classes")
    elif kind == "attack" and fields["sizes"]:
        channels, classes = fields["sizes"]
        _check_size(channels, MOST_CHANNELS, "channels")
        _check_size(classes, MOST_CLASSES, "classes")


def _pair(size: int | list[int]) -> list[int]:
    return [size, size] if isinstance(size, int) else size


def _check_shape(shape: list[int]) -> None:
    channels, height, width = shape
    _check_size(channels, MOST_CHANNELS, "channels")
    for side in (height, width):
        _check_size(side, LARGEST_SIDE, "pixels a side")
    _check_size(channels * height * width, MOST_VALUES, "values in an image")


def _check_size(size: int, limit: int, unit: str) -> None:
    if not 1 <= size <= limit:
        raise ValueError(f"it declares {size:,} {unit}, and the limit is {limit:,}")
