"""What a family of prompts provides, and the registry of them all."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from itertools import pairwise
from typing import TypeVar

import torch
from torch import Tensor

from guard.detect.templates import Templates

Shape = tuple[int, int, int]


class Family(ABC):
    """One kind of trigger, as the search needs it. Prompts are the rows of a float32 matrix, from -1 to 1.

    Args:
        shape: The C×H×W of the images.

    Attributes:
        key: Its name in the registry.
        description: What it covers, for a verdict's reader.
        strength: The largest root mean square of a prompt. Stronger ones would move any model.
        linear: Whether a negated prompt changes the image the opposite way. The search then reads every
            class's slope from pairs of random prompts.
        tiny: Whether a prompt leaves nearly all of the image as it is.
    """

    key: str
    description: str
    strength = 1.0
    linear = False
    tiny = False

    def __init__(self, shape: Shape) -> None:
        self.shape = shape

    @property
    @abstractmethod
    def length(self) -> int:
        """How many numbers a prompt has."""

    @abstractmethod
    def apply(self, prompts: Tensor, images: Tensor) -> Tensor:
        """Return the N×C×H×W images with prompt i on image i. To save a copy, it may overwrite them."""

    def sample(self, count: int, random: torch.Generator) -> Tensor:
        """Return this many random prompts."""
        return self.confine(torch.randn(count, self.length, generator=random) * self.strength)

    def suggest(self, templates: Templates) -> Tensor:
        """Return starting points that are read off a model's templates. By default there are none."""
        return torch.zeros(0, self.length)

    def stride(self, prompt: Tensor) -> Tensor:
        """Return how far a search steps along each number of this prompt. Zero holds a number still."""
        return torch.full_like(prompt, self.strength / 2)

    def confine(self, prompts: Tensor) -> Tensor:
        """Return the nearest prompts that the family allows."""
        prompts = prompts.clamp(-1, 1)
        sizes = prompts.norm(dim=-1, keepdim=True) / math.sqrt(self.length)
        return prompts / (sizes / self.strength).clamp(min=1)


Kind = TypeVar("Kind", bound=type[Family])

FAMILIES: dict[str, type[Family]] = {}


def register(key: str) -> Callable[[Kind], Kind]:
    """Return a class decorator that files a family under the key that verdicts and saved triggers use."""

    def add(kind: Kind) -> Kind:
        if key in FAMILIES:
            raise ValueError(f"The key {key!r} already belongs to {FAMILIES[key].__name__}.")
        FAMILIES[key], kind.key = kind, key
        return kind

    return add


def uniform(*size: int, random: torch.Generator) -> Tensor:
    """Return random numbers from -1 to 1."""
    return 2 * torch.rand(size, generator=random) - 1


def between(low: float, high: float, number: Tensor) -> Tensor:
    """Map numbers from -1 to 1 onto another range."""
    return low + (high - low) * (number + 1) / 2


def runs(prompts: Tensor, images: Tensor) -> list[tuple[Tensor, Tensor]]:
    """Pair each run of equal prompts with a view of its images, so that its pattern is made only once."""
    starts = (prompts[1:] != prompts[:-1]).any(1).nonzero()[:, 0] + 1
    return [(prompts[i], images[i:j]) for i, j in pairwise([0, *starts.tolist(), len(prompts)])]
