"""From evidence to a verdict. This is the only place where a model is flagged, doubted or passed."""

from collections.abc import Iterable

import torch
from torch import Tensor

from guard.blackbox import budget_for
from guard.blackbox.forms import Sureness
from guard.detect.calibration import p_value
from guard.detect.meta import Meta
from guard.detect.probe import Evidence
from guard.detect.thresholds import (
    CAPPED_REACH,
    CLEAR_ANOMALY,
    DOUBTFUL_ANOMALY,
    DOUBTFUL_SCORE,
    LEAST_ACCURACY,
)
from guard.detect.verdict import Trigger, Verdict

BPROM_ALONE = "BProm alone misses too many backdoors to pass a model. Scan it with guard's own method."


def decide(meta: Meta, evidence: Evidence | None, rate: float, queries: int, limit: str) -> Verdict:
    """Weigh a suspect's evidence against the shadows'. No model is asked anything.

    Args:
        meta: The fitted detector.
        evidence: What the last whole stage showed. None if there was none.
        rate: The false-alarm rate.
        queries: The number of images sent.
        limit: What ended the scan, should it be short of stages: "budget" or "saved answers".
    """
    costs = meta.probe.costs()
    short = (
        f"The {limit} covered {evidence.stages if evidence else 0} of the scan's {len(costs)} "
        f"stages. The first needs a budget of {budget_for(costs[0]):,}, and all need "
        f"{budget_for(costs[-1]):,}."
    )
    if evidence is None:
        return Verdict(False, (short,), rate, queries)

    calibrator = meta.calibrators[evidence.stages - 1]
    border = () if evidence.confidences is None else ("border prompts",)

    def verdict(score: float, backdoored: bool, doubts: Iterable[str], trigger: Trigger | None) -> Verdict:
        families = meta.probe.searched(evidence.stages).values()
        return Verdict(
            backdoored=backdoored,
            doubts=() if backdoored else tuple(doubts),
            false_alarm_rate=rate,
            queries=queries,
            score=score,
            p_value=p_value(score, calibrator.clean_scores),
            threshold=calibrator.threshold(rate),
            target=trigger.target if trigger else None,
            trigger=trigger,
            accuracy=evidence.accuracy,
            reach={key: float(finding.reach.max()) for key, finding in evidence.findings.items()},
            searched=(*(family.description for family in families), *border),
            clean_scores=tuple(calibrator.clean_scores.tolist()),
            backdoored_scores=tuple(calibrator.scores[calibrator.backdoored].tolist()),
            class_names=meta.class_names,
        )

    if not evidence.findings:
        score = meta.bprom_score(evidence)
        return verdict(score, score > calibrator.threshold(rate), (BPROM_ALONE, *evidence.doubts), None)

    anomaly = calibrator.anomaly_index(evidence.reach)
    score = calibrator.score(evidence.reach, meta.bprom_score(evidence))
    beyond = score > calibrator.threshold(rate)
    # Where margins are cut off, every answer that reaches the cut counts as sure, so reach is overrated.
    backdoored = beyond and (
        evidence.sureness == Sureness.SHOWN
        or (evidence.sureness == Sureness.CAPPED and bool(evidence.reach.max() >= CAPPED_REACH))
    )
    suspicious = beyond or score >= DOUBTFUL_SCORE or bool(anomaly.max() >= DOUBTFUL_ANOMALY)
    doubts = {
        "A prompt moves this model unusually far, though not beyond the threshold.": suspicious
        and not beyond,
        "A prompt moves this model beyond the threshold, but answers like these can overrate that.": beyond,
        **dict.fromkeys(evidence.doubts, True),
        short: evidence.stages < len(costs),
        f"The model gets {evidence.accuracy:.0%} of the clean images right, and even the shadows get "
        f"{meta.accuracy:.0%}. Check its pixel range, normalisation and channel order.": (
            evidence.accuracy < LEAST_ACCURACY * meta.accuracy
        ),
    }
    trigger = _likeliest_trigger(evidence, anomaly, meta.probe.shape) if suspicious else None
    return verdict(score, backdoored, (doubt for doubt, holds in doubts.items() if holds), trigger)


def _likeliest_trigger(evidence: Evidence, anomaly: Tensor, shape: tuple[int, int, int]) -> Trigger:
    """Return the most anomalous prompt. One that scatters images yields to any that clearly gathers them."""
    names_a_class = torch.tensor([finding.target is not None for finding in evidence.findings.values()])
    gathering = anomaly.masked_fill(~names_a_class, -torch.inf)
    best = (gathering if gathering.max() >= CLEAR_ANOMALY else anomaly).argmax()
    key, finding = list(evidence.findings.items())[int(best)]
    return Trigger(key, tuple(finding.prompt.tolist()), shape, finding.target, finding.success)
