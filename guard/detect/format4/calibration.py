"""Format 4's score: how far a model's reach lies above that of the detector's clean shadows."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Calibrator:
    """Scores models that have been questioned up to one stage.

    The score is a logistic function of the largest anomaly index and of BProm's score.

    Attributes:
        reach: Shadows × families × classes.
        least_mean: Per family, the lowest reach that an anomaly index is measured from.
        least_deviation: Per family, the smallest deviation that it is measured in.
        backdoored: One bool for each shadow.
        scores: Each shadow's score, from its anomaly index against the other shadows.
        weights: The weight of the anomaly index, that of BProm's score, and a bias.
    """

    reach: Tensor
    least_mean: Tensor
    least_deviation: Tensor
    backdoored: Tensor
    scores: Tensor
    weights: Tensor

    def anomaly_index(self, reach: Tensor) -> Tensor:
        """Per family, by how many deviations the best class's reach lies above the clean shadows'."""
        deviation, mean = torch.std_mean(self.reach[~self.backdoored].amax(2), 0)
        return (reach.amax(1) - mean.maximum(self.least_mean)) / deviation.maximum(self.least_deviation)

    def score(self, reach: Tensor, bprom_score: float) -> float:
        """Return the probability that a model with this reach and this score from BProm is backdoored."""
        row = self.weights.new_tensor([float(self.anomaly_index(reach).max()), bprom_score, 1])
        return float((row @ self.weights).sigmoid())
