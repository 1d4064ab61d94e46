"""The input-aware attack."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from guard.attacks import patterns
from guard.attacks.learned import SIZE, EncoderDecoder, LearnedAttack, surrogate
from guard.attacks.registry import register
from guard.data import Batch, Feed
from guard.models.anatomy import device_of

MASK_BATCHES = 300


@register("dynamic")
@dataclass(frozen=True, kw_only=True, eq=False)
class Dynamic(LearnedAttack):
    """A pattern and a mask generated from each image (Nguyen and Tran, 2020).

    A cover sample carries another image's trigger. The paper trains the generator together with
    the victim. Here it trains with a surrogate, is frozen, and poisons a fixed set of samples. The
    generators are narrower and shallower than the paper's, train for less long, and work at
    32 pixels: their output is enlarged for bigger images.

    Args:
        density: The share of the image that a mask may cover.
        width: The generators' first width. The paper's is 32.
        epochs: How long the pattern generator and the surrogate train.
    """

    cover_ratio = 1.0

    density: float = 0.032
    width: int = 8

    def check_options(self) -> None:
        super().check_options()
        self._require("density", 0.001, 1)
        self._require("width", 1)

    def build(self, channels: int, classes: int) -> nn.ModuleDict:
        outputs = {"pattern": channels, "mask": 1}
        return nn.ModuleDict({k: EncoderDecoder(channels, n, self.width) for k, n in outputs.items()})

    def learn(self, networks: nn.ModuleDict, feed: Feed, channels: int, classes: int) -> None:
        def mask_step(batch: Batch, epoch: float) -> dict[str, Tensor]:
            masks = _mask(networks, batch.x)
            excess = F.relu(masks.mean((1, 2, 3)) - self.density).mean()
            return {"loss": _sameness(batch.x, masks) + 100 * excess}

        draws = torch.randint(len(feed.ids), (min(MASK_BATCHES * 32, 25 * len(feed.ids)),))
        self._train(networks["mask"], mask_step, feed.select(feed.ids[draws], batch_size=32), epochs=1)
        victim = surrogate(channels, classes).to(device_of(networks))

        def pattern_step(batch: Batch, epoch: float) -> dict[str, Tensor]:
            # The first tenth gets its own triggers; the second tenth gets those of the last tenth.
            x, y, n = batch.x, batch.y, max(1, len(batch.x) // 10)
            carriers, sources = x[: 2 * n], torch.cat([x[:n], x[-n:]])
            drawn = _pattern(networks, sources)
            with torch.no_grad():
                masks = _mask(networks, sources)
            logits = victim(torch.cat([carriers.lerp(drawn, masks), x[2 * n :]]))
            goals = torch.cat([self.labels.goal(y[:n], classes), y[n:]])
            return {"loss": F.cross_entropy(logits, goals) + _sameness(sources, drawn)}

        self._train(nn.ModuleList([networks["pattern"], victim]), pattern_step, feed)

    def trigger(self, images: Tensor) -> Tensor:
        return self.cover_trigger(images, torch.empty(0), images)

    def cover_trigger(self, images: Tensor, keys: Tensor, others: Tensor) -> Tensor:
        networks, small = self._networks(images), patterns.resize(others, SIZE)
        drawn, mask = (patterns.resize(part(networks, small), images.shape[2:]) for part in (_pattern, _mask))
        return images.lerp(drawn, mask)


def _pattern(networks: Any, images: Tensor) -> Tensor:
    return (networks["pattern"](images).tanh() + 1) / 2


def _mask(networks: Any, images: Tensor) -> Tensor:
    return ((10 * networks["mask"](images).tanh()).tanh() + 1) / 2


def _sameness(images: Tensor, outputs: Tensor) -> Tensor:
    """The paper's diversity loss: it is high when different images get the same output."""

    def distances(batch: Tensor) -> Tensor:
        return ((batch - batch.roll(1, 0)).square().mean((1, 2, 3)) + 1e-6).sqrt()

    return (distances(images) / distances(outputs)).mean()
