"""A detector's file. Every name in it is spelled out here, so that renaming an attribute cannot change it."""

from typing import Any

from torch import Tensor

from guard import storage
from guard.detect.border import External
from guard.detect.calibration import Calibrator
from guard.detect.forest import Forest
from guard.detect.meta import Meta
from guard.detect.probe import Probe, Stage
from guard.detect.search import Effort


def _same(*names: str) -> dict[str, str]:
    return {name: name for name in names}


# Each maps a name in the file to the attribute that it holds.
EFFORT = _same("starts", "rounds", "finalists", "contenders", "pairs")
STAGE = _same("generations", "pairs")
IMAGES = _same("images", "labels")
FOREST = _same("roots", "left", "right", "feature", "threshold", "value")
CALIBRATOR = _same("reach", "backdoored", "scores", "weights")
CALIBRATOR |= {"least_usual": "least_mean", "least_spread": "least_deviation"}


def save_detector(meta: Meta, path: storage.StrPath) -> None:
    """Write a fitted detector to one file."""
    probe = meta.probe
    tensors = _stored(probe, IMAGES) | storage.nest("external", _stored(probe.external, IMAGES))
    tensors |= storage.nest("bprom", _stored(meta.bprom, FOREST))
    for index, calibrator in enumerate(meta.calibrators):
        tensors |= storage.nest(f"stage{index}", _stored(calibrator, CALIBRATOR))
    stages = [
        {"efforts": {key: _stored(effort, EFFORT) for key, effort in stage.efforts.items()}}
        | _stored(stage, STAGE)
        for stage in probe.stages
    ]
    fields = {
        "classes": probe.classes,
        "stages": stages,
        "accuracy": meta.accuracy,
        "class_names": meta.class_names,
    }
    storage.save(path, "detector", fields, tensors)


def load_detector(path: storage.StrPath) -> Meta:
    """Read what ``save_detector`` wrote."""
    fields, tensors = storage.load(path, "detector")
    try:
        meta = _meta(fields, tensors)
        whole = bool(meta.probe.images.numel() and meta.probe.costs())
    except (AttributeError, KeyError, TypeError, ValueError):
        whole = False
    if not whole:
        raise ValueError(f"{path} holds a damaged detector. Fit it again.")
    return meta


def _meta(fields: dict[str, Any], tensors: dict[str, Tensor]) -> Meta:
    def part(prefix: str, names: dict[str, str]) -> dict[str, Any]:
        return _attributes(storage.unnest(prefix, tensors), names)

    stages = tuple(map(_stage, fields["stages"]))
    external = External(**part("external", IMAGES))
    probe = Probe(**_attributes(tensors, IMAGES), external=external, classes=fields["classes"], stages=stages)
    calibrators = tuple(Calibrator(**part(f"stage{index}", CALIBRATOR)) for index in range(len(stages)))
    return Meta(
        probe, Forest(**part("bprom", FOREST)), calibrators, fields["accuracy"], fields["class_names"]
    )


def _stage(stored: dict[str, Any]) -> Stage:
    efforts = {key: Effort(**_attributes(effort, EFFORT)) for key, effort in stored["efforts"].items()}
    return Stage(efforts, **_attributes(stored, STAGE))


def _stored(source: object, names: dict[str, str]) -> dict[str, Any]:
    return {name: getattr(source, attribute) for name, attribute in names.items()}


def _attributes(stored: dict[str, Any], names: dict[str, str]) -> dict[str, Any]:
    return {attribute: stored[name] for name, attribute in names.items()}
