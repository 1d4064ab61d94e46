"""Make a query function from a model on this machine."""

import json
import os
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from guard.blackbox.ports import Adapter, Part, Port, in_parts, require_channels
from guard.data import Preprocess
from guard.data.arrays import Transform
from guard.data.portions import portion
from guard.models import keras_files
from guard.models.anatomy import device_of, evaluating
from guard.models.answers import as_table
from guard.models.folders import Folder
from guard.storage import StrPath

ONNX_TYPES = {
    "tensor(float)": "float32",
    "tensor(float16)": "float16",
    "tensor(double)": "float64",
    "tensor(uint8)": "uint8",
}


def from_torch(
    module: nn.Module | torch.export.ExportedProgram,
    *,
    preprocess: Transform | None = None,
    output: str | int | None = None,
) -> Adapter:
    """Query a torch module, in eval mode and on its own device.

    Args:
        module: The classifier, or what ``torch.export`` made of it in eval mode.
        preprocess: Takes a batch in [0, 1] to what the module expects, as ``Normalize`` does.
        output: Which of several outputs holds the scores, by name or position.
    """
    network = module.module() if isinstance(module, torch.export.ExportedProgram) else module
    fixed = _traced_batch(network) if isinstance(network, torch.fx.GraphModule) else None

    def run(images: Tensor) -> Iterable[Part]:
        with evaluating(network), torch.no_grad():
            images = images.to(device_of(network))
            images = preprocess(images) if preprocess else images
            return list(in_parts(network, images, fixed or portion(images), bool(fixed)))

    adapter = Adapter(run, output, getattr(module, "image_shape", None), getattr(module, "class_names", None))
    adapter.pixel_range = getattr(module, "pixel_range", None)
    return adapter


def _traced_batch(module: torch.fx.GraphModule) -> int | None:
    """Return the one batch size that an exported module takes, if it has one."""
    for node in module.graph.nodes:
        if node.op == "call_function" and any(op in str(node.target) for op in ("batch_norm", "dropout")):
            named = node.normalized_arguments(module, normalize_to_only_use_kwargs=True)
            if named and (named.kwargs.get("training") or (named.kwargs.get("train") and named.kwargs["p"])):
                raise ValueError("The module was exported in training mode. Call eval() and export it again.")
    example = module.graph.find_nodes(op="placeholder")[0].meta.get("val")
    return example.shape[0] if isinstance(example, Tensor) and isinstance(example.shape[0], int) else None


def from_pretrained(
    name: StrPath,
    *,
    preprocess: Transform | None = None,
    output: str | int | None = None,
    device: str | torch.device | None = None,
) -> Adapter:
    """Query a timm or ``transformers`` model, with the size, normalisation and class names that it records.

    Its weights must be safetensors, and it may have no code of its own.

    Args:
        name: Its folder, or ``"hf://OWNER/NAME"`` to fetch it from the Hugging Face Hub.
        preprocess: Takes a batch in [0, 1] to what the network expects, in place of its own normalisation.
        output: Which of several outputs holds the scores, by name or position.
        device: Where it runs. By default CUDA, if present.
    """
    folder = Folder(name)
    takes = folder.input()
    if preprocess is None and takes.preprocess is None:
        raise ValueError(
            f"{name} has no preprocessor_config.json to say how its pixels are normalised. Add that file, or "
            "give preprocess= or --mean and --std, with a value for each channel."
        )
    own = takes.preprocess or Preprocess()
    normalise = replace(own, size=None)

    def prepare(images: Tensor) -> Tensor:
        require_channels(images, takes.channels)
        return preprocess(images) if preprocess else normalise(images.flip(1) if takes.blue_first else images)

    network = folder.load().to(device or ("cuda" if torch.cuda.is_available() else "cpu"))
    adapter = from_torch(network, preprocess=prepare, output=output)
    adapter.input_shape = takes.channels, *(own.size or (None, None))
    adapter.class_names, adapter.pixel_range = folder.class_names, folder.config.get("pixel_range")
    return adapter.stretching()


