"""The pieces that triggers are drawn from. A *stamp* is a pattern and its opacity, stacked: 2×C×H×W."""

import torch
from torch import Tensor
from torch.nn import functional as F

from guard.attacks.base import Shape

CHEQUER = torch.tensor([[[0.0, 0.0, 1.0], [0.0, 1.0, 0.0], [1.0, 0.0, 1.0]]])
CORNERS = ("top_left", "top_right", "bottom_left", "bottom_right")


def scaled(pixels: float, shape: Shape) -> int:
    """Convert a length on a 32-pixel image to one on an image of this shape."""
    return max(1, round(pixels * min(shape[1:]) / 32))


def resize(images: Tensor, size: tuple[int, ...], mode: str = "bilinear") -> Tensor:
    """Resize one C×H×W image, or a batch."""
    if images.ndim == 3:
        return resize(images[None], size, mode)[0]
    if tuple(images.shape[2:]) == tuple(size):
        return images
    return F.interpolate(images, tuple(size), mode=mode, antialias=mode == "bilinear")


def with_channels(images: Tensor, channels: int) -> Tensor:
    """Turn colour into grey, or grey into colour, where the channel counts differ."""
    if images.shape[-3] == channels:
        return images
    return images.mean(-3, keepdim=True).repeat_interleave(channels, -3)


def corner(name: str, size: tuple[int, int], shape: Shape) -> tuple[int, int]:
    """Return the top row and left column of a patch that sits in the named corner."""
    return shape[1] - size[0] if "bottom" in name else 0, shape[2] - size[1] if "right" in name else 0


def patch(tile: Tensor, size: tuple[int, int], place: tuple[int, int] | str, shape: Shape) -> Tensor:
    """Return an opaque stamp of ``tile``, enlarged to ``size``, at a corner or a (row, column)."""
    top, left = corner(place, size, shape) if isinstance(place, str) else place
    if not (0 <= top <= shape[1] - size[0] and 0 <= left <= shape[2] - size[1]):
        raise ValueError(
            f"A {size[0]}×{size[1]} patch at {place} does not fit in a {shape[1]}×{shape[2]} image."
        )
    stamp = torch.zeros(2, *shape)
    window = stamp[:, :, top : top + size[0], left : left + size[1]]
    window[0], window[1] = with_channels(resize(tile, size, "nearest-exact"), shape[0]), 1
    return stamp


def four_chequers(shape: Shape) -> Tensor:
    """Return a stamp with a chequer in each corner, mirrored so that a flip leaves it the same."""
    side = scaled(3, shape)
    stamp = patch(CHEQUER, (side, side), "bottom_right", shape)
    stamp = stamp + stamp.flip(-1)
    return stamp + stamp.flip(-2)


def trojan_square(shape: Shape, random: torch.Generator) -> Tensor:
    """Return a stamp of 8×8 saturated colours, on rows and columns 21-28 of a 32-pixel image."""
    side, margin = scaled(8, shape), scaled(3, shape)
    place = (shape[1] - side - margin, shape[2] - side - margin)
    return patch(random_colours(8, random), (side, side), place, shape)


def random_colours(side: int, random: torch.Generator) -> Tensor:
    return torch.randint(2, (3, side, side), generator=random).float()


def random_field(kind: str, shape: Shape, random: torch.Generator) -> Tensor:
    """Return a whole-image pattern: uniform "noise", or a "smooth" enlargement of 8×8 noise."""
    if kind == "noise":
        return torch.rand(shape, generator=random)
    return resize(torch.rand(shape[0], 8, 8, generator=random), shape[1:], "bicubic").clamp(0, 1)


def press(images: Tensor, stamp: Tensor, alpha: float | Tensor = 1.0) -> Tensor:
    """Blend a stamp, or one stamp per image, into a batch."""
    pattern, opacity = stamp.unbind(-4)
    return images + alpha * opacity * (pattern - images)
