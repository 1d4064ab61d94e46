"""What a remedy takes from a scan: a class to suspect, and a trigger."""

from dataclasses import dataclass

import torch
from torch import Tensor

from guard.data.classes import canonical
from guard.data.convert import resize
from guard.detect import Trigger, Verdict
from guard.remedy.edits import Family
from guard.remedy.search import ANY, Trials

Finding = Verdict | Trigger | None


@dataclass(frozen=True)
class Hint:
    """Either part may be missing. ``target`` is one of the model's own outputs."""

    target: int | None = None
    trigger: Trigger | None = None

    @classmethod
    def of(cls, verdict: Finding, class_names: list[str] | None) -> "Hint":
        if not isinstance(verdict, Finding):
            raise TypeError(f"verdict must be a scan's verdict, its trigger or None, but got {verdict!r}.")
        if verdict is None:
            return cls()
        target, names = verdict.target, getattr(verdict, "class_names", None) or []
        if target is not None and class_names and target < len(names):  # A detector has its own order.
            outputs = {canonical(name): place for place, name in enumerate(class_names)}
            target = outputs.get(canonical(names[target]), target)
        return cls(target, verdict.trigger if isinstance(verdict, Verdict) else verdict)

    def check(self, images: Tensor, classes: int) -> None:
        """Refuse a verdict that cannot be about this model."""
        if self.target is not None and self.target >= classes:
            raise ValueError(f"The verdict's target is class {self.target}, but the model has {classes}.")
        if self.trigger and self.trigger.shape[0] != images.shape[1]:
            raise ValueError(
                f"The verdict's trigger has {self.trigger.shape[0]} channels, but the images have "
                f"{images.shape[1]}. Read them as the scan did."
            )

    def apply(self, images: Tensor) -> Tensor:
        """Put the trigger on at the size that it was found at."""
        assert self.trigger is not None
        fitted = resize(images, self.trigger.shape[1:]).clamp(0, 1)
        return resize(self.trigger.apply(fitted), images.shape[2:]).clamp(0, 1)

    def trials(self, share: float, device: torch.device) -> list[Trials]:
        if self.trigger is None:
            return []
        family = Family(lambda images, rows: self.apply(images), lambda shape: 0, differentiable=False)
        goals = torch.tensor([ANY if self.target is None else self.target], device=device)
        return [Trials(family, torch.zeros(1, 0, device=device), goals, torch.tensor([share], device=device))]
