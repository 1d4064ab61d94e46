"""From answers to evidence: question one suspect within a budget."""

from contextlib import suppress
from dataclasses import replace
from itertools import islice
from typing import Any

from guard.blackbox.box import BlackBox, BudgetSpentError, QueryFn, budget_for, check_accuracy
from guard.blackbox.journal import Journal
from guard.detect.probe import Evidence, Probe
from guard.training.progress import progress_bar


def gather(
    probe: Probe,
    query_fn: QueryFn | None,
    journal: Journal | None,
    budget: float,
    seed: int,
    verbose: bool,
    class_names: list[str] | None = None,
    output: str | int | None = None,
) -> tuple[list[Evidence], int]:
    """Run as many whole stages as the budget allows. With no ``query_fn``, as many as the journal holds.

    Returns the evidence after each of them, and the number of images paid for.
    """
    affordable = [cost for cost in probe.costs() if (budget_for(cost) if query_fn else cost) <= budget]
    stages: list[Evidence] = []
    with progress_bar("Queries", max(affordable, default=0), verbose) as advance:
        reading: dict[str, Any] = {"class_names": class_names, "output": output}
        box = BlackBox(query_fn, probe.classes, budget=budget, journal=journal, on_queries=advance, **reading)
        with suppress(BudgetSpentError):
            if affordable:
                box.watch(probe.images)
                answers = box(probe.images)
                check_accuracy(answers, probe.labels)
                for evidence in islice(probe.examine(box, answers, seed), len(affordable)):
                    stages.append(evidence)
        box.confirm()
    return [replace(stage, doubts=box.doubts, sureness=box.sureness) for stage in stages], box.queries
