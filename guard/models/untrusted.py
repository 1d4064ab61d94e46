"""What every reader of someone else's model configuration needs."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

SPARE_VALUES = 2**24
COST_OF_A_LAYER = 10_000  # In values, so that a vast number of tiny layers is too large as well.


class OversizedError(ValueError):
    """A configuration describes a network that is far larger than the weights that came with it."""

    def __init__(self) -> None:
        super().__init__("it declares a larger backbone than it has weights for")


def records(tree: Any) -> Iterator[dict[str, Any]]:
    """Yield every object in some JSON, at any depth."""
    if isinstance(tree, dict):
        yield tree
    if isinstance(tree, dict | list | tuple):
        for branch in tree.values() if isinstance(tree, dict) else tree:
            yield from records(branch)


def most_values(stored: int) -> int:
    """How many values a network may have, given how many were stored. Loaders make some of them twice."""
    return 4 * stored + SPARE_VALUES


@contextmanager
def no_larger_than(stored: int) -> Iterator[None]:
    """Stop the building of a torch module once it outgrows its weights, before its memory is touched."""
    left = most_values(stored)

    def count(module: nn.Module, name: str, parameter: nn.Parameter) -> None:
        nonlocal left
        left -= parameter.numel() + COST_OF_A_LAYER
        if left < 0:
            raise OversizedError

    with nn.modules.module.register_module_parameter_registration_hook(count):
        yield


@contextmanager
def opening(name: object) -> Iterator[None]:
    """Name the file in any error. Libraries fail on a bad one in many ways, with no common base."""
    try:
        yield
    except ModuleNotFoundError:
        raise
    except Exception as error:
        cause = str(error) if isinstance(error, ValueError | OSError) else f"{type(error).__name__}: {error}"
        raise ValueError(f"{name} cannot be opened: {cause.rstrip('.')}.") from error
