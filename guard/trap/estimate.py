"""Picture the trigger that a report's suspects share."""

from typing import Any

import torch
from torch import Tensor

from guard.data import as_feed
from guard.trap.report import POISONED, Report

MOST_AVERAGED = 1000


def estimate_trigger(dataset: Any, report: Report, target: int) -> tuple[Tensor, Tensor]:
    """Return the mean of a target's suspects, and its difference from honest images, stretched to [0, 1].

    Subjects average out, so a trigger that is the same in every image remains. A warp does not.
    """
    labels = torch.from_numpy(report.labels)
    trapped = torch.from_numpy(report.status == POISONED)
    honest = ~trapped & (labels == target) if target in report.clean_label_targets else ~trapped

    def mean(mask: Tensor) -> Tensor:
        ids = mask.nonzero()[:, 0]
        ids = ids[:: -(-len(ids) // MOST_AVERAGED)]
        return sum((batch.x.sum(0) for batch in as_feed(dataset).select(ids)), torch.zeros(())) / len(ids)

    suspects = mean(trapped & (labels == target))
    difference = suspects - mean(honest)
    return suspects, 0.5 + difference / (2 * difference.abs().max().clamp(min=1e-6))
