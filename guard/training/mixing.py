"""Augmentation that mixes samples, as MixUp and CutMix do, without letting poison into an honest one."""

import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torchvision.transforms import v2

from guard.data import Batch, Feed
from guard.data.convert import send


def takes_labels(augment: Callable[..., Any] | None) -> bool:
    """Whether it is a function of images and labels, or holds torchvision's MixUp or CutMix."""
    if isinstance(augment, v2.MixUp | v2.CutMix):
        return True
    if isinstance(augment, v2.Transform):
        return any(map(takes_labels, getattr(augment, "transforms", ())))
    if augment is None or inspect.isbuiltin(augment):
        return False
    parameters = inspect.signature(getattr(augment, "forward", augment)).parameters.values()
    return sum(p.default is p.empty and p.kind <= p.POSITIONAL_OR_KEYWORD for p in parameters) == 2


def augmented(feed: Feed, soft: Tensor | None, augment: Any, trapped: Tensor | None) -> Feed:
    """Return what training sees: each batch with any ``soft`` labels, and then through ``augment``."""
    if soft is not None:
        feed = feed.edited(lambda batches: (batch._replace(y=soft[batch.ids]) for batch in batches))
    return feed.edited(Mixer(augment, trapped)) if takes_labels(augment) else feed.mapped(augment)


@dataclass(frozen=True)
class Mixer:
    """Passes each batch's images and labels through ``augment``, which returns both.

    Trapped samples mix only with each other. They must mix too, or being unmixed would pass for the trigger.

    Attributes:
        augment: The user's function.
        trapped: One bool for each sample of the data set, on the CPU. None if there is no poison.
    """

    augment: Callable[[Tensor, Tensor], Any]
    trapped: Tensor | None = None

    def __call__(self, batches: Iterator[Batch]) -> Iterator[Batch]:
        for batch in batches:
            trapped = torch.zeros_like(batch.ids).bool() if self.trapped is None else self.trapped[batch.ids]
            groups = [places for mask in (~trapped, trapped) if len(places := mask.nonzero()[:, 0])]
            yield Batch(*map(torch.cat, zip(*(self._mix(batch, places) for places in groups), strict=True)))

    def _mix(self, batch: Batch, places: Tensor) -> Batch:
        count, device = len(places), batch.x.device
        even = torch.cat([places, places[: count % 2]])  # timm's Mixup takes no odd number.
        mixed = self.augment(batch.x[send(even, device)], send(batch.y[even], device))
        if not (isinstance(mixed, tuple | list) and len(mixed) == 2):
            raise TypeError("An augment that takes images and labels must return the two.")
        return Batch(mixed[0][:count], mixed[1][:count], batch.ids[places])
