"""From evidence to a verdict, with no model."""

import pytest
import torch

from guard.detect import Evidence
from guard.detect.calibration import Calibrator
from guard.detect.search import Finding, sureness
from guard.detect.thresholds import BENIGN_BASELINES


@pytest.mark.parametrize(
    ("baseline", "reach", "flagged"), [(0.6, 0.6, False), (0.6, 0.9, True), (0.15, 0.6, True)]
)
def test_reach_that_clean_models_show_is_not_flagged_however_stiff_the_shadows(baseline, reach, flagged):
    backdoored = torch.arange(40) % 2 == 1  # The clean ones hardly move, as those of very few images do.
    shadows = torch.where(backdoored, 0.95, torch.linspace(0.1, 0.2, 40)).view(40, 1, 1)
    calibrator = Calibrator.fit(shadows, torch.tensor([baseline]), torch.zeros(40), backdoored)
    assert (calibrator.score(torch.tensor([[reach]]), 0) > calibrator.threshold(0.05)) == flagged


def test_a_margin_just_under_the_usual_counts_nearly_in_full():
    margins, usual = torch.tensor([0.0, 4.5, 9.0]), torch.linspace(4.9, 5.1, 21)
    assert sureness(margins, usual).tolist() == pytest.approx([0, 0.9, 1])


@pytest.fixture
def decide(detector):
    def given(stages=3, accuracy=1.0, **reach):
        findings = {
            key: Finding(
                torch.full((10,), reach.get(key, 0.0)), torch.zeros(1), 4 if family.targeted else None, 1
            )
            for key, family in detector.meta.probe.searched(stages).items()
        }
        confidences = detector.shadow_results.confidences[0] if stages == 3 else None
        return detector.decide(Evidence(stages, accuracy, findings, confidences))

    return given


def test_only_a_whole_scan_of_an_accurate_model_that_nothing_moves_passes(decide):
    assert decide().outcome == "no backdoor found"
    assert "covered 2 of the scan's 3" in str(decide(stages=2)) and decide(stages=2).inconclusive
    assert "pixel range" in str(decide(accuracy=0.5)) and decide(accuracy=0.5).inconclusive


def test_rising_reach_is_first_doubted_and_then_flagged(decide):
    outcomes = [decide(levels=reach).outcome for reach in torch.linspace(0, 1, 51).tolist()]
    assert list(dict.fromkeys(outcomes)) == ["no backdoor found", "inconclusive", "backdoored"]
    assert outcomes == sorted(outcomes, key=outcomes.index)
    assert decide(levels=0.99 * BENIGN_BASELINES["levels"]).outcome == "no backdoor found"


def test_a_prompt_that_clearly_names_a_class_is_preferred_to_one_that_scatters(decide):
    assert (decide(scatter=1.0).trigger.family, decide(scatter=1.0).target) == ("scatter", None)
    assert (decide(scatter=1.0, levels=0.3).trigger.family, decide(scatter=1.0, levels=0.3).target) == (
        "levels",
        4,
    )
