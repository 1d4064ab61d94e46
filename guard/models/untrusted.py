"""What every reader of someone else's model configuration needs."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

SPARE_VALUES = 2**24
OVERSIZED = "it declares a larger backbone than it has weights for"
COST_OF_A_LAYER = 10_000  # In values, so that a vast number of tiny layers is too large as well.


def records(tree: Any) -> Iterator[dict[str, Any]]:
    """Yield every object in some JSON, at any depth."""
    if isinstance(tree, dict):
        yield tree
    if isinstance(tree, dict | list | tuple):
        for branch in tree.values() if isinstance(tree, dict) else tree:
            yield from records(branch)


def require_shallow(description: Any, weights: int) -> None:
    """Refuse more blocks than there are weights. Libraries list a value for each before they build any."""
    for record in records(description):
        for key in record.keys() & {"depth", "depths", "num_hidden_layers"}:
            depths = record[key] if isinstance(record[key], list) else [record[key]]
            if any(isinstance(depth, int) and depth > weights for depth in depths):
                raise ValueError(OVERSIZED)


def allowance(stored: int) -> Callable[[int], None]:
    """Return a function that is told each weight's size, and raises once they far exceed those ``stored``."""
    left = 4 * stored + SPARE_VALUES  # Loaders make some weights twice.

    def spend(values: int) -> None:
        nonlocal left
        left -= values + COST_OF_A_LAYER
        if left < 0:
            raise ValueError(OVERSIZED)

    return spend


@contextmanager
def no_larger_than(stored: int) -> Iterator[None]:
    """Stop the building of a torch module once it outgrows its weights, before its memory is touched."""
    spend = allowance(stored)
    with nn.modules.module.register_module_parameter_registration_hook(lambda _, __, new: spend(new.numel())):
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
