"""The questions that are put to every model, shadow or suspect, and what its answers show."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from guard.detect.border import CMA_QUERIES, Border, External
from guard.detect.families import families
from guard.detect.search import reach, search_queries
from guard.seeding import generator


@dataclass(frozen=True)
class Evidence:
    """One model's answers. For several models, each field has one more dimension in front.

    Attributes:
        confidences: BProm's features: the prompted model's probabilities for each question, joined.
        reach: Families × classes. The share of held-out images that the best prompt moves to a class.
    """

    confidences: Tensor
    reach: Tensor


@dataclass(frozen=True)
class Probe:
    """Clean images that no shadow trained on, and the external images."""

    images: Tensor
    labels: Tensor
    external: External
    classes: int

    @property
    def shape(self) -> tuple[int, int, int]:
        _, channels, height, width = self.images.shape
        return channels, height, width

    def scan_queries(self) -> int:
        """The number of queries in a scan: the accuracy check, the border, and ``examine``."""
        count = len(self.images)
        searches = sum(
            search_queries(f, self.classes, count - count // 3) for f in families(self.shape).values()
        )
        return 2 * count + CMA_QUERIES + len(self.external.questions) + searches

    def examine(self, ask: Callable[[Tensor], Tensor], border: Border, seed: int) -> Evidence:
        """Question a model whose border has been learned. ``ask`` returns log-probabilities."""
        answers = ask(self.images)
        reaches = [
            reach(ask, family, self.images, answers, generator(seed, name))
            for name, family in families(self.shape).items()
        ]
        return Evidence(ask(border(self.external.questions)).exp().flatten(), torch.stack(reaches))
