"""Large images pass through a network a few at a time, and no result depends on that."""

import torch
from torch import nn

import guard
from guard.data.portions import in_portions, portion
from guard.remedy import search
from guard.seeding import seeded
from tests.support import pictures


class Counting(nn.Module):
    """Notes the size of each batch. It answers with features first, as many networks do."""

    def __init__(self):
        super().__init__()
        self.sizes = []

    def forward(self, images):
        self.sizes.append(len(images))
        return {"features": images.mean(2).flatten(1), "logits": images[:, :, 0, 0]}


def test_only_a_cpu_splits_and_only_large_images():
    def of(side, device="cpu"):
        return portion(torch.empty((), device=device).expand(128, 3, side, side))

    assert of(64) >= 128 and of(224) == 20 and of(4000) == 1 and of(224, "meta") == 128


def test_a_query_function_joins_the_portions_in_order():
    network, images = Counting(), torch.arange(123.0).view(41, 3, 1, 1).expand(-1, -1, 224, 224)
    assert torch.equal(guard.blackbox.from_torch(network)(images), images[:, :, 0, 0])
    assert network.sizes == [20, 20, 1]


def test_gradients_flow_through_every_portion():
    images = pictures(5, (3, 8, 8))[0].requires_grad_()
    in_portions(torch.square, images, values=2 * 3 * 8 * 8).sum().backward()
    assert torch.allclose(images.grad, 2 * images)


def test_a_repair_finds_the_same_edits_one_at_a_time(monkeypatch):
    images, labels = pictures(12, (3, 8, 8))[0], torch.arange(12) % 2
    monkeypatch.setattr(
        search, "FAMILIES", {key: search.FAMILIES[key] for key in ("shading", "colours", "turn")}
    )

    def run():
        with seeded(0):
            trials, suspects = search.search(lambda x: x[:, :2].mean((2, 3)).square(), images, labels)
        return torch.cat([each.rows.flatten() for each in trials]), suspects

    together = run()
    monkeypatch.setattr(search, "portion", lambda _: 1)
    apart = run()
    assert torch.allclose(together[0], apart[0], atol=1e-3) and together[1] == apart[1]
