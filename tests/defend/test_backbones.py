"""Defend runs on any backbone."""

import numpy as np
import pytest
import timm
import torch
import torchvision
from torch import nn

import guard
import guard.trap
from guard.seeding import seeded
from tests.support import pictures

SIZED = {"img_size": 64}
TIMM = {
    "resnet18": {},
    "mobilenetv2_035": {},
    "mobilenetv3_small_050": {},
    "efficientnet_b0": {},
    "convnext_atto": {},
    "densenet121": {"block_config": (1, 1, 1, 1)},
    "regnetx_002": {},
    "vit_tiny_patch16_224": SIZED | {"depth": 2},
    "deit_tiny_distilled_patch16_224": SIZED | {"depth": 2},
    "swin_tiny_patch4_window7_224": SIZED | {"depths": (1, 1, 1, 1), "embed_dim": 24},
    "mobilevit_xxs": {},
    "levit_128s": SIZED,
    "inception_v3": {"aux_logits": False},
    "maxvit_pico_rw_256": SIZED,
}


class ByHand(nn.Module):
    """Its head is no layer, and it flattens with ``view``."""

    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 5, 8, 8)
        self.weight = nn.Parameter(torch.randn(4, 320) / 20)

    def forward(self, x):
        return nn.functional.linear(self.conv(x).relu().view(len(x), -1), self.weight)


def narrow_vgg():
    """The paper's decoy ends at the backbone's width, which is 4,096 in any stock VGG."""
    vgg = timm.models.VGG([8, "M", 16, "M", 16, "M"], num_classes=4, mlp_ratio=0.01)
    vgg.pre_logits.fc2, vgg.head.fc = nn.Conv2d(vgg.pre_logits.fc1.out_channels, 32, 1), nn.Linear(32, 4)
    return vgg


OTHERS = {
    "by_hand": ByHand,
    "vgg": narrow_vgg,
    "mixer": lambda: timm.models.MlpMixer(num_classes=4, img_size=64, num_blocks=2, embed_dim=32),
    "squeezenet": lambda: torchvision.models.squeezenet1_1(num_classes=4),
    "googlenet": lambda: torchvision.models.googlenet(num_classes=4, init_weights=False),
}


@pytest.mark.parametrize("name", [*TIMM, *OTHERS])
def test_both_objectives_train_it(name, monkeypatch):
    # Four images hold no trigger to find, so one is declared, for the guided losses to run on.
    poison = guard.trap.Finding([0], np.array([0]), "poisoned", "mislabelled")
    found = guard.trap.Report(np.float32([1] + [0] * 3), np.arange(4), [poison])
    monkeypatch.setattr(guard.Defend, "_audit", lambda *_: found)
    data = pictures(4, (3, 80, 80) if name == "inception_v3" else (3, 64, 64))
    with seeded(0):
        backbone = OTHERS[name]() if name in OTHERS else timm.create_model(name, num_classes=4, **TIMM[name])
    keys, first = list(backbone.state_dict()), next(backbone.parameters())
    for objective in ("guided", "paper"):
        model, before = guard.Defend(backbone, objective=objective), first.detach().clone()
        if objective == "paper":  # Updating by AdamW takes longer than all else here.
            model.compile(lambda weights: torch.optim.SGD(weights, 1e-3))
        if (name, objective) == ("by_hand", "paper"):
            with pytest.raises(ValueError, match="shares the backbone's classifier"):
                model.fit(data, verbose=0)
            continue
        model.fit(data, epochs=2 if objective == "paper" else 1, verbose=0)
        assert "L_dpf" in model.history.history
        assert not torch.equal(first, before) and list(backbone.state_dict()) == keys
        assert model.predict(data).isfinite().all()


@pytest.mark.parametrize(
    ("labels", "shape"),
    [([0, 1], (3, 8, 8)), ([0] * 30 + [3], (1, 9, 40)), ([0, 2] * 40, (4, 16, 16))],
)
@pytest.mark.filterwarnings("ignore:Inconclusive")
def test_odd_data_trains_and_raises_no_alarm(labels, shape):
    with seeded(0):
        images = torch.rand(len(labels), *shape)
        backbone = nn.Sequential(nn.Flatten(), nn.Linear(images[0].numel(), 4))
    report = guard.Defend(backbone).fit((images, torch.tensor(labels)), epochs=1, verbose=0).report
    assert not report.poisoned and set(report.status) == {"fit"}
