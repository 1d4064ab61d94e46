"""The meta-classifier, with all else that a scan needs."""

import math
from dataclasses import dataclass

import torch

from guard.detect.calibration import Calibrator
from guard.detect.forest import Forest
from guard.detect.pool import ShadowResults
from guard.detect.probe import Evidence, Probe
from guard.detect.thresholds import BENIGN_BASELINES, FALSE_ALARM_RATE


@dataclass(frozen=True)
class Meta:
    """A fitted detector: the questions that it asks, and how it scores the answers.

    BProm's forest turns thousands of confidences into one score. A calibrator weighs that score with the
    reach of the trigger-shaped prompts, which the confidences would otherwise drown.

    Attributes:
        probe: What is asked of a model. It holds some of the user's clean images.
        bprom: The forest over prompted confidences.
        calibrators: One for each stage of the probe, since a scan can end after any.
        accuracy: The clean shadows' median accuracy.
        class_names: Each class's name, if the clean data had any.
    """

    probe: Probe
    bprom: Forest
    calibrators: tuple[Calibrator, ...]
    accuracy: float
    class_names: list[str] | None = None

    @classmethod
    def fit(
        cls, probe: Probe, shadows: ShadowResults, seed: int, class_names: list[str] | None = None
    ) -> "Meta":
        """Fit the forest and the calibrators to what the shadows showed under this probe."""
        bprom, scores = shadows.fit_forest(seed)
        calibrators = []
        for index, stage in enumerate(probe.stages):
            baselines = torch.tensor([BENIGN_BASELINES[key] for key in probe.searched(index + 1)])
            reach, bprom_scores = shadows.reach[:, index, : len(baselines)], scores * bool(stage.generations)
            calibrators.append(
                Calibrator.fit(reach, baselines, bprom_scores, shadows.backdoored)
                if len(baselines)
                else Calibrator.of_scores(scores, shadows.backdoored)
            )
        accuracy = float(shadows.accuracy[~shadows.backdoored].median())
        return cls(probe, bprom, tuple(calibrators), accuracy, class_names)

    @property
    def clean_shadows(self) -> int:
        """How many clean shadows it was fitted with."""
        return len(self.calibrators[0].clean_scores)

    def bprom_score(self, evidence: Evidence) -> float:
        """Return the forest's probability of a backdoor, or 0 before the stage that learns the border."""
        return 0.0 if evidence.confidences is None else self.bprom.score(evidence.confidences)

    def false_alarm_rate(self, wanted: float | None) -> float:
        """Return the wanted rate, or the default for None. One that needs more shadows is refused."""
        if wanted is None:
            return max(FALSE_ALARM_RATE, 1 / (self.clean_shadows + 1))
        if not 0 < wanted < 1:
            raise ValueError(f"false_alarm_rate must lie between 0 and 1, as 0.05 does, but got {wanted!r}.")
        if (needed := math.ceil(1 / wanted - 1 - 1e-9)) > self.clean_shadows:
            raise ValueError(
                f"A false-alarm rate of {wanted:g} needs a detector with at least {needed} shadows, but this "
                f"one has {self.clean_shadows}. Fit one with more."
            )
        return wanted
