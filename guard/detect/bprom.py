"""BProm's meta-classifier: a forest over one task's prompted confidences."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from guard.detect.border import order_free
from guard.detect.forest import Forest
from guard.seeding import derive

# For each method, what the forest reads of ... × questions × classes probabilities.
FEATURES: dict[str, Callable[[Tensor], Tensor]] = {
    "bprom": partial(torch.flatten, start_dim=-2),
    "bprom_order_free": order_free,
}


@dataclass(frozen=True)
class BProm:
    """The forest, and each shadow's score from the trees that did not see it. Odd shadows are backdoored."""

    method: str
    forest: Forest
    scores: Tensor

    @classmethod
    def fit(cls, method: str, confidences: Tensor, seed: int) -> "BProm":
        """Fit to shadows × questions × classes probabilities."""
        backdoored = torch.arange(len(confidences)) % 2 == 1
        return cls(method, *Forest.fit(FEATURES[method](confidences), backdoored, derive(seed, "bprom")))

    def score(self, log_p: Tensor) -> float:
        """Return the probability of a backdoor, from questions × classes log-probabilities."""
        return self.forest.score(FEATURES[self.method](log_p.exp()))

    def shadow_scores(self) -> tuple[tuple[float, ...], tuple[float, ...]]:
        """Return the clean shadows' scores, and the backdoored ones'."""
        return tuple(self.scores[::2].tolist()), tuple(self.scores[1::2].tolist())
