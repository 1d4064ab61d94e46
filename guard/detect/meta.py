"""All that a scan needs: its images, and what judges the answers."""

import math
from dataclasses import dataclass

import torch

from guard.blackbox.forms import Resolution
from guard.detect import conformal, plan
from guard.detect.bprom import FEATURES, BProm
from guard.detect.classifier import Classifier, shipped
from guard.detect.format4.detector import Format4
from guard.detect.pool import Result, case_of
from guard.detect.probe import Probe


@dataclass(frozen=True)
class Meta:
    """A detector for one task.

    Attributes:
        probe: What a model is questioned with. It holds some of the user's clean images.
        class_names: Each class's name, if they are known.
        accuracy: The clean shadows' median accuracy. NaN with no shadows.
        refinements: What the shadows add to the shipped meta-classifier, at each resolution.
        bprom: The forest that judges in its place, for BProm alone.
        format4: What a detector of version 0.4.0 needs in order to read the answers that it saved.
    """

    probe: Probe
    class_names: list[str] | None = None
    accuracy: float = math.nan
    refinements: dict[Resolution, Classifier] | None = None
    bprom: BProm | None = None
    format4: Format4 | None = None

    @classmethod
    def fit(
        cls, method: str, probe: Probe, shadows: list[Result], seed: int, class_names: list[str] | None
    ) -> "Meta":
        """Fit to what the shadows showed under this probe. Odd ones are backdoored."""
        accuracy = float(torch.stack([shadow["accuracy"] for shadow in shadows[::2]]).median())
        if method in FEATURES:
            bprom = BProm.fit(method, torch.stack([shadow["confidences"] for shadow in shadows]), seed)
            return cls(probe, class_names, accuracy, bprom=bprom)
        refinements = {
            resolution: classifier.refinement(
                [case_of(shadow, index % 2 == 1, resolution) for index, shadow in enumerate(shadows)]
            )
            for resolution, classifier in shipped().items()
        }
        return cls(probe, class_names, accuracy, refinements)

    @property
    def stages(self) -> tuple[plan.Stage, ...]:
        """What a scan searches, in order."""
        return plan.BPROM_STAGES if self.bprom else plan.STAGES

    def classifier(self, resolution: Resolution) -> Classifier:
        """Return the meta-classifier for answers of this resolution."""
        general = shipped()[resolution]
        return general.refined(self.refinements[resolution]) if self.refinements else general

    def false_alarm_rate(self, wanted: float | None) -> float:
        """Return the wanted rate, or the default for None. One that needs more shadows is refused."""
        if self.bprom:
            return conformal.false_alarm_rate(wanted, len(self.bprom.shadow_scores()[0]))
        known, general = self.classifier(Resolution.SCORES), shipped()[Resolution.SCORES]
        return conformal.false_alarm_rate(wanted, len(known.clean), len(general.clean))
