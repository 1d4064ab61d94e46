"""Prompts that move pixels."""

import torch
from torch import Tensor
from torch.nn import functional as F

from guard.detect.families.base import Family, Seeded, register
from guard.seeding import generator


@register("warp")
class Warps(Seeded):
    """A smooth displacement of the pixels. A prompt is a seed, the side of a control grid, and a strength."""

    description = "warps"
    LEAST, MOST = torch.tensor([3, 0.15]), torch.tensor([12, 1.2])  # Strengths are in 32nds of the side.

    def apply(self, prompts: Tensor, images: Tensor) -> Tensor:
        distinct, which = prompts.unique_consecutive(dim=0, return_inverse=True)
        return _displace(images, torch.stack([self._moves(*prompt) for prompt in distinct.tolist()]), which)

    def _moves(self, seed: float, side: float, strength: float) -> Tensor:
        control = torch.rand(1, 2, round(side), round(side), generator=generator(int(seed))) * 2 - 1
        moves = F.interpolate(
            control / control.abs().mean(), self.shape[1:], mode="bicubic", align_corners=True
        )
        return moves[0].permute(1, 2, 0) * strength / 16


@register("bend")
class Bends(Family):
    """A warp that evolves place by place. A prompt is the move of each point of an 8×8 control grid.

    A model that was trained with no crops can learn one warp so exactly that no random one sets it off.
    """

    description = "evolved warps"
    CELLS = 8
    STRENGTH = 1.3  # In 32nds of the side.

    def sample(self, count: int, random: torch.Generator) -> Tensor:
        return torch.randint(2, (count, 2 * self.CELLS**2), generator=random) * 2.0 - 1

    def mutate(self, prompts: Tensor, random: torch.Generator) -> Tensor:
        mixed = torch.where(torch.rand(prompts.shape, generator=random) < 0.5, prompts, prompts.roll(1, 0))
        return torch.where(torch.rand(prompts.shape, generator=random) < 0.075, -mixed, mixed)

    def apply(self, prompts: Tensor, images: Tensor) -> Tensor:
        distinct, which = prompts.unique_consecutive(dim=0, return_inverse=True)
        controls = distinct.view(-1, 2, self.CELLS, self.CELLS) * self.STRENGTH / 16
        moves = F.interpolate(controls, self.shape[1:], mode="bicubic", align_corners=True)
        return _displace(images, moves.permute(0, 2, 3, 1), which)


def _displace(images: Tensor, moves: Tensor, which: Tensor) -> Tensor:
    """Resample image i by the H×W×2 field ``moves[which[i]]``."""
    identity = F.affine_grid(torch.eye(2, 3)[None], [1, *images.shape[1:]], align_corners=True)
    return F.grid_sample(images, (identity + moves).clamp_(-1, 1)[which], align_corners=True)
