"""What the searches of a data set's parts found, as lines, as a sheet and as JSON."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from guard.cli import inputs
from guard.reports import sheet
from guard.trap.decisions import AUTO, DROP, KEEP
from guard.trap.findings import POISONED
from guard.trap.report import Report
from guard.trap.summary import remarks

COLUMNS = ["index", "file", "label", "score", "status", "kind", "split", "checksum", "decision"]
OUTCOMES = ("poisoned", "inconclusive", "no backdoor found")  # From the worst.


@dataclass(frozen=True)
class Part:
    """The images of "train", "val" or "test", their report, and the path that they were read from."""

    name: str
    data: inputs.Images
    report: Report
    source: str

    @property
    def left_out(self) -> list[int]:
        return np.flatnonzero(~self.report.kept).tolist()

    @cached_property
    def found(self) -> Report:
        """The report without any person's decisions."""
        return replace(self.report, decisions={})

    @cached_property
    def rows(self) -> list[dict[str, Any]]:
        """The samples that the search set apart or a person decided on, from the highest score down."""
        report, names = self.report, inputs.names_of(self.data)
        status, kept, found = report.status, report.kept, self.found.status
        kinds = {
            int(i): each.kind for each in report.findings for i in each.members if found[i] == each.status
        }
        listed = np.union1d(np.flatnonzero(report.set_apart), [*report.decisions]).astype(int)
        listed = listed[np.argsort(-report.scores[listed], kind="stable")].tolist()
        return [
            {
                "index": index,
                "file": inputs.file_name(self.data, index, self.source),
                "label": names[self.data.labels[index]],
                "score": round(float(report.scores[index]), 4),
                "status": str(status[index]),
                "kind": kinds.get(index, ""),
                "kept": bool(kept[index]),
                "split": self.name,
                "checksum": checksum,
                "decision": ("" if index in report.decisions else AUTO) + (KEEP if kept[index] else DROP),
            }
            for index, checksum in zip(listed, report.checksums(listed), strict=True)
        ]


def outcome_of(parts: Sequence[Part]) -> str:
    return min((part.report.outcome for part in parts), key=OUTCOMES.index)


def text_of(parts: Sequence[Part]) -> str:
    """Return each part's summary. What was searched for is said once."""
    if len(parts) == 1:
        return str(parts[0].report)
    lines = []
    for part in parts:
        quiet = part is not parts[0] and part.report.outcome == OUTCOMES[-1]
        text = " ".join(["No backdoor found.", *remarks(part.report)]) if quiet else part.report
        lines.append(f"The {part.name} part. {text}")
    return "\n".join(lines)


def suspects_sheet(parts: Sequence[Part]) -> bytes:
    return sheet(COLUMNS, ([row[key] for key in COLUMNS] for part in parts for row in part.rows))


def summary_of(parts: Sequence[Part]) -> dict[str, Any]:
    """Return the findings as JSON, over all parts and for each."""
    reports = [part.report for part in parts]
    return {
        "outcome": outcome_of(parts),
        "poisoned": any(report.poisoned for report in reports),
        "inconclusive": any(report.inconclusive for report in reports),
        "targets": sorted({label for report in reports for label in report.targets}),
        "doubtful": sorted({label for report in reports for label in report.doubtful}),
        "class_names": inputs.names_of(parts[0].data),
        "samples": sum(len(part.data) for part in parts),
        "suspects": [row for part in parts for row in part.rows if row["status"] == POISONED],
        "parts": {
            part.name: {
                "outcome": report.outcome,
                "samples": len(part.data),
                "kept": int(report.kept.sum()),
                "decisions": len(report.decisions),
                "reason": report.reason,
                "notes": report.notes,
            }
            for part, report in zip(parts, reports, strict=True)
        },
    }
