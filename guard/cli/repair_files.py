"""Open a model's weights for ``guard repair``, and write them back in the form that they came in."""

import copy
import tempfile
from argparse import Namespace
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor

from guard import storage
from guard.blackbox.ports import Adapter
from guard.cli import models
from guard.cli.model_files import format_of
from guard.data import Preprocess
from guard.loading import load_model
from guard.models import keras_files, transformers_folders
from guard.models.folders import WEIGHTS, Folder
from guard.remedy import Repair

NAMES = ("model.guard", "model.keras", "model")
NO_WEIGHTS = (
    "guard can train only a timm or transformers folder, a .keras file, or a model of its own. Ask for one "
    "of those, or screen this model's inputs with guard.Filter."
)


@dataclass(frozen=True)
class Weights:
    """A model that can train.

    Attributes:
        network: What ``Repair`` takes.
        preprocess: What it needs before it, unless it has its own.
        adapter: Says what images it takes, and what its classes are called.
        name: That of the repaired model, among ``NAMES``.
        write: Writes a repaired model to a path.
    """

    network: Any
    preprocess: Preprocess | None
    adapter: Adapter
    name: str
    write: Callable[[Repair, Path], None]


class _BlueFirst(Preprocess):
    def __call__(self, images: Tensor) -> Tensor:
        return super().__call__(images.flip(1))


def open_weights(options: Namespace) -> Weights:
    path = None if models.is_url(options.model) else models.file_of(options.model)
    if models.is_url(options.model) or (path and path.exists() and format_of(path) in ("onnx", "tflite")):
        raise ValueError(NO_WEIGHTS)
    adapter = models.open_model(options)
    given = options.bgr or options.scale != 1 or Preprocess(options.mean, options.std) != Preprocess()
    blue_first = options.bgr
    mean, std = ([value / options.scale for value in each] for each in (options.mean, options.std))
    if path is None:
        folder = Folder(options.model, cached=True)
        takes = folder.input()
        if takes.preprocess and not given:
            mean, std, blue_first = list(takes.preprocess.mean), list(takes.preprocess.std), takes.blue_first
        network, name, write = folder.load(), "model", partial(_write_folder, folder)
    elif format_of(path) == "keras":
        network, name, write = keras_files.load(path)[0], "model.keras", partial(_write_keras, adapter)
    elif given:
        raise ValueError("A model saved by guard does its own normalisation. Leave out the options for that.")
    else:
        return Weights(load_model(path), None, adapter, "model.guard", Repair.save)
    preprocess = (_BlueFirst if blue_first else Preprocess)(mean, std, adapter.stretches_to)
    return Weights(network, preprocess, adapter, name, write)


def _write_folder(original: Folder, model: Repair, target: Path) -> None:
    """Only the weights change, so that the folder can take the original's place."""
    kept = ("config.json", *(() if original.is_timm else transformers_folders.PROCESSORS))
    if original.is_timm:
        storage.write_atomically(target / WEIGHTS, storage.pack(model.backbone.state_dict()))
    else:
        with tempfile.TemporaryDirectory() as scratch:  # The library knows each weight's name on disk.
            model.backbone.save_pretrained(scratch, max_shard_size="1000GB")  # type: ignore[operator]
            storage.write_atomically(target / WEIGHTS, Path(scratch, WEIGHTS).read_bytes())
    for name in kept:
        if (original.path / name).exists():
            storage.write_atomically(target / name, (original.path / name).read_bytes())


def _write_keras(original: Adapter, model: Repair, target: Path) -> None:
    bare = copy.copy(model)
    bare.preprocess, bare.class_names = None, original.class_names
    bare.export_keras(target)
