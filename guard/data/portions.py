"""How many images to work on at once."""

from collections.abc import Callable

import torch
from torch import Tensor

NETWORK_VALUES = 3 * 2**20  # Twenty colour images of 224 pixels.
FILTER_VALUES = 3 * 2**17  # For a chain of cheap steps, which keep no weights in the cache.


def portion(images: Tensor, values: int = NETWORK_VALUES) -> int:
    """Return how many images like these a CPU takes at once. Any other device takes them all.

    Larger batches outgrow the cache, and the system maps their memory afresh for every operation. That
    makes a light network several times slower.
    """
    return max(1, values // images.shape[1:].numel() if images.is_cpu else len(images))


def in_portions(function: Callable[[Tensor], Tensor], images: Tensor, values: int = NETWORK_VALUES) -> Tensor:
    """Return ``function(images)``, for a function that treats each image on its own."""
    return torch.cat([function(part) for part in images.split(portion(images, values))])
