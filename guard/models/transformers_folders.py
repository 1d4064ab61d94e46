"""Read and rebuild the image classifiers of ``transformers``, with none of their own code."""

import json
import sys
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from torch import nn

from guard.data import Preprocess
from guard.models import timm_folders
from guard.models.untrusted import records
from guard.storage.kinds import LARGEST_SIDE, MOST_CHANNELS, MOST_CLASSES

PROCESSORS = ("preprocessor_config.json", "processor_config.json")
OWN_KERNELS = (None, "eager", "sdpa")  # Any other name can be that of a repository of code.
AS_ONNX = "Ask for it as an ONNX file, or export one where its code can do no harm"


def library() -> Any:
    try:
        return import_module("transformers")
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError("This model needs transformers: pip install transformers") from error


def is_classifier(module: object) -> bool:
    """Whether it is a ``transformers`` model. That library is not imported to find out."""
    return "transformers" in sys.modules and isinstance(module, library().PreTrainedModel)


def check(config: dict[str, Any]) -> None:
    """Refuse a model's or a processor's configuration if it would run code, or read other weights."""
    for record in records(config):
        kernels = [v for key, v in record.items() if "_implementation" in key and "autoset" not in key]
        if record.get("auto_map") or any(kernel not in OWN_KERNELS for kernel in kernels):
            raise ValueError(f"it is a transformers model with remote code, which is never run. {AS_ONNX}")
        if record.get("quantization_config"):
            raise ValueError(f"it is a quantised transformers model, which can fetch code. {AS_ONNX}")
        if record.get("transformers_weights"):
            raise ValueError("it names its own file of weights. Save it again with save_pretrained")
        if "architecture" in record:
            timm_folders.check(record)
        if max(record.get("num_labels") or 0, record.get("num_classes") or 0) > MOST_CLASSES:
            raise ValueError(f"it declares more than {MOST_CLASSES:,} classes")


def build(config: dict[str, Any], **changes: Any) -> nn.Module:
    """Create an untrained classifier."""
    classifiers = library().AutoModelForImageClassification
    return classifiers.from_config(_parsed(config, changes), trust_remote_code=False, dtype=torch.float32)


def load(folder: Path, config: dict[str, Any], **changes: Any) -> nn.Module:
    """Load a classifier. Unless there are ``changes`` to its configuration, no weight may be missing."""
    network, outcome = library().AutoModelForImageClassification.from_pretrained(
        folder,
        config=_parsed(config, changes),
        dtype=torch.float32,
        ignore_mismatched_sizes=bool(changes),
        local_files_only=True,
        output_loading_info=True,
        trust_remote_code=False,
        use_safetensors=True,
    )
    if outcome["missing_keys"] and not changes:
        raise ValueError(f"it is no whole image classifier: it lacks {min(outcome['missing_keys'])}")
    return network


def _parsed(config: dict[str, Any], changes: dict[str, Any]) -> Any:
    check(config)
    transformers = library()
    known = config["model_type"] in transformers.CONFIG_MAPPING
    parsed = transformers.AutoConfig.for_model(**config) if known else None
    if type(parsed) not in transformers.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING:
        raise ValueError(
            f"transformers {transformers.__version__} has no image classifier {config['model_type']!r}"
        )
    for name, value in changes.items():
        setattr(parsed, name, value)
    return parsed


def input_of(folder: Path, config: dict[str, Any]) -> tuple[int, Preprocess | None, bool]:
    """Return the number of channels, the size and normalisation if recorded, and whether blue comes first.

    Processors spell these in many ways, so they are read off what the processor makes of plain colours.
    """
    channels = config.get("num_channels", 3)
    settings = [json.loads(path.read_bytes()) for name in PROCESSORS if (path := folder / name).exists()]
    if not settings:
        return channels, None, False
    check({"processors": settings})
    sizes = [v for each in records(settings) for key, v in each.items() if key.endswith("size")]
    sides = [v for size in sizes for v in (size.values() if isinstance(size, dict) else [size])]
    if channels > MOST_CHANNELS or any(isinstance(side, int) and side > LARGEST_SIDE for side in sides):
        raise ValueError(
            f"it declares images of over {LARGEST_SIDE:,} pixels a side or {MOST_CHANNELS:,} channels"
        )
    processor = library().AutoImageProcessor.from_pretrained(folder, trust_remote_code=False)
    colours = torch.zeros(3, channels, 8, 8, dtype=torch.uint8)
    colours[1] = colours[2, 0] = 255
    made = processor(list(colours), input_data_format="channels_first", return_tensors="pt")["pixel_values"]
    height, width = made.shape[2:]
    black, white, red = made[:, :, height // 2, width // 2].double()
    std = 1 / (white - black)
    size = None if (height, width) == colours.shape[2:] else (height, width)
    return channels, Preprocess((-black * std).tolist(), std.tolist(), size), bool(red[0] == black[0])


def class_names(config: dict[str, Any]) -> list[str] | None:
    """Return the recorded names, unless they are the library's placeholders."""
    names = config.get("id2label") or {}
    if all(name == f"LABEL_{label}" for label, name in names.items()):
        return None
    return [str(names.get(str(label), label)) for label in range(len(names))]
