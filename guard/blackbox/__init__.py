"""Query functions: float32 N×C×H×W images in [0, 1] go in, and scores or labels come out."""

from guard.blackbox.adapters import from_keras, from_onnx, from_pretrained, from_torch
from guard.blackbox.box import BlackBox, QueryFn, budget_for
from guard.blackbox.endpoint import EndpointError
from guard.blackbox.http import from_http
from guard.blackbox.tflite import from_tflite
from guard.blackbox.witnesses import ModelChangedError

__all__ = [
    "BlackBox",
    "EndpointError",
    "ModelChangedError",
    "QueryFn",
    "budget_for",
    "from_http",
    "from_keras",
    "from_onnx",
    "from_pretrained",
    "from_tflite",
    "from_torch",
]
