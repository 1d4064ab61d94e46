"""A detector's file. Every name in it is spelled out here, so that renaming an attribute cannot change it."""

from typing import Any

from torch import Tensor

from guard import storage
from guard.detect import classifier
from guard.detect.border import External
from guard.detect.bprom import FEATURES, BProm
from guard.detect.forest import Forest
from guard.detect.format4.calibration import Calibrator
from guard.detect.format4.detector import Format4, Stage
from guard.detect.format4.search import Effort
from guard.detect.meta import Meta
from guard.detect.probe import Probe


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
    probe, old = meta.probe, meta.format4
    tensors = _stored(probe, IMAGES) | storage.nest("external", _stored(probe.external, IMAGES))
    if meta.bprom:
        tensors |= storage.nest("bprom", _stored(meta.bprom.forest, FOREST) | {"scores": meta.bprom.scores})
    if old:
        tensors |= storage.nest("bprom", _stored(old.forest, FOREST))
        for index, calibrator in enumerate(old.calibrators):
            tensors |= storage.nest(f"stage{index}", _stored(calibrator, CALIBRATOR))
    stages = [
        {"efforts": {key: _stored(effort, EFFORT) for key, effort in stage.efforts.items()}}
        | _stored(stage, STAGE)
        for stage in (old.stages if old else ())
    ]
    fields = {
        "classes": probe.classes,
        "accuracy": meta.accuracy,
        "class_names": meta.class_names,
        "method": meta.bprom.method if meta.bprom else "guard",
        "refinements": meta.refinements and classifier.to_fields(meta.refinements),
        "stages": stages,
    }
    storage.save(path, "detector", fields, tensors)


def load_detector(path: storage.StrPath) -> Meta:
    """Read what ``save_detector`` wrote."""
    fields, tensors = storage.load(path, "detector")
    try:
        meta = _meta(fields, tensors)
        judges = meta.bprom or meta.refinements or (meta.format4 and meta.format4.costs(meta.probe))
        whole = bool(meta.probe.images.numel() and meta.probe.shape and judges)
    except (AttributeError, KeyError, TypeError, ValueError):
        whole = False
    if not whole:
        raise ValueError(f"{path} holds a damaged detector. Fit it again.")
    return meta


def _meta(fields: dict[str, Any], tensors: dict[str, Tensor]) -> Meta:
    def part(prefix: str, names: dict[str, str]) -> dict[str, Any]:
        return _attributes(storage.unnest(prefix, tensors), names)

    external, bprom, old = External(**part("external", IMAGES)), None, None
    probe = Probe(**_attributes(tensors, IMAGES), external=external, classes=fields["classes"])
    if fields["method"] in FEATURES:
        bprom = BProm(fields["method"], Forest(**part("bprom", FOREST)), tensors["bprom/scores"])
    if stages := tuple(map(_stage, fields["stages"])):
        calibrators = tuple(Calibrator(**part(f"stage{index}", CALIBRATOR)) for index in range(len(stages)))
        old = Format4(stages, calibrators, Forest(**part("bprom", FOREST)))
    refinements = classifier.from_fields(fields["refinements"]) if fields["refinements"] else None
    return Meta(probe, fields["class_names"], fields["accuracy"], refinements, bprom, old)


def _stage(stored: dict[str, Any]) -> Stage:
    efforts = {key: Effort(**_attributes(effort, EFFORT)) for key, effort in stored["efforts"].items()}
    return Stage(efforts, **_attributes(stored, STAGE))


def _stored(source: object, names: dict[str, str]) -> dict[str, Any]:
    return {name: getattr(source, attribute) for name, attribute in names.items()}


def _attributes(stored: dict[str, Any], names: dict[str, str]) -> dict[str, Any]:
    return {attribute: stored[name] for name, attribute in names.items()}
