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
from guard.attacks.dynamic import Dynamic
from guard.attacks.fixed import SIG, BadNets, Blend, Custom, Trojan
from guard.attacks.labels import AllToAll, AllToOne, CleanLabel, LabelRule, SeveralTargets, SourceSpecific
from guard.attacks.learned import LearnedAttack
from guard.attacks.pcba import PCBA
from guard.attacks.perturbed import DecoySuppression, FeatureMatching, LabelConsistent, SlowConvergence
from guard.attacks.poison_ink import PoisonInk
from guard.attacks.poisoned import PoisonedDataset
from guard.attacks.registry import get, names, register
from guard.attacks.saving import load
from guard.attacks.transforms import BPP, Refool, WaNet

__all__ = [
    "BPP",
    "PCBA",
    "SIG",
    "AdapBlend",
    "AdapPatch",
    "AllToAll",
    "AllToOne",
    "Attack",
    "BadNets",
    "Blend",
    "CleanLabel",
    "Custom",
    "DecoySuppression",
    "Dynamic",
    "FeatureMatching",
    "LabelConsistent",
    "LabelRule",
    "LearnedAttack",
    "PoisonInk",
    "PoisonedDataset",
    "Refool",
    "SeveralTargets",
    "SlowConvergence",
    "SourceSpecific",
    "Trojan",
    "WaNet",
    "get",
    "load",
    "names",
    "register",
]
