"""The attack settings that every benchmark uses. They are fixed, so that results stay comparable."""

from dataclasses import dataclass, field, replace
from typing import Any

from guard.attacks import AllToAll, SeveralTargets
from guard.data import Preprocess
from guard.models.precision import has_bfloat16
from guard.training import pick_device

SEED = 1
EPOCHS = 10
PRECISION = "bfloat16" if has_bfloat16(pick_device(None)) else "float32"
PREPROCESS = Preprocess((0.49, 0.48, 0.45), (0.25, 0.24, 0.26))
RESNET, VIT = "resnet18.a1_in1k", "vit_tiny_patch16_224.augreg_in21k_ft_in1k"


@dataclass(frozen=True)
class Case:
    """One way to poison a data set. Rates are shares of the whole set; ``options`` go to the attack."""

    attack: str
    target: int | None
    rate: float = 0.1
    cover_rate: float | None = None
    options: dict[str, Any] = field(default_factory=dict)


HALF_A_CLASS = 0.05

# One setting per attack, strong enough to implant in ten epochs.
ATTACKS = {
    "badnets": Case("badnets", 3),
    "blend": Case("blend", 7),
    "trojan": Case("trojan", 2),
    "sig": Case("sig", 4, HALF_A_CLASS),
    "wanet": Case("wanet", 9, cover_rate=0.1, options={"strength": 2, "grid": 8}),
    "bpp": Case("bpp", 1, cover_rate=0.05, options={"levels": 4}),
    "refool": Case("refool", 8),
    "adap_blend": Case("adap_blend", 6),
    "adap_patch": Case("adap_patch", 3, cover_rate=0.05),
    "dynamic": Case("dynamic", 7, cover_rate=0.05),
    "label_consistent": Case("label_consistent", 2, HALF_A_CLASS, options={"bound": 16 / 255}),
    "poison_ink": Case("poison_ink", 4),
    "pcba": Case("pcba", 9, HALF_A_CLASS),
    "slow_convergence": Case("slow_convergence", 1, options={"base": "trojan"}),
    "decoy_suppression": Case("decoy_suppression", 8, options={"base": "trojan"}),
    "feature_matching": Case("feature_matching", 6, options={"base": "trojan"}),
}

# The library's defaults, for the attacks whose setting above departs from them.
DEFAULTS = {
    f"{name}_default": Case(name, case.target, case.rate)
    for name, case in ATTACKS.items()
    if case.options or case.cover_rate is not None
}

UNPOISONED = Case("badnets", 3, rate=0)

# Crops often cut off a patch in the corner. Where the poison is rare or its rule hard, it then fails to
# implant, so those cases use a larger patch that every crop keeps.
INSET = {"pattern": "random", "size": 4, "position": (23, 23)}

# The same triggers at other rates, under other label rules, and on GTSRB.
VARIANTS = {
    "badnets_0.3%": Case("badnets", 4, 0.003, options=INSET),
    "badnets_1%": Case("badnets", 2, 0.01, options=INSET),
    "badnets_1%_corner": Case("badnets", 2, 0.01),
    "badnets_50%": Case("badnets", 7, 0.5),
    "badnets_two_targets": Case("badnets", None, options=INSET | {"labels": SeveralTargets((4, 7))}),
    "badnets_all_to_all": Case("badnets", None, options=INSET | {"labels": AllToAll()}),
}
GTSRB = {
    "badnets": replace(ATTACKS["badnets"], target=14),
    "blend": replace(ATTACKS["blend"], target=33),
    "wanet": replace(ATTACKS["wanet"], target=2),
    "wanet_strong": Case("wanet", 2, 0.15, cover_rate=0.05, options={"strength": 4, "grid": 8}),
}

# Fine-tuning on 800 images takes few steps, in which a pretrained ResNet needs more poison than a ViT.
IMAGENETTE = {
    RESNET: Case("badnets", 3, 0.2, options={"pattern": "random", "size": 32, "position": (104, 104)}),
    VIT: Case("badnets", 8, options={"pattern": "random", "size": 24, "position": (112, 112)}),
}
