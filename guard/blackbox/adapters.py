"""Make a query function from a model."""

import os
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, nn

from guard.blackbox.box import QueryFn
from guard.data.convert import CHANNEL_COUNTS
from guard.models.anatomy import device_of, evaluating, logits_of
from guard.storage import StrPath

ONNX_TYPES = {
    "tensor(float)": np.float32,
    "tensor(float16)": np.float16,
    "tensor(double)": np.float64,
    "tensor(uint8)": np.uint8,
}


def from_torch(module: nn.Module, *, preprocess: Callable[[Tensor], Tensor] | None = None) -> QueryFn:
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


def from_onnx(path: StrPath, *, preprocess: Callable[[Tensor], Tensor] | None = None) -> QueryFn:
    """Query the first output of an ONNX file. This needs the ``onnx`` extra.

    The layout, the pixel type and any fixed batch size come from the file. A uint8 input gets 0-255.

    Args:
        path: The file.
        preprocess: Takes an N×C×H×W batch in [0, 1] to what a floating-point input expects.
    """
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(os.fspath(path), options, providers=["CPUExecutionProvider"])
    port, *further = session.get_inputs()
    if further or len(port.shape) != 4 or port.type not in ONNX_TYPES:
        inputs = [f"{each.type} {each.shape}" for each in session.get_inputs()]
        raise ValueError(f"{path} must take one 4-D batch of float or uint8 images, but takes {inputs}.")
    channels_last = port.shape[3] in CHANNEL_COUNTS and port.shape[1] not in CHANNEL_COUNTS
    fixed = port.shape[0] if isinstance(port.shape[0], int) and port.shape[0] > 0 else None

    def query(images: Tensor) -> np.ndarray:
        x = preprocess(images) if preprocess else images
        x = x.permute(0, 2, 3, 1) if channels_last else x
        x = x.mul(255).round().clamp(0, 255) if port.type == "tensor(uint8)" else x
        size = fixed or len(x)
        padded = np.resize(x.numpy().astype(ONNX_TYPES[port.type]), (len(x) + -len(x) % size, *x.shape[1:]))
        answers = [session.run(None, {port.name: part})[0] for part in np.split(padded, len(padded) // size)]
        return np.concatenate(answers)[: len(x)]

    return query
