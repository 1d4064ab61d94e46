"""Triggers that are the same on every image."""

import math
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from guard.attacks import patterns
from guard.attacks.base import Attack, Shape
from guard.attacks.labels import CleanLabel
from guard.attacks.registry import register
from guard.data import require_unit_range
from guard.data.convert import as_image, as_tensor


@dataclass(frozen=True, kw_only=True, eq=False)
class Stamped(Attack):
    """A trigger that blends one pattern into the image, with opacity ``alpha``."""

    alpha: float = 1.0

    def check_options(self) -> None:
        self._require("alpha", 0, 1)

    def stamp(self, shape: Shape) -> Tensor:
        raise NotImplementedError

    def trigger(self, images: Tensor) -> Tensor:
        return patterns.press(images, self._cached(images, self.stamp), self.alpha)


@register("badnets")
@dataclass(frozen=True, kw_only=True, eq=False)
class BadNets(Stamped):
    """A small patch (Gu et al., 2017).

    Args:
        pattern: "chequer", a "white" square, a black "line" across the image, or seeded "random" pixels.
        size: The patch's side, or the line's height, in pixels. By default 3 at 32 pixels and 21 at 224.
        position: A corner, such as "top_left", or the (row, column) of the patch's top left pixel.
        alpha: The opacity.
    """

    pattern: str = "chequer"
    size: int | None = None
    position: str | tuple[int, int] = "bottom_right"

    def check_options(self) -> None:
        super().check_options()
        self._require_choice("pattern", "chequer", "white", "line", "random")
        if self.size is not None:
            self._require("size", 1)
        if isinstance(self.position, str):
            self._require_choice("position", *patterns.CORNERS)

    def stamp(self, shape: Shape) -> Tensor:
        side = self.size or patterns.scaled(3, shape)
        if self.pattern == "line":
            place = self.position if isinstance(self.position, str) else (self.position[0], 0)
            return patterns.patch(torch.zeros(1, 1, 1), (side, shape[2]), place, shape)
        if self.pattern == "random":
            cells = max(2, round(side / patterns.scaled(1, shape)))
            tile = torch.randint(2, (shape[0], cells, cells), generator=self._random()).float()
        else:
            tile = patterns.CHEQUER if self.pattern == "chequer" else torch.ones(1, 1, 1)
        return patterns.patch(tile, (side, side), self.position, shape)


@register("blend")
@dataclass(frozen=True, kw_only=True, eq=False)
class Blend(Stamped):
    """A faint pattern over the whole image (Chen et al., 2017).

    The paper's best-known pattern is a cartoon. This one is seeded; use ``Custom`` for a picture.

    Args:
        pattern: Uniform "noise", or a "smooth" field.
        alpha: The opacity.
    """

    pattern: str = "noise"
    alpha: float = 0.2

    def check_options(self) -> None:
        super().check_options()
        self._require_choice("pattern", "noise", "smooth")

    def stamp(self, shape: Shape) -> Tensor:
        return torch.stack([patterns.random_field(self.pattern, shape, self._random()), torch.ones(shape)])


@register("trojan")
@dataclass(frozen=True, kw_only=True, eq=False)
class Trojan(Stamped):
    """A square of saturated colours, a quarter of the image wide (Liu et al., 2018).

    This is an approximation: the paper optimises the square to excite a model's neurons, and this
    one is seeded noise in the same place.

    Args:
        alpha: The opacity.
    """

    def stamp(self, shape: Shape) -> Tensor:
        return patterns.trojan_square(shape, self._random())


@register("custom")
@dataclass(frozen=True, kw_only=True, eq=False)
class Custom(Stamped):
    """Your own trigger. The image and the mask are resized to the images that they go on.

    Args:
        image: A PIL image, an array or a tensor, as uint8 or in [0, 1].
        mask: The opacity of each pixel, in the same forms or as booleans. By default the image's
            alpha channel, or else the whole image.
        alpha: Scales the mask.
    """

    image: Any = field(repr=False)
    mask: Any = field(default=None, repr=False)

    def check_options(self) -> None:
        super().check_options()
        image, mask = self.image, self.mask
        if getattr(image, "has_transparency_data", False):
            image = as_tensor(image.convert("RGBA"))
        image = as_image(image)
        if len(image) in (2, 4):
            image, mask = image[:-1], image[-1:] if mask is None else mask
        if mask is None:
            mask = torch.ones_like(image[:1])
        elif hasattr(mask, "dtype") and as_tensor(mask).max() <= 1:
            mask = as_tensor(mask).float()  # Booleans, or integers that are 0 and 1.
        for name, value in (("image", image), ("mask", as_image(mask))):
            require_unit_range(value, f"Pass the trigger's {name} as uint8, or scale it.")
            object.__setattr__(self, name, value.cpu().clone())
        if not self.mask.any():
            raise ValueError("The mask is zero everywhere, so the trigger would change nothing.")

    def stamp(self, shape: Shape) -> Tensor:
        layers = [patterns.resize(layer, shape[1:]) for layer in (self.image, self.mask)]
        return torch.stack([patterns.with_channels(layer, shape[0]) for layer in layers])


@register("sig")
@dataclass(frozen=True, kw_only=True, eq=False)
class SIG(Attack):
    """Vertical stripes, added to images of the target class with no label changed (Barni et al., 2019).

    Args:
        amplitude: The height of the sine wave, on the [0, 1] scale.
        frequency: Its periods across the image.
    """

    usual_rule = CleanLabel

    amplitude: float = 30 / 255
    frequency: float = 6

    def check_options(self) -> None:
        self._require("amplitude", 0, 1)

    def wave(self, shape: Shape) -> Tensor:
        return self.amplitude * torch.sin(2 * math.pi * self.frequency * torch.arange(shape[2]) / shape[2])

    def trigger(self, images: Tensor) -> Tensor:
        return images + self._cached(images, self.wave)
