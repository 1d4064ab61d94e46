"""Where a network trains."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch


def pick_device(device: str | torch.device | None) -> torch.device:
    """Return the device asked for, or else CUDA, MPS or the CPU. Under torchrun each rank has its own GPU."""
    if device is None:
        device = "cuda" if torch.cuda.is_available() else "mps" if torch.mps.is_available() else "cpu"
    if str(device) == "cuda" and "LOCAL_RANK" in os.environ and torch.cuda.device_count() > 1:
        device = f"cuda:{os.environ['LOCAL_RANK']}"
    try:
        return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError) as error:
        raise ValueError(f"torch cannot use the device {device!r}. Try 'cpu', 'cuda' or 'mps'.") from error


def without_mps(device: torch.device) -> torch.device:
    """Return where guard's own small networks run: MPS lacks some of their pooling and sampling."""
    return torch.device("cpu") if device.type == "mps" else device


@contextmanager
def repeatable(device: torch.device) -> Iterator[None]:
    """Avoid the CUDA kernels that add in no fixed order, so that a seed fixes a network's weights."""
    if device.type != "cuda" or torch.are_deterministic_algorithms_enabled():
        yield
        return
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)
