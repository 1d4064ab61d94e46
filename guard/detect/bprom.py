"""BProm's meta-classifier as published: a forest over one task's prompted confidences."""

from dataclasses import dataclass

import torch
from torch import Tensor

from guard.detect.forest import Forest
from guard.seeding import derive


@dataclass(frozen=True)
class BProm:
    """The forest, and each shadow's score from the trees that did not see it. Odd shadows are backdoored."""

    forest: Forest
    scores: Tensor

    @classmethod
    def fit(cls, confidences: Tensor, seed: int) -> "BProm":
        return cls(*Forest.fit(confidences, torch.arange(len(confidences)) % 2 == 1, derive(seed, "bprom")))

    def score(self, log_p: Tensor) -> float:
        """Return the probability of a backdoor, from questions × classes log-probabilities."""
        return self.forest.score(log_p.exp().flatten())

    def shadow_scores(self) -> tuple[tuple[float, ...], tuple[float, ...]]:
        """Return the clean shadows' scores, and the backdoored ones'."""
        return tuple(self.scores[::2].tolist()), tuple(self.scores[1::2].tolist())
