"""Guess which other class an image looks like, by its colours and edges, where the search has no opinion."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from guard.data import as_feed

MOST_LEARNED = 2000
SIDE, CELLS = 32, 4


def resembled(honest: Any, honest_ids: np.ndarray, dataset: Any, ids: np.ndarray) -> np.ndarray:
    """Return, for each of ``ids`` in ``dataset``, the likeliest class of ``honest`` but its label, or -1."""
    if not len(honest_ids) or not len(ids):
        return np.full(len(ids), -1)
    known, labels = _described(honest, honest_ids[:: -(-len(honest_ids) // MOST_LEARNED)])
    asked, own = _described(dataset, ids)
    classes, outputs = labels.unique(return_inverse=True)
    mean, deviation = known.mean(0), known.std(0, correction=0) + 1e-3
    known, asked = (known - mean) / deviation, (asked - mean) / deviation
    ridge = known.T @ known + known.shape[1] * torch.eye(known.shape[1])
    scores = asked @ torch.linalg.solve(ridge, known.T @ F.one_hot(outputs).float())
    best = classes[scores.masked_fill(own[:, None] == classes, -torch.inf).argmax(1)]
    return best.masked_fill(best == own, -1).numpy()


def _described(dataset: Any, ids: np.ndarray) -> tuple[Tensor, Tensor]:
    """Return the colours and the strength of edges in four directions, in each cell, and the labels."""
    rows, labels = [], []
    for batch in as_feed(dataset).select(torch.from_numpy(ids)):
        small = F.adaptive_avg_pool2d(batch.x[:, :3], SIDE)
        grey = small.mean(1, keepdim=True)
        edges = [(grey - grey.roll(step, (2, 3))).abs().sqrt() for step in ((0, 1), (1, 0), (1, 1), (1, -1))]
        rows.append(F.adaptive_avg_pool2d(torch.cat([small, *edges], 1), CELLS).flatten(1))
        labels.append(batch.y)
    return torch.cat(rows), torch.cat(labels)
