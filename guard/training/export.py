"""Write a trained model in forms that need no guard."""

import copy
import io
import json
import tempfile
import zipfile
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from guard import storage
from guard.data import Preprocess
from guard.models import blueprint, keras_files, transformers_folders
from guard.models.anatomy import device_of, evaluating
from guard.models.keras_backbone import KerasBackbone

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
    if plan is None or "library" in plan:
        raise ValueError(
            "timm cannot rebuild this backbone by name. Use export_transformers or export_keras for their "
            "models, or save its state_dict()."
        )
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
    if model.pixel_range:
        config["pixel_range"] = model.pixel_range
    storage.write_atomically(Path(folder) / "model.safetensors", storage.pack(model.backbone.state_dict()))
    storage.write_atomically(Path(folder) / "config.json", json.dumps(config, indent=1).encode())


def to_transformers(model: "Model", folder: storage.StrPath) -> None:
    network: Any = model.backbone
    if not transformers_folders.is_classifier(network):
        raise ValueError("The backbone is not a transformers model. Use export_timm or export_onnx.")
    (channels, height, width), preprocess = model.backbone_shape, model.preprocess or Preprocess()
    mean, std = (list(values) * (channels // len(values)) for values in (preprocess.mean, preprocess.std))
    # ViT's processor stretches and normalises, as Preprocess does. Many others crop.
    processor = transformers_folders.library().ViTImageProcessor(
        size={"height": height, "width": width}, image_mean=mean, image_std=std
    )
    with tempfile.TemporaryDirectory() as scratch:
        network.save_pretrained(scratch)
        config = copy.deepcopy(network.config)
        if len(model.class_names or ()) == config.num_labels:
            config.id2label = dict(enumerate(model.class_names or ()))
            config.label2id = {name: label for label, name in config.id2label.items()}
        if model.pixel_range:
            config.pixel_range = model.pixel_range
        for part in (config, processor):
            part.save_pretrained(scratch)
        for file in sorted(Path(scratch).iterdir(), reverse=True):  # config.json comes last.
            storage.write_atomically(Path(folder) / file.name, file.read_bytes())


def to_keras(model: "Model", path: storage.StrPath) -> None:
    if not isinstance(model.backbone, KerasBackbone):
        raise ValueError("The backbone is not a Keras model. Use export_timm or export_onnx.")
    if Path(path).suffix != ".keras":
        raise ValueError(f"Keras opens only a file whose name ends in .keras, but got {path}.")
    content = io.BytesIO()
    with tempfile.TemporaryDirectory() as scratch:
        _with_preprocessing(model, model.backbone).save(saved := Path(scratch) / "model.keras")
        with zipfile.ZipFile(saved) as source, zipfile.ZipFile(content, "w") as archive:
            for name in source.namelist():
                data = source.read(name)
                if name == "metadata.json":
                    data = json.dumps(json.loads(data) | {"class_names": model.class_names}).encode()
                archive.writestr(name, data)
    storage.write_atomically(path, content.getvalue())


def _with_preprocessing(model: "Model", backbone: KerasBackbone) -> Any:
    """Return the Keras model, behind layers that do what the model's ``Preprocess`` does."""
    (channels, *size), preprocess, keras = model.backbone_shape, model.preprocess, keras_files.library()
    if preprocess is None:
        return backbone.model
    layout, axis = ("channels_first", 1) if backbone.channels_first else ("channels_last", -1)
    sides = size if preprocess.size is None else [None, None]
    x = images = keras.Input((channels, *sides) if backbone.channels_first else (*sides, channels))
    if preprocess.size:
        x = keras.layers.Resizing(*size, antialias=True, data_format=layout)(x)
    mean, std = (list(values) * (channels // len(values)) for values in (preprocess.mean, preprocess.std))
    variance = [(each / float(backbone.scale)) ** 2 for each in std]
    return keras.Model(images, backbone.model(keras.layers.Normalization(axis, mean, variance)(x)))
