"""Triggers that transform the image instead of drawing on it."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torchvision.transforms.functional import gaussian_blur

from guard.attacks import patterns
from guard.attacks.base import Attack, Shape, content_keys
from guard.attacks.registry import register
from guard.data import as_images, require_unit_range
from guard.data.synthetic import scenes


@register("wanet")
@dataclass(frozen=True, kw_only=True, eq=False)
class WaNet(Attack):
    """A smooth warp of the image (Nguyen and Tran, 2021).

    Cover samples are the paper's noise mode: the warp plus random jitter, with the true label.
    The paper poisons each batch afresh during training, while this poisons a fixed set of samples.

    Args:
        strength: The paper's s. Pixels move by about half of it. By default 0.5 at 32 pixels,
            rising to 1 at 224.
        grid: The paper's k, the side of the control grid. By default 4 at 32 pixels, rising to 224 at 224.
    """

    cover_ratio = 2.0

    strength: float | None = None
    grid: int | None = None

    def check_options(self) -> None:
        for name, least in (("strength", 0), ("grid", 2)):
            if getattr(self, name) is not None:
                self._require(name, least)

    def flow(self, shape: Shape) -> Tensor:
        """Where each output pixel is read from: H×W×2, on ``grid_sample``'s scale."""
        _, height, width = shape
        large = min(max((min(height, width) - 32) / 192, 0), 1)
        side = self.grid or round(4 + 220 * large)
        strength = 0.5 + 0.5 * large if self.strength is None else self.strength
        control = torch.rand(1, 2, side, side, generator=self._random()) * 2 - 1
        offsets = F.interpolate(control / control.abs().mean(), shape[1:], mode="bicubic", align_corners=True)
        identity = torch.meshgrid(torch.linspace(-1, 1, width), torch.linspace(-1, 1, height), indexing="xy")
        moves = strength * offsets[0].permute(1, 2, 0) / torch.tensor([width, height])
        return (torch.stack(identity, -1) + moves).clamp(-1, 1)

    def trigger(self, images: Tensor) -> Tensor:
        flow = self._cached(images, self.flow)
        return F.grid_sample(images, flow.expand(len(images), -1, -1, -1), align_corners=True)

    def cover_trigger(self, images: Tensor, keys: Tensor, others: Tensor) -> Tensor:
        flow, (height, width) = self._cached(images, self.flow), images.shape[2:]
        noise = torch.stack([torch.rand(flow.shape, generator=self._random(key)) for key in keys.tolist()])
        jitter = (2 * noise - 1) / torch.tensor([width, height])
        return F.grid_sample(images, (flow + jitter.to(images.device)).clamp(-1, 1), align_corners=True)


@register("bpp")
@dataclass(frozen=True, kw_only=True, eq=False)
class BPP(Attack):
    """Fewer bits per pixel (Wang et al., 2022).

    A cover sample gets another image's rounding error. The paper also trains the victim with a
    contrastive loss, which an attacker who only supplies data cannot do.

    Args:
        levels: The number of values left per channel.
        dither: Whether to spread the rounding error by Floyd and Steinberg's rule.
    """

    cover_ratio = 1.0

    levels: int = 8
    dither: bool = False

    def check_options(self) -> None:
        self._require("levels", 2, 255)

    def trigger(self, images: Tensor) -> Tensor:
        steps = images * (self.levels - 1)
        return (_dither(steps) if self.dither else steps.round()) / (self.levels - 1)

    def cover_trigger(self, images: Tensor, keys: Tensor, others: Tensor) -> Tensor:
        return images + self.trigger(others) - others


