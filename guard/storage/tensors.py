"""Keep several groups of named tensors in one file."""

from collections.abc import Mapping

from torch import Tensor


def nest(prefix: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """File ``tensors`` under ``prefix``."""
    return {f"{prefix}/{name}": tensor for name, tensor in tensors.items()}


def unnest(prefix: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return the tensors that ``nest`` filed under ``prefix``."""
    start = f"{prefix}/"
    return {name.removeprefix(start): tensor for name, tensor in tensors.items() if name.startswith(start)}
