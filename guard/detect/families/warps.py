"""Prompts that move pixels."""

import torch
from torch import Tensor
from torch.nn import functional as F

from guard.detect.families.base import Family, register
from guard.detect.families.blends import enlarge


@register("warp")
class Warps(Family):
    """A smooth displacement of the pixels. A prompt is the move of each point of an 8×8 control grid."""

    description = "warps"
    strength, linear = 0.6, True
    CELLS = 8
    length = 2 * CELLS**2
    MOST = 2.5 / 32  # As a share of the side.

    def apply(self, prompts: Tensor, images: Tensor) -> Tensor:
        moves = enlarge(2 * self.MOST * prompts.view(-1, 2, self.CELLS, self.CELLS), self.shape[1:])
        return displace(images, moves.permute(0, 2, 3, 1))


def displace(images: Tensor, moves: Tensor) -> Tensor:
    """Resample each image by its H×W×2 field, in which 2 is the whole side."""
    identity = F.affine_grid(torch.eye(2, 3)[None], [1, *images.shape[1:]], align_corners=True)
    return F.grid_sample(images, (identity + moves).clamp_(-1, 1), align_corners=True)
