"""Build any timm or ``transformers`` model for a data set, at an image size that suits both."""

from collections.abc import Sequence
from difflib import get_close_matches
from pathlib import Path
from typing import Any

import timm
import torch
from torch import nn

from guard.models import hub, timm_folders, transformers_folders
from guard.models.folders import Folder
from guard.models.untrusted import opening

SMALLEST_FRESH = 64  # Below these, a network that downsamples five times has too little to work on.
SMALLEST_PRETRAINED = 128


def names_weights(name: str) -> bool:
    """Whether a name stands for trained weights: a timm name with a tag, a hub name, or a folder."""
    return "." in name or _is_published(name)


def library_of(name: str) -> str:
    """Return "timm" or "transformers", for a name that ``configuration`` has accepted."""
    return "transformers" if _is_published(name) and not _folder(name).is_timm else "timm"


def _is_published(name: str) -> bool:
    return "/" in name or hub.is_hub_name(name) or (not timm.is_model(name) and Path(name).is_dir())


def _folder(name: str, cached: bool = True) -> Folder:
    """A bare ``owner/name`` goes to the hub, unless there is a folder ``owner`` that it may be a path in."""
    is_bare = hub.NAME.fullmatch(name) and not Path(name.partition("/")[0]).exists()
    return Folder(f"hf://{name}" if is_bare else name, cached)


def configuration(name: str, pretrained: bool) -> Any:
    """Return a model's usual size and normalisation, and refuse a name that is unknown.

    A hub's model is fetched now. ``mean`` is empty if it records none.
    """
    if _is_published(name):
        folder = _folder(name, cached=False)
        takes, side = folder.input(), folder.config.get("image_size")
        own = takes.preprocess
        size = (own and own.size) or [side if isinstance(side, int) else 224] * 2
        fixed = folder.config.get("pretrained_cfg", {}).get("fixed_input_size") or side is not None
        return timm.models.PretrainedCfg(
            input_size=(takes.channels, size[0], size[1]),
            fixed_input_size=bool(fixed),
            mean=tuple(own.mean) if own else (),
            std=tuple(own.std) if own else (),
        )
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
    config = configuration(name, pretrained)
    native = config.input_size[-1]
    if config.fixed_input_size and library_of(name) == "transformers":
        return native
    if native <= 32:
        return min(*shape[1:], native)
    side = min(
        native, max(32 * round(min(shape[1:]) / 32), SMALLEST_PRETRAINED if pretrained else SMALLEST_FRESH)
    )
    try:
        with torch.device("meta"):
            _create(name, config, False, 2, shape[0], side).eval()(torch.zeros(2, shape[0], side, side))
    except Exception:  # Models refuse a size in many ways.
        return native
    return side


def create(name: str, pretrained: bool, classes: int, channels: int, side: int) -> nn.Module:
    """Return the model with this many outputs, for images of this shape."""
    return _create(name, configuration(name, pretrained), pretrained, classes, channels, side)


def _create(name: str, config: Any, pretrained: bool, classes: int, channels: int, side: int) -> nn.Module:
    size: dict[str, Any] = (
        {"img_size": side} if config.fixed_input_size and side != config.input_size[-1] else {}
    )
    arguments = {"num_classes": classes, "in_chans": channels, **size}
    if not _is_published(name):
        return timm.create_model(name, pretrained=pretrained, **arguments)
    folder, changes = _folder(name), {"num_labels": classes, "num_channels": channels}
    with opening(name):
        if folder.is_timm:
            return timm_folders.load(folder.path, pretrained, **arguments)
        if pretrained:
            return transformers_folders.load(folder.path, folder.config, **changes)
        return transformers_folders.build(folder.config, **changes)
