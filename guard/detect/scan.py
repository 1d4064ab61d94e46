"""Question one suspect within a budget, and weigh its answers against the shadows'."""

from contextlib import suppress
from itertools import islice

import torch

from guard.blackbox.box import WITNESSES, BlackBox, BudgetSpentError, QueryFn, check_accuracy
from guard.blackbox.journal import Journal
from guard.detect.judge import LEAST_SURPRISE
from guard.detect.meta import Meta
from guard.detect.probe import Evidence
from guard.detect.verdict import Trigger, Verdict
from guard.training.progress import progress_bar

LEAST_ACCURACY = 0.8  # As a share of the shadows', which saw only the clean images.


def scan(
    meta: Meta,
    query_fn: QueryFn | None,
    journal: Journal | None,
    *,
    budget: int,
    rate: float,
    seed: int,
    verbose: bool,
) -> Verdict:
    """Run as many whole stages as the budget allows. With no ``query_fn``, as many as the journal holds."""
    probe, costs = meta.probe, meta.probe.costs()
    affordable = [cost for cost in costs if cost + (WITNESSES if journal and query_fn else 0) <= budget]
    stages: list[Evidence] = []
    with progress_bar("Queries", max(affordable, default=0), verbose) as advance, suppress(BudgetSpentError):
        box = BlackBox(query_fn, probe.classes, budget=budget, journal=journal, on_queries=advance)
        if affordable:
            box.check_same_model(probe.images)
            answers = box(probe.images)
            accuracy = check_accuracy(answers, probe.labels)
            for evidence in islice(probe.examine(box, answers, seed), len(affordable)):
                stages.append(evidence)
    short = (
        f"The {'budget' if query_fn else 'saved answers'} covered {len(stages)} of the scan's {len(costs)} "
        f"stages. The first takes {costs[0]:,} queries, and all take {costs[-1]:,}."
    )
    if not stages:
        return Verdict(False, (short,), rate, box.queries)

    judge, evidence = meta.judges[len(stages) - 1], stages[-1]
    score, surprise = judge.score(evidence.reach, meta.bprom_score(evidence)), judge.surprise(evidence.reach)
    backdoored = score > judge.threshold(rate)
    # A patch that scatters images says less than any prompt that clearly gathers them in one class.
    names_a_class = torch.tensor([finding.target is not None for finding in evidence.findings.values()])
    telling = surprise.masked_fill(~names_a_class, -torch.inf)
    best = (telling if telling.max() >= LEAST_SURPRISE else surprise).argmax()
    name, finding = list(evidence.findings.items())[int(best)]
    # A weak backdoor can fall between the two kinds of shadow, and must not pass for a clean one.
    suspicious = backdoored or score >= 0.5 or bool(surprise.max() >= judge.DOUBTFUL_SURPRISE)
    doubts = {
        "A prompt moves this model unusually far, though not beyond the threshold.": suspicious,
        short: len(stages) < len(costs),
        f"The model gets {accuracy:.0%} of the clean images right, and even the shadows get "
        f"{meta.accuracy:.0%}. Check its pixel range, normalisation and channel order.": (
            accuracy < LEAST_ACCURACY * meta.accuracy
        ),
    }
    trigger = Trigger(name, tuple(finding.prompt.tolist()), probe.shape, finding.target, finding.success)
    border = () if evidence.confidences is None else ("border prompts",)
    return Verdict(
        backdoored=backdoored,
        doubts=() if backdoored else tuple(doubt for doubt, holds in doubts.items() if holds),
        false_alarm_rate=rate,
        queries=box.queries,
        score=score,
        p_value=judge.p_value(score),
        threshold=judge.threshold(rate),
        target=finding.target if suspicious else None,
        trigger=trigger if suspicious else None,
        accuracy=accuracy,
        reach=dict(zip(evidence.findings, evidence.reach.amax(1).tolist(), strict=True)),
        searched=(*(family.description for family in probe.searched(len(stages)).values()), *border),
        clean_scores=tuple(judge.scores[~judge.backdoored].tolist()),
        backdoored_scores=tuple(judge.scores[judge.backdoored].tolist()),
        class_names=meta.class_names,
    )
