"""Triggers and poisoning, shared by Defend's benchmarks and Detect's shadows.

Example:
    >>> import torch, guard
    >>> attack = guard.attacks.get("badnets", target=3)
    >>> poisoned = attack.poison((torch.rand(100, 3, 32, 32), torch.arange(100) % 10), rate=0.1)
    >>> len(poisoned.indices), poisoned[poisoned.indices[0]][1]
    (10, 3)
"""

from guard.attacks.adaptive import AdapBlend, AdapPatch
from guard.attacks.base import Attack
from guard.attacks.drawn import HELD_OUT, KINDS, TUNING, Backdoor, Composed, draw
from guard.attacks.dynamic import Dynamic
from guard.attacks.edits import Blur, ColourMix, Compression, Rotation, Solarise, ToneCurve
from guard.attacks.fixed import SIG, BadNets, Blend, Custom, Trojan
from guard.attacks.labels import AllToAll, AllToOne, CleanLabel, LabelRule, SeveralTargets, SourceSpecific
from guard.attacks.learned import LearnedAttack
from guard.attacks.narcissus import Narcissus
from guard.attacks.overlays import Frequency, Picture, Smooth, Sticker
from guard.attacks.pcba import PCBA
from guard.attacks.perturbed import DecoySuppression, FeatureMatching, LabelConsistent, SlowConvergence
from guard.attacks.poison_ink import PoisonInk
from guard.attacks.poisoned import PoisonedDataset
from guard.attacks.registry import get, names, register
from guard.attacks.saving import load
from guard.attacks.transforms import BPP, Refool, WaNet

__all__ = [
    "BPP",
    "HELD_OUT",
    "KINDS",
    "PCBA",
    "SIG",
    "TUNING",
    "AdapBlend",
    "AdapPatch",
    "AllToAll",
    "AllToOne",
    "Attack",
    "Backdoor",
    "BadNets",
    "Blend",
    "Blur",
    "CleanLabel",
    "ColourMix",
    "Composed",
    "Compression",
    "Custom",
    "DecoySuppression",
    "Dynamic",
    "FeatureMatching",
    "Frequency",
    "LabelConsistent",
    "LabelRule",
    "LearnedAttack",
    "Narcissus",
    "Picture",
    "PoisonInk",
    "PoisonedDataset",
    "Refool",
    "Rotation",
    "SeveralTargets",
    "SlowConvergence",
    "Smooth",
    "Solarise",
    "SourceSpecific",
    "Sticker",
    "ToneCurve",
    "Trojan",
    "WaNet",
    "draw",
    "get",
    "load",
    "names",
    "register",
]
