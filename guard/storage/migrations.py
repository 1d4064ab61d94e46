"""Bring a file of any earlier format up to today's. No other code knows of old formats."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

FORMAT_VERSION = 5

Parts = tuple[dict[str, Any], dict[str, Tensor]]


def migrate(kind: str, version: int, fields: dict[str, Any], tensors: dict[str, Tensor]) -> Parts:
    """Return the fields and the tensors as ``FORMAT_VERSION`` has them."""
    # Format 4 marked the older detectors that it had opened and saved again as "ranked".
    if kind == "detector" and (version < 4 or fields.get("ranked")):
        raise ValueError(
            "it is a detector from before version 0.4.0, and those have known faults. "
            "Fit it again, with guard calibrate or guard.Detect().fit"
        )
    for applies_to, last_version, step in STEPS:
        if kind == applies_to and version <= last_version:
            fields, tensors = step(fields, tensors)
    return fields, tensors


def _model_from_1(fields: dict[str, Any], tensors: dict[str, Tensor]) -> Parts:
    return {"class_names": None, "preprocess": None} | fields, tensors


def _pixel_range_from_4(fields: dict[str, Any], tensors: dict[str, Tensor]) -> Parts:
    """Files of over 8 bits were always read on the full 16-bit scale."""
    return fields | {"pixel_range": [0, 65535]}, tensors


def _report_from_4(fields: dict[str, Any], tensors: dict[str, Tensor]) -> Parts:
    """A sample's status was coded in its score, and its label was not kept."""
    if fields["class"] != "Defend":
        return fields | {"defence": None, "report": None}, tensors
    old, scores = fields["report"], tensors.pop("scores")
    clean_label, poisoned = old["clean_label_targets"], scores > 0.5
    groups = [
        (
            [label for label in old["targets"] if label not in clean_label],
            "poisoned",
            "mislabelled",
            poisoned,
        ),
        (clean_label, "poisoned", "clean-label", poisoned),
        (old["doubtful"], "doubtful", "unconfirmed", (scores > 0.2) & ~poisoned),
    ]
    findings: list[dict[str, Any]] = []
    for classes, status, kind, members in groups:
        if classes:
            tensors[f"report/members/{len(findings)}"] = members.nonzero()[:, 0]
            findings.append(
                {"classes": classes, "status": status, "kind": kind, "kept": status == "doubtful"}
            )
    tensors |= {"report/scores": scores, "report/labels": torch.full(scores.shape, -1)}
    report = {
        "findings": findings,
        "reason": "",
        "notes": [],
        "screens": [],
        "class_names": old.get("class_names"),
        "files": None,
        "unindexed": old.get("unindexed", ""),
    }
    defence = {name: fields.pop(name) for name in ("objective", "alpha")}
    return fields | {"defence": defence, "report": report}, tensors


def _detector_from_4(fields: dict[str, Any], tensors: dict[str, Tensor]) -> Parts:
    """Its shadows were questioned in another way, so they cannot refine today's meta-classifier."""
    return fields | {"method": "guard", "refinements": None}, tensors


# Each applies, in this order, to files of its kind up to its version.
STEPS: list[tuple[str, int, Callable[[dict[str, Any], dict[str, Tensor]], Parts]]] = [
    ("model", 1, _model_from_1),
    ("model", 4, _pixel_range_from_4),
    ("model", 4, _report_from_4),
    ("detector", 4, _detector_from_4),
]
