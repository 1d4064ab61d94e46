"""From answers to evidence: question one suspect within a budget."""

from contextlib import suppress
from itertools import islice

from guard.blackbox.box import WITNESSES, BlackBox, BudgetSpentError, QueryFn, check_accuracy
from guard.blackbox.journal import Journal
from guard.detect.probe import Evidence, Probe
from guard.training.progress import progress_bar


def gather(
    probe: Probe, query_fn: QueryFn | None, journal: Journal | None, budget: float, seed: int, verbose: bool
) -> tuple[list[Evidence], int]:
    """Run as many whole stages as the budget allows. With no ``query_fn``, as many as the journal holds.

    Returns the evidence after each of them, and the number of images paid for.
    """
    checks = WITNESSES if journal and query_fn else 0
    affordable = [cost for cost in probe.costs() if cost + checks <= budget]
    stages: list[Evidence] = []
    with progress_bar("Queries", max(affordable, default=0), verbose) as advance, suppress(BudgetSpentError):
        box = BlackBox(query_fn, probe.classes, budget=budget, journal=journal, on_queries=advance)
        if affordable:
            box.check_same_model(probe.images)
            answers = box(probe.images)
            check_accuracy(answers, probe.labels)
            for evidence in islice(probe.examine(box, answers, seed), len(affordable)):
                stages.append(evidence)
    return stages, box.queries
