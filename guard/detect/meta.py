"""The meta-classifier, with all else that a scan needs."""

import math
from dataclasses import asdict, dataclass
from typing import Any

import torch
from torch import Tensor

from guard import storage
from guard.detect.border import External
from guard.detect.forest import Forest
from guard.detect.probe import Evidence, Probe, Stage
from guard.detect.search import Effort
from guard.detect.study import Studies
from guard.seeding import derive

LEAST_SPREAD = 0.05  # Keeps a family that moves no clean shadow from magnifying noise.


@dataclass(frozen=True)
class Judge:
    """Scores models that have been questioned up to one stage.

    Attributes:
        forest: Gives the score.
        reach: Shadows × families × classes.
        backdoored: Which shadows were.
        scores: Each shadow's score, from trees that did not train on it.
    """

    forest: Forest
    reach: Tensor
    backdoored: Tensor
    scores: Tensor

    @classmethod
    def fit(cls, reach: Tensor, bprom_scores: Tensor, backdoored: Tensor, seed: int) -> "Judge":
        rows = _features(reach, reach[~backdoored], bprom_scores)
        forest, scores = Forest.fit(rows, backdoored, seed, rising=True)
        return cls(forest, reach, backdoored, scores)

    def score(self, reach: Tensor, bprom_score: float) -> float:
        rows = _features(reach[None], self.reach[~self.backdoored], torch.tensor([bprom_score]))
        return self.forest.score(rows[0])

    def p_value(self, score: float) -> float:
        """The conformal p-value: the share of clean shadows, counting the suspect, that score as high."""
        clean = self.scores[~self.backdoored]
        return (1 + int((clean >= score).sum())) / (1 + len(clean))

    def threshold(self, false_alarm_rate: float) -> float:
        """The score above which the p-value is within this rate."""
        clean = self.scores[~self.backdoored].sort(descending=True).values
        return float(clean[math.floor(false_alarm_rate * (1 + len(clean)) + 1e-9) - 1])

    def surprise(self, reach: Tensor) -> Tensor:
        """Per family, by how many deviations it moves the suspect further than it moves clean shadows."""
        return _surprise(reach[None], self.reach[~self.backdoored])[0]


@dataclass(frozen=True)
class Meta:
    """A fitted detector.

    BProm's forest turns thousands of confidences into one score. A judge weighs that score with the
    few features of the trigger-shaped prompts, which the confidences would otherwise drown.

    Attributes:
        probe: What is asked of a model. It holds some of the user's clean images.
        bprom: The forest over prompted confidences.
        judges: One for each stage of the probe.
        accuracy: The clean shadows' median accuracy.
        class_names: Those of the clean data, if it had any.
    """

    probe: Probe
    bprom: Forest
    judges: tuple[Judge, ...]
    accuracy: float
    class_names: list[str] | None = None

    @classmethod
    def fit(cls, probe: Probe, shadows: Studies, seed: int, class_names: list[str] | None = None) -> "Meta":
        bprom, scores = Forest.fit(shadows.confidences, shadows.backdoored, derive(seed, "bprom"))
        judges = tuple(
            Judge.fit(reach, scores * bool(stage.generations), shadows.backdoored, derive(seed, "forest"))
            for stage, reach in zip(probe.stages, shadows.reach.unbind(1), strict=True)
        )
        return cls(probe, bprom, judges, float(shadows.accuracy[~shadows.backdoored].median()), class_names)

    @property
    def clean_shadows(self) -> int:
        return int((~self.judges[0].backdoored).sum())

    def bprom_score(self, evidence: Evidence) -> float:
        return 0.0 if evidence.confidences is None else self.bprom.score(evidence.confidences)

    def save(self, path: storage.StrPath) -> None:
        probe = self.probe
        tensors = {"images": probe.images, "labels": probe.labels}
        tensors |= storage.nest("external", vars(probe.external)) | storage.nest("bprom", vars(self.bprom))
        for index, judge in enumerate(self.judges):
            parts = dict(vars(judge))
            parts |= storage.nest("forest", vars(parts.pop("forest")))
            tensors |= storage.nest(f"stage{index}", parts)
        fields = {
            "classes": probe.classes,
            "stages": [asdict(stage) for stage in probe.stages],
            "accuracy": self.accuracy,
            "class_names": self.class_names,
        }
        storage.save(path, "detector", fields, tensors)

    @classmethod
    def load(cls, path: storage.StrPath) -> "Meta":
        fields, tensors = storage.load(path, "detector")
        if "stages" not in fields:
            fields, tensors = _from_format_1(fields, tensors)
        stages = tuple(
            Stage({name: Effort(**effort) for name, effort in stage["efforts"].items()}, stage["generations"])
            for stage in fields["stages"]
        )
        external = External(**storage.unnest("external", tensors))
        probe = Probe(tensors["images"], tensors["labels"], external, fields["classes"], stages)
        judges = tuple(
            Judge(Forest(**storage.unnest("forest", part)), part["reach"], part["backdoored"], part["scores"])
            for part in (storage.unnest(f"stage{index}", tensors) for index in range(len(stages)))
        )
        bprom = Forest(**storage.unnest("bprom", tensors))
        return cls(probe, bprom, judges, fields["accuracy"], fields["class_names"])


def _from_format_1(
    fields: dict[str, Any], tensors: dict[str, Tensor]
) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Format 1 had one stage, whose questions were not in the file."""
    efforts = {"patch": Effort(2000, 16, 10), "wave": Effort(300, 4, 10), "noise": Effort(60, 0, 10)}
    added = {"stages": [asdict(Stage(efforts, generations=50))], "accuracy": 0.0, "class_names": None}
    return fields | added, tensors | storage.nest("stage0", tensors)


def _surprise(reach: Tensor, clean_reach: Tensor) -> Tensor:
    """Models × families: how far the best class's reach lies above the clean shadows', in deviations."""
    spread, usual = torch.std_mean(clean_reach.amax(2), 0)
    return (reach.amax(2) - usual) / spread.clamp(min=LEAST_SPREAD)


def _features(reach: Tensor, clean_reach: Tensor, bprom_scores: Tensor) -> Tensor:
    """One row per model. No feature depends on which class is the target."""
    first, second = reach.topk(2, dim=2).values.unbind(2)
    strongest = _surprise(reach, clean_reach).amax(1, keepdim=True)
    return torch.cat([first, first - second, strongest, bprom_scores.float()[:, None]], 1)
