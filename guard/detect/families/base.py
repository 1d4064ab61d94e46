"""What a family of prompts provides, and the registry of them all."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from itertools import pairwise
from typing import TypeVar

import torch
from torch import Tensor

from guard.detect.templates import Templates

SEEDS = 2**20  # Few enough for a float32 prompt to hold one exactly.


class Family(ABC):
    """One kind of trigger, as the search needs it. Prompts are the rows of a float32 matrix.

    Args:
        shape: The C×H×W of the images.

    Attributes:
        description: What it covers, for a verdict's reader.
        targeted: Whether a prompt should send all images to one class, or each to any other.
    """

    description: str
    targeted = True

    def __init__(self, shape: tuple[int, int, int]) -> None:
        self.shape = shape

    @abstractmethod
    def sample(self, count: int, random: torch.Generator) -> Tensor:
        """Return this many random prompts."""

    def mutate(self, prompts: Tensor, random: torch.Generator) -> Tensor:
        """Return a child of each prompt. By default it inherits nothing, which makes the search random."""
        return self.sample(len(prompts), random)

    def suggest(self, templates: Templates) -> Tensor:
        """Return starting points that are read off a model's templates. By default there are none."""
        return self.sample(0, torch.Generator())

    @abstractmethod
    def apply(self, prompts: Tensor, images: Tensor) -> Tensor:
        """Return the N×C×H×W images with prompt i on image i. To save a copy, it may overwrite them."""


class Seeded(Family):
    """A family whose prompt is a seed and a few settings, each between its LEAST and its MOST."""

    LEAST: Tensor
    MOST: Tensor

    def sample(self, count: int, random: torch.Generator) -> Tensor:
        seeds = torch.randint(SEEDS, (count, 1), generator=random)
        shares = torch.rand(count, len(self.LEAST), generator=random)
        return torch.cat([seeds, self.LEAST.lerp(self.MOST, shares)], 1)

    def mutate(self, prompts: Tensor, random: torch.Generator) -> Tensor:
        children = self.sample(len(prompts), random)
        return torch.where(torch.rand(prompts.shape, generator=random) < 0.5, prompts, children)


Kind = TypeVar("Kind", bound=type[Family])

FAMILIES: dict[str, type[Family]] = {}


def register(key: str) -> Callable[[Kind], Kind]:
    """Return a class decorator that files a family under the key that verdicts and saved detectors use."""

    def add(kind: Kind) -> Kind:
        if key in FAMILIES:
            raise ValueError(f"The key {key!r} already belongs to {FAMILIES[key].__name__}.")
        FAMILIES[key] = kind
        return kind

    return add


def runs(prompts: Tensor, images: Tensor) -> list[tuple[Tensor, Tensor]]:
    """Pair each run of equal prompts with a view of its images, so that its pattern is made only once."""
    distinct, counts = prompts.unique_consecutive(dim=0, return_counts=True)
    bounds = pairwise([0, *counts.cumsum(0).tolist()])
    return [(prompt, images[start:stop]) for prompt, (start, stop) in zip(distinct, bounds, strict=True)]
