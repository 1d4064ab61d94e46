"""A prompt that sets a backdoor off, as something that can be applied again and saved."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from guard import attacks, storage
from guard.data import as_images, require_unit_range
from guard.detect.families import FAMILIES
from guard.detect.format4 import families as format4


@dataclass(frozen=True)
class Trigger:
    """A prompt that sets the backdoor off. It need not look like the attacker's own trigger.

    Attributes:
        family: Its kind, such as "patch".
        prompt: The numbers that define it within its family.
        shape: The C×H×W of the images that it fits.
        target: Where it sends images; None if each class goes to another.
        success: The share of held-out images, not already there, that it sent there.
        format: 4 if it comes from answers that version 0.4.0 saved, whose families are others.
    """

    family: str
    prompt: tuple[float, ...]
    shape: tuple[int, int, int]
    target: int | None
    success: float
    format: int = 5

    def apply(self, images: Any) -> Tensor:
        """Return a batch of images, given as uint8 or in [0, 1], with the trigger on each."""
        x = as_images(images)
        require_unit_range(x, "Normalise after the trigger.")
        if x.shape[1:] != tuple(self.shape):
            raise ValueError(f"This trigger fits images of shape {self.shape}, not {tuple(x.shape[1:])}.")
        family = (format4.FAMILIES[self.family] if self.format == 4 else FAMILIES[self.family])(self.shape)
        prompts = torch.tensor(self.prompt).expand(len(x), -1)
        return family.apply(prompts, x.to("cpu", copy=True)).clamp_(0, 1).to(x.device) if len(x) else x

    def as_attack(self) -> attacks.Attack:
        """Return it as an attack, with which ``guard.evaluate`` measures it on any labelled images."""
        if self.target is None:
            raise ValueError("This trigger sends each class to another, so it has no target to measure.")
        return _Recovered(found=self, target=self.target)

    def save(self, path: storage.StrPath) -> None:
        """Write it to a file, which ``guard.load`` opens. The file holds no image."""
        fields = {"family": self.family, "shape": self.shape, "target": self.target, "success": self.success}
        storage.save(path, "trigger", fields | {"format": self.format}, {"prompt": torch.tensor(self.prompt)})


def load_trigger(path: storage.StrPath) -> Trigger:
    """Read what ``Trigger.save`` wrote."""
    fields, tensors = storage.load(path, "trigger")
    try:
        prompt, shape = tuple(tensors["prompt"].float().tolist()), tuple(fields["shape"])
        trigger = Trigger(
            fields["family"], prompt, shape, fields["target"], fields["success"], fields["format"]
        )
        trigger.apply(torch.zeros(1, *shape))
    except (KeyError, IndexError, RuntimeError, TypeError, ValueError) as error:
        raise ValueError(f"{path} holds a damaged trigger.") from error
    return trigger


@dataclass(frozen=True, kw_only=True, eq=False)
class _Recovered(attacks.Attack):
    name = "recovered trigger"
    found: Trigger

    def trigger(self, images: Tensor) -> Tensor:
        return self.found.apply(images)
