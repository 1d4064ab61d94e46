"""Prompts that a photo editor could make."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional as F
from torchvision.transforms.v2 import functional as T

from guard import attacks
from guard.detect.families.base import Family, between, register, runs, uniform

Edit = Callable[[Tensor, float], Tensor]  # From images, and an amount from 0 to 1.


def _pixelate(images: Tensor, amount: float) -> Tensor:
    size = [max(2, round(side * (0.75 - amount / 2))) for side in images.shape[2:]]
    return F.interpolate(F.interpolate(images, size, mode="area"), images.shape[2:])


def _zoom(images: Tensor, amount: float) -> Tensor:
    size = [round(side * (0.9 - amount * 0.3)) for side in images.shape[2:]]
    return F.interpolate(T.center_crop(images, size), images.shape[2:], mode="bilinear")


def _quantise(images: Tensor, amount: float) -> Tensor:
    steps = round(12 / 6**amount)
    return (images * steps).round() / steps


def _blur(images: Tensor, amount: float) -> Tensor:
    """From half a pixel to a twentieth of the side."""
    least, most = min(0.5 / min(images.shape[2:]), 0.02), 0.05
    return attacks.Blur(radius=max(0.001, least * (most / least) ** amount)).trigger(images)


def _in_colour(edit: Edit) -> Edit:
    """Apply an edit that knows only grey and RGB images to each channel of any others."""
    return lambda x, amount: edit(x if x.shape[1] == 3 else x.flatten(0, 1)[:, None], amount).view(x.shape)


class Edits(Family):
    """One of a few edits. A prompt is which, and its amount. Samples cover them all evenly."""

    length = 2
    EDITS: tuple[tuple[Edit, int], ...]  # Each edit, and how many amounts of it are worth trying.

    def sample(self, count: int, random: torch.Generator) -> Tensor:
        grid = torch.tensor(
            [
                [(index + 0.5) / len(self.EDITS), (amount + 0.5) / amounts, 1 / amounts]
                for index, (_, amounts) in enumerate(self.EDITS)
                for amount in range(amounts)
            ]
        )
        which, amount, gap = grid[torch.arange(count) % len(grid)].T
        return 2 * torch.stack([which, amount + gap * uniform(count, random=random) / 4], 1) - 1

    def stride(self, prompt: Tensor) -> Tensor:
        return torch.tensor([0, 0.6 / self._chosen(prompt)[1]])

    def apply(self, prompts: Tensor, images: Tensor) -> Tensor:
        parts = runs(prompts, images)
        return torch.cat([self._chosen(p)[0](x, float(between(0, 1, p[1]))) for p, x in parts]).clamp_(0, 1)

    def _chosen(self, prompt: Tensor) -> tuple[Edit, int]:
        return self.EDITS[int(between(0, len(self.EDITS) - 1e-3, prompt[0]))]


@register("detail")
class Details(Edits):
    """Edits that change only the fine detail."""

    description = "blur, compression and other losses of detail"
    EDITS = (
        (_blur, 8),
        (_in_colour(lambda x, amount: attacks.Compression(quality=round(50 / 12**amount)).trigger(x)), 8),
        (_quantise, 6),
        (_pixelate, 3),
        (_in_colour(lambda x, amount: T.adjust_sharpness(x, 2 + 6 * amount)), 3),
    )


@register("turn")
class Turns(Edits):
    """Edits that move the whole picture."""

    description = "rotations, mirroring and zoom"
    EDITS = (
        (lambda x, amount: attacks.Rotation(degrees=360 * amount).trigger(x), 24),
        (lambda x, amount: x.flip(2 if amount < 0.5 else 3), 2),
        (_zoom, 2),
    )


@register("effect")
class Effects(Edits):
    """Edits that change the shades beyond what a tone curve or a colour filter does."""

    description = "negatives and other photo effects"
    EDITS = (
        (lambda x, amount: attacks.Solarise(threshold=max(0, amount - 0.15)).trigger(x), 10),
        (_in_colour(lambda x, _: T.equalize(x)), 1),
        (_in_colour(lambda x, amount: T.adjust_hue(x, amount - 0.5)), 6),
        (_in_colour(lambda x, amount: T.adjust_saturation(x, max(0, 5 * amount - 1.5))), 3),
    )
