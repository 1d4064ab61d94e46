"""Replay or finish a scan whose answers version 0.4.0 saved, and judge it as that version did."""

from contextlib import suppress
from itertools import islice

import torch

from guard.blackbox.box import BlackBox, BudgetSpentError, budget_for, check_accuracy
from guard.blackbox.forms import Resolution
from guard.detect.conformal import false_alarm_rate, p_value, threshold
from guard.detect.decision import UNUSUAL, cut_short, too_inaccurate
from guard.detect.format4.detector import Found
from guard.detect.format4.families import FAMILIES
from guard.detect.format4.search import guide_count
from guard.detect.meta import Meta
from guard.detect.trigger import Trigger
from guard.detect.verdict import Example, Verdict, examples_of

CLEAR_ANOMALY = 3.0  # A prompt that gathers images this clearly is shown in place of one that scatters them.
DOUBTFUL_ANOMALY, DOUBTFUL_SCORE = 2.0, 0.5
TOO_COARSE = "Version 0.4.0, which saved these answers, could not judge ones of this form. Scan afresh."


def replay(meta: Meta, box: BlackBox, seed: int, wanted: float | None, limit: str) -> Verdict:
    """Return the verdict of the whole stages that the box's journal and budget cover."""
    old, probe = meta.format4, meta.probe
    if old is None or probe.labels is None:
        raise ValueError("Version 0.4.0 saved these answers. Use the detector that they were saved with.")
    rate = false_alarm_rate(wanted, int((~old.calibrators[0].backdoored).sum()))
    costs = old.costs(probe)
    affordable = sum((budget_for(cost) if box.query_fn else cost) <= box.budget for cost in costs)
    stages: list[Found] = []
    with suppress(BudgetSpentError):
        if affordable:
            box.watch(probe.images)
            answers = box(probe.images)
            accuracy = check_accuracy(answers, probe.labels)
            for found in islice(old.examine(probe, box, answers, seed), affordable):
                stages.append(found)
    box.confirm()
    short = cut_short(limit, len(stages), len(costs), budget_for(costs[0]), budget_for(costs[-1]))
    if not stages:
        return Verdict(False, short, rate, box.queries)

    (findings, confidences), calibrator = stages[-1], old.calibrators[len(stages) - 1]
    reach = torch.stack([finding.reach for finding in findings.values()])
    anomaly = calibrator.anomaly_index(reach)
    score = calibrator.score(
        reach, 0.0 if confidences is None else old.forest.score(confidences.exp().flatten())
    )
    clean = tuple(calibrator.scores[~calibrator.backdoored].tolist())
    flagged = score > threshold(rate, clean) and box.resolution > Resolution.LABELS
    doubts = [*box.doubts, *short, *too_inaccurate(accuracy, meta.accuracy)]
    doubts += [TOO_COARSE] * (box.resolution in (Resolution.LABELS, Resolution.TOP))
    trigger = None
    examples: tuple[Example, ...] = ()
    if score > threshold(rate, clean) or score >= DOUBTFUL_SCORE or anomaly.max() >= DOUBTFUL_ANOMALY:
        gathering = anomaly.where(
            torch.tensor([each.target is not None for each in findings.values()]), -torch.inf
        )
        key, best = [*findings.items()][
            int((gathering if gathering.max() >= CLEAR_ANOMALY else anomaly).argmax())
        ]
        trigger = Trigger(key, tuple(best.prompt.tolist()), probe.shape, best.target, best.success, format=4)
        held_out = torch.arange(guide_count(len(answers)), len(answers))
        examples, doubts = examples_of(held_out, answers, best.answers, best.target), [UNUSUAL, *doubts]
    searched = [FAMILIES[key].description for key in findings] + ["border prompts"] * (
        confidences is not None
    )
    return Verdict(
        flagged,
        () if flagged else tuple(doubts),
        rate,
        box.queries,
        score,
        p_value(score, clean),
        threshold(rate, clean),
        trigger.target if trigger else None,
        trigger,
        accuracy,
        {key: float(finding.reach.max()) for key, finding in findings.items()},
        tuple(searched),
        examples,
        clean,
        tuple(calibrator.scores[calibrator.backdoored].tolist()),
        meta.class_names,
    )
