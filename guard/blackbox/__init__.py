"""Query functions: float32 N×C×H×W images in [0, 1] go in, and N×K probabilities or logits come out."""

from guard.blackbox.adapters import from_onnx, from_torch
from guard.blackbox.box import BlackBox, QueryFn

__all__ = ["BlackBox", "QueryFn", "from_onnx", "from_torch"]
