"""Build any timm model for a data set, at an image size that suits both."""

from collections.abc import Sequence
from difflib import get_close_matches
from typing import Any

import timm
import torch
from torch import nn

SMALLEST_FRESH = 64  # Below these, a network that downsamples five times has too little to work on.
SMALLEST_PRETRAINED = 128


def configuration(name: str, pretrained: bool) -> Any:
    """Return what timm knows about a name, and refuse one that it lacks."""
    if ":" in name or not timm.is_model(name):
        close = get_close_matches(name, timm.list_models())
        raise ValueError(
            f"timm has no model {name!r}." + (f" Did you mean {', '.join(close)}?" if close else "")
        )
    try:
        config = timm.models.get_pretrained_cfg(name) or timm.models.PretrainedCfg()
    except RuntimeError as error:
        tags = timm.list_pretrained(f"{name.partition('.')[0]}.*")
        raise ValueError(f"timm has no weights {name!r}. It has: {', '.join(tags) or 'none'}.") from error
    if pretrained and not config.has_weights:
        raise ValueError(f"timm has no pretrained weights for {name}.")
    return config


def fitting_size(name: str, pretrained: bool, shape: Sequence[int]) -> int:
    """Return the images' own side, in steps of 32, but no more than the model's usual one."""
    native = configuration(name, pretrained).input_size[-1]
    if native <= 32:
        return min(*shape[1:], native)
    side = min(
        native, max(32 * round(min(shape[1:]) / 32), SMALLEST_PRETRAINED if pretrained else SMALLEST_FRESH)
    )
    try:
        with torch.device("meta"):
            create(name, False, 2, shape[0], side).eval()(torch.zeros(2, shape[0], side, side))
    except Exception:  # Models refuse a size in many ways.
        return native
    return side


def create(name: str, pretrained: bool, classes: int, channels: int, side: int) -> nn.Module:
    config = configuration(name, pretrained)
    size: dict[str, Any] = (
        {"img_size": side} if config.fixed_input_size and side != config.input_size[-1] else {}
    )
    return timm.create_model(name, pretrained=pretrained, num_classes=classes, in_chans=channels, **size)
