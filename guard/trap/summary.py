"""A report in words."""

from typing import TYPE_CHECKING

import numpy as np

from guard.text import name_class, printable
from guard.trap.findings import DOUBTFUL, FIT, POISONED, classes_of

if TYPE_CHECKING:
    from guard.trap.report import Report

MOST_NAMED = 10
SEARCHED = (
    "marks, overlays, warps and changes of colour or texture that are tied to a label, or to wrong labels"
)


def summary(report: "Report") -> str:
    """Return the outcome, and what it rests on."""
    lines, trained = [], report.kept
    if report.poisoned:
        count = f"{int((report.status == POISONED).sum()):,} of {int(np.isfinite(report.scores).sum()):,}"
        lines.append(f"Poisoned: {count} samples carry a trigger for {_named(report, report.targets)}.")
        if rightly := report.clean_label_targets:
            lines.append(
                f"In {_named(report, rightly)} their labels look right. That is a clean-label attack, or "
                "else a harmless mark, such as a watermark, that a model would learn all the same."
            )
        lines += [f"They cannot be named, because {report.unindexed}"] if report.unindexed else []
    for kept, fate in ((True, "is kept for training"), (False, "is left out of training")):
        fated = [each for each in report.standing(DOUBTFUL) if trained[each.members].any() == kept]
        if classes := classes_of(fated):
            lines.append(
                f"Inconclusive: part of {_named(report, classes)} stands sharply apart, but could not "
                f"be confirmed as poison, and {fate}. Look at the samples whose status is doubtful."
            )
    lines += [f"Inconclusive: {printable(report.reason)}"] if report.reason else []
    lines = lines or [f"No backdoor found. Searched for {SEARCHED}."]
    if noise := sum(len(finding.members) for finding in report.standing(FIT)):
        lines.append(f"{noise:,} labels look wrong but share no mark. As label noise, they are kept.")
    return "\n".join([*lines, *remarks(report)])


def remarks(report: "Report") -> list[str]:
    """Return the lines that follow the outcome: what a person decided, and the notes."""
    if not report.decisions:
        return [*map(printable, report.notes)]
    kept, dropped = report.decided(True), report.decided(False)
    undecided = (np.isin(report.status, [POISONED, DOUBTFUL]) & ~dropped).sum()
    review = f"After review: {kept.sum():,} kept, {dropped.sum():,} dropped, {undecided:,} left to guard."
    return [review, *map(printable, report.notes)]


def _named(report: "Report", labels: list[int]) -> str:
    names = ", ".join(name_class(label, report.class_names) for label in labels[:MOST_NAMED])
    rest = f" and {len(labels) - MOST_NAMED} more" if len(labels) > MOST_NAMED else ""
    return f"{'class' if len(labels) == 1 else 'classes'} {names}{rest}"
