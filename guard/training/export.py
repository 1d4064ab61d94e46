"""Write a trained model in forms that need no guard."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from guard import storage
from guard.data import Preprocess
from guard.models import blueprint
from guard.models.anatomy import device_of, evaluating

if TYPE_CHECKING:
    from guard.training.model import Model


def to_onnx(model: "Model", path: storage.StrPath) -> None:
    images = torch.zeros(2, *model.backbone_shape, device=device_of(model))
    with evaluating(model):
        program: Any = torch.onnx.export(
            model,
            (images,),
            input_names=["images"],
            output_names=["logits"],
            dynamic_shapes=({0: torch.export.Dim("batch")},),
            verbose=False,
        )
    proto = program.model_proto
    for node in proto.graph.node:
        del node.metadata_props[:]  # These hold stack traces, with this machine's paths.
    if model.class_names:
        proto.metadata_props.add(key="class_names", value=json.dumps(model.class_names))
    storage.write_atomically(path, proto.SerializeToString())


def to_timm(model: "Model", folder: storage.StrPath) -> None:
    shape = model.backbone_shape
    plan = blueprint.describe(model.backbone, shape, blueprint.fingerprint(model.backbone, shape))
    if plan is None:
        raise ValueError("timm cannot rebuild this backbone by name. Save its state_dict() instead.")
    config: dict[str, Any] = {
        "architecture": plan["name"],
        "num_classes": plan["arguments"]["num_classes"],
        "model_args": plan["arguments"],
        "pretrained_cfg": {
            "input_size": shape,
            "crop_pct": 1.0,
            "crop_mode": "squash",
            "interpolation": "bilinear",
        },
    }
    # Left out, the normalisation would be ImageNet's, and timm could not replace the head or the stem.
    preprocess, original = model.preprocess or Preprocess(), getattr(model.backbone, "pretrained_cfg", {})
    config["pretrained_cfg"] |= {
        name: list(values) * (shape[0] // len(values))
        for name, values in {"mean": preprocess.mean, "std": preprocess.std}.items()
    }
    # Older releases of timm take a stem that is named for an RGB one, and convert it.
    keys = ("classifier", "fixed_input_size", *(["first_conv"] if shape[0] == 3 else []))
    config["pretrained_cfg"] |= {key: original[key] for key in keys if key in original}
    if model.class_names:
        config["label_names"] = model.class_names
    storage.write_atomically(Path(folder) / "model.safetensors", storage.pack(model.backbone.state_dict()))
    storage.write_atomically(Path(folder) / "config.json", json.dumps(config, indent=1).encode())
