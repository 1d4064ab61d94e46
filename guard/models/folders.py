"""A timm or ``transformers`` model as it is published: a folder, on this machine or on a hub."""

import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import nn

from guard.data import Preprocess
from guard.models import hub, timm_folders, transformers_folders
from guard.models.untrusted import no_larger_than, opening, require_shallow
from guard.storage import StrPath
from guard.storage.kinds import LARGEST_SIDE

WEIGHTS = "model.safetensors"
TO_SAFETENSORS = (
    "Ask for model.safetensors, or load it where its code can do no harm, and save it with "
    "save_pretrained or timm.models.save_for_hf(..., safe_serialization=True)"
)


@dataclass(frozen=True)
class Input:
    """What a published model takes.

    Attributes:
        channels: The number of channels.
        preprocess: Its size and normalisation, or None if the folder does not record them.
        blue_first: Whether the channels are reversed before that normalisation.
    """

    channels: int
    preprocess: Preprocess | None
    blue_first: bool = False


class Folder:
    """A folder that has been checked to hold a model that needs no code of its own and no pickle.

    Args:
        name: Its path, or ``hf://OWNER/NAME``.
        cached: Do not ask the hub again.

    Attributes:
        config: The content of its ``config.json``.
        files: Those that make up the model, in order of name.
    """

    def __init__(self, name: StrPath, cached: bool = False) -> None:
        self.name = os.fspath(name)
        self.path = hub.download(self.name, cached) if hub.is_hub_name(name) else Path(name)
        if not self.path.exists():
            raise hub.missing(self.name)
        with opening(self.name):
            self.config = self._read_config()
            self.is_timm = "model_type" not in self.config
            (timm_folders if self.is_timm else transformers_folders).check(self.config)
            extras = () if self.is_timm else transformers_folders.PROCESSORS
            names = sorted({"config.json", *extras, *self._weights()})
            self.files = [self.path / each for each in names if (self.path / each).exists()]

    @property
    def class_names(self) -> list[str] | None:
        with opening(self.name):
            return (timm_folders if self.is_timm else transformers_folders).class_names(self.config)

    def input(self) -> Input:
        with opening(self.name):
            if self.is_timm:
                found = Input(*timm_folders.input_of(self.config))
            else:
                found = Input(*transformers_folders.input_of(self.path, self.config))
            if found.preprocess and max(found.preprocess.size or [1]) > LARGEST_SIDE:
                raise ValueError(f"it declares images of over {LARGEST_SIDE:,} pixels a side")
        return found

    def load(self) -> nn.Module:
        """Return the classifier, in eval mode."""
        size = sum(file.stat().st_size for file in self.files)
        with opening(self.name), no_larger_than(size):
            require_shallow(self.config, size // 100)  # A weight's entry alone takes about 100 bytes.
            if self.is_timm:
                return timm_folders.load(self.path).eval()
            return transformers_folders.load(self.path, self.config).eval()

    def _read_config(self) -> dict[str, Any]:
        if (self.path / "saved_model.pb").exists():
            raise ValueError("it is a TensorFlow SavedModel, which can run code. Convert it with tf2onnx")
        if (self.path / "adapter_config.json").exists():
            raise ValueError(
                "it holds a PEFT adapter. Merge that in with merge_and_unload, and save the result"
            )
        path = self.path / "config.json"
        config = json.loads(path.read_bytes()) if path.is_file() else {}
        if "class_name" in config:
            raise ValueError("it is an unzipped Keras model. Zip its files, and name the archive NAME.keras")
        if not {"model_type", "architecture"} & set(config):
            raise ValueError("it is no folder with a config.json of timm or transformers")
        return dict(config)

    def _weights(self) -> list[str]:
        index = self.path / f"{WEIGHTS}.index.json"
        if (self.path / WEIGHTS).is_file():
            return [WEIGHTS]
        if index.is_file() and not self.is_timm:
            shards = set(json.loads(index.read_bytes())["weight_map"].values())
            if all(Path(shard).name == shard and shard.endswith(".safetensors") for shard in shards):
                return [index.name, *shards]
        raise ValueError(
            f"it has no {WEIGHTS}. Weights such as pytorch_model.bin are a pickle, which could run code "
            f"when opened. {TO_SAFETENSORS}"
        )
