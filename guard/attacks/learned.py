"""What attacks that train a network of their own share."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from guard.attacks import patterns
from guard.attacks.base import Attack
from guard.attacks.poisoned import read_image
from guard.data import Data, Feed, as_dataset, as_feed
from guard.data.convert import as_image, split_pair
from guard.models.backbones import conv_bn_relu, convnet6
from guard.seeding import seeded
from guard.training import Step, adamw, pick_device, train
from guard.training.devices import repeatable, without_mps

SIZE = (32, 32)  # Networks learn at this size, whatever the images'.


@dataclass(frozen=True, kw_only=True, eq=False)
class LearnedAttack(Attack):
    """An attack that learns from the data that it will poison. Nothing is downloaded.

    ``poison`` calls ``fit`` unless the attack is fitted already, as one from ``load`` may be.

    Args:
        epochs: How long its networks train.
    """

    epochs: int = 3

    def check_options(self) -> None:
        self._require("epochs", 1)

    def build(self, channels: int, classes: int) -> nn.ModuleDict:
        """Return the untrained networks that the attack keeps."""
        raise NotImplementedError

    def learn(self, networks: nn.ModuleDict, feed: Feed, channels: int, classes: int) -> None:
        """Train ``networks`` on a feed of 32-pixel images."""
        raise NotImplementedError

    @property
    def fitted(self) -> bool:
        return "networks" in self._cache

    def fit(self, data: Data) -> Self:
        """Train the attack's networks on labelled images in [0, 1]."""
        dataset = as_dataset(data)
        _, classes = self._inspect(dataset)
        channels, device = len(read_image(dataset, 0)), without_mps(pick_device(None))
        with seeded(self.seed, self.name), repeatable(device):
            networks = self.build(channels, classes).to(device)
            self.learn(networks, replace(as_feed(dataset, shuffle=True), collate=_shrink), channels, classes)
        self._adopt(networks, channels, classes)
        return self

    def _adopt(self, networks: nn.ModuleDict, channels: int, classes: int) -> None:
        networks.cpu().eval().requires_grad_(False)
        self._cache.update(
            networks=networks, sizes=(channels, classes), copies={torch.device("cpu"): networks}
        )

    def _networks(self, images: Tensor) -> Any:
        """Return the trained networks, on the images' device."""
        if not self.fitted:
            raise RuntimeError(f"{self.name} learns its trigger from data. Call fit() or poison() first.")
        if images.shape[1] != (channels := self._cache["sizes"][0]):
            raise ValueError(
                f"This attack was fitted on {channels}-channel images, but got {images.shape[1]}."
            )
        # Other devices get a copy, so that a loader's workers always find the networks on the CPU.
        copies = self._cache["copies"]
        if images.device not in copies:
            copies[images.device] = copy.deepcopy(self._cache["networks"]).to(images.device)
        return copies[images.device]

    def _choose(self, dataset: Any, labels: Tensor, pool: Tensor, count: int) -> Tensor:
        if not self.fitted:
            self.fit(dataset)
        elif labels.max() >= (classes := self._cache["sizes"][1]):
            raise ValueError(
                f"This attack was fitted on {classes} classes, but got label {int(labels.max())}."
            )
        return super()._choose(dataset, labels, pool, count)

    def _train(self, module: nn.Module, step: Step, feed: Feed, **options: Any) -> None:
        options = {"epochs": self.epochs, "seed": self.seed} | options
        train(module, step, feed, adamw(module, 5e-3), **options)


def _shrink(samples: list[Any]) -> tuple[Tensor, Any]:
    pairs = [split_pair(sample) for sample in samples]
    images = torch.stack([patterns.resize(as_image(image), SIZE) for image, _ in pairs])
    return images, torch.utils.data.default_collate([label for _, label in pairs])


def surrogate(channels: int, classes: int) -> Any:
    """The attacker's stand-in for the victim."""
    return convnet6(in_chans=channels, num_classes=classes)


def map_images(dataset: Any, ids: Tensor, function: Callable[[Tensor, Tensor], Tensor]) -> list[Tensor]:
    """Return ``function(images, positions in ids)`` for each sample, batching those of one shape."""
    results: dict[int, Tensor] = {}
    device = without_mps(pick_device(None))
    for chunk in torch.arange(len(ids)).split(64):
        images = {key: read_image(dataset, int(ids[key])) for key in chunk.tolist()}
        for shape in {image.shape for image in images.values()}:
            keys = [key for key, image in images.items() if image.shape == shape]
            batch = torch.stack([images[key] for key in keys]).to(device)
            results.update(zip(keys, function(batch, torch.tensor(keys)).cpu(), strict=True))
    return [results[key] for key in range(len(ids))]


class EncoderDecoder(nn.Module):
    """Three stages down and up again, doubling in width. With ``skips`` it is a U-Net."""

    def __init__(self, inputs: int, outputs: int, width: int, skips: bool = False) -> None:
        super().__init__()
        widths = (width, 2 * width, 4 * width)
        self.skips = skips
        self.down = nn.ModuleList(map(conv_bn_relu, (inputs, *widths[:2]), widths))
        self.up = nn.ModuleList(map(conv_bn_relu, widths[:0:-1], widths[1::-1]))
        self.out = nn.Conv2d(width, outputs, 3, padding=1)

    def forward(self, x: Tensor) -> Tensor:
        x = x.contiguous(memory_format=torch.channels_last)
        stages: list[Tensor] = []
        for layer in self.down:
            x = layer(F.max_pool2d(x, 2) if stages else x)
            stages.append(x)
        for layer, earlier in zip(self.up, stages[1::-1], strict=True):
            x = F.interpolate(layer(x), earlier.shape[2:], mode="bilinear")
            x = x + earlier if self.skips else x
        return self.out(x)
