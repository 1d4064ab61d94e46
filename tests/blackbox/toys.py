"""A linear classifier of 8×8 images, which needs no training, in torch and as an ONNX file."""

import numpy as np
import onnx
import torch
from onnx import TensorProto, helper, numpy_helper

_random = np.random.RandomState(0)  # Its stream is frozen, which the files in saved/ rely on.
LOOKS = torch.tensor(_random.rand(10, 1, 8, 8), dtype=torch.float32)
LABELS = torch.arange(200) % 10
_shares = torch.tensor(_random.uniform(0.3, 0.8, (200, 1, 1, 1)), dtype=torch.float32)
_noise = torch.tensor(_random.rand(200, 1, 8, 8), dtype=torch.float32)
IMAGES = (_shares * LOOKS[LABELS] + (1 - _shares) * _noise).mul(255).round() / 255
WEIGHTS = 2.5 * (LOOKS - LOOKS.mean(0)).flatten(1).T.contiguous()
BIAS = -LOOKS.mean(0).flatten() @ WEIGHTS


def logits(images):
    return images.flatten(1) @ WEIGHTS + BIAS


def write_onnx(path, outputs=("logits",), nodes=(), batch="n", rows=-1, weights=WEIGHTS, bias=BIAS, **saving):
    """Its tensors are "flat", "logits" and "soft". ``outputs`` are names, or whole declarations."""
    constants = {"weights": weights.numpy(), "bias": bias.numpy()}
    shape = numpy_helper.from_array(np.array([rows, 64]))
    body = [
        helper.make_node("Constant", [], ["shape"], value=shape),
        helper.make_node("Reshape", ["images", "shape"], ["flat"]),
        helper.make_node("Gemm", ["flat", "weights", "bias"], ["logits"]),
        helper.make_node("Softmax", ["logits"], ["soft"], axis=1),
    ]
    graph = helper.make_graph(
        [*body, *nodes],
        "toy",
        [helper.make_tensor_value_info("images", TensorProto.FLOAT, [batch, 1, 8, 8])],
        [helper.make_empty_tensor_value_info(each) if isinstance(each, str) else each for each in outputs],
        [numpy_helper.from_array(value, name) for name, value in constants.items()],
    )
    versions = [helper.make_opsetid("", 17), helper.make_opsetid("ai.onnx.ml", 1)]
    onnx.save(helper.make_model(graph, opset_imports=versions, ir_version=8), path, **saving)
    return path
