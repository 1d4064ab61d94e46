"""Backbones for small images, the decoy branches, and reading any backbone's features.

Importing this package registers ``convnet6``, ``wrn_16_1``, ``resnet18_small`` and
``preact_resnet18_small`` with ``timm.create_model``.
"""

from guard.models.anatomy import Anatomy, dissect, looks_trained
from guard.models.backbones import convnet6, preact_resnet18_small, resnet18_small, wrn_16_1

__all__ = [
    "Anatomy",
    "convnet6",
    "dissect",
    "looks_trained",
    "preact_resnet18_small",
    "resnet18_small",
    "wrn_16_1",
]
