"""Read the folders that timm writes."""

import inspect
from pathlib import Path
from typing import Any

import timm
from timm.data import ImageNetInfo, resolve_data_config
from torch import nn

from guard.data import Preprocess


def check(config: dict[str, Any]) -> None:
    """Refuse what would make timm open another file or a URL."""
    name = str(config["architecture"])
    if ":" in name or not timm.is_model(name):
        raise ValueError(
            f"timm {timm.__version__} has no architecture {name!r}. Upgrade timm, or ask for ONNX"
        )
    loaders = inspect.signature(timm.create_model).parameters
    if found := [key for key in config.get("model_args") or {} if key in loaders or "pretrained" in key]:
        raise ValueError(f"its model_args set {found[0]!r}, which could load other files. Remove that")


def load(folder: Path, pretrained: bool = True, **changes: Any) -> nn.Module:
    return timm.create_model(f"local-dir:{folder}", pretrained=pretrained, **changes)


def input_of(config: dict[str, Any]) -> tuple[int, Preprocess]:
    """Return the number of channels, and the size and the normalisation."""
    data = resolve_data_config(pretrained_cfg=config.get("pretrained_cfg", config))
    arguments = config.get("model_args") or {}
    size = arguments.get("img_size") or data["input_size"][1:]
    return arguments.get("in_chans") or data["input_size"][0], Preprocess(data["mean"], data["std"], size)


def class_names(config: dict[str, Any]) -> list[str] | None:
    """Return the recorded names. timm's own ImageNet weights record none, and get WordNet's identifiers."""
    settings = config.get("pretrained_cfg", {}) | config
    names = settings.get("label_names") or settings.get("labels")
    if isinstance(names, dict):
        return [str(names.get(str(label), label)) for label in range(settings["num_classes"])]
    if not names and settings.get("num_classes") == 1000 and "in1k" in str(settings.get("tag")):
        return list(ImageNetInfo().label_names())
    return [str(name) for name in names] if names else None
