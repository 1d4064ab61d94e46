"""Make a query function from a model on this machine."""

import os
from typing import Any

import torch
from torch import Tensor, nn

from guard.blackbox.box import QueryFn
from guard.blackbox.ports import Port, pick_scores
from guard.data.arrays import Transform
from guard.models.anatomy import device_of, evaluating, logits_of
from guard.storage import StrPath

ONNX_TYPES = {
    "tensor(float)": "float32",
    "tensor(float16)": "float16",
    "tensor(double)": "float64",
    "tensor(uint8)": "uint8",
}


def from_torch(module: nn.Module, *, preprocess: Transform | None = None) -> QueryFn:
    """Query a torch module, in eval mode and on its own device.

    Args:
        module: The classifier.
        preprocess: Takes a batch in [0, 1] to what the module expects, as ``Normalize`` does.
    """

    def query(images: Tensor) -> Tensor:
        with evaluating(module), torch.no_grad():
            images = images.to(device_of(module))
            return logits_of(module(preprocess(images) if preprocess else images))

    return query


def from_keras(model: Any, *, preprocess: Transform | None = None) -> QueryFn:
    """Query a Keras model, on any backend. Its layout and pixel type come from its input.

    Args:
        model: The classifier. One that declares no input gets float N×H×W×C.
        preprocess: Takes an N×C×H×W batch in [0, 1] to what a floating-point input expects.
            Models that rescale for themselves need ``lambda x: 255 * x``.
    """
    inputs = getattr(model, "inputs", None)
    port = Port.declared(inputs[0].dtype, inputs[0].shape, True) if inputs else Port(channels_last=True)

    def run(x: Any) -> Any:
        outputs = model.predict_on_batch(x)
        if isinstance(outputs, dict):
            return pick_scores(outputs.values())
        return pick_scores(outputs if isinstance(outputs, list | tuple) else [outputs])

    return port.query_fn(run, preprocess)


def from_onnx(path: StrPath, *, preprocess: Transform | None = None) -> QueryFn:
    """Query an ONNX file. This needs the ``onnx`` extra.

    The layout, the pixel type and any fixed batch size come from the file. A uint8 input gets 0-255.

    Args:
        path: The file.
        preprocess: Takes an N×C×H×W batch in [0, 1] to what a floating-point input expects.
    """
    try:
        import onnxruntime
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            "Scanning an ONNX file needs onnxruntime: pip install onnxruntime"
        ) from error

    os.stat(path)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    try:
        session = onnxruntime.InferenceSession(os.fspath(path), options, providers=["CPUExecutionProvider"])
    except Exception as error:  # onnxruntime's errors share no narrower base.
        raise ValueError(f"{path} is not an ONNX model that onnxruntime can run: {error}") from error
    first, *further = session.get_inputs()
    if further:
        raise ValueError(f"{path} must take one batch of images, but has {1 + len(further)} inputs.")
    port = Port.declared(ONNX_TYPES.get(first.type, first.type), first.shape, False)
    return port.query_fn(lambda x: pick_scores(session.run(None, {first.name: x})), preprocess)
