"""Images made from nothing but a seed."""

import torch
from torch import Tensor

from guard.seeding import generator


def scenes(kinds: Tensor, shape: tuple[int, int, int], seed: int, discs: int = 24) -> Tensor:
    """Draw one image of overlapping discs per entry of ``kinds``, in [0, 1].

    Such "dead leaves" images have the edges and the spectrum of photographs. Images of one kind
    share a palette and a direction of stretch, so that kinds can serve as classes.
    """
    channels, height, width = shape
    count, random = len(kinds), generator(seed, "scenes")
    palettes = torch.rand(int(kinds.max()) + 1, 3, channels, generator=random)[kinds]
    stretch = (torch.rand(int(kinds.max()) + 1, generator=random) - 0.5).mul(2).exp()[kinds].view(-1, 1, 1)
    rows, columns = torch.linspace(0, 1, height).view(1, -1, 1), torch.linspace(0, 1, width).view(1, 1, -1)
    images = palettes[:, 0, :, None, None].expand(count, *shape)
    for disc in range(discs):
        row, column = torch.rand(2, count, 1, 1, generator=random)
        distance = (((rows - row) * stretch) ** 2 + ((columns - column) / stretch) ** 2).sqrt()
        inside = ((0.5 / (disc + 1) ** 0.6 - distance) * min(height, width)).clamp(0, 1)[:, None]
        colour = palettes[torch.arange(count), torch.randint(3, (count,), generator=random)]
        colour = colour + 0.2 * torch.randn(count, 1, generator=random)
        images = images.lerp(colour[:, :, None, None], inside)
    return images.clamp(0, 1)
