"""One optimised noise, which needs few samples and no wrong label."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from guard.attacks import patterns
from guard.attacks.labels import CleanLabel
from guard.attacks.learned import SIZE, LearnedAttack, surrogate
from guard.attacks.registry import register
from guard.data import Feed, crop_flip
from guard.training import classification_step

MOST_IMAGES = 1024
BATCH_SIZE = 64


@register("narcissus")
@dataclass(frozen=True, kw_only=True, eq=False)
class Narcissus(LearnedAttack):
    """A noise that makes the target's images look more like their class, after Zeng et al. (2023).

    The paper's surrogate learns from the target class and from unrelated public images. This one
    learns from the data that will be poisoned.

    Args:
        bound: The largest change to a training pixel, on the [0, 1] scale.
        magnify: Test images get the noise times this.
        steps: How long the noise is optimised, under random crops and flips.
        epochs: How long the surrogate trains.
    """

    usual_rule = CleanLabel

    bound: float = 16 / 255
    magnify: float = 3.0
    steps: int = 100

    def check_options(self) -> None:
        super().check_options()
        self._require("bound", 0, 1)
        self._require("magnify", 0)
        self._require("steps", 1)

    def build(self, channels: int, classes: int) -> nn.ModuleDict:
        networks = nn.ModuleDict()
        networks.register_buffer("noise", torch.zeros(channels, *SIZE))
        return networks

    def learn(self, networks: nn.ModuleDict, feed: Feed, channels: int, classes: int) -> None:
        noise = networks.get_buffer("noise").requires_grad_()
        device = noise.device
        model = surrogate(channels, classes).to(device)
        self._train(model, classification_step(model), feed)
        model.requires_grad_(False)
        images, goals = (part.to(device) for part in self._examples(feed, classes))
        optimizer = torch.optim.Adam([noise], self.bound / 4)
        with torch.enable_grad():
            for ids in torch.randint(len(images), (self.steps, BATCH_SIZE), device=device):
                optimizer.zero_grad()
                F.cross_entropy(model(crop_flip((images[ids] + noise).clamp(0, 1))), goals[ids]).backward()
                optimizer.step()
                noise.data.clamp_(-self.bound, self.bound)
        optimizer.zero_grad()
        noise.requires_grad_(False)

    def training_trigger(self, images: Tensor, keys: Tensor) -> Tensor:
        return images + self._noise(images)

    def trigger(self, images: Tensor) -> Tensor:
        return images + self.magnify * self._noise(images)

    def _noise(self, images: Tensor) -> Tensor:
        return patterns.resize(self._networks(images).noise, images.shape[2:], "nearest-exact")

    def _examples(self, feed: Feed, classes: int) -> tuple[Tensor, Tensor]:
        """Return some images that the rule may poison, and the labels that it would give them."""
        images, goals = [], []
        for x, y, _ in feed:
            eligible = self.labels.may_poison(y)
            images.append(x[eligible])
            goals.append(self.labels.goal(y[eligible], classes))
            if sum(map(len, goals)) >= MOST_IMAGES:
                break
        return torch.cat(images), torch.cat(goals)
