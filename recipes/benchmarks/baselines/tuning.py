"""Two ways to repair a model by training it on clean images alone."""

import copy

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from guard.data import Batch, as_feed, crop_flip
from guard.models import dissect
from guard.seeding import seeded
from guard.training import train

IMAGES_SEEN = 10_000  # Ten epochs of 1,000 images.


def tuned(model: nn.Module, images: Tensor, labels: Tensor, rate: float, shift: float) -> nn.Module:
    """Return a fine-tuned copy.

    With a ``shift`` it is feature shift tuning, or FST (Min, Qin, Shen and Cheng, NeurIPS 2023): the head
    starts afresh, keeps the old one's norm, and pays that much for its inner product with it.
    """
    model = copy.deepcopy(model).requires_grad_(True)
    head = dissect(model, images).head
    old = head.weight.detach().clone()

    def step(batch: Batch, epoch: float) -> dict[str, Tensor]:
        if shift:
            head.weight.data *= old.norm() / head.weight.data.norm()
        loss = F.cross_entropy(model(crop_flip(batch.x, images.shape[-1] // 12, flip=False)), batch.y)
        return {"loss": loss + shift * (head.weight * old).sum()}

    with seeded("tuning"):
        if shift:
            head.reset_parameters()
        order = torch.cat([torch.randperm(len(labels)) for _ in range(IMAGES_SEEN // len(labels))])
    optimizer = torch.optim.SGD(model.parameters(), rate, momentum=0.9)
    train(model, step, as_feed((images, labels), batch_size=32).select(order), optimizer, epochs=1, seed=0)
    return model