def from_keras(
    model: Any, *, preprocess: Transform | None = None, output: str | int | None = None
) -> Adapter:
    """Query a Keras model, on any backend. Its size, layout and pixel type come from its input.

    Args:
        model: The classifier, or the path of a ``.keras`` file that uses only Keras's own layers. One that
            declares no input gets float N×H×W×C.
        preprocess: Takes an N×C×H×W batch in [0, 1] to what a floating-point input expects. By default
            that is 0-255 for a model that scales its pixels down itself, and otherwise [0, 1].
        output: Which of several outputs holds the scores, by name or position.
    """
    names = None
    if isinstance(model, str | os.PathLike):
        model, names = keras_files.load(model)
    inputs = getattr(model, "inputs", None)
    port = Port.declared(inputs[0].dtype, inputs[0].shape, True) if inputs else Port(channels_last=True)

    def predict(x: np.ndarray) -> Any:
        outputs = model.predict_on_batch(x)
        if isinstance(outputs, list | tuple):
            return dict(
                zip(getattr(model, "output_names", None) or range(len(outputs)), outputs, strict=True)
            )
        return outputs

    fixed, scale = port.shape[0], 1 if preprocess or port.dtype == "uint8" else None

    def run(x: np.ndarray) -> Iterable[Part]:
        nonlocal scale
        scale = scale or (255 if keras_files.takes_bytes(model, (fixed or 1, *x.shape[1:])) else 1)
        return in_parts(predict, x * scale, fixed, bool(fixed))

    return Adapter.through(port, run, preprocess, output, names).stretching()


def from_onnx(
    path: StrPath, *, preprocess: Transform | None = None, output: str | int | None = None
) -> Adapter:
    """Query an ONNX file. This needs the ``onnx`` extra.

    The layout, the pixel type and any fixed batch size come from the file. A uint8 input gets 0-255.

    Args:
        path: The file.
        preprocess: Takes an N×C×H×W batch in [0, 1] to what a floating-point input expects.
        output: Which of several outputs holds the scores, by name or position.
    """
    session = _onnx_session(path)
    if len(inputs := session.get_inputs()) != 1:
        raise ValueError(f"{path} must take one batch of images, but has {len(inputs)} inputs.")
    port = Port.declared(ONNX_TYPES.get(inputs[0].type, inputs[0].type), inputs[0].shape, False)
    names, size = [each.name for each in session.get_outputs()], port.shape[0]

    def predict(x: np.ndarray) -> dict[str, Any]:
        try:
            outputs = session.run(None, {inputs[0].name: x})
        except Exception as error:  # onnxruntime's errors share no narrower base.
            raise ValueError(f"{path} cannot run on images of shape {x.shape}: {error}") from error
        return dict(zip(names, outputs, strict=True))

    def run(x: np.ndarray) -> Iterable[Part]:
        nonlocal size
        if size is None and len(x) > 1:
            with suppress(ValueError):
                outputs = predict(x)
                if any(as_table(value, len(x)) is not None for value in outputs.values()):
                    return [(outputs, len(x), len(x))]
            size = 1  # Many files declare any batch size, but were traced with one image.
        return in_parts(predict, x, size, bool(size))

    return Adapter.through(port, run, preprocess, output, _onnx_class_names(session))


def _onnx_session(path: StrPath) -> Any:
    try:
        import onnxruntime
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            "Scanning an ONNX file needs onnxruntime: pip install onnxruntime"
        ) from error

    os.stat(path)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.log_severity_level = 4  # Whatever fails is raised too.
    try:
        return onnxruntime.InferenceSession(os.fspath(path), options, providers=["CPUExecutionProvider"])
    except Exception as error:
        raise ValueError(f"{path} is not an ONNX model that onnxruntime can run: {error}") from error


def _onnx_class_names(session: Any) -> list[str] | None:
    """The names that ``export_onnx`` records."""
    with suppress(KeyError, ValueError):
        names = json.loads(session.get_modelmeta().custom_metadata_map["class_names"])
        if isinstance(names, list):
            return [str(name) for name in names]
    return None
