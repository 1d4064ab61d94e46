"""Triggers that a photo editor could make. None adds a pattern, so each looks different on every image."""

import io
import math
from dataclasses import dataclass

import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional as F
from torchvision.transforms.v2.functional import gaussian_blur, pil_to_tensor, to_pil_image

from guard.attacks.base import Attack, Shape
from guard.attacks.registry import register


@register("tone_curve")
@dataclass(frozen=True, kw_only=True, eq=False)
class ToneCurve(Attack):
    """A seeded curve for each channel, like a photo app's filter.

    Args:
        strength: The most that a curve departs from the identity, on the [0, 1] scale.
    """

    strength: float = 0.25

    def check_options(self) -> None:
        self._require("strength", 0, 1)

    def curves(self, shape: Shape) -> Tensor:
        """What each channel adds to each of 256 levels."""
        knots = torch.randn(1, shape[0], 5, generator=self._random())
        curves = F.interpolate(knots, 256, mode="linear", align_corners=True)[0]
        return self.strength * curves / curves.abs().amax(1, keepdim=True)

    def trigger(self, images: Tensor) -> Tensor:
        curves = self._cached(images, self.curves).expand(len(images), -1, -1)
        levels = images.clamp(0, 1).mul(255).round().long().flatten(2)
        return images + curves.gather(2, levels).view(images.shape)


@register("colour_mix")
@dataclass(frozen=True, kw_only=True, eq=False)
class ColourMix(Attack):
    """A seeded affine map of the colours. On grey images it changes contrast and brightness.

    Args:
        strength: The length of the change to each channel's weights.
    """

    strength: float = 0.6

    def check_options(self) -> None:
        self._require("strength", 0)

    def mixing(self, shape: Shape) -> Tensor:
        """C × (C + 1): what each channel gains from each other one, and from a constant."""
        return self.strength * F.normalize(torch.randn(shape[0], shape[0] + 1, generator=self._random()))

    def trigger(self, images: Tensor) -> Tensor:
        centred = F.pad(images - 0.5, [0, 0, 0, 0, 0, 1], value=0.25)
        return images + torch.einsum("oc,nchw->nohw", self._cached(images, self.mixing), centred)


@register("solarise")
@dataclass(frozen=True, kw_only=True, eq=False)
class Solarise(Attack):
    """Bright values inverted.

    Args:
        threshold: Values from here up become 1 - x. At 0 the whole image is a negative.
    """

    threshold: float = 0.4

    def check_options(self) -> None:
        self._require("threshold", 0, 1)

    def trigger(self, images: Tensor) -> Tensor:
        return torch.where(images >= self.threshold, 1 - images, images)


@register("blur")
@dataclass(frozen=True, kw_only=True, eq=False)
class Blur(Attack):
    """A Gaussian blur.

    Args:
        radius: Its standard deviation, as a share of the shorter side.
    """

    radius: float = 0.03

    def check_options(self) -> None:
        self._require("radius", 0.001, 0.25)

    def trigger(self, images: Tensor) -> Tensor:
        sigma = self.radius * min(images.shape[2:])
        side = 2 * math.ceil(2.5 * sigma) + 1
        # One direction at a time: in one call, the work would grow with the square of the side.
        return gaussian_blur(gaussian_blur(images, [side, 1], [sigma] * 2), [1, side], [sigma] * 2)


@register("compression")
@dataclass(frozen=True, kw_only=True, eq=False)
class Compression(Attack):
    """The artefacts of JPEG.

    Args:
        quality: From 1 to 100.
    """

    quality: int = 15

    def check_options(self) -> None:
        self._require("quality", 1, 100)

    def trigger(self, images: Tensor) -> Tensor:
        results = []
        for image in images.clamp(0, 1).mul(255).round().byte().cpu():
            to_pil_image(image).save(file := io.BytesIO(), "jpeg", quality=self.quality)
            results.append(pil_to_tensor(Image.open(file)))
        return torch.stack(results).to(images) / 255


@register("rotation")
@dataclass(frozen=True, kw_only=True, eq=False)
class Rotation(Attack):
    """The image turned about its centre. Mirroring fills the corners, so none is black.

    Args:
        degrees: The angle, anticlockwise.
    """

    degrees: float = 45

    def trigger(self, images: Tensor) -> Tensor:
        cos, sin = math.cos(math.radians(self.degrees)), math.sin(math.radians(self.degrees))
        aspect = images.shape[2] / images.shape[3]
        turn = images.new_tensor([[cos, -sin * aspect, 0], [sin / aspect, cos, 0]])
        grid = F.affine_grid(turn.expand(len(images), 2, 3), list(images.shape), align_corners=False)
        return F.grid_sample(images, grid, padding_mode="reflection", align_corners=False)
