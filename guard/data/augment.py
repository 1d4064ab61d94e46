"""Augmentation of whole batches."""

import torch
from torch import Tensor
from torch.nn import functional as F


def crop_flip(images: Tensor, padding: int = 4, flip: bool = True) -> Tensor:
    """Shift each image of a batch by up to ``padding`` pixels, fill with zeros, and mirror half of them."""
    count, _, height, width = images.shape
    padded = F.pad(images, [padding] * 4).permute(0, 2, 3, 1)
    rows = torch.randint(2 * padding + 1, (count, 1)) + torch.arange(height)
    columns = torch.randint(2 * padding + 1, (count, 1)) + torch.arange(width)
    if flip:
        columns = torch.where(torch.rand(count, 1) < 0.5, columns.flip(1), columns)
    crops = padded[torch.arange(count)[:, None, None], rows[:, :, None], columns[:, None, :]]
    return crops.permute(0, 3, 1, 2).contiguous()
