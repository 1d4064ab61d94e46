"""Label rules: which samples an attack may poison, and where its trigger sends them."""

from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral

import torch
from torch import Tensor


@dataclass(frozen=True)
class LabelRule:
    """The base of all rules. Any rule goes with any trigger."""

    # Cover samples per poisoned sample that the rule needs in order to work.
    cover_ratio = 0.0

    @property
    def targets(self) -> tuple[int, ...]:
        """The fixed classes that the trigger leads to."""
        return ()

    def goal(self, labels: Tensor, classes: int) -> Tensor:
        """Return the class that each triggered image should get. Poisoned samples are labelled so."""
        raise NotImplementedError

    def may_poison(self, labels: Tensor) -> Tensor:
        return torch.ones_like(labels, dtype=torch.bool)

    def may_cover(self, labels: Tensor) -> Tensor:
        return torch.ones_like(labels, dtype=torch.bool)

    def check(self, classes: int) -> None:
        """Refuse a rule that names a class which does not exist."""
        _require_classes("target", self.targets, classes)


def _require_classes(role: str, values: Sequence[int], classes: int) -> None:
    for value in values:
        if not isinstance(value, Integral) or not 0 <= value < classes:
            raise ValueError(f"The {role} {value!r} is no class: it must be an integer in 0..{classes - 1}.")


@dataclass(frozen=True)
class AllToOne(LabelRule):
    """Samples of every class, the target included, get the trigger and the target's label."""

    target: int

    @property
    def targets(self) -> tuple[int, ...]:
        return (self.target,)

    def goal(self, labels: Tensor, classes: int) -> Tensor:
        return torch.full_like(labels, self.target)


@dataclass(frozen=True)
class CleanLabel(AllToOne):
    """Only samples of the target class get the trigger, so no label changes."""

    def may_poison(self, labels: Tensor) -> Tensor:
        return labels == self.target


@dataclass(frozen=True)
class SourceSpecific(AllToOne):
    """The trigger works on the source classes only. Cover samples from the others teach that."""

    sources: Sequence[int]
    cover_ratio = 1.0

    def goal(self, labels: Tensor, classes: int) -> Tensor:
        return torch.where(self.may_poison(labels), self.target, labels)

    def may_poison(self, labels: Tensor) -> Tensor:
        return torch.isin(labels, torch.tensor(self.sources, device=labels.device))

    def may_cover(self, labels: Tensor) -> Tensor:
        return ~self.may_poison(labels) & (labels != self.target)

    def check(self, classes: int) -> None:
        super().check(classes)
        _require_classes("source", self.sources, classes)
        if not len(self.sources) or self.target in self.sources:
            raise ValueError(
                f"sources must be one or more classes other than the target, not {self.sources}."
            )


@dataclass(frozen=True)
class SeveralTargets(LabelRule):
    """One trigger sends class y to ``classes[y % len(classes)]``. The targets themselves stay.

    For a trigger per target, poison the result of one attack with another.
    """

    classes: Sequence[int]

    @property
    def targets(self) -> tuple[int, ...]:
        return tuple(self.classes)

    def goal(self, labels: Tensor, classes: int) -> Tensor:
        targets = torch.tensor(self.targets, device=labels.device)
        return torch.where(torch.isin(labels, targets), labels, targets[labels % len(targets)])

    def check(self, classes: int) -> None:
        super().check(classes)
        if not self.targets:
            raise ValueError("SeveralTargets needs at least one class.")


@dataclass(frozen=True)
class AllToAll(LabelRule):
    """The trigger sends class y to (y + shift) mod K."""

    shift: int = 1

    def goal(self, labels: Tensor, classes: int) -> Tensor:
        return (labels + self.shift) % classes

    def check(self, classes: int) -> None:
        if self.shift % classes == 0:
            raise ValueError(f"shift={self.shift} changes no label: it must lie in 1..{classes - 1}.")


RULES = {rule.__name__: rule for rule in (AllToOne, CleanLabel, SourceSpecific, SeveralTargets, AllToAll)}
