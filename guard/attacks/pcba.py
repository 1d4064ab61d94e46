"""The clean-label attack that picks hard samples."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from guard.attacks import patterns
from guard.attacks.base import Shape
from guard.attacks.labels import CleanLabel
from guard.attacks.learned import SIZE, LearnedAttack, map_images, surrogate
from guard.attacks.registry import register
from guard.data import Feed
from guard.models.anatomy import device_of
from guard.training import Logs, classification_step


@register("pcba")
@dataclass(frozen=True, kw_only=True, eq=False)
class PCBA(LearnedAttack):
    """A per-channel blend on the target class's hardest samples (Wu et al., 2025).

    A sample is hard when a surrogate mistakes it for another class in many of its epochs. Mistakes
    for rarely confused classes count for more. The paper describes a family; this is its Blend
    trigger with squared confusion counts, a seeded pattern, and a small, briefly trained surrogate.

    Args:
        alphas: The opacity in red, green and blue. Greyscale images get their mean.
        pattern: Uniform "noise", or a "smooth" field.
        epochs: How long the surrogate trains.
    """

    usual_rule = CleanLabel

    alphas: tuple[float, float, float] = (0.2, 0.1, 0.3)
    pattern: str = "noise"
    epochs: int = 5

    def check_options(self) -> None:
        super().check_options()
        self._require_choice("pattern", "noise", "smooth")
        if len(self.alphas) != 3 or not all(0 <= alpha <= 1 for alpha in self.alphas):
            raise ValueError(f"alphas must be three values in [0, 1], but got {self.alphas}.")

    def build(self, channels: int, classes: int) -> nn.ModuleDict:
        return nn.ModuleDict({str(epoch): surrogate(channels, classes) for epoch in range(self.epochs)})

    def learn(self, networks: nn.ModuleDict, feed: Feed, channels: int, classes: int) -> None:
        model, snapshots = surrogate(channels, classes).to(device_of(networks)), iter(networks.values())

        def keep_snapshot() -> Logs:
            next(snapshots).load_state_dict(model.state_dict())
            return {}

        self._train(model, classification_step(model), feed, validate=keep_snapshot)

    def stamp(self, shape: Shape) -> Tensor:
        opacity = patterns.with_channels(torch.tensor(self.alphas).view(3, 1, 1), shape[0])
        return torch.stack(
            [patterns.random_field(self.pattern, shape, self._random()), opacity.expand(shape)]
        )

    def trigger(self, images: Tensor) -> Tensor:
        return patterns.press(images, self._cached(images, self.stamp))

    def _choose(self, dataset: Any, labels: Tensor, pool: Tensor, count: int) -> Tensor:
        pool = super()._choose(dataset, labels, pool, len(pool))  # Shuffled, so that ties fall at random.
        if count == 0:
            return pool[:0]

        def votes(images: Tensor, keys: Tensor) -> Tensor:
            small = patterns.resize(images, SIZE)
            logits = torch.stack([model(small) for model in self._networks(images).values()])
            return F.one_hot(logits.argmax(2), logits.shape[2]).sum(0).float()

        mistakes = torch.stack(map_images(dataset, pool, votes)).scatter(1, labels[pool, None], 0.0)
        return pool[hardness(mistakes).argsort(descending=True, stable=True)[:count]]


def hardness(mistakes: Tensor) -> Tensor:
    """Score samples from an N×K count of the epochs in which each was mistaken for each class."""
    confusion = mistakes.sum(0).square()
    return mistakes @ (1 - confusion / confusion.sum().clamp(min=1))