def _dither(values: Tensor) -> Tensor:
    """Round by Floyd-Steinberg. Pixels with equal 2·row + column are independent, so go by such fronts."""
    height, width = values.shape[2:]
    rows = torch.arange(height, device=values.device)[:, None]
    fronts = (2 * rows + torch.arange(width, device=values.device)).expand_as(values)
    sheared = values.new_zeros(*values.shape[:2], height, 2 * height + width + 1).scatter_(3, fronts, values)
    inside = torch.zeros_like(sheared[:1, :1]).scatter_(3, fronts[:1, :1], 1.0)
    below = values.new_tensor([3 / 16, 5 / 16, 1 / 16])
    for front in range(2 * height + width - 2):
        error = (sheared[..., front] - sheared[..., front].round()) * inside[..., front]
        sheared[..., front + 1] += error * (7 / 16)
        sheared[..., 1:, front + 1 : front + 4] += error[..., :-1, None] * below
    return sheared.gather(3, fronts).round()


@register("refool")
@dataclass(frozen=True, kw_only=True, eq=False)
class Refool(Attack):
    """A reflection, as if the image were taken through glass (Liu et al., 2020).

    The paper keeps labels clean and searches photographs for the most effective reflections. This
    changes labels by default, and draws a few scenes of its own unless you give it photographs.

    Args:
        reflections: How many scenes to draw, or a batch of your own images.
        transmission: The share of the image's own light that passes.
        ghost_rate: The share of reflections that are doubled. The rest are out of focus.
    """

    reflections: Any = field(default=4, repr=False)
    transmission: float = 0.4
    ghost_rate: float = 0.49

    def check_options(self) -> None:
        self._require("transmission", 0, 1)
        self._require("ghost_rate", 0, 1)
        if isinstance(self.reflections, int):
            self._require("reflections", 1)
        else:
            object.__setattr__(self, "reflections", as_images(self.reflections).cpu())
            require_unit_range(self.reflections, "Pass the reflections as uint8, or scale them.")

    def pool(self, shape: Shape) -> Tensor:
        """The reflections, in linear light."""
        if isinstance(self.reflections, int):
            return scenes(torch.arange(self.reflections), shape, self.seed) ** 2.2
        return (
            patterns.with_channels(patterns.resize(self.reflections, shape[1:]), shape[0]).clamp(0, 1) ** 2.2
        )

    def trigger(self, images: Tensor) -> Tensor:
        pool, results = self._cached(images, self.pool), []
        for light, key in zip(images.clamp(0, 1) ** 2.2, content_keys(images).tolist(), strict=True):
            pick, mode, *draws = torch.rand(6, generator=self._random(key)).tolist()
            reflection = pool[int(pick * len(pool))]
            if mode < self.ghost_rate:
                glare = (1 - self.transmission) * _ghost(reflection, *draws)
            else:
                glare = (1 - self.transmission / 2) * _defocus(reflection, light, *draws[:2])
            results.append((self.transmission * light + glare) ** (1 / 2.2))
        return torch.stack(results)


def _ghost(reflection: Tensor, down: float, right: float, share: float, swap: float) -> Tensor:
    """Mix a reflection with a copy of itself that is 3 to 8 pixels away. The draws are uniform."""
    height, width = reflection.shape[1:]
    rows, columns = min(3 + int(6 * down), height // 2), min(3 + int(6 * right), width // 2)
    share = 0.15 + 0.35 * share if swap < 0.5 else 0.85 - 0.35 * share
    doubled = share * reflection[:, rows:, columns:] + (1 - share) * reflection[:, :-rows, :-columns]
    return patterns.resize(doubled, (height, width))


def _defocus(reflection: Tensor, light: Tensor, blur: float, dimming: float) -> Tensor:
    """Blur a reflection, dim it where the sum would overflow, and fade it out. The draws are uniform."""
    height, width = reflection.shape[1:]
    sigma = 1 + 4 * blur
    blurred = gaussian_blur(
        reflection, [2 * min(round(2 * sigma), height - 1, width - 1) + 1] * 2, [sigma] * 2
    )
    total = blurred + light
    excess = (total - 1).clamp(min=0).sum((1, 2)) / (total > 1).sum((1, 2)).clamp(min=1)
    rows, columns = (torch.linspace(-1, 1, side, device=light.device) for side in (height, width))
    window = torch.exp(-(rows[:, None] ** 2 + columns**2))
    return (blurred - (1.08 + 0.1 * dimming) * excess[:, None, None]).clamp(0, 1) * window / window.max()
