"""Find where a suspect shows its trigger, wherever that is."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from guard.data import Batch, as_feed
from guard.trap.report import Report

CELLS = 8  # Each way. A window covers two by two.


@torch.no_grad()
def locate_mark(dataset: Any, report: Report, index: int) -> Tensor | None:
    """Return an H×W map, from 0 to 1, of where a suspect shows its trigger.

    One window after another is replaced by the same part of an honest image. The map is how far that
    lowers the trigger's score. It is None where only a view of the file itself showed the trigger.
    """
    screen = next((screen for screen in report.screens if not screen.file_view), None)
    if screen is None:
        return None
    ids = torch.tensor([index, *report.keep[:1]])
    batch = next(iter(as_feed(dataset).select(ids))).resized(screen.shape[1:])
    corners = torch.eye((CELLS - 1) ** 2).view(-1, 1, CELLS - 1, CELLS - 1)
    windows = F.interpolate(F.max_pool2d(F.pad(corners, [1] * 4), 2, 1), screen.shape[1:])
    images = torch.cat([batch.x[:1], batch.x[:1].lerp(batch.x[-1:], windows)])
    label = int(report.labels[index])
    if label in screen.margins:
        scores = screen.decoy(images)[:, label]
    else:
        labels = torch.full((len(images),), label)
        scores = screen.probe_scores(screen.scale(Batch(images, labels, labels)), labels)
    drops = (scores[0] - scores[1:]).clamp(min=0).view(-1, 1, 1, 1)
    heat = ((drops * windows).sum(0) / windows.sum(0))[0]
    return heat / heat.max().clamp(min=1e-9)
