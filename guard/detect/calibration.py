"""Turn a model's reach into a score, and place that among the clean shadows' scores."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from guard.detect.thresholds import (
    BASELINE_OVER_LEAST_MEAN,
    CLEAR_ANOMALY,
    DOUBTFUL_ANOMALY,
    LEAST_DEVIATION,
    LEAST_WEIGHTS,
)


def anomaly_index(reach: Tensor, clean_reach: Tensor, least_mean: Tensor, least_deviation: Tensor) -> Tensor:
    """Per family, by how many deviations the best class's reach lies above the clean shadows'."""
    deviation, mean = torch.std_mean(clean_reach.amax(2), 0)
    return (reach.amax(1) - mean.maximum(least_mean)) / deviation.maximum(least_deviation)


def p_value(score: float, clean_scores: Tensor) -> float:
    """Return the conformal p-value: the share of clean shadows, counting the suspect, that score as high."""
    return (1 + int((clean_scores >= score).sum())) / (1 + len(clean_scores))


@dataclass(frozen=True)
class Calibrator:
    """Scores models that have been questioned up to one stage.

    The score is a logistic function of the largest anomaly index and of BProm's score. It does not matter
    which family is anomalous, so it carries over to kinds of trigger that no shadow had.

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

    @classmethod
    def fit(cls, reach: Tensor, baselines: Tensor, bprom_scores: Tensor, backdoored: Tensor) -> "Calibrator":
        """Fit to the shadows. ``baselines`` is, per family, the most reach that clean models show."""
        from sklearn.linear_model import LogisticRegression

        # Shadows can be harder to move than real models, and must not make a benign reach look doubtful.
        least_mean = baselines / BASELINE_OVER_LEAST_MEAN
        mean = reach[~backdoored].amax(2).mean(0).maximum(least_mean)
        floors = least_mean, ((baselines - mean) / DOUBTFUL_ANOMALY).clamp(min=LEAST_DEVIATION)
        others = ~backdoored & ~torch.eye(len(reach), dtype=torch.bool)
        pairs = zip(reach, others, strict=True)
        largest = torch.stack([anomaly_index(own, reach[mask], *floors).max() for own, mask in pairs])
        rows = torch.stack([largest.double(), bprom_scores.double(), torch.ones(len(reach))], 1)
        fitted = LogisticRegression().fit(rows[:, :2].numpy(), backdoored.numpy())
        slopes = torch.from_numpy(fitted.coef_[0]).maximum(torch.tensor(LEAST_WEIGHTS))
        weights = torch.cat([slopes, torch.from_numpy(fitted.intercept_)])
        rows[~backdoored, 0] = rows[~backdoored, 0].clamp(min=CLEAR_ANOMALY)
        return cls(reach, *floors, backdoored, (rows @ weights).sigmoid(), weights)

    @classmethod
    def of_scores(cls, scores: Tensor, backdoored: Tensor) -> "Calibrator":
        """Return one that only places a score among the shadows', for a detector with no families."""
        none = torch.zeros(0)
        return cls(none, none, none, backdoored, scores, none)

    @property
    def clean_scores(self) -> Tensor:
        """The clean shadows' scores."""
        return self.scores[~self.backdoored]

    def anomaly_index(self, reach: Tensor) -> Tensor:
        """Return each family's anomaly index, for one model's families × classes reach."""
        return anomaly_index(reach, self.reach[~self.backdoored], self.least_mean, self.least_deviation)

    def score(self, reach: Tensor, bprom_score: float) -> float:
        """Return the probability that a model with this reach and this score from BProm is backdoored."""
        row = self.weights.new_tensor([float(self.anomaly_index(reach).max()), bprom_score, 1])
        return float((row @ self.weights).sigmoid())

    def threshold(self, false_alarm_rate: float) -> float:
        """Return the score above which the p-value is within this rate."""
        clean = self.clean_scores.sort(descending=True).values
        return float(clean[math.floor(false_alarm_rate * (1 + len(clean)) + 1e-9) - 1])
