"""The attack that hides its trigger in an image's edges."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from guard.attacks.learned import EncoderDecoder, LearnedAttack
from guard.attacks.registry import register
from guard.data import Batch, Feed, crop_flip
from guard.models.anatomy import device_of
from guard.models.backbones import conv_bn_relu

EDGE_THRESHOLD = 28 / 255


@register("poison_ink")
@dataclass(frozen=True, kw_only=True, eq=False)
class PoisonInk(LearnedAttack):
    """Coloured edges, hidden in the image by a U-Net (Zhang et al., 2022).

    The U-Net trains with an extractor, which must read the edges back from a shifted and mirrored
    result, and read a blank from an untouched image. Unlike the paper's, the networks are small,
    train briefly with no rotations and no discriminator, and change no pixel by more than ``bound``.

    Args:
        colour: The ink, as red, green and blue in [0, 1].
        bound: The largest change to a pixel.
        fidelity: The weight of the image's distortion against the extractor's error.
        epochs: How long the networks train.
    """

    colour: tuple[float, float, float] = (80 / 255, 160 / 255, 80 / 255)
    bound: float = 16 / 255
    fidelity: float = 1.0
    epochs: int = 1

    def check_options(self) -> None:
        super().check_options()
        self._require("bound", 0, 1)
        self._require("fidelity", 0)
        if len(self.colour) != 3 or not all(0 <= value <= 1 for value in self.colour):
            raise ValueError(f"colour must be three values in [0, 1], but got {self.colour}.")

    def build(self, channels: int, classes: int) -> nn.ModuleDict:
        return nn.ModuleDict({"hider": EncoderDecoder(channels + 3, channels, 8, skips=True)})

    def learn(self, networks: nn.ModuleDict, feed: Feed, channels: int, classes: int) -> None:
        layers = conv_bn_relu(channels, 12), conv_bn_relu(12, 12), nn.Conv2d(12, 3, 3, padding=1)
        extractor = nn.Sequential(*layers).to(device_of(networks))

        def step(batch: Batch, epoch: float) -> dict[str, Tensor]:
            honest, carriers = batch.x.tensor_split([len(batch.x) // 4])
            secrets = edges(carriers) * torch.rand(len(carriers), 3, 1, 1).to(carriers.device)
            inked = self._hide(networks, carriers, secrets).clamp(0, 1)
            inked_noisy = inked + (torch.rand_like(inked) - 0.5) / 255  # Stands in for 8-bit rounding.
            wanted = F.pad(secrets, (0, 0, 0, 0, 0, 0, len(honest), 0))
            moved = crop_flip(torch.cat([torch.cat([honest, inked_noisy]), wanted], 1), padding=2)
            read = extractor(moved[:, :channels].contiguous(memory_format=torch.channels_last))
            return {
                "loss": F.mse_loss(read, moved[:, channels:]) + self.fidelity * F.mse_loss(inked, carriers)
            }

        self._train(nn.ModuleList([networks, extractor]), step, feed)

    def trigger(self, images: Tensor) -> Tensor:
        secrets = edges(images) * images.new_tensor(self.colour).view(3, 1, 1)
        return self._hide(self._networks(images), images, secrets)

    def _hide(self, networks: Any, images: Tensor, secrets: Tensor) -> Tensor:
        return images + self.bound * networks["hider"](torch.cat([images, secrets], 1)).tanh()


def edges(images: Tensor) -> Tensor:
    """Return an N×1×H×W mask of the pixels whose normalised Sobel magnitude passes the threshold."""
    kernel = images.new_tensor([[1, 2, 1], [0, 0, 0], [-1, -2, -1]]) / 4
    grey = F.pad(images.mean(1, keepdim=True), [1] * 4, mode="replicate")
    gradients = F.conv2d(grey, torch.stack([kernel, kernel.T])[:, None])
    return (gradients.square().mean(1, keepdim=True).sqrt() > EDGE_THRESHOLD).float()
