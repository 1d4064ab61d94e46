"""What the loop minimises: a step turns a batch into a loss."""

from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from guard.data import Batch
from guard.training.criterion import Criterion

Scalars = dict[str, Tensor]

# Given a batch and the number of epochs done so far, as a fraction, a step returns "loss", which
# the loop minimises, and any other scalars to log.
Step = Callable[[Batch, float], Scalars]


class DeviceStep:
    """A step in two parts, so that a GPU can replay the second without Python.

    ``losses`` must never read from the device, and may change its own tensors only in place.
    """

    replayable = True  # Unless ``losses`` runs Python of the user's.

    def advance(self, epoch: float) -> Hashable:
        """Prepare for the next batch. Returns a value that changes when ``losses`` will take another path."""
        return None

    def losses(self, batch: Batch) -> Scalars:
        raise NotImplementedError

    def __call__(self, batch: Batch, epoch: float) -> Scalars:
        self.advance(epoch)
        return self.losses(batch)


class _Classification(DeviceStep):
    def __init__(self, module: Callable[[Tensor], Any], criterion: Criterion) -> None:
        self.module, self.criterion, self.replayable = module, criterion, criterion.replayable

    def losses(self, batch: Batch) -> Scalars:
        logits = self.module(batch.x)
        return {"loss": self.criterion(logits, batch.y), "accuracy": accuracy(logits, likeliest(batch.y))}


def classification_step(module: Callable[[Tensor], Any], criterion: Criterion | None = None) -> DeviceStep:
    """Return the step of plain training on the labels as given, by default with cross-entropy."""
    return _Classification(module, criterion or Criterion())


def likeliest(targets: Tensor) -> Tensor:
    """Return class indices, of targets that may be soft or mixed."""
    return targets if targets.ndim == 1 else targets.argmax(1)


def accuracy(logits: Tensor, labels: Tensor) -> Tensor:
    return (logits.argmax(1) == labels).mean(dtype=torch.float32)
