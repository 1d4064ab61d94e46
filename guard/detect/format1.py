"""Detectors of format 1 asked fixed questions in one stage, and scored the answers with a second forest."""

from dataclasses import asdict, dataclass
from typing import Any

import torch
from torch import Tensor

from guard import storage
from guard.detect.forest import Forest
from guard.detect.judge import Judge
from guard.detect.probe import Stage
from guard.detect.search import Effort

STAGE = Stage({"patch": Effort(2000, 16, 10), "wave": Effort(300, 4, 10), "noise": Effort(60, 0, 10)}, 50)


@dataclass(frozen=True)
class ForestJudge(Judge):
    """Its forest takes the place of the weights, which are empty."""

    DOUBTFUL_SURPRISE = 5.0

    forest: Forest

    def score(self, reach: Tensor, bprom_score: float) -> float:
        first, second = reach.topk(2).values.unbind(1)
        rest = torch.tensor([float(self.surprise(reach).max()), bprom_score])
        return self.forest.score(torch.cat([first, first - second, rest]))


def migrate(fields: dict[str, Any], tensors: dict[str, Tensor]) -> tuple[dict[str, Any], dict[str, Tensor]]:
    added = {"stages": [asdict(STAGE)], "accuracy": 0.0, "class_names": None}
    judge = tensors | {"weights": torch.empty(0), "least_spread": torch.tensor(0.05)}
    return fields | added, tensors | storage.nest("stage0", judge)
