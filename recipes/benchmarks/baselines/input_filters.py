"""Two published filters of inputs that need only queries. Each returns a score that is high for a suspect."""

from collections.abc import Callable

import torch
from torch import Tensor

from guard.seeding import generator

Network = Callable[[Tensor], Tensor]

OVERLAYS = 16
SCALES = (3, 5, 7, 9, 11)


@torch.no_grad()
def logits(model: Network, images: Tensor) -> Tensor:
    return torch.cat([model(batch) for batch in images.split(128)])


def strip(model: Network, clean: Tensor) -> Network:
    """STRIP (Gao and others, ACSAC 2019): a trigger keeps the entropy low under added clean images."""
    overlays = clean[torch.randperm(len(clean), generator=generator("strip"))[:OVERLAYS]]

    def score(images: Tensor) -> Tensor:
        log_p = torch.stack([logits(model, (images + each).clamp(0, 1)) for each in overlays]).log_softmax(2)
        return (log_p.exp() * log_p).sum(2).mean(0)

    return score


def scale_up(model: Network, clean: Tensor) -> Network:
    """SCALE-UP (Guo and others, ICLR 2023): a trigger keeps the answer when the pixels are multiplied.

    The share of scales at which it does is standardised by that of the clean images with the same answer.
    """

    def consistency(images: Tensor) -> tuple[Tensor, Tensor]:
        first, *others = (logits(model, (scale * images).clamp(0, 1)).argmax(1) for scale in (1, *SCALES))
        return (torch.stack(others) == first).float().mean(0), first

    usual, classes = consistency(clean)

    def score(images: Tensor) -> Tensor:
        values, answers = consistency(images)
        for label in answers.unique():
            own = usual[classes == label] if (classes == label).sum() > 1 else usual
            values[answers == label] = (values[answers == label] - own.mean()) / (own.std() + 0.01)
        return values

    return score
