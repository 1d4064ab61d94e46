"""The meta-classifier, with all else that a scan needs."""

from dataclasses import asdict, dataclass

import torch
from torch import Tensor

from guard import storage
from guard.detect import format1
from guard.detect.border import External
from guard.detect.forest import Forest
from guard.detect.judge import Judge
from guard.detect.probe import Evidence, Probe, Stage
from guard.detect.search import Effort
from guard.detect.study import Studies
from guard.seeding import derive


@dataclass(frozen=True)
class Meta:
    """A fitted detector.

    BProm's forest turns thousands of confidences into one score. A judge weighs that score with the
    reach of the trigger-shaped prompts, which the confidences would otherwise drown.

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
        judges = []
        for index, stage in enumerate(probe.stages):
            honest = torch.tensor([family.honest for family in probe.searched(index + 1).values()])
            reach = shadows.reach[:, index, : len(honest)]
            judges.append(Judge.fit(reach, honest, scores * bool(stage.generations), shadows.backdoored))
        accuracy = float(shadows.accuracy[~shadows.backdoored].median())
        return cls(probe, bprom, tuple(judges), accuracy, class_names)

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
            if "forest" in parts:
                parts |= storage.nest("forest", vars(parts.pop("forest")))
            tensors |= storage.nest(f"stage{index}", parts)
        fields = {
            "classes": probe.classes,
            "stages": [asdict(stage) for stage in probe.stages],
            "ranked": probe.ranked,
            "accuracy": self.accuracy,
            "class_names": self.class_names,
        }
        storage.save(path, "detector", fields, tensors)

    @classmethod
    def load(cls, path: storage.StrPath) -> "Meta":
        fields, tensors = storage.load(path, "detector")
        if "stages" not in fields:
            fields, tensors = format1.migrate(fields, tensors)
        stages = tuple(
            Stage(
                **stage | {"efforts": {name: Effort(**effort) for name, effort in stage["efforts"].items()}}
            )
            for stage in fields["stages"]
        )
        external = External(**storage.unnest("external", tensors))
        ranked = fields.get("ranked", True)
        probe = Probe(tensors["images"], tensors["labels"], external, fields["classes"], stages, ranked)
        judges = tuple(_judge(storage.unnest(f"stage{index}", tensors)) for index in range(len(stages)))
        bprom = Forest(**storage.unnest("bprom", tensors))
        return cls(probe, bprom, judges, fields["accuracy"], fields["class_names"])


def _judge(parts: dict[str, Tensor]) -> Judge:
    floors = {"least_usual": torch.tensor(0.0), "least_spread": torch.tensor(0.1)}  # Those before format 4.
    common = {name: (floors | parts)[name] for name in Judge.__match_args__}
    forest = storage.unnest("forest", parts)
    return format1.ForestJudge(**common, forest=Forest(**forest)) if forest else Judge(**common)
