"""What a report's file holds."""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from guard import storage
from guard.trap.findings import Finding
from guard.trap.identity import Identity
from guard.trap.screen import Screen

if TYPE_CHECKING:
    from guard.trap.report import Report


def to_parts(report: "Report") -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Return the fields and the tensors of a report's file."""
    tensors = {"scores": torch.tensor(report.scores), "labels": torch.tensor(report.labels)}
    tensors |= {f"members/{i}": torch.tensor(each.members) for i, each in enumerate(report.findings)}
    tensors |= {} if report.resembles is None else {"resembles": torch.tensor(report.resembles)}
    tensors |= {
        "cleared": torch.tensor(report.decided(True)),
        "dropped": torch.tensor(report.decided(False)),
    }
    if report.identity:
        tensors["moments"] = report.identity.moments
        tensors |= {} if report.identity.checksums is None else {"checksums": report.identity.checksums}
    screens = [screen.to_parts() for screen in report.screens]
    for index, (_, weights) in enumerate(screens):
        tensors |= storage.nest(f"screens/{index}", weights)
    fields = {
        "findings": [
            {"classes": each.classes, "status": each.status, "kind": each.kind, "kept": each.kept}
            for each in report.findings
        ],
        "reason": report.reason,
        "notes": report.notes,
        "screens": [fields for fields, _ in screens],
        "class_names": report.class_names,
        "files": report.files,
        "unindexed": report.unindexed,
    }
    return fields, tensors


def from_parts(fields: dict[str, Any], tensors: dict[str, Tensor]) -> dict[str, Any]:
    """Return the attributes of the report that a file holds."""
    return dict(
        scores=tensors["scores"].numpy(),
        labels=tensors["labels"].numpy(),
        findings=[
            Finding(
                each["classes"],
                tensors[f"members/{i}"].numpy(),
                each["status"],
                each["kind"],
                each["kept"],
            )
            for i, each in enumerate(fields["findings"])
        ],
        reason=fields["reason"],
        notes=fields["notes"],
        screens=[
            Screen.from_parts(each, storage.unnest(f"screens/{index}", tensors))
            for index, each in enumerate(fields["screens"])
        ],
        class_names=fields["class_names"],
        files=fields["files"],
        unindexed=fields["unindexed"],
        identity=Identity(tensors.get("checksums"), tensors["moments"]) if "moments" in tensors else None,
        resembles=tensors["resembles"].numpy() if "resembles" in tensors else None,
        decisions={
            int(index): name == "cleared"
            for name in {"cleared", "dropped"} & set(tensors)
            for index in tensors[name].nonzero()
        },
    )
